// The autograd thread has no frames, and borrows those of the thread that waits in backward().
// Reading them from outside would race with that thread, so it posts its own stack as it gives up
// the GIL, and withdraws it before it takes the GIL again.
#pragma once

#include "stacks.h"

// Many functions are named grad, so only a thread that is known to be autograd's borrows from one.
enum { WAITS_IN_BACKWARD, WAITS_IN_GRAD, WAITS_ELSEWHERE, MAX_WAITERS = 8 };

static OFTEN_READ u64 waiting_stacks[WAITS_ELSEWHERE][MAX_WAITERS];
static OFTEN_READ u64 real_save_thread, real_restore_thread;

static INLINE bool is_named(u64 string, const char *name, u64 length) {
    u32 plain = UNICODE_ASCII | UNICODE_COMPACT;
    return word_at(string + OBJECT_LENGTH) == length &&
           (int_at(string + UNICODE_STATE) & plain) == plain &&
           !memcmp((void *)(string + python.layout.ascii_data), name, length);
}
#define IS_NAMED(string, name) is_named(string, name, sizeof name - 1)

static u32 what_waits(u64 top) {
    struct frame frame;
    read_frame(top, &frame);
    if (!is_code(frame.code)) return WAITS_ELSEWHERE;
    u64 name = word_at(frame.code + python.layout.code_name);
    if (IS_NAMED(name, "_engine_run_backward") || IS_NAMED(name, "backward"))
        return WAITS_IN_BACKWARD;
    return IS_NAMED(name, "grad") ? WAITS_IN_GRAD : WAITS_ELSEWHERE;
}

static void withdraw_stack(void) {
    if (!thread.waiting_place) return;
    STORE(*thread.waiting_place, 0);
    thread.waiting_place = 0;
}

static void post_stack(void) {
    u64 top = thread.is_autograd ? 0 : own_top_frame(true);
    u32 kind = top ? what_waits(top) : WAITS_ELSEWHERE;
    if (kind == WAITS_ELSEWHERE) return;
    if (!thread.tid) meet_thread();
    thread.is_vital = false;
    u64 id = thread.is_autograd ? 0 : identify_stack(top);
    for (u32 i = 0; i < MAX_WAITERS && id && !thread.waiting_place; i++)
        if (replace(&waiting_stacks[kind][i], 0, id))
            thread.waiting_place = &waiting_stacks[kind][i];
}

// Stands in for PyEval_SaveThread.
static OFTEN u64 save_thread(void) {
    withdraw_stack();
    if (walks_python() && is_recording()) post_stack();
    return ((u64 (*)(void))real_save_thread)();
}

// Stands in for PyEval_RestoreThread.
static OFTEN void restore_thread(u64 state) {
    withdraw_stack();
    ((void (*)(u64))real_restore_thread)(state);
}

static u64 borrow_stack(u32 kind) {
    for (u32 i = 0; i < MAX_WAITERS; i++) {
        u64 *place = &waiting_stacks[kind][i], id = LOAD(*place);
        if (id && place != thread.waiting_place) return id;
    }
    return 0;
}

static OFTEN struct stacks python_stacks(void) {
    if (!thread.tid) meet_thread();
    u64 top = own_top_frame(false);
    struct stacks stacks = {top ? identify_stack(top) : 0, 0};
    // The autograd thread has frames of its own inside hooks and custom functions.
    if (thread.is_autograd || (!top && thread.is_unnamed))
        stacks.backward = borrow_stack(WAITS_IN_BACKWARD);
    if (thread.is_autograd && !stacks.backward) stacks.backward = borrow_stack(WAITS_IN_GRAD);
    return stacks;
}
