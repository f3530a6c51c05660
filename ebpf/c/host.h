// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// Processes, and the libraries that they load.
#pragma once

#include "pause.h"

static __always_inline void send_process(u8 kind, struct task_struct *task, u32 pid, u64 identity,
                                         u32 status, u8 flags) {
    union small_record record = {.entry = {header_for(kind, pid, pid)}};
    record.header.flags = flags;
    record.process.identity = identity;
    record.process.status = status;
    record.process.parent = pid_of(BPF_CORE_READ(task, real_parent));
    BPF_CORE_READ_INTO(&record.process.name, task, group_leader, comm);
    send_copy(&record, sizeof record.process, 1);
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

static __always_inline const void *mapped_name(struct task_struct *task, struct pt_regs *regs) {
    struct file *file, **files = BPF_CORE_READ(task, files, fdt, fd);
    bpf_probe_read_kernel(&file, sizeof file, files + (u32)MMAP_FD(regs));
    return BPF_CORE_READ(file, f_path.dentry, d_name.name);
}

static __always_inline u64 first_letters(const void *name) {
    u64 start = 0;
    bpf_probe_read_kernel_str(&start, sizeof start, name);
    return start;
}

static __always_inline int names_gpu_library(u64 start) {
    return FIRST_SIX(start) == LETTERS('l', 'i', 'b', 'c', '1', '0') ||
           (FIRST_SIX(start) == LETTERS('l', 'i', 'b', 'c', 'u', 'd') &&
            (u8)(start >> 48) != 'n'); // cuDNN
}

static __always_inline void library_mapped(struct pt_regs *regs, u64 address) {
    struct task_struct *task = current_task();
    struct config *settings = only(&config);
    u32 pid = pid_of(task);
    if (!settings || !pid || pid == settings->recorder) return;
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (!process && !settings->whole_node) return;

    const void *name = mapped_name(task, regs);
    u64 start = first_letters(name);
    int is_gpu = names_gpu_library(start);
    int is_python = FIRST_SIX(start) == LETTERS('l', 'i', 'b', 'p', 'y', 't');
    if (!process && is_gpu && follow(task, pid, 0)) process = bpf_map_lookup_elem(&processes, &pid);
    if (!process) return;

    // Names the caller of a CUDA call even if the process is gone when the call is drained.
    struct mapping_record *record = reserve(sizeof *record, 0);
    if (record) {
        record->header = header_for(RECORD_MAPPING, pid, pid);
        record->address = address;
        record->length = MMAP_LENGTH(regs);
        bpf_probe_read_kernel_str(record->name, sizeof record->name, name);
        send(record);
    }
    if (is_gpu) process->flags |= PROCESS_HAS_LIBRARIES;
    if (is_gpu || (is_python && process->flags & PROCESS_HAS_LIBRARIES)) ask_for_probes(pid);
}

// A forked child has its parent's libraries and not its probes.
static __always_inline void child_running(void) {
    struct task_struct *task = current_task();
    u32 pid = pid_of(task);
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (!process || !(process->flags & PROCESS_NEWBORN)) return;
    process->flags &= ~PROCESS_NEWBORN;
    if (!BPF_CORE_READ(task, vfork_done)) ask_for_probes(pid);
}

// The one hook that runs in a process's own context at both moments, on every kernel: kprobes and
// fentry are often not built in.
SEC("tp_btf/sys_exit")
int on_syscall(u64 *arguments) {
    struct pt_regs *regs = (struct pt_regs *)arguments[0];
    u64 result = arguments[1];
    s32 number = SYSCALL_NUMBER(regs);
    if (number == SYS_MMAP && (s32)MMAP_FD(regs) >= 0) {
        if (MMAP_PROT(regs) & PROT_EXEC && result < (u64)-MAX_ERRNO)
            library_mapped(regs, result);
        else
            keep_paused();
    } else if (number == SYS_MPROTECT || number == SYS_SET_ROBUST_LIST) {
        keep_paused();
    } else if (result == 0 && (number == SYS_CLONE || number == SYS_CLONE3 || number == SYS_FORK)) {
        child_running();
    }
    return 0;
}

// While a node has no GPU process, this stands in for the hook on every system call. It runs when
// mmap looks for an address, so just before a library is there.
SEC("tp_btf/vm_unmapped_area")
int on_mapping(u64 *arguments) {
    struct task_struct *task = bpf_get_current_task_btf();
    struct pt_regs *regs = (struct pt_regs *)bpf_task_pt_regs(task);
    if ((s32)SYSCALL_NUMBER(regs) != SYS_MMAP || (s32)MMAP_FD(regs) < 0) return 0;
    if (!names_gpu_library(first_letters(mapped_name(task, regs)))) return 0;
    struct config *settings = only(&config);
    u32 pid = pid_of(task);
    if (!settings || !pid || pid == settings->recorder) return 0;
    if (!bpf_map_lookup_elem(&processes, &pid) && follow(task, pid, PROCESS_HAS_LIBRARIES))
        wake(WAKE_LIBRARY, pid);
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
    // Either resumes whatever is paused when the other ends, so a pause needs both.
    if (pid && (pid == settings->recorder || pid == settings->watchdog)) settings->may_pause = 0;

    u8 flags = BPF_CORE_READ(signal, oom_mm) ? FLAG_OOM_KILL : 0;
    if (flags && settings->whole_node && pid && !bpf_map_lookup_elem(&processes, &pid))
        follow(task, pid, 0);
    // Of two threads that both see the process end, only one deletes it.
    if (bpf_map_delete_elem(&processes, &pid)) return 0;
    bpf_map_delete_elem(&interpreters, &pid);
    bpf_map_delete_elem(&totals_wanted, &pid);
    if (is_paused(pid)) bpf_map_delete_elem(&pauses, &pid);
    u32 status = BPF_CORE_READ(signal, flags) & SIGNAL_GROUP_EXIT
                     ? BPF_CORE_READ(signal, group_exit_code)
                     : BPF_CORE_READ(task, exit_code);
    send_process(RECORD_EXIT, task, pid, 0, status, flags);
    wake(WAKE_EXIT, pid);
    return 0;
}
