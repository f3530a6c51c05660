// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// The maps, and how a probe finds its process and thread in them.
#pragma once

#include "kernel.h"

enum { MAX_CALL_DEPTH = 4, MAX_NAMESPACE_DEPTH = 8, WINDOW_BYTES = 2048, SPARE_BYTES = 256 };

struct open_call {
    u64 began, caller, sp;
    u64 arguments[5];
    u32 cookie, unused;
};

// A stack on its way to the ring. An incomplete one is sent again the next time.
struct walk {
    u64 next, hash, incomplete;
    struct frame frame;
};

// A thread that has hit a probe. Only that thread writes to it, apart from `runnable_since`.
struct thread {
    u32 pid, tid;
    u8 device, outer_device, is_autograd, is_unnamed, used_cuda;
    u8 is_vital; // whether the stack being sent is that of a vital record
    u32 depth, last_error_named;
    u64 context, outer_context; // 0 for a primary one
    u64 runnable_since, last_shortage, last_refusal;
    u64 emptying_sp, emptying_caller;
    u64 pointer, interpreter, python_thread, threads_made, backward_thread;
    u64 backward_code, backward_epoch, window_start, window_end;
    struct walk walk;
    struct open_call calls[MAX_CALL_DEPTH];
    // A copy of the process's memory from `window_start`, and then room for one structure.
    // A probe can be preempted, which rules out per-CPU scratch space.
    u8 copy[WINDOW_BYTES + 2 * SPARE_BYTES];
};

struct pair {
    u64 owner, address;
};

#define MAP(name, kind, entries, key_type, value_type) \
    struct {                                           \
        __uint(type, kind);                            \
        __uint(max_entries, entries);                  \
        __type(key, key_type);                         \
        __type(value, value_type);                     \
    } name SEC(".maps")

#define RING(name, bytes)           \
    struct {                        \
        __uint(type, MAP_RINGBUF);  \
        __uint(max_entries, bytes); \
    } name SEC(".maps")

RING(records, 16 << 20);
RING(wakeups, 256 << 10);
MAP(config, MAP_ARRAY, 1, u32, struct config);
MAP(counters, MAP_ARRAY, 1, u32, struct counters);
MAP(processes, MAP_HASH, 8192, u32, struct process);
MAP(pauses, MAP_HASH, 1024, u32, u64); // when each began, or PAUSE_ABANDONED
MAP(overflow, MAP_HASH, 2048, struct pair, struct overflow_entry);
MAP(interpreters, MAP_HASH, 2048, u32, struct interpreter);
MAP(totals_wanted, MAP_HASH, 2048, u32, u32);
MAP(threads, MAP_HASH, 2048, u32, struct thread); // by the kernel's own thread id
MAP(contexts, MAP_LRU_HASH, 4096, struct pair, u32); // the device, and CONTEXT_CREATED
MAP(waits, MAP_HASH, 4096, struct wait_key, struct wait);
// The recorder changes the generation to have all stacks and code objects sent again.
MAP(generations, MAP_ARRAY, 1, u32, u32);
// Both hold the generation. Neither is an LRU map: a code object that was silently evicted could be
// freed unnoticed, and its stacks would then be taken for those of its successor.
MAP(sent_stacks, MAP_HASH, 32768, u64, u32);
MAP(sent_codes, MAP_HASH, 16384, struct pair, u32);

static __always_inline void *only(void *array) {
    u32 zero = 0;
    return bpf_map_lookup_elem(array, &zero);
}

#define COUNT(cause)                                    \
    do {                                                \
        struct counters *all = only(&counters);         \
        if (all) __sync_fetch_and_add(&all->cause, 1);  \
    } while (0)

static __always_inline u64 read_word(u64 address) {
    u64 word; // A failed read gives zero.
    bpf_probe_read_user(&word, sizeof word, (void *)address);
    return word;
}

static __always_inline u32 read_int(u64 address) {
    u32 word;
    bpf_probe_read_user(&word, sizeof word, (void *)address);
    return word;
}

// A `struct pid`'s number in the recorder's namespace, or 0 if it is not visible there.
// Global functions are verified once however often they are called, and take only scalars.
__noinline u32 visible_number(u64 address) {
    struct pid *pid = (struct pid *)address;
    struct config *settings = only(&config);
    if (!settings) return 0;
    u32 level = BPF_CORE_READ(pid, level);
    struct upid *numbers = __builtin_preserve_access_index(&pid->numbers[0]);
    for (u32 i = 0; i < MAX_NAMESPACE_DEPTH && i <= level; i++) {
        struct upid number;
        bpf_probe_read_kernel(&number, sizeof number, numbers + i);
        struct pid_namespace *space = number.ns;
        if (BPF_CORE_READ(space, ns.inum) == settings->pid_namespace) return number.nr;
    }
    return 0;
}

static __always_inline struct task_struct *current_task(void) {
    return (struct task_struct *)bpf_get_current_task();
}

static __always_inline u32 pid_of(struct task_struct *task) {
    return visible_number((u64)BPF_CORE_READ(task, group_leader, thread_pid));
}

// A zeroed thread to copy from, since one is too large for the stack.
MAP(blank_threads, MAP_ARRAY, 1, u32, struct thread);

__noinline int add_thread(u32 key) {
    struct task_struct *task = current_task();
    u32 pid = pid_of(task);
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (!process) return 0;
    struct thread *blank = only(&blank_threads);
    if (!blank) return 0;
    bpf_map_update_elem(&threads, &key, blank, UPDATE_NEW);
    struct thread *thread = bpf_map_lookup_elem(&threads, &key);
    if (!thread) {
        COUNT(threads);
        return 0;
    }
    thread->pid = pid;
    thread->tid = visible_number((u64)BPF_CORE_READ(task, thread_pid));
    thread->pointer = THREAD_POINTER(task);
    // A thread begins on device 0, but an old one may have moved.
    thread->device = thread->outer_device = process->flags & PROCESS_LATE ? NO_DEVICE : 0;
    u64 name[2] = {}, inherited[2] = {};
    bpf_get_current_comm(name, sizeof name);
    BPF_CORE_READ_STR_INTO((char(*)[16])inherited, task, group_leader, comm);
    thread->is_autograd = name[0] == 0x676f7475615f7470; // "pt_autog"
    // Older releases do not name the autograd threads.
    thread->is_unnamed = name[0] == inherited[0];
    return 0;
}

static __always_inline struct thread *find_thread(void) {
    u32 key = bpf_get_current_pid_tgid();
    return bpf_map_lookup_elem(&threads, &key);
}
