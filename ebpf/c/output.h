// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// The ways from a probe to the recorder.
//
// Ordinary records may not fill the end of the ring. That is kept for the vital ones, which say that
// something ran out of memory or ended, and for their stacks. Should even those fill it, each
// process's latest of each kind waits in `overflow`.
#pragma once

#include "state.h"

// Any record that can be vital. Its size is that of an `overflow` entry.
union small_record {
    struct header header;
    struct allocator_record allocator;
    struct call_record call;
    struct process_record process;
    struct overflow_entry entry;
};
_Static_assert(sizeof(union small_record) == sizeof(struct overflow_entry), "a record outgrew it");

static __always_inline struct header header_for(u8 kind, u32 pid, u32 tid) {
    struct counters *all = only(&counters);
    return (struct header){
        .kind = kind,
        .device = NO_DEVICE,
        .lost = all ? all->events : 0,
        .pid = pid,
        .tid = tid,
        .time = bpf_ktime_get_ns(),
    };
}

static __always_inline int has_room(int is_vital) {
    struct config *settings = only(&config);
    return is_vital ||
           (settings && bpf_ringbuf_query(&records, RING_USED_BYTES) < settings->ordinary_bytes);
}

static __always_inline void *reserve(u64 size, int is_vital) {
    return has_room(is_vital) ? bpf_ringbuf_reserve(&records, size, 0) : 0;
}

// Reserves a record whose loss is a lost event.
static __always_inline void *begin_record(u64 size, u8 kind, struct thread *thread, int is_vital) {
    struct header *header = reserve(size, is_vital);
    if (header)
        *header = header_for(kind, thread->pid, thread->tid);
    else
        COUNT(events);
    return header;
}

// The recorder drains on a timer, since waking it would cost the job an interrupt for each event.
static __always_inline void send(void *record) { bpf_ringbuf_submit(record, RING_NO_WAKEUP); }

static __always_inline void send_copy(union small_record *record, u64 size, int is_vital) {
    if (has_room(is_vital) && !bpf_ringbuf_output(&records, record, size, RING_NO_WAKEUP)) return;
    if (is_vital) {
        struct pair key = {record->header.pid, record->header.kind << 8 | record->header.probe};
        int is_first = !bpf_map_update_elem(&overflow, &key, record, UPDATE_NEW);
        if (!is_first) bpf_map_update_elem(&overflow, &key, record, UPDATE_ANY);
        COUNT(overflows);
        if (is_first) return;
    }
    COUNT(events);
}

static __always_inline struct wakeup *begin_wakeup(u32 reason, u32 pid) {
    struct wakeup *wakeup = bpf_ringbuf_reserve(&wakeups, sizeof *wakeup, 0);
    if (wakeup)
        *wakeup = (struct wakeup){reason, pid, 0};
    else
        COUNT(wakeups);
    return wakeup;
}

static __always_inline void wake(u32 reason, u32 pid) {
    struct wakeup *wakeup = begin_wakeup(reason, pid);
    if (wakeup) bpf_ringbuf_submit(wakeup, RING_FORCE_WAKEUP);
}
