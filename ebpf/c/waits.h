// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// How long the threads that use CUDA wait for a CPU, and who has it meanwhile.
#pragma once

#include "state.h"

// A CPU's last switch, and the longest of its recent turns. The task may since have been freed,
// which its id then shows.
struct turns {
    u64 switched, ended, length, task;
    u32 id, unused;
};

// The scheduler shares a busy CPU far oftener than this. A longer turn spans a time when these
// hooks were off, and would stand as the longest for as long again.
enum { LONGEST_TURN_NS = 1000 * 1000 * 1000 };

MAP(turns, MAP_PERCPU_ARRAY, 1, u32, struct turns);

SEC("tp_btf/sched_wakeup")
int on_wakeup(u64 *arguments) {
    struct task_struct *task = (void *)arguments[0];
    u32 key = task->pid;
    struct thread *thread = bpf_map_lookup_elem(&threads, &key);
    if (thread && !thread->runnable_since) thread->runnable_since = bpf_ktime_get_ns();
    return 0;
}

// The whole wait goes to one rival.
static __always_inline void add_wait(struct thread *thread, struct task_struct *rival, u64 now) {
    // Another CPU may have read the clock a moment after this one.
    u64 waited = now > thread->runnable_since ? now - thread->runnable_since : 0;
    thread->runnable_since = 0;
    struct wait_key key = {thread->pid, thread->tid, pid_of(rival), thread->depth > 0};
    struct wait *wait = bpf_map_lookup_elem(&waits, &key);
    if (wait) {
        wait->nanoseconds += waited;
        wait->count++;
        return;
    }
    struct wait first = {waited, 1, pid_of(BPF_CORE_READ(rival, real_parent))};
    BPF_CORE_READ_INTO(&first.rival_name, rival, group_leader, comm);
    bpf_map_update_elem(&waits, &key, &first, UPDATE_NEW);
}

SEC("tp_btf/sched_switch")
int on_switch(u64 *arguments) {
    struct task_struct *previous = (void *)arguments[1], *next = (void *)arguments[2];
    int preempted = (u8)arguments[0];
    struct turns *cpu = only(&turns);
    if (!cpu) return 0;
    u64 now = bpf_ktime_get_ns(), length = now - cpu->switched;
    if (length > LONGEST_TURN_NS) length = LONGEST_TURN_NS;
    u32 key = previous->pid;
    struct thread *thread = bpf_map_lookup_elem(&threads, &key);
    if (thread) thread->runnable_since = preempted || !previous->__state ? now : 0;

    // A task that wakes for an instant often ends a wait, and must not displace the one that caused it.
    cpu->switched = now;
    if (length >= cpu->length || now - cpu->ended > cpu->length)
        *cpu = (struct turns){now, now, thread || !key ? 0 : length, (u64)previous, key};

    key = next->pid;
    thread = bpf_map_lookup_elem(&threads, &key);
    if (!thread || !thread->runnable_since || !thread->used_cuda) return 0;
    struct task_struct *longest = (struct task_struct *)cpu->task;
    int was_meanwhile =
        cpu->ended > thread->runnable_since && BPF_CORE_READ(longest, pid) == cpu->id;
    add_wait(thread, was_meanwhile ? longest : previous, now);
    return 0;
}
