// Hooks what a library imports, and the CUDA functions that it looks up later. Each hook calls just
// what the loader chose, so other preloaded libraries, and two CUDA runtimes side by side, still
// work.
#pragma once

#include "torch.h"

#if defined(__x86_64__)
enum { CALL_SLOT = R_X86_64_JUMP_SLOT, ADDRESS_SLOT = R_X86_64_GLOB_DAT };
#elif defined(__aarch64__)
enum { CALL_SLOT = R_AARCH64_JUMP_SLOT, ADDRESS_SLOT = R_AARCH64_GLOB_DAT };
#else
#error "The library knows x86-64 and AArch64."
#endif

#define FOR_ASSEMBLY __attribute__((used, visibility("hidden")))
FOR_ASSEMBLY u64 real_dlsym;

FOR_ASSEMBLY u64 dlsym_in_library(void *handle, const char *name) {
    u64 found = ((u64 (*)(void *, const char *))real_dlsym)(handle, name);
    const struct wanted *wanted = found && is_recording() ? find_wanted(IN_IMPORTS, name) : 0;
    if (!wanted) return found;
    find_python();
    return hooked(found, wanted);
}

// Stands in for dlsym. With RTLD_DEFAULT (0) or RTLD_NEXT (-1) the answer depends on who asks,
// which dlsym tells by its return address. So those must be passed on by a jump, and C cannot
// promise one.
void on_dlsym(void) __attribute__((visibility("hidden")));
__asm__(".pushsection .text\n"
        ".balign 16\n"
        ".globl on_dlsym\n"
        ".hidden on_dlsym\n"
        "on_dlsym:\n"
#if defined(__x86_64__)
        "    .byte 0xf3, 0x0f, 0x1e, 0xfa\n" // endbr64
        "    lea 1(%rdi), %rax\n"
        "    cmp $1, %rax\n"
        "    ja dlsym_in_library\n"
        "    jmp *real_dlsym(%rip)\n"
#else
        "    hint 34\n" // bti c
        "    add x16, x0, 1\n"
        "    cmp x16, 1\n"
        "    b.hi dlsym_in_library\n"
        "    adrp x16, real_dlsym\n"
        "    ldr x16, [x16, :lo12:real_dlsym]\n"
        "    br x16\n"
#endif
        ".popsection\n");

// cuGetProcAddress(name, *function, ...) picks among versions of a function, which may differ in
// their arguments. So its answer is hooked only if it is the very address of a wanted export.
static u64 on_lookup(const struct call *call) {
    u64 result = proceed(call), *answer = (u64 *)call->arguments[1];
    const char *name = (char *)call->arguments[0];
    if ((s32)result != 0 || !name || !answer || !*answer) return result;
    struct object driver = {0};
    u64 length = strlen(name);
    for (const struct wanted *wanted = shared->plan.wanted;
         wanted < shared->plan.wanted + wanted_count(); wanted++) {
        const char *export = (char *)wanted->pattern;
        if (wanted->place != IN_IMPORTS || strncmp(export, name, length)) continue;
        if (!driver.symbols && !find_object_at(*answer, &driver)) break;
        if (exported(&driver, export) != *answer) continue;
        *answer = hooked(*answer, wanted);
        break;
    }
    return result;
}

// A function with a hook of its own, which can stand in for only one definition.
struct special {
    const char *name;
    u64 hook, *real;
};

static struct special special_for(const char *name, bool is_allocator) {
    const struct special by_name[] = {
        {"dlsym", (u64)on_dlsym, &real_dlsym},
        {"PyEval_SaveThread", (u64)save_thread, &real_save_thread},
        {"PyEval_RestoreThread", (u64)restore_thread, &real_restore_thread},
    };
    for (u32 i = 0; i < COUNT_OF(by_name); i++)
        if (*name == *by_name[i].name && !strcmp(name, by_name[i].name)) return by_name[i];
    const struct wanted *wanted = is_allocator ? find_wanted(IN_ALLOCATOR_IMPORTS, name) : 0;
    bool is_usage = wanted && wanted->probe == PROBE_USAGE;
    return is_usage ? (struct special){name, (u64)on_usage, &torch.real_usage}
                    : (struct special){0};
}

// What a slot leads to, or 0 if that is not certain.
static u64 target_of(const struct object *object, const Elf64_Sym *symbol, u64 slot_value) {
    bool is_own = symbol->st_shndx != SHN_UNDEF && slot_value == object->base + symbol->st_value;
    if (is_own || !holds(object, slot_value)) return slot_value;
    // The loader binds it at its first call, and has a choice only if there are several.
    struct search definitions = definitions_of(object->names + symbol->st_name);
    if (definitions.count > 1) note_gap(GAP_UNHOOKED_CALLS);
    return definitions.count == 1 ? definitions.address : 0;
}

static void hook_import(const struct object *object, const Elf64_Rela *relocation,
                        bool is_allocator) {
    u32 type = ELF64_R_TYPE(relocation->r_info);
    if ((type != CALL_SLOT && type != ADDRESS_SLOT) || relocation->r_addend) return;
    const Elf64_Sym *symbol = &object->symbols[ELF64_R_SYM(relocation->r_info)];
    const char *name = object->names + symbol->st_name;
    // Python's calls to itself are left alone.
    struct special special =
        symbol->st_shndx == SHN_UNDEF ? special_for(name, is_allocator) : (struct special){0};
    const struct wanted *wanted = find_wanted(IN_IMPORTS, name);
    if (!wanted && is_allocator) wanted = find_wanted(IN_ALLOCATOR_IMPORTS, name);
    if (!special.hook && (!wanted || wanted->probe == PROBE_USAGE)) return;

    u64 *slot = (u64 *)(object->base + relocation->r_offset),
        target = target_of(object, symbol, *slot);
    if (!target) return;
    if (!special.hook) {
        find_python();
        if (!overwrite(object, slot, hooked(target, wanted))) note_gap(GAP_UNHOOKED_CALLS);
    } else if (replace(special.real, 0, target) || LOAD(*special.real) == target) {
        overwrite(object, slot, special.hook);
    }
}

static void hook_imports(const struct object *object, bool is_allocator) {
    const Elf64_Rela *data = dynamic_table(object, DT_RELA),
                     *calls = dynamic_table(object, DT_JMPREL);
    u64 data_count = data ? dynamic_value(object, DT_RELASZ) / sizeof *data : 0;
    u64 call_count = calls ? dynamic_value(object, DT_PLTRELSZ) / sizeof *calls : 0;
    // The first ones name no symbol.
    for (u64 i = dynamic_value(object, DT_RELACOUNT); i < data_count; i++)
        hook_import(object, &data[i], is_allocator);
    for (u64 i = 0; i < call_count; i++) hook_import(object, &calls[i], is_allocator);
}
