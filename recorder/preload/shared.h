// The memory that the recorder shares with the library: a `struct shared`, and then the ring.
// ebpf/generate.py makes the Rust types from it.
#pragma once

#include "records.h"

// Where a wanted name is looked for.
enum {
    IN_IMPORTS = 1,           // among what any library imports or asks the loader for
    IN_ALLOCATOR_IMPORTS = 2, // among what PyTorch's allocator library imports
    IN_ALLOCATOR_SYMBOLS = 3, // in that library's symbol table
    IN_FILE_NAMES = 4,        // it is that library's name
};

// What a name is for, besides the PROBE_* of records.h.
enum {
    HOOK_LOOKUP = 64, // cuGetProcAddress
    HOOK_NATIVE_INIT = 65,
    HOOK_ADD_TRACKER = 66, // attachAllocatorTraceTracker, which is called and not hooked
    HOOK_VTABLE = 67,
};

struct wanted {
    u32 place, probe, detail, unused;
    u8 pattern[176]; // `*` stands for any text
};

struct known_python {
    u32 minor;
    // Where `_PyRuntime` states `threads_head` for debuggers, or 0.
    u32 threads_head_stated_at;
    struct interpreter layout;
};

enum { MAX_WANTED = 320, MAX_PYTHONS = 16, VARIABLES_BYTES = 2048 };
// All that the recorder knows of PyTorch, CUDA and CPython. It is written before the job starts.
struct plan {
    u64 token, pid_namespace, ring_bytes;
    u32 wants_tensors, wants_stacks, wanted_count, python_count;
    struct wanted wanted[MAX_WANTED];
    struct known_python pythons[MAX_PYTHONS];
    u8 variables[VARIABLES_BYTES]; // the names that may be sent, each ended by a NUL
};

// Every word is atomic. `head` has a cache line to itself, since each record moves it.
struct control {
    u64 closed, generation, totals_round, lost, strangers, padding[3];
    u64 head, more_padding[7];
};

struct shared {
    struct control control;
    struct plan plan;
};

// The ring is made of cells, and a record takes a run of them. A run's first word is its label: the
// state, the number of cells, and the writing thread. A free cell begins with its own position
// and FREE_PATTERN, so a writer that slept for a whole lap cannot mistake it for the one it saw.
enum { RING_OFFSET = 128 << 10, CELL_BYTES = 32 };
enum { CELL_CLAIMED = 2, CELL_READY = 3, CELL_STATE_MASK = 3 };
enum { LABEL_CELLS_SHIFT = 2, LABEL_CELLS_MASK = 0xffff, LABEL_THREAD_SHIFT = 32 };
enum { FREE_PATTERN_HIGH = 0x5a3c96e1, FREE_PATTERN_LOW = 1 };

// Records that only the library sends.
enum { RECORD_FACTS = 64, RECORD_EXITING = 65 };

enum {
    VIEW_NO_TORCH = 0,
    VIEW_COMPLETE = 1,
    VIEW_WITHOUT_POOLS = 2,
    VIEW_PROFILER = 3, // There are only the profiler's hooks.
    VIEW_NOTHING = 4,
};
enum {
    PYTHON_NONE = 0,
    PYTHON_WALKED = 1,
    PYTHON_UNWANTED = 2,
    PYTHON_UNKNOWN_VERSION = 3,
    PYTHON_FREE_THREADED = 4,
    PYTHON_TRACES_REFERENCES = 5,
    PYTHON_ODD_LAYOUT = 6,
};
enum { GAP_UNKNOWN_ALLOCATOR = 1, GAP_UNHOOKED_CALLS = 2 };

// Followed by `text_bytes` of facts: each a FACT_* byte and a string that ends in a NUL.
struct facts_record {
    struct process_record process;
    u32 view, python, gaps, text_bytes;
};
enum {
    FACT_COMMAND_WORD = 1,
    FACT_FIRST_VARIABLE = 2,
    FACT_VARIABLE = 3,
    FACT_PYTHON_VERSION = 4,
    FACT_ALLOCATOR_PATH = 5,
};
