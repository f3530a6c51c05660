// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// The probes copy facts and decide nothing. They use no kernel feature newer than Linux 5.15.
#include "host.h"
#include "torch.h"
#include "waits.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";

// A probe belongs to one process, but some kernels run it for others that share the library.
static __always_inline struct thread *probed_thread(u64 cookie) {
    struct thread *thread = find_thread();
    if (!thread) {
        if (pid_of(current_task()) != cookie >> 32) return 0;
        add_thread(bpf_get_current_pid_tgid());
        thread = find_thread();
    }
    return thread && thread->pid == cookie >> 32 ? thread : 0;
}

SEC("uprobe")
int on_enter(struct registers *regs) {
    u64 cookie = bpf_get_attach_cookie(regs);
    u32 detail = (u32)cookie >> 8;
    u8 probe = cookie;
    if (probe == PROBE_CODE_FREED) {
        if (pid_of(current_task()) == cookie >> 32) forget_code(cookie >> 32, ARG0(regs));
        return 0;
    }
    struct thread *thread = probed_thread(cookie);
    if (!thread) return 0;
    if (probe == PROBE_TRACE) {
        trace(regs, thread, detail);
        return 0;
    }
    switch (probe) {
    case PROBE_DEFERRED:
        deferred_free(regs, thread);
        break;
    case PROBE_EMPTY_CACHE:
        empty_cache(regs, thread);
        break;
    case PROBE_FRACTION:
        fraction(regs, thread, detail);
        break;
    case PROBE_SETTINGS:
        settings(regs, thread, detail);
        break;
    case PROBE_POOL_HOLD:
    case PROBE_POOL_RELEASE:
    case PROBE_ASYNC_BACKEND:
        pool_call(regs, thread, probe);
        break;
    case PROBE_USAGE:
        usage(thread, probe, detail, ARG0(regs), ARG1(regs), ARG2(regs), ARG3(regs), ARG4(regs));
        break;
    case PROBE_USAGE_OOM:
        usage(thread, probe, detail, 0, ARG0(regs), ARG1(regs), ARG2(regs), ARG3(regs));
        break;
    case PROBE_CALL:
        enter_call(regs, thread, cookie);
        break;
    case PROBE_ERROR_TEXT:
        error_text(regs, thread, detail);
        break;
    case PROBE_SET_DEVICE:
        thread->device = ARG0(regs);
        thread->context = 0;
        break;
    case PROBE_SET_CONTEXT:
        enter_context(thread, ARG0(regs), known_context(thread, ARG0(regs)));
        break;
    case PROBE_POP_CONTEXT:
        leave_context(thread);
        break;
    }
    return 0;
}

SEC("uretprobe")
int on_return(struct registers *regs) {
    u64 cookie = bpf_get_attach_cookie(regs);
    struct thread *thread = find_thread();
    if (thread && thread->pid == cookie >> 32) leave_call(regs, thread, cookie);
    return 0;
}
