// The writing side of the ring, which all threads of all the job's processes share. Nobody ever
// waits: a writer claims its cells in one step, so one that is stopped or killed holds up no other.
#pragma once

#include "clock.h"

// A retry means that another writer got on. The bound is for a ring that the job has overwritten.
enum { MAX_CLAIM_TRIES = 1000, CACHE_LINE_BYTES = 64, PREFETCHED_LINES = 3 };
// An eighth of the ring is kept for the vital records, which say that something ran out of memory.
enum { RESERVED_SHARE = 8, RESERVE_STEPS = 64 };

static OFTEN_READ u8 *ring;
static OFTEN_READ u64 ring_bytes;

struct claim {
    u64 start, next, label;
};

static u64 *cell(u64 position) { return (u64 *)(ring + (position & (ring_bytes - CELL_BYTES))); }

static u64 free_label(u64 position) {
    return position ^ ((u64)FREE_PATTERN_HIGH << 32 | FREE_PATTERN_LOW);
}

static bool is_free(u64 position) { return LOAD(*cell(position)) == free_label(position); }

static u64 cells_for(u64 bytes) { return (sizeof(u64) + bytes + CELL_BYTES - 1) / CELL_BYTES; }

// Whether records may reach as far as `end`. Cells are freed in order, so one of them tells. Asking
// for the cell at `end` itself keeps the head off unread records.
static bool has_room_until(u64 end) {
    // Rounded, so that many records in a row read the same cell, from the cache.
    u64 with_reserve =
        (end + ring_bytes / RESERVED_SHARE) | (ring_bytes / RESERVE_STEPS - CELL_BYTES);
    return is_free(thread.is_vital ? end : with_reserve);
}

// Whether the largest kind of event would not fit.
static bool ring_is_full(void) {
    u64 head = LOAD(shared->control.head);
    return !has_room_until(head + cells_for(sizeof(struct call_record)) * CELL_BYTES) &&
           is_free(head);
}

static OFTEN bool claim_cells(struct claim *claim, u64 bytes) {
    u64 *head = &shared->control.head, cells = cells_for(bytes);
    u64 label = (u64)thread.tid << LABEL_THREAD_SHIFT | cells << LABEL_CELLS_SHIFT;
    for (u32 tries = 0; tries < MAX_CLAIM_TRIES; tries++) {
        u64 start = LOAD(*head), found = LOAD(*cell(start)), end = start + cells * CELL_BYTES;
        if (found != free_label(start)) {
            // Another writer has claimed it, and may not live to move the head.
            u64 taken = found >> LABEL_CELLS_SHIFT & LABEL_CELLS_MASK;
            replace(head, start, start + taken * CELL_BYTES);
        } else if (!has_room_until(end)) {
            if (is_free(start)) return false;
        } else if (replace(cell(start), found, label | CELL_CLAIMED)) {
            replace(head, start, end);
            *claim = (struct claim){start, start + sizeof label, label};
            return true;
        }
    }
    return false;
}

static RARE void put_around_end(u64 offset, const u8 *bytes, u64 length) {
    u64 room = ring_bytes - offset;
    memcpy(ring + offset, bytes, room);
    memcpy(ring, bytes + room, length - room);
}

static INLINE void put(struct claim *claim, const void *bytes, u64 length) {
    u64 offset = claim->next & (ring_bytes - 1);
    if (length <= ring_bytes - offset)
        memcpy(ring + offset, bytes, length);
    else
        put_around_end(offset, bytes, length);
    claim->next += length;
}

static INLINE void publish(struct claim *claim) {
    STORE(*cell(claim->start), claim->label | CELL_READY);
    // The next records go to lines that the recorder's core wrote last, a lap ago.
    for (u64 line = 1; line <= PREFETCHED_LINES; line++)
        __builtin_prefetch(cell(claim->next + line * CACHE_LINE_BYTES), 1);
}

static INLINE bool send_parts(const void *first, u64 first_bytes, const void *rest,
                              u64 rest_bytes) {
    struct claim claim;
    if (!claim_cells(&claim, first_bytes + rest_bytes)) return false;
    put(&claim, first, first_bytes);
    if (rest_bytes) put(&claim, rest, rest_bytes);
    publish(&claim);
    return true;
}

static INLINE bool send(const void *record, u64 bytes) { return send_parts(record, bytes, 0, 0); }

// Sends a record whose loss is a lost event.
static INLINE void send_event(const void *record, u64 bytes) {
    if (!send(record, bytes)) ADD(shared->control.lost, 1);
}
