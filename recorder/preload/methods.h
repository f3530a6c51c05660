// Hooks the methods of PyTorch's allocator in its virtual tables. They are not exported, so they
// are found in the symbol table of the file.
#pragma once

#include "torch.h"

enum { MAX_METHODS = 32 };

struct symbols {
    const Elf64_Sym *all;
    u64 count;
    const char *names;
    u64 names_bytes;
};

struct method {
    u64 address, size;
    const struct wanted *wanted;
};

static bool lies_within(u64 offset, u64 length, u64 size) {
    return offset <= size && length <= size - offset;
}

static struct symbols symbols_in(const u8 *file, u64 size) {
    const Elf64_Ehdr *header = (void *)file;
    if (size < sizeof *header || header->e_shoff % 8 ||
        !lies_within(header->e_shoff, header->e_shnum * sizeof(Elf64_Shdr), size))
        return (struct symbols){0};
    const Elf64_Shdr *sections = (void *)(file + header->e_shoff);
    for (const Elf64_Shdr *table = sections; table < sections + header->e_shnum; table++) {
        if (table->sh_type != SHT_SYMTAB || table->sh_link >= header->e_shnum) continue;
        const Elf64_Shdr *names = &sections[table->sh_link];
        if (lies_within(table->sh_offset, table->sh_size, size) && names->sh_size &&
            lies_within(names->sh_offset, names->sh_size, size) &&
            !file[names->sh_offset + names->sh_size - 1])
            return (struct symbols){(void *)(file + table->sh_offset),
                                    table->sh_size / sizeof(Elf64_Sym),
                                    (char *)file + names->sh_offset, names->sh_size};
    }
    return (struct symbols){0};
}

static u32 find_methods(const struct object *object, struct symbols symbols, struct method *found) {
    u32 count = 0;
    for (const Elf64_Sym *symbol = symbols.all; symbol < symbols.all + symbols.count; symbol++) {
        if (symbol->st_shndx == SHN_UNDEF || symbol->st_name >= symbols.names_bytes) continue;
        const char *name = symbols.names + symbol->st_name;
        const struct wanted *wanted = find_wanted(IN_ALLOCATOR_SYMBOLS, name);
        u64 address = object->base + symbol->st_value;
        // The compiler may change the arguments of a copy, such as `name.isra.0`.
        bool is_copy = strchr(name, '.') && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
        if (wanted && !is_copy && count < MAX_METHODS && holds(object, address) &&
            symbol->st_size <= object->end - address)
            found[count++] = (struct method){address, symbol->st_size, wanted};
    }
    return count;
}

// Where a virtual table points to the method. Finding it there also proves that the file which was
// read is the one that was loaded.
static u64 *slot_of(const struct method *method, const struct method *all, u32 count) {
    for (const struct method *table = all; table < all + count; table++) {
        if (table->wanted->probe != HOOK_VTABLE || table->address % 8) continue;
        for (u64 *slot = (u64 *)table->address; (u64)(slot + 1) <= table->address + table->size;
             slot++)
            if (is_readable((u64)slot) && *slot == method->address) return slot;
    }
    return 0;
}

// Gives the VIEW_* that the hooks allow.
static u32 hook_methods(const struct object *object, struct symbols symbols) {
    struct method methods[MAX_METHODS];
    u32 count = find_methods(object, symbols, methods), view = VIEW_PROFILER;
    bool sees_init = false;
    for (const struct method *method = methods; method < methods + count; method++) {
        u32 probe = method->wanted->probe;
        if (probe == PROBE_TRACE) view = method->wanted->detail;
        u64 *slot =
            probe == PROBE_TRACE || probe == HOOK_VTABLE ? 0 : slot_of(method, methods, count);
        if (!slot) continue;
        if (probe == HOOK_ADD_TRACKER)
            torch.add_tracker = method->address;
        else if (overwrite(object, slot, hooked(method->address, method->wanted)))
            sees_init |= probe == HOOK_NATIVE_INIT;
    }
    if (!shared->plan.wants_tensors) return VIEW_COMPLETE;
    if (view != VIEW_PROFILER && sees_init && torch.add_tracker) return view;
    if (count) note_gap(GAP_UNKNOWN_ALLOCATOR);
    return fallback_view();
}

static void learn_path(int file) {
    char link[32] = "/proc/self/fd/", *digit = link + strlen(link);
    for (int rest = file; rest >= 10; rest /= 10) digit++;
    do *digit-- = '0' + file % 10;
    while (file /= 10);
    syscall(SYS_readlinkat, AT_FDCWD, link, allocator_path, sizeof allocator_path - 1);
}

static RARE void hook_allocator(const struct object *object) {
    int file = open_to_read(object->path);
    long size = file < 0 ? 0 : syscall(SYS_lseek, file, 0, SEEK_END);
    u8 *bytes = size > 0 ? mmap(0, size, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
    if (file >= 0) {
        learn_path(file);
        syscall(SYS_close, file);
    }
    bool is_mapped = bytes != MAP_FAILED;
    learn(&process.view,
          hook_methods(object, is_mapped ? symbols_in(bytes, size) : (struct symbols){0}));
    if (is_mapped) munmap(bytes, size);
}
