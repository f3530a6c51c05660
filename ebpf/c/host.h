// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// Processes, and the libraries that they load.
#pragma once

#include "state.h"

#define LETTERS(a, b, c, d, e, f) \
    ((u64)(a) | (u64)(b) << 8 | (u64)(c) << 16 | (u64)(d) << 24 | (u64)(e) << 32 | (u64)(f) << 40)
#define FIRST_SIX(word) ((word) & 0xffffffffffff)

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
    return !BPF_CORE_READ(task, signal, leader) &&
           BPF_CORE_READ(task, signal, pids[PIDTYPE_PGID]) !=
               BPF_CORE_READ(parent, signal, pids[PIDTYPE_PGID]);
}

// A process is only paused if the kernel would resume it should the recorder die.
__noinline int can_pause(u32 pid) {
    struct task_struct *task = current_task();
    struct config *settings = only(&config);
    if (!settings || !settings->may_pause || BPF_CORE_READ(task, ptrace)) return 0;
    u32 user = bpf_get_current_uid_gid();
    if (settings->pausable_user != ANY_USER && settings->pausable_user != user) return 0;
    if (pid_of(BPF_CORE_READ(task, real_parent)) == settings->recorder) return 1;
    u32 group = visible_number((u64)BPF_CORE_READ(task, signal, pids[PIDTYPE_PGID]));
    if (group && group == settings->pausable_group) return !parent_would_notice(task);
    // A group that loses its launcher while a member is stopped gets SIGHUP, unless it leads a session.
    struct signal_struct *signal = BPF_CORE_READ(task, signal);
    return BPF_CORE_READ(signal, pids[PIDTYPE_PGID]) == BPF_CORE_READ(signal, pids[PIDTYPE_SID]) &&
           bpf_map_lookup_elem(&pausable, &pid) && !parent_would_notice(task);
}

static __always_inline void send_process(u8 kind, struct task_struct *task, u32 pid, u64 identity,
                                         u32 status, u8 flags) {
    struct process_record *record = begin_record(sizeof *record, kind, pid, pid);
    if (!record) return;
    record->header.flags = flags;
    record->identity = identity;
    record->status = status;
    record->parent = pid_of(BPF_CORE_READ(task, real_parent));
    BPF_CORE_READ_INTO(&record->name, task, group_leader, comm);
    send(record);
}

static __always_inline int follow(struct task_struct *task, u32 pid, u32 flags) {
    struct process process = {bpf_ktime_get_ns(), flags, BPF_CORE_READ(task, tgid)};
    if (bpf_map_update_elem(&processes, &pid, &process, UPDATE_ANY)) {
        COUNT(processes);
        return 0;
    }
    send_process(RECORD_START, task, pid, process.identity, 0, 0);
    return 1;
}

static __always_inline void library_mapped(struct pt_regs *regs, u64 address) {
    struct task_struct *task = current_task();
    struct config *settings = only(&config);
    u32 pid = pid_of(task);
    if (!settings || !pid || pid == settings->recorder) return;
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (!process && !settings->whole_node) return;

    struct file *file, **files = BPF_CORE_READ(task, files, fdt, fd);
    bpf_probe_read_kernel(&file, sizeof file, files + (u32)MMAP_FD(regs));
    const void *name = BPF_CORE_READ(file, f_path.dentry, d_name.name);
    u64 start = 0;
    bpf_probe_read_kernel_str(&start, sizeof start, name);
    int is_gpu = FIRST_SIX(start) == LETTERS('l', 'i', 'b', 'c', 'u', 'd') ||
                 FIRST_SIX(start) == LETTERS('l', 'i', 'b', 'c', '1', '0');
    int is_python = FIRST_SIX(start) == LETTERS('l', 'i', 'b', 'p', 'y', 't');
    is_gpu = is_gpu && (u8)(start >> 48) != 'n'; // cuDNN
    if (!process && is_gpu && follow(task, pid, 0)) process = bpf_map_lookup_elem(&processes, &pid);
    if (!process) return;

    // Names the caller of a CUDA call even if the process is gone when the call is drained.
    struct mapping_record *record = bpf_ringbuf_reserve(&records, sizeof *record, 0);
    if (record) {
        record->header = header_for(RECORD_MAPPING, pid, pid);
        record->address = address;
        record->length = MMAP_LENGTH(regs);
        bpf_probe_read_kernel_str(record->name, sizeof record->name, name);
        send(record);
    }
    if (is_gpu) process->flags |= PROCESS_HAS_LIBRARIES;
    if (is_gpu || (is_python && process->flags & PROCESS_HAS_LIBRARIES))
        wake(WAKE_LIBRARY, pid, can_pause(pid));
}

// A forked child has its parent's libraries and not its probes.
static __always_inline void child_running(void) {
    struct task_struct *task = current_task();
    u32 pid = pid_of(task);
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (!process || !(process->flags & PROCESS_NEWBORN)) return;
    process->flags &= ~PROCESS_NEWBORN;
    if (!BPF_CORE_READ(task, vfork_done)) wake(WAKE_LIBRARY, pid, can_pause(pid));
}

// The one hook that runs in a process's own context at both moments, on every kernel: kprobes and
// fentry are often not built in.
SEC("tp_btf/sys_exit")
int on_syscall(u64 *arguments) {
    struct pt_regs *regs = (struct pt_regs *)arguments[0];
    u64 result = arguments[1];
    s32 number = SYSCALL_NUMBER(regs);
    if (number == SYS_MMAP) {
        if (MMAP_PROT(regs) & PROT_EXEC && (s32)MMAP_FD(regs) >= 0 && result < (u64)-MAX_ERRNO)
            library_mapped(regs, result);
    } else if (result == 0 && (number == SYS_CLONE || number == SYS_CLONE3 || number == SYS_FORK)) {
        child_running();
    }
    return 0;
}

SEC("tp_btf/sched_process_fork")
int on_fork(u64 *arguments) {
    struct task_struct *parent = (void *)arguments[0], *child = (void *)arguments[1];
    struct config *settings = only(&config);
    if (!settings || child->pid != child->tgid) return 0;
    u32 parent_pid = pid_of(parent), flags = 0;
    struct process *known = bpf_map_lookup_elem(&processes, &parent_pid);
    if (known)
        flags = known->flags & (PROCESS_HAS_LIBRARIES | PROCESS_USED_CUDA);
    else if (parent_pid != settings->recorder || !settings->follow_recorder)
        return 0;
    follow(child, pid_of(child), flags == PROCESS_HAS_LIBRARIES ? flags | PROCESS_NEWBORN : flags);
    return 0;
}

SEC("tp_btf/sched_process_exec")
int on_exec(u64 *arguments) {
    struct task_struct *task = current_task();
    u32 pid = pid_of(task), thread = bpf_get_current_pid_tgid();
    if (!bpf_map_lookup_elem(&processes, &pid)) return 0;
    bpf_map_delete_elem(&threads, &thread);
    bpf_map_delete_elem(&interpreters, &pid);
    follow(task, pid, 0);
    wake(WAKE_EXEC, pid, 0);
    return 0;
}

SEC("tp_btf/sched_process_exit")
int on_exit(u64 *arguments) {
    struct task_struct *task = current_task();
    struct signal_struct *signal = BPF_CORE_READ(task, signal);
    struct config *settings = only(&config);
    u32 thread = bpf_get_current_pid_tgid();
    bpf_map_delete_elem(&threads, &thread);
    if (!settings || BPF_CORE_READ(signal, live.counter)) return 0;
    u32 pid = pid_of(task);
    // The recorder's files close after this, and that resumes whatever is paused.
    if (pid == settings->recorder) settings->may_pause = 0;

    u8 flags = BPF_CORE_READ(signal, oom_mm) ? FLAG_OOM_KILL : 0;
    if (flags && settings->whole_node && pid && !bpf_map_lookup_elem(&processes, &pid))
        follow(task, pid, 0);
    // Of two threads that both see the process end, only one deletes it.
    if (bpf_map_delete_elem(&processes, &pid)) return 0;
    bpf_map_delete_elem(&interpreters, &pid);
    bpf_map_delete_elem(&totals_wanted, &pid);
    bpf_map_delete_elem(&pausable, &pid);
    u32 status = BPF_CORE_READ(signal, flags) & SIGNAL_GROUP_EXIT
                     ? BPF_CORE_READ(signal, group_exit_code)
                     : BPF_CORE_READ(task, exit_code);
    send_process(RECORD_EXIT, task, pid, 0, status, flags);
    wake(WAKE_EXIT, pid, 0);
    return 0;
}
