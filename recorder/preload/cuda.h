// Runtime and driver calls, and the device that each thread is on. The records are those that
// ebpf/c/cuda.h makes of the same calls.
#pragma once

#include "backward.h"
#include "hook.h"

enum { MAX_CONTEXTS = 256 };

// The latest contexts. `created` is the handle, or 0 for a device's primary context.
struct context {
    u64 created;
    u8 device;
};
static struct {
    u64 handle;
    struct context context;
} contexts[MAX_CONTEXTS];
static u64 context_count;

PER_THREAD struct {
    struct context current, outer;
    // The innermost call that has not returned. Its place on the stack tells whether it still runs.
    u64 call_sp, emptying_sp;
    u32 call_detail, last_error_named;
    u64 last_refusal;
} cuda;

// After an exception nothing resets `emptying_sp`, so the stack has to be deeper than it too.
static u8 empty_cache_flag(void) {
    return (u64)__builtin_frame_address(0) < cuda.emptying_sp ? FLAG_IN_EMPTY_CACHE : 0;
}

static void enter_context(struct context context) {
    cuda.outer = cuda.current;
    cuda.current = context;
}

// An unknown context is taken to be on the thread's device.
static struct context known_context(u64 handle) {
    u64 count = LOAD(context_count);
    for (u64 back = 1; handle && back <= count && back <= MAX_CONTEXTS; back++) {
        u64 place = (count - back) % MAX_CONTEXTS;
        if (LOAD(contexts[place].handle) == handle) return contexts[place].context;
    }
    return (struct context){0, cuda.current.device};
}

static void context_made(u64 handle, u8 device, bool is_primary) {
    struct context context = {is_primary ? 0 : handle, device};
    if (!is_primary) enter_context(context);
    u64 place = ADD(context_count, 1) % MAX_CONTEXTS;
    contexts[place].context = context;
    STORE(contexts[place].handle, handle);
}

static void send_call(const struct call *call, struct call_record *record, u8 device, u8 flags) {
    if (record->result == OUT_OF_MEMORY) cuda.last_refusal = now();
    bool is_vital = record->result == OUT_OF_MEMORY || call->hook->detail & CALL_ENDS_CONTEXT;
    if (!may_send_event(is_vital)) return;
    name_library_at(call->caller);
    record->stacks = python_stacks();
    record->header = header_for(RECORD_CALL, 0);
    record->header.device = device;
    record->header.flags = flags;
    record->detail = call->hook->detail;
    record->caller = call->caller;
    if (!record->began) record->began = record->header.time;
    send_event(record, sizeof *record);
}

static void call_returned(const struct call *call, s32 result, u64 began, bool is_nested) {
    u32 detail = call->hook->detail;
    const u64 *arguments = call->arguments;
    struct call_record record = {.result = result, .began = began, .context = cuda.current.created};
    memcpy(record.arguments, arguments, sizeof record.arguments);
    // Only a pointer that CUDA has written through is followed unchecked.
    if (!result && detail & CALL_OUT_0 && arguments[0]) record.outputs[0] = word_at(arguments[0]);
    if (!result && detail & CALL_OUT_1 && arguments[1]) record.outputs[1] = word_at(arguments[1]);
    // CUmemAllocationProp.location: a type and an id.
    if (detail & CALL_LOCATION && is_readable(arguments[2] + 8))
        record.outputs[1] = word_at(arguments[2] + 8);
    if (detail & CALL_OUT_0) cuda.emptying_sp = cuda.last_refusal = 0;

    u8 device = cuda.current.device;
    if (detail & CALL_NEW_CONTEXT) {
        device = arguments[detail >> CALL_DEVICE_SHIFT & 7];
        if (!result) context_made(word_at(arguments[0]), device, !(detail & CONTEXT_CREATED));
    }
    if (detail & CALL_ENDS_CONTEXT) {
        device = known_context(arguments[0]).device;
        if (!result && record.context && record.context == arguments[0]) cuda.current = cuda.outer;
    }
    send_call(call, &record, device, (is_nested ? FLAG_NESTED : 0) | empty_cache_flag());
}

static u64 on_call(const struct call *call) {
    u64 outer_sp = (u64)call < cuda.call_sp ? cuda.call_sp : 0, began = now();
    u32 outer = cuda.call_detail;
    cuda.call_sp = (u64)call;
    cuda.call_detail = call->hook->detail;
    u64 result = proceed(call);
    cuda.call_sp = outer_sp;
    cuda.call_detail = outer;

    bool is_refused = (s32)result == OUT_OF_MEMORY;
    // It is nested if the call around it has a record that stands for both.
    bool is_nested =
        outer_sp && !(outer & CALL_NEW_CONTEXT) && (is_refused || !(outer & CALL_IF_REFUSED));
    if (is_refused || !(call->hook->detail & CALL_IF_REFUSED))
        call_returned(call, result, began, is_nested);
    return result;
}

// Whoever reports the failure of a call that is not hooked, such as a kernel launch, asks for its
// text.
static void note_error_text(const struct call *call) {
    u32 error = call->arguments[0], before = cuda.last_error_named;
    cuda.last_error_named = error;
    // Who asks for each code in turn is making a table.
    if (error != OUT_OF_MEMORY || before == OUT_OF_MEMORY - 1) return;
    if (cuda.last_refusal && now() - cuda.last_refusal < SAME_FAILURE_NS) return;
    struct call_record record = {.result = OUT_OF_MEMORY, .context = cuda.current.created};
    send_call(call, &record, cuda.current.device, 0);
}
