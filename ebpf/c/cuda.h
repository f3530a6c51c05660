// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// Runtime and driver calls, and the device that each thread is on.
#pragma once

#include "python.h"

enum { OUT_OF_MEMORY = 2, SHORTAGE_INTERVAL_NS = 10 * 1000 * 1000 };

static __always_inline u64 return_address(struct registers *regs) {
#if defined(TARGET_x86_64)
    return read_word(regs->sp);
#else
    return regs->x[30];
#endif
}

// CUDA does not survive a fork, so the later children of this process need no probes.
static __always_inline void note_cuda_use(struct thread *thread) {
    if (thread->used_cuda) return;
    thread->used_cuda = 1;
    struct process *process = bpf_map_lookup_elem(&processes, &thread->pid);
    if (process) process->flags |= PROCESS_USED_CUDA;
}

// Has the recorder ask NVML who holds the GPU, before the job dies of it.
static __always_inline void report_shortage(struct thread *thread) {
    u64 now = bpf_ktime_get_ns();
    if (now - thread->last_shortage < SHORTAGE_INTERVAL_NS) return;
    thread->last_shortage = now;
    wake(WAKE_SHORTAGE, thread->pid, 0);
}

// emptyCache can throw, so it has no return probe. It is still running while the stack is deeper
// than at its entry and still holds its return address. Any allocation ends it too.
static __always_inline u8 empty_cache_flag(struct thread *thread, u64 sp) {
    if (!thread->emptying_sp) return 0;
    int inside = sp < thread->emptying_sp;
#if defined(TARGET_x86_64)
    inside = inside && read_word(thread->emptying_sp) == thread->emptying_caller;
#endif
    if (!inside) thread->emptying_sp = 0;
    return inside ? FLAG_IN_EMPTY_CACHE : 0;
}

static __always_inline void enter_call(struct registers *regs, struct thread *thread, u32 cookie) {
    u64 sp = regs->sp;
    u32 depth = thread->depth;
    // Drops calls whose return was never seen. A tail call has its caller's stack pointer.
    for (u32 i = 0; i < MAX_CALL_DEPTH && depth; i++) {
        struct open_call *outer = &thread->calls[(depth - 1) % MAX_CALL_DEPTH];
        if (outer->sp > sp || (outer->sp == sp && outer->cookie != cookie)) break;
        depth--;
    }
    if (depth >= MAX_CALL_DEPTH) return;
    struct open_call *call = &thread->calls[depth % MAX_CALL_DEPTH];
    struct open_call *outer = &thread->calls[(depth - 1) % MAX_CALL_DEPTH];
    // After a tail call, the return address is the kernel's trampoline.
    call->caller = depth && outer->sp == sp ? outer->caller : return_address(regs);
    call->sp = sp;
    call->cookie = cookie;
    call->arguments[0] = ARG0(regs);
    call->arguments[1] = ARG1(regs);
    call->arguments[2] = ARG2(regs);
    call->arguments[3] = ARG3(regs);
    call->arguments[4] = ARG4(regs);
    call->began = bpf_ktime_get_ns();
    thread->depth = depth + 1;
}

static __always_inline void context_made(struct thread *thread, struct open_call *call) {
    u32 detail = call->cookie >> 8;
    u32 device = (detail & 7) == 1   ? call->arguments[1]
                 : (detail & 7) == 2 ? call->arguments[2]
                 : (detail & 7) == 3 ? call->arguments[3]
                                     : call->arguments[4];
    struct pair key = {thread->pid, read_word(call->arguments[0])};
    bpf_map_update_elem(&contexts, &key, &device, UPDATE_ANY);
    if (!(detail & CONTEXT_CURRENT)) return;
    thread->outer_device = thread->device;
    thread->device = device;
}

static __always_inline void context_set(struct thread *thread, u64 context) {
    struct pair key = {thread->pid, context};
    u32 *device = bpf_map_lookup_elem(&contexts, &key);
    thread->outer_device = thread->device;
    if (device) thread->device = *device;
}

static __always_inline void leave_call(struct registers *regs, struct thread *thread, u32 cookie) {
    u32 depth = thread->depth - 1;
    if (depth >= MAX_CALL_DEPTH) return;
    struct open_call *call = &thread->calls[depth % MAX_CALL_DEPTH];
    if (call->cookie != cookie) return;
    thread->depth = depth;
    s32 result = RESULT(regs);
    u32 detail = cookie >> 8;
    if (result == 0) note_cuda_use(thread);
    if ((u8)cookie == PROBE_NEW_CONTEXT) {
        if (result == 0) context_made(thread, call);
        return;
    }
    if (detail & CALL_OUT_0) thread->emptying_sp = 0;
    if (result == OUT_OF_MEMORY) report_shortage(thread);

    struct stacks stacks = python_stacks(thread);
    struct call_record *record = begin_record(sizeof *record, RECORD_CALL, thread->pid, thread->tid);
    if (!record) return;
    int nested = depth && (u8)thread->calls[(depth - 1) % MAX_CALL_DEPTH].cookie == PROBE_CALL;
    record->header.flags = (nested ? FLAG_NESTED : 0) | empty_cache_flag(thread, call->sp);
    record->header.device = thread->device;
    record->detail = detail;
    record->result = result;
    record->began = call->began;
    record->caller = call->caller;
    __builtin_memcpy(record->arguments, call->arguments, sizeof call->arguments);
    record->outputs[0] = detail & CALL_OUT_0 ? read_word(call->arguments[0]) : 0;
    record->outputs[1] = detail & CALL_OUT_1 ? read_word(call->arguments[1]) : 0;
    // CUmemAllocationProp.location: a type and an id.
    if (detail & CALL_LOCATION) record->outputs[1] = read_word(call->arguments[2] + 8);
    record->stacks = stacks;
    send(record);
}
