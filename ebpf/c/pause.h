// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// Holds a process still while the recorder attaches to a library that it has just loaded.
//
// A pause is an entry in `pauses`. The recorder removes it and resumes the process. If that takes
// too long, the watchdog marks it PAUSE_ABANDONED and resumes the process itself.
#pragma once

#include "output.h"

#define LETTERS(a, b, c, d, e, f) \
    ((u64)(a) | (u64)(b) << 8 | (u64)(c) << 16 | (u64)(d) << 24 | (u64)(e) << 32 | (u64)(f) << 40)
#define FIRST_SIX(word) ((word) & 0xffffffffffff)

// By its program's name, since a script's process is named after the script.
static __always_inline int is_shell(struct task_struct *task) {
    u64 name = 0;
    const void *text = BPF_CORE_READ(task, mm, exe_file, f_path.dentry, d_name.name);
    bpf_probe_read_kernel_str(&name, sizeof name, text);
    if (name == LETTERS('n', 'u', 0, 0, 0, 0)) return 1;
    if (FIRST_SIX(name) == LETTERS('b', 'u', 's', 'y', 'b', 'o')) return 1;
    for (; name; name >>= 8)
        if ((u16)name == LETTERS('s', 'h', 0, 0, 0, 0)) return 1;
    return 0;
}

// Shells with job control, and a few wrappers, react when their child stops.
static __always_inline int parent_would_notice(struct task_struct *task) {
    struct task_struct *parent = BPF_CORE_READ(task, real_parent);
    u64 name[2] = {};
    BPF_CORE_READ_STR_INTO((char(*)[16])name, parent, comm);
    if (name[0] == LETTERS('s', 'u', 0, 0, 0, 0) || name[0] == LETTERS('s', 'u', 'd', 'o', 0, 0) ||
        name[0] == LETTERS('z', 's', 'h', 0, 0, 0) || name[0] == LETTERS('f', 'i', 's', 'h', 0, 0) ||
        name[0] == LETTERS('s', 'c', 'r', 'i', 'p', 't') ||
        FIRST_SIX(name[0]) == LETTERS('r', 'u', 'n', 'u', 's', 'e') ||
        FIRST_SIX(name[0]) == LETTERS('n', 's', 'e', 'n', 't', 'e'))
        return 1;
    // A shell puts a child in another group only when it has job control.
    return !BPF_CORE_READ(task, signal, leader) &&
           BPF_CORE_READ(task, signal, pids[PIDTYPE_PGID]) !=
               BPF_CORE_READ(parent, signal, pids[PIDTYPE_PGID]) &&
           is_shell(parent);
}

// A group gets SIGHUP if it is orphaned while a member is stopped. A session's first group is an
// orphan from the start. In the recorder's session none becomes one, since the recorder adopts
// whoever loses a parent.
static __always_inline int could_be_hung_up(struct task_struct *task, struct config *settings) {
    struct pid *session = BPF_CORE_READ(task, signal, pids[PIDTYPE_SID]);
    return session != BPF_CORE_READ(task, signal, pids[PIDTYPE_PGID]) &&
           visible_number((u64)session) != settings->session;
}

__noinline int can_pause(u32 pid) {
    struct task_struct *task = current_task();
    struct config *settings = only(&config);
    if (!settings || !settings->may_pause || BPF_CORE_READ(task, ptrace)) return 0;
    u32 user = bpf_get_current_uid_gid();
    if (settings->pausable_user != ANY_USER && settings->pausable_user != user) return 0;
    // The recorder has not even caught up with the last one.
    u64 *began = bpf_map_lookup_elem(&pauses, &pid);
    if (began && *began == PAUSE_ABANDONED) return 0;
    if (pid_of(BPF_CORE_READ(task, real_parent)) == settings->recorder) return 1;
    return !could_be_hung_up(task, settings) && !parent_would_notice(task);
}

static __always_inline int is_paused(u32 pid) {
    u64 *began = bpf_map_lookup_elem(&pauses, &pid);
    return began && *began != PAUSE_ABANDONED;
}

// Has the recorder look at the running process's libraries, and pauses it meanwhile if it may.
static __always_inline void ask_for_probes(u32 pid) {
    int pauses_it = can_pause(pid);
    // Only with the wakeup reserved is it certain that the recorder will hear of the pause.
    struct wakeup *wakeup = begin_wakeup(WAKE_LIBRARY, pid);
    if (!wakeup) return;
    u64 now = bpf_ktime_get_ns();
    if (pauses_it && bpf_map_update_elem(&pauses, &pid, &now, UPDATE_ANY) == 0) {
        // This fails while another recorder's stop is on its way, which does as well.
        bpf_send_signal_thread(SIGSTOP);
        wakeup->paused = 1;
    }
    bpf_ringbuf_submit(wakeup, RING_FORCE_WAKEUP);
}

// Stops a process again that someone else resumed, such as a second recorder. The loader always
// makes a few more calls before any of a library's code runs.
static __always_inline void keep_paused(void) {
    struct config *settings = only(&config);
    if (!settings || !settings->may_pause) return;
    u32 pid = pid_of(current_task());
    if (!is_paused(pid)) return;
    bpf_send_signal_thread(SIGSTOP);
    // The pause ended just now, and its SIGCONT may have come before this stop.
    if (!is_paused(pid)) wake(WAKE_RESUME, pid);
}
