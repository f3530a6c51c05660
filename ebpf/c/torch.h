// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// PyTorch's caching allocator. These are all entry probes: a return probe on a C++ function
// turns an exception that passes through it into std::terminate.
#pragma once

#include "cuda.h"

enum { BLOCK_BYTES = 128 };

static __always_inline void send_allocator(union small_record *record, struct thread *thread,
                                           u8 probe, u8 device, u8 flags, int is_vital) {
    record->header = header_for(RECORD_ALLOCATOR, thread->pid, thread->tid);
    record->header.probe = probe;
    record->header.device = device;
    record->header.flags = flags;
    send_copy(record, sizeof record->allocator, is_vital);
}

// record_trace(this, action, address, size, stream, device, pool, ...)
static __always_inline void trace(struct registers *regs, struct thread *thread, u32 pool_place) {
    u32 action = ARG1(regs);
    int is_free = action == ACTION_FREE_REQUESTED || action == ACTION_FREE_COMPLETED;
    union small_record whole = {.entry = {}};
    struct allocator_record *record = &whole.allocator;
    if (!is_free) record->stacks = python_stacks(thread, action == ACTION_OOM);
    if (action == ACTION_OOM) report_shortage(thread);
    if (action == ACTION_ALLOC || action == ACTION_OOM) {
        thread->emptying_sp = 0;
        if (thread->device == NO_DEVICE) thread->device = ARG5(regs);
        note_cuda_use(thread);
    }
    record->action = action;
    record->address = ARG2(regs);
    record->size = ARG3(regs);
    record->stream = ARG4(regs);
    u8 flags = empty_cache_flag(thread, regs->sp);
    if (is_free) {
        if (collector_is_running(thread)) flags |= FLAG_IN_GC;
    } else if (pool_place) {
#if defined(TARGET_x86_64)
        u64 pool = regs->sp + (pool_place == POOL_AT_ENTRY ? 8 : 0);
        bpf_probe_read_user(record->pool, sizeof record->pool, (void *)pool);
#else
        record->pool[0] = regs->x[6];
        record->pool[1] = regs->x[7];
#endif
    }
    send_allocator(&whole, thread, PROBE_TRACE, ARG5(regs), flags, action == ACTION_OOM);
}

// insert_events(this, Block *), which is called for a free that must wait for another stream.
static __always_inline void deferred_free(struct registers *regs, struct thread *thread) {
    struct header *header = begin_record(sizeof *header + BLOCK_BYTES, RECORD_BYTES, thread, 0);
    if (!header) return;
    header->probe = PROBE_DEFERRED;
    header->flags = collector_is_running(thread) ? FLAG_IN_GC : 0;
    bpf_probe_read_user(header + 1, BLOCK_BYTES, (void *)ARG1(regs));
    send(header);
}

// parseArgs(this, text). Both of libstdc++'s strings begin with a pointer to their characters.
static __always_inline void settings(struct registers *regs, struct thread *thread, u32 form) {
    u64 text = ARG1(regs);
    if (form == SETTINGS_OPTIONAL && !(u8)read_int(text + STRING_BYTES))
        text = 0;
    else if (form != SETTINGS_CHARS)
        text = read_word(text);
    struct bytes_record *record = begin_record(sizeof *record, RECORD_BYTES, thread, 1);
    if (!record) return;
    record->header.probe = PROBE_SETTINGS;
    if (bpf_probe_read_user_str(record->bytes, sizeof record->bytes, (void *)text) <= 0)
        record->bytes[0] = 0;
    send(record);
}

// setMemoryFraction(this, double, device). Probes cannot see floating-point registers, so this one
// sits just after the function has put the value on its stack.
static __always_inline void fraction(struct registers *regs, struct thread *thread, u32 detail) {
    u64 sp = regs->sp, fp = FRAME_POINTER(regs);
    union small_record record = {.entry = {}};
    u64 place = (detail & FRACTION_AT_SP ? sp : fp) + (short)detail;
    record.allocator.action =
        detail && !bpf_probe_read_user(&record.allocator.address, 8, (void *)place);
    send_allocator(&record, thread, PROBE_FRACTION, ARG1(regs), 0, 1);
}

static __always_inline void empty_cache(struct registers *regs, struct thread *thread) {
    thread->emptying_sp = regs->sp;
    thread->emptying_caller = return_address(regs);
    union small_record record = {.entry = {}};
    record.allocator.stacks = python_stacks(thread, 0);
    send_allocator(&record, thread, PROBE_EMPTY_CACHE, NO_DEVICE, 0, 0);
}

// The pool calls all begin (this, device, pool).
static __always_inline void pool_call(struct registers *regs, struct thread *thread, u8 probe) {
    union small_record record = {.entry = {}};
    record.allocator.pool[0] = ARG2(regs);
    record.allocator.pool[1] = ARG3(regs);
    send_allocator(&record, thread, probe, ARG1(regs), 0, 0);
}

// The profiler's hooks, which pass the allocator's totals. The record's `pool` holds them.
// With `is_only_source`, they stand in for record_trace in a build without symbols.
static __always_inline void usage(struct thread *thread, u8 probe, u32 is_only_source, u64 address,
                                  s64 size, u64 allocated, u64 reserved, u64 device) {
    if ((u8)device != DEVICE_TYPE_CUDA) return;
    union small_record whole = {.entry = {}};
    struct allocator_record *record = &whole.allocator;
    record->action = is_only_source;
    record->address = address;
    record->size = size;
    record->pool[0] = allocated;
    record->pool[1] = reserved;
    int is_oom = probe == PROBE_USAGE_OOM;
    if (is_only_source) {
        note_cuda_use(thread);
        thread->emptying_sp = 0;
        if (size > 0) record->stacks = python_stacks(thread, is_oom);
        if (is_oom) report_shortage(thread);
    } else if (!is_oom) {
        u32 *wanted = bpf_map_lookup_elem(&totals_wanted, &thread->pid);
        if (!wanted || !*wanted) return;
        u32 left = *wanted;
        *wanted = left ? left - 1 : 0;
        if (left <= 1) wake(WAKE_TOTALS_DONE, thread->pid);
    }
    u8 flags = is_only_source && size < 0 && collector_is_running(thread) ? FLAG_IN_GC : 0;
    send_allocator(&whole, thread, probe, device >> 8, flags, is_oom);
}
