// The program and libraries that are loaded. This reads the loader's tables and never calls dlsym,
// which would change what dlerror() tells the job.
#pragma once

#include "state.h"

struct object {
    const char *path;
    u64 base, start, end;
    const Elf64_Phdr *segments;
    u32 segment_count;
    const Elf64_Dyn *dynamic;
    const Elf64_Sym *symbols;
    const char *names;
};

static u64 dynamic_value(const struct object *object, s64 tag) {
    for (const Elf64_Dyn *entry = object->dynamic; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

// glibc adds the base to these entries, unless the section is read-only.
static const void *dynamic_table(const struct object *object, s64 tag) {
    u64 address = dynamic_value(object, tag);
    return (void *)(address && address < object->start ? address + object->base : address);
}

static struct object object_from(const struct dl_phdr_info *info) {
    struct object object = {
        info->dlpi_name, info->dlpi_addr, ~0ull, 0, info->dlpi_phdr, info->dlpi_phnum, 0, 0, 0};
    for (u32 i = 0; i < object.segment_count; i++) {
        const Elf64_Phdr *segment = &object.segments[i];
        u64 start = object.base + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_DYNAMIC) object.dynamic = (void *)start;
        if (segment->p_type != PT_LOAD) continue;
        if (start < object.start) object.start = start;
        if (end > object.end) object.end = end;
    }
    return object;
}

static void find_tables(struct object *object) {
    object->symbols = dynamic_table(object, DT_SYMTAB);
    object->names = dynamic_table(object, DT_STRTAB);
}

static bool holds(const struct object *object, u64 address) {
    return address >= object->start && address < object->end;
}

static const Elf64_Sym *defined_as(const struct object *object, u32 index, const char *name) {
    const Elf64_Sym *symbol = &object->symbols[index];
    return symbol->st_shndx != SHN_UNDEF && !strcmp(object->names + symbol->st_name, name) ? symbol
                                                                                           : 0;
}

// https://sourceware.org/legacy-ml/binutils/2006-10/msg00377.html
static const Elf64_Sym *by_gnu_hash(const struct object *object, const u32 *table,
                                    const char *name) {
    u32 hash = 5381, bucket_count = table[0], first = table[1];
    for (const char *next = name; *next; next++) hash = hash * 33 + (u8)*next;
    const u32 *buckets = table + 4 + 2 * table[2], *chains = buckets + bucket_count;
    for (u32 index = buckets[hash % bucket_count]; index && index >= first; index++) {
        u32 link = chains[index - first];
        const Elf64_Sym *symbol = (link | 1) == (hash | 1) ? defined_as(object, index, name) : 0;
        if (symbol || link & 1) return symbol;
    }
    return 0;
}

// https://refspecs.linuxfoundation.org/elf/gabi4+/ch5.dynamic.html#hash
static const Elf64_Sym *by_old_hash(const struct object *object, const u32 *table,
                                    const char *name) {
    u32 hash = 0, bucket_count = table[0];
    for (const char *next = name; *next; next++) {
        hash = (hash << 4) + (u8)*next;
        hash = (hash ^ (hash >> 24 & 0xf0)) & 0x0fffffff;
    }
    const u32 *buckets = table + 2, *chains = buckets + bucket_count;
    for (u32 index = buckets[hash % bucket_count]; index; index = chains[index])
        if (defined_as(object, index, name)) return &object->symbols[index];
    return 0;
}

// The address of a plain function or variable that the object exports, or 0.
static u64 exported(const struct object *object, const char *name) {
    const u32 *gnu = dynamic_table(object, DT_GNU_HASH), *old = dynamic_table(object, DT_HASH);
    if (!object->symbols || !object->names) return 0;
    const Elf64_Sym *symbol = gnu && *gnu   ? by_gnu_hash(object, gnu, name)
                              : old && *old ? by_old_hash(object, old, name)
                                            : 0;
    u32 type = symbol ? ELF64_ST_TYPE(symbol->st_info) : STT_NOTYPE;
    return type == STT_FUNC || type == STT_OBJECT ? object->base + symbol->st_value : 0;
}

struct search {
    const char *name;
    u64 address;
    u32 count;
    struct object object;
};

static int match_address(struct dl_phdr_info *info, size_t size, void *data) {
    struct search *search = data;
    search->object = object_from(info);
    return holds(&search->object, search->address);
}

static bool find_object_at(u64 address, struct object *object) {
    struct search search = {.address = address};
    if (!dl_iterate_phdr(match_address, &search)) return false;
    *object = search.object;
    find_tables(object);
    return true;
}

static int match_name(struct dl_phdr_info *info, size_t size, void *data) {
    struct search *search = data;
    struct object object = object_from(info);
    find_tables(&object);
    u64 address = exported(&object, search->name);
    if (address && !search->count++) search->address = address;
    return 0;
}

// The first definition in the order of loading, and how many objects have one.
static struct search definitions_of(const char *name) {
    struct search search = {.name = name};
    dl_iterate_phdr(match_name, &search);
    return search;
}

// Changes a pointer in an object's data, which the loader may have made read-only. Call it only
// while the object is being loaded, when no other thread can be changing that page's protection.
static bool overwrite(const struct object *object, u64 *place, u64 value) {
    u64 address = (u64)place, page_bytes = getpagesize(), page = address & -page_bytes;
    bool is_writable = false, is_sealed = false;
    for (u32 i = 0; i < object->segment_count; i++) {
        const Elf64_Phdr *segment = &object->segments[i];
        u64 start = object->base + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_LOAD && address >= start && address < end)
            is_writable = (segment->p_flags & (PF_W | PF_X)) == PF_W;
        // The loader rounds both ends down.
        if (segment->p_type == PT_GNU_RELRO)
            is_sealed = page >= (start & -page_bytes) && page < (end & -page_bytes);
    }
    if (!is_writable || address % sizeof *place) return false;
    if (is_sealed && mprotect((void *)page, page_bytes, PROT_READ | PROT_WRITE)) return false;
    STORE(*place, value);
    if (is_sealed) mprotect((void *)page, page_bytes, PROT_READ);
    return true;
}
