// The process describes itself, so that its records make sense however late they are read.
#pragma once

#include "ring.h"

enum { FACTS_BYTES = 64 << 10, COMMAND_BYTES = 32 << 10, FIRST_VARIABLES_BYTES = 4096 };
enum { MAX_LIBRARIES = 4096 };

static char python_version[32], allocator_path[PATH_MAX];

struct text {
    char *bytes;
    u64 length, room;
};

static char first_variable_bytes[FIRST_VARIABLES_BYTES];
static struct text first_variables = {first_variable_bytes, 0, FIRST_VARIABLES_BYTES};

// A fact that does not fit is left out whole.
static void add_fact(struct text *text, u8 kind, const char *start, const char *value) {
    u64 start_bytes = strlen(start), value_bytes = value ? 1 + strlen(value) : 0;
    if (text->length + start_bytes + value_bytes + 2 > text->room) return;
    char *next = text->bytes + text->length;
    *next++ = kind;
    next = mempcpy(next, start, start_bytes);
    if (value) {
        *next = '=';
        next = mempcpy(next + 1, value, value_bytes - 1);
    }
    *next++ = 0;
    text->length = next - text->bytes;
}

static void add_variables(struct text *text, u8 kind) {
    for (const char *name = (char *)shared->plan.variables; *name; name += strlen(name) + 1) {
        const char *value = getenv(name);
        if (value) add_fact(text, kind, name, value);
    }
}

// Bare system calls, since libc's are points of cancellation and other preloaded libraries wrap
// them.
static int open_to_read(const char *path) {
    return syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
}

static void add_command(struct text *text, char *words) {
    int file = open_to_read("/proc/self/cmdline");
    if (file < 0) return;
    long length = syscall(SYS_read, file, words, COMMAND_BYTES - 1);
    syscall(SYS_close, file);
    for (char *word = words; word < words + length; word += strlen(word) + 1)
        add_fact(text, FACT_COMMAND_WORD, word, 0);
}

static struct process_record process_record(u8 kind) {
    struct process_record record = {header_for(kind, 0), process.identity, getppid(), 0, {0}};
    memcpy(record.name, process.first_name, sizeof record.name);
    return record;
}

static RARE bool send_facts(void) {
    KEEP_ERRNO;
    // Mapped, since the job's thread may have a small stack and malloc may be the job's own.
    u64 known = LOAD(process.facts_known), size = FACTS_BYTES + COMMAND_BYTES;
    char *scratch = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (scratch == MAP_FAILED) return false;
    struct text text = {scratch, first_variables.length, FACTS_BYTES};
    memcpy(scratch, first_variables.bytes, first_variables.length);
    add_variables(&text, FACT_VARIABLE);
    add_fact(&text, FACT_PYTHON_VERSION, python_version, 0);
    add_fact(&text, FACT_ALLOCATOR_PATH, allocator_path, 0);
    add_command(&text, scratch + FACTS_BYTES);
    struct facts_record record = {process_record(RECORD_FACTS), process.view, process.python,
                                  process.gaps, text.length};
    bool sent = send_parts(&record, sizeof record, scratch, text.length);
    munmap(scratch, size);
    if (sent) STORE(process.facts_sent, known);
    return sent;
}

// Whether to make a record now. If the ring is full it is counted as lost, before any work is done.
static OFTEN bool may_send(bool is_vital) {
    if (!is_recording()) return false;
    thread.is_vital = is_vital;
    bool is_described = LOAD(process.facts_sent) == LOAD(process.facts_known);
    if (!ring_is_full() && (is_described || send_facts())) return true;
    ADD(shared->control.lost, 1);
    return false;
}

// By its first event a script has set its variables, so they are read again.
static bool may_send_event(bool is_vital) {
    if (!LOAD(process.has_events)) {
        ADD(process.facts_known, 1);
        STORE(process.has_events, true);
    }
    return may_send(is_vital);
}

// The loaded libraries. Each is named to the recorder before its first CUDA call.
static struct library {
    u64 start, end;
    u64 named_in; // the identity of the process that has named it
    u8 name[sizeof((struct mapping_record *)0)->name];
} libraries[MAX_LIBRARIES];
static u64 library_count;

static void remember_library(u64 start, u64 end, const char *name) {
    struct library *library = &libraries[ADD(library_count, 1) % MAX_LIBRARIES];
    *library = (struct library){.start = start};
    memcpy(library->name, name, strnlen(name, sizeof library->name - 1));
    STORE(library->end, end);
}

static void name_library_at(u64 address) {
    // Newest first, since a library may lie where an unloaded one did.
    u64 count = LOAD(library_count);
    for (u64 back = 1; back <= count && back <= MAX_LIBRARIES; back++) {
        struct library *library = &libraries[(count - back) % MAX_LIBRARIES];
        if (address >= LOAD(library->end) || address < library->start) continue;
        if (LOAD(library->named_in) == process.identity) return;
        struct mapping_record record = {
            header_for(RECORD_MAPPING, 0), library->start, library->end - library->start, {0}};
        memcpy(record.name, library->name, sizeof record.name);
        if (send(&record, sizeof record)) STORE(library->named_in, process.identity);
        return;
    }
}
