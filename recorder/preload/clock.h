// Time, as the recorder's clock counts it.
#pragma once

#include "state.h"

static u64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

#if defined(__x86_64__)
// Under a millisecond at any clock rate, which bounds the error where the counter misbehaves.
enum { TICKS_BETWEEN_READINGS = 1 << 20, RATE_SHIFT = 24 };

PER_THREAD struct {
    u64 ticks, time, rate;
} last_reading;

static RARE u64 read_clock(void) {
    u64 time = now(), ticks = __builtin_ia32_rdtsc();
    u64 elapsed = time - last_reading.time, counted = ticks - last_reading.ticks;
    // No processor's counter is slower than a tick a nanosecond.
    bool is_sound = last_reading.time && elapsed < counted && !(elapsed >> (64 - RATE_SHIFT));
    if (last_reading.time && counted < TICKS_BETWEEN_READINGS) return time;
    last_reading.rate = is_sound ? (elapsed << RATE_SHIFT) / counted : 0;
    last_reading.ticks = ticks;
    last_reading.time = time;
    return time;
}

// Reading the clock would be a fifth of an event's cost, so between readings the processor's
// counter stands in for it.
static INLINE u64 about_now(void) {
    u64 counted = __builtin_ia32_rdtsc() - last_reading.ticks;
    if (counted >= TICKS_BETWEEN_READINGS || !last_reading.rate) return read_clock();
    return last_reading.time + (counted * last_reading.rate >> RATE_SHIFT);
}
#else
static INLINE u64 about_now(void) { return now(); }
#endif

static INLINE struct header header_at(u64 time, u8 kind, u8 probe) {
    if (!thread.tid) meet_thread();
    return (struct header){
        .kind = kind,
        .probe = probe,
        .device = NO_DEVICE,
        .lost = LOAD(shared->control.lost),
        .pid = process.pid,
        .tid = thread.tid,
        .time = time,
    };
}

static struct header header_for(u8 kind, u8 probe) { return header_at(now(), kind, probe); }
