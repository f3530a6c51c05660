// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// The few kernel types that the probes read. CO-RE finds their real offsets at load time.
#pragma once

#include "records.h"

typedef u8 __u8;
typedef u16 __u16, __be16;
typedef u32 __u32, __be32, __wsum;
typedef u64 __u64;
typedef s32 __s32;
typedef s64 __s64;

#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

enum { MAP_HASH = 1, MAP_ARRAY = 2, MAP_PERCPU_ARRAY = 6, MAP_LRU_HASH = 9, MAP_RINGBUF = 27 };
enum { UPDATE_ANY = 0, UPDATE_NEW = 1, RING_NO_WAKEUP = 1, RING_FORCE_WAKEUP = 2, RING_USED_BYTES = 0 };
enum { PROT_EXEC = 4, SIGSTOP = 19, SIGNAL_GROUP_EXIT = 4, MAX_ERRNO = 4095 };
enum { PIDTYPE_PGID = 2, PIDTYPE_SID = 3 };

// Register layouts are part of each architecture's ABI, so they need no relocation. They are
// volatile so that each is read at a fixed offset, as the verifier demands.
#if defined(TARGET_x86_64)
struct registers {
    volatile u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
    volatile u64 syscall, ip, cs, flags, sp;
};
#define ARG0(r) (r)->di
#define ARG1(r) (r)->si
#define ARG2(r) (r)->dx
#define ARG3(r) (r)->cx
#define ARG4(r) (r)->r8
#define ARG5(r) (r)->r9
#define RESULT(r) (r)->ax
#define FRAME_POINTER(r) (r)->bp
enum { SYS_MPROTECT = 10, SYS_SET_ROBUST_LIST = 273 };
enum { SYS_MMAP = 9, SYS_CLONE = 56, SYS_FORK = 57, SYS_CLONE3 = 435 };
#elif defined(TARGET_aarch64)
struct registers {
    volatile u64 x[31], sp, pc, pstate;
};
#define ARG0(r) (r)->x[0]
#define ARG1(r) (r)->x[1]
#define ARG2(r) (r)->x[2]
#define ARG3(r) (r)->x[3]
#define ARG4(r) (r)->x[4]
#define ARG5(r) (r)->x[5]
#define RESULT(r) (r)->x[0]
#define FRAME_POINTER(r) (r)->x[29]
enum { SYS_MPROTECT = 226, SYS_SET_ROBUST_LIST = 99 };
enum { SYS_MMAP = 222, SYS_CLONE = 220, SYS_FORK = 220, SYS_CLONE3 = 435 };
#else
#error "define TARGET_x86_64 or TARGET_aarch64"
#endif

struct upid {
    int nr;
    struct pid_namespace *ns;
};

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

#if defined(TARGET_x86_64)
struct pt_regs { unsigned long dx, si, r8, orig_ax; };
struct thread_struct { unsigned long fsbase; };
#define SYSCALL_NUMBER(r) (r)->orig_ax
#define MMAP_LENGTH(r) (r)->si
#define MMAP_PROT(r) (r)->dx
#define MMAP_FD(r) (r)->r8
#define THREAD_POINTER(task) BPF_CORE_READ(task, thread.fsbase)
#else
struct pt_regs { u64 regs[31]; s32 syscallno; };
struct thread_struct { struct { unsigned long tp_value; } uw; };
#define SYSCALL_NUMBER(r) (r)->syscallno
#define MMAP_LENGTH(r) (r)->regs[1]
#define MMAP_PROT(r) (r)->regs[2]
#define MMAP_FD(r) (r)->regs[4]
#define THREAD_POINTER(task) BPF_CORE_READ(task, thread.uw.tp_value)
#endif

struct ns_common { unsigned int inum; };
struct pid_namespace { struct ns_common ns; };
struct pid { unsigned int level; struct upid numbers[1]; };
struct qstr { const unsigned char *name; };
struct dentry { struct qstr d_name; };
struct path { struct dentry *dentry; };
struct file { struct path f_path; };
struct mm_struct { struct file *exe_file; };
struct fdtable { struct file **fd; };
struct files_struct { struct fdtable *fdt; };
typedef struct { int counter; } atomic_t;

struct signal_struct {
    atomic_t live;
    int group_exit_code;
    unsigned int flags;
    int leader;
    struct pid *pids[4];
    struct mm_struct *oom_mm;
};

struct task_struct {
    unsigned int __state;
    unsigned int ptrace;
    int exit_code;
    int pid;
    int tgid;
    struct task_struct *real_parent;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    struct completion *vfork_done;
    char comm[16];
    struct mm_struct *mm;
    struct files_struct *files;
    struct signal_struct *signal;
    struct thread_struct thread;
};

#pragma clang attribute pop
