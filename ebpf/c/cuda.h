// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// Runtime and driver calls, and the device that each thread is on.
#pragma once

#include "python.h"

// A loop of failures wakes the recorder no oftener than NVML can be read.
enum { SHORTAGE_INTERVAL_NS = 10 * 1000 * 1000 };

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
    wake(WAKE_SHORTAGE, thread->pid);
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

static __always_inline void enter_context(struct thread *thread, u64 context, u32 known) {
    thread->outer_device = thread->device;
    thread->outer_context = thread->context;
    thread->device = known;
    thread->context = known & CONTEXT_CREATED ? context : 0;
}

static __always_inline void leave_context(struct thread *thread) {
    thread->device = thread->outer_device;
    thread->context = thread->outer_context;
}

// The context's entry in `contexts`, or else the thread's device.
static __always_inline u32 known_context(struct thread *thread, u64 context) {
    struct pair key = {thread->pid, context};
    u32 *known = bpf_map_lookup_elem(&contexts, &key);
    return known ? *known : thread->device;
}

// Gives the new context's device.
static __always_inline u8 context_made(struct thread *thread, struct open_call *call, s32 result) {
    u32 detail = call->cookie >> 8, place = detail >> CALL_DEVICE_SHIFT;
    u8 device = place == 1   ? call->arguments[1]
                : place == 2 ? call->arguments[2]
                : place == 3 ? call->arguments[3]
                             : call->arguments[4];
    if (result) return device;
    struct pair key = {thread->pid, read_word(call->arguments[0])};
    u32 known = device | (detail & CONTEXT_CREATED);
    bpf_map_update_elem(&contexts, &key, &known, UPDATE_ANY);
    if (detail & CONTEXT_CREATED) enter_context(thread, key.address, known);
    return device;
}

static __always_inline void begin_call_record(union small_record *record, struct thread *thread,
                                              u32 detail, s32 result, int is_vital) {
    if (result == OUT_OF_MEMORY) {
        report_shortage(thread);
        thread->last_refusal = bpf_ktime_get_ns();
    }
    record->call.stacks = python_stacks(thread, is_vital);
    record->header = header_for(RECORD_CALL, thread->pid, thread->tid);
    record->header.device = thread->device;
    record->call.detail = detail;
    record->call.result = result;
    record->call.context = thread->context;
}

// Whether the call around this one has a record that stands for both.
static __always_inline int is_nested(struct thread *thread, u32 depth, s32 result) {
    u32 outer = thread->calls[(depth - 1) % MAX_CALL_DEPTH].cookie >> 8;
    if (!depth || outer & CALL_NEW_CONTEXT) return 0;
    return !(outer & CALL_IF_REFUSED) || result == OUT_OF_MEMORY;
}

static __always_inline void leave_call(struct registers *regs, struct thread *thread, u32 cookie) {
    u32 depth = thread->depth - 1;
    if (depth >= MAX_CALL_DEPTH) return;
    struct open_call *call = &thread->calls[depth % MAX_CALL_DEPTH];
    if (call->cookie != cookie) return;
    thread->depth = depth;
    s32 result = RESULT(regs);
    u32 detail = cookie >> 8;
    if (detail & CALL_IF_REFUSED && result != OUT_OF_MEMORY) return;
    if (result == 0) note_cuda_use(thread);
    if (detail & CALL_OUT_0) thread->emptying_sp = thread->last_refusal = 0;

    union small_record record = {.entry = {}};
    int is_vital = result == OUT_OF_MEMORY || detail & CALL_ENDS_CONTEXT;
    begin_call_record(&record, thread, detail, result, is_vital);
    record.header.flags = is_nested(thread, depth, result) ? FLAG_NESTED : 0;
    record.header.flags |= empty_cache_flag(thread, call->sp);
    if (detail & CALL_NEW_CONTEXT) record.header.device = context_made(thread, call, result);
    if (detail & CALL_ENDS_CONTEXT) {
        record.header.device = known_context(thread, call->arguments[0]);
        if (!result && thread->context && thread->context == call->arguments[0]) leave_context(thread);
    }
    record.call.began = call->began;
    record.call.caller = call->caller;
    __builtin_memcpy(record.call.arguments, call->arguments, sizeof record.call.arguments);
    if (detail & CALL_OUT_0) record.call.outputs[0] = read_word(call->arguments[0]);
    if (detail & CALL_OUT_1) record.call.outputs[1] = read_word(call->arguments[1]);
    // CUmemAllocationProp.location: a type and an id.
    if (detail & CALL_LOCATION) record.call.outputs[1] = read_word(call->arguments[2] + 8);
    send_copy(&record, sizeof record.call, is_vital);
}

// Any call can run out of memory, and kernel launches are too many to probe. Whoever then reports
// the failure asks for its text, which costs nothing while all goes well.
static __always_inline void error_text(struct registers *regs, struct thread *thread, u32 detail) {
    u32 error = ARG0(regs), before = thread->last_error_named;
    thread->last_error_named = error;
    // Who asks for each code in turn is making a table.
    if (error != OUT_OF_MEMORY || before == OUT_OF_MEMORY - 1) return;
    if (thread->last_refusal && bpf_ktime_get_ns() - thread->last_refusal < SAME_FAILURE_NS) return;
    union small_record record = {.entry = {}};
    record.call.caller = return_address(regs);
    begin_call_record(&record, thread, detail, OUT_OF_MEMORY, 1);
    record.call.began = record.header.time;
    send_copy(&record, sizeof record.call, 1);
}
