// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// What the probes and the recorder exchange. generate.py makes the Rust types from it.
// Times are CLOCK_MONOTONIC nanoseconds, and pids are those of the recorder's namespace.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;

enum {
    RECORD_ALLOCATOR = 1,
    RECORD_CALL = 2,
    RECORD_STACK = 3,
    RECORD_CODE = 4,
    RECORD_BYTES = 5,
    RECORD_START = 6,
    RECORD_EXIT = 7,
    RECORD_MAPPING = 8,
};

// What a uprobe is for. Its cookie is `pid << 32 | detail << 8 | probe`.
enum {
    PROBE_TRACE = 1,       // record_trace. Detail: where the pool id is, 0 for nowhere.
    PROBE_DEFERRED = 2,    // insert_events
    PROBE_EMPTY_CACHE = 3,
    PROBE_FRACTION = 4,    // Detail: FRACTION_* and, in the low 16 bits, the value's offset.
    PROBE_SETTINGS = 5,    // Detail: SETTINGS_*.
    PROBE_POOL_HOLD = 6,
    PROBE_POOL_RELEASE = 7,
    PROBE_USAGE = 8,       // reportMemoryUsageToProfiler. Detail: 1 to report every hit.
    PROBE_USAGE_OOM = 9,
    PROBE_ASYNC_BACKEND = 10,
    PROBE_CALL = 11,       // Detail: CALL_* and, in the low 8 bits, the recorder's number for it.
    PROBE_SET_DEVICE = 12,
    PROBE_SET_CONTEXT = 13,
    PROBE_POP_CONTEXT = 14,
    PROBE_ERROR_TEXT = 15, // Detail: the recorder's number for the call.
    PROBE_CODE_FREED = 16,
};

enum { POOL_AT_CALL = 1, POOL_AT_ENTRY = 2 };
enum { FRACTION_AT_SP = 1 << 16, FRACTION_AT_FP = 1 << 17 };
enum { SETTINGS_CHARS = 0, SETTINGS_STRING = 1, SETTINGS_OPTIONAL = 2 };
enum { CALL_OUT_0 = 1 << 8, CALL_OUT_1 = 1 << 9, CALL_LOCATION = 1 << 10 };
enum {
    CALL_IF_REFUSED = 1 << 11,   // It is recorded only if it ran out of memory.
    CALL_ENDS_CONTEXT = 1 << 12,
    CALL_NEW_CONTEXT = 1 << 13,  // Which argument is its device follows, from CALL_DEVICE_SHIFT.
    CONTEXT_CREATED = 1 << 14,   // The new context is not the primary one, and becomes current.
    CALL_DEVICE_SHIFT = 16,
};
enum { FLAG_NESTED = 1, FLAG_IN_EMPTY_CACHE = 2, FLAG_IN_GC = 4, FLAG_OOM_KILL = 8 };
enum { ACTION_ALLOC = 0, ACTION_FREE_REQUESTED = 1, ACTION_FREE_COMPLETED = 2, ACTION_OOM = 8 };

// CUDA's error, c10::DeviceType::CUDA, and the size of libstdc++'s string.
enum { OUT_OF_MEMORY = 2, DEVICE_TYPE_CUDA = 1, STRING_BYTES = 32 };
// A library words a failure at once. This leaves time for its cleaning up and a wait for a CPU.
enum { SAME_FAILURE_NS = 1000 * 1000 * 1000 };

enum { MAX_FRAMES = 256 };
// Offsets that recorder/python/layout.c asserts for every version.
enum { OBJECT_TYPE = 8, OBJECT_LENGTH = 16, BYTES_DATA = 32, UNICODE_STATE = 32, TYPE_DEALLOC = 48 };
enum { OWNED_BY_THREAD = 0, FIRST_SHIM_OWNER = 3 };
enum { UNICODE_COMPACT = 1 << 5, UNICODE_ASCII = 1 << 6 };

// Every record in the `records` ring begins with this.
struct header {
    u8 kind;
    u8 probe;
    u8 flags;
    u8 device; // NO_DEVICE if unknown
    u32 lost;  // counters.events at this point, which places a gap exactly
    u32 pid;
    u32 tid;
    u64 time;
};
enum { NO_DEVICE = 255 };

// Ids of stacks that were sent before, or 0.
struct stacks {
    u64 own;
    u64 backward; // of the thread that waits in backward()
};

struct allocator_record {
    struct header header;
    u32 action;
    u32 unused;
    u64 address, size, stream;
    u64 pool[2];
    struct stacks stacks;
};

struct call_record {
    struct header header;
    u32 detail;
    s32 result;
    u64 began, caller;
    u64 arguments[4];
    u64 context; // the thread's, if it is not a primary one
    u64 outputs[2];
    struct stacks stacks;
};

enum { CODE_NONE = 0, CODE_UNREADABLE = 1 };
struct frame {
    u64 code, instruction;
};

// Followed by `depth` frames, innermost first.
struct stack_record {
    struct header header;
    u64 id, depth;
};

// Where some bytes lie in the process, in case they could not be copied.
struct span {
    u64 address;
    u32 length;
    u16 width; // bytes in a character
    u16 copied;
};

enum { NAME_BYTES = 256, FILE_BYTES = 768 };
// Followed by the line table.
struct code_record {
    struct header header;
    u64 address;
    s32 first_line, first_traceable;
    struct span name, file, table;
    u8 name_bytes[NAME_BYTES], file_bytes[FILE_BYTES];
};

// A settings string, or the start of one of PyTorch's Block structures.
struct bytes_record {
    struct header header;
    u8 bytes[1024];
};

// A start, an exec or an exit.
struct process_record {
    struct header header;
    u64 identity;
    u32 parent, status;
    u8 name[16];
};

struct mapping_record {
    struct header header;
    u64 address, length;
    u8 name[96];
};

// The `wakeups` ring carries what cannot wait for the next drain.
enum { WAKE_LIBRARY = 1, WAKE_RESUME = 2, WAKE_EXIT = 3, WAKE_SHORTAGE = 4, WAKE_TOTALS_DONE = 5 };
struct wakeup {
    u32 reason, pid, paused;
};
enum { PAUSE_ABANDONED = 0 };

// A vital record that found the ring full.
struct overflow_entry {
    struct header header;
    u8 rest[96];
};

struct config {
    u32 pid_namespace;
    u32 recorder, watchdog;
    u32 session; // the recorder's, or 0 if it began outside the PID namespace
    u32 ordinary_bytes; // how much of the ring the records that are not vital may fill
    u32 follow_recorder; // whether the recorder's own children are the job
    u32 whole_node;
    u32 may_pause;
    u32 pausable_user; // ANY_USER or a uid
};
enum { ANY_USER = 0x7fffffff };

// What was dropped, by cause.
struct counters {
    u64 events;    // the ring was full
    u64 threads;   // hits by a thread that the table had no room for
    u64 processes; // processes that the table had no room for
    u64 wakeups;
    u64 overflows; // vital records that were put in `overflow`, and so not dropped
};

enum { PROCESS_HAS_LIBRARIES = 1, PROCESS_USED_CUDA = 2, PROCESS_NEWBORN = 4, PROCESS_LATE = 8 };
struct process {
    u64 identity; // when it began or last called exec
    u32 flags;
    u32 host_pid;
};

enum { ABSENT = 0xffff };
// One process's CPython: its addresses, and offsets as recorder/python/layouts.tsv names them.
struct interpreter {
    u64 id;
    u64 epoch; // changes when a code object that is in some stack is freed
    u64 main_interpreter, code_type, instruction_mask;
    u16 threads_head, threads_made, gc_collecting;
    u16 thread_next, thread_id, thread_frame, cframe_frame;
    u16 frame_previous, frame_code, frame_instruction, frame_owner, frame_bytes;
    u16 code_name, code_file, code_table, code_first_line, code_first_traceable;
    u16 ascii_data, compact_data, frame_owner_mask, code_qualified_name, unused[3];
};

struct wait_key {
    u32 pid, tid, rival, in_call;
};

struct wait {
    u64 nanoseconds, count;
    u32 rival_parent, unused;
    u8 rival_name[16];
};
