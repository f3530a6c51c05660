// PyTorch's caching allocator. Its events come through a trace tracker, which is PyTorch's own
// interface for observers, and the rest through hooks.
#pragma once

#include "cuda.h"

// How many of the allocator's running totals are sent after events were lost.
enum { TOTALS_A_ROUND = 1000 };
// Every block is aligned to this, and PyTorch refuses a request of an exbibyte.
enum { BLOCK_ALIGNMENT = 16, MAX_SIZE_BITS = 60 };
enum { FIRST_ACTION_WITHOUT_BLOCK = 7, MAX_ACTION = 63 };

// The start of PyTorch's TraceEntry. Before 2.8 there is no pool.
struct trace_entry {
    u32 action;
    u8 device;
    u64 address, context[2], stream, size, pool[2];
};

// libstdc++'s std::function, which the mangled name of the method that takes it vouches for.
struct function {
    u64 storage[2];
    bool (*manage)(u64 *to, const u64 *from, int operation);
    void (*invoke)(const u64 *storage, const struct trace_entry *entry);
};

static struct {
    u64 add_tracker, real_usage;
    int device_count;
    bool has_tracker, is_trusted;
    u64 totals_round;
    int totals_left;
} torch OFTEN_READ;

static bool is_tracing(void) {
    u32 view = LOAD(process.view);
    return view == VIEW_COMPLETE || view == VIEW_WITHOUT_POOLS;
}

static u32 fallback_view(void) { return torch.real_usage ? VIEW_PROFILER : VIEW_NOTHING; }

// Leaves the events to the profiler's hooks, whose arguments their names spell out.
static RARE void stand_aside(void) {
    note_gap(GAP_UNKNOWN_ALLOCATOR);
    learn(&process.view, fallback_view());
}

static INLINE struct allocator_record allocator_record(u8 probe, u8 device) {
    struct allocator_record record = {.header = header_at(about_now(), RECORD_ALLOCATOR, probe)};
    record.header.device = device;
    return record;
}

static u8 free_flags(void) {
    return empty_cache_flag() | (collector_is_running() ? FLAG_IN_GC : 0);
}

static OFTEN void send_trace(const struct trace_entry *entry) {
    u32 action = entry->action;
    if (!may_send_event(action == ACTION_OOM)) return;
    bool is_free = action == ACTION_FREE_REQUESTED || action == ACTION_FREE_COMPLETED;
    if (action == ACTION_ALLOC || action == ACTION_OOM) cuda.emptying_sp = 0;
    struct stacks stacks = is_free ? (struct stacks){0, 0} : python_stacks();
    struct allocator_record record = allocator_record(PROBE_TRACE, entry->device);
    record.header.flags = is_free ? free_flags() : empty_cache_flag();
    record.action = action;
    record.address = entry->address;
    record.size = entry->size;
    record.stream = entry->stream;
    record.stacks = stacks;
    if (!is_free && process.view == VIEW_COMPLETE)
        memcpy(record.pool, entry->pool, sizeof record.pool);
    send_event(&record, sizeof record);
}

// A request to free is worth a record only if it does not complete at once. That is known when the
// allocator goes on to tell the profiler, which it does before it returns.
PER_THREAD struct trace_entry unfinished_free;

static void send_unfinished_free(void) {
    if (unfinished_free.address) send_trace(&unfinished_free);
    unfinished_free.address = 0;
}

// No name tells the layout of an entry, so entries are doubted until one has been confirmed.
PER_THREAD struct trace_entry unconfirmed;

static RARE bool is_plausible(const struct trace_entry *entry) {
    if (entry->action > MAX_ACTION || entry->device >= torch.device_count) return false;
    if (entry->action >= FIRST_ACTION_WITHOUT_BLOCK) return true;
    if (entry->action == ACTION_ALLOC) unconfirmed = *entry;
    return entry->address && entry->address % BLOCK_ALIGNMENT == 0 &&
           !(entry->size >> MAX_SIZE_BITS);
}

static RARE void confirm(u64 address, s64 block_bytes, u8 device) {
    if (torch.has_tracker && unconfirmed.address == address && unconfirmed.device == device &&
        unconfirmed.size && unconfirmed.size <= (u64)block_bytes)
        STORE(torch.is_trusted, true);
    else if (!LOAD(torch.is_trusted))
        stand_aside();
}

// Runs under the allocator's lock, for each of its events.
static OFTEN void on_trace(const u64 *storage, const struct trace_entry *entry) {
    if (!is_recording() || !is_tracing()) return;
    if (!LOAD(torch.is_trusted) && !is_plausible(entry)) return stand_aside();
    if (entry->action == ACTION_FREE_COMPLETED && entry->address == unfinished_free.address)
        unfinished_free.address = 0;
    send_unfinished_free();
    if (entry->action == ACTION_FREE_REQUESTED && torch.real_usage)
        unfinished_free = *entry;
    else
        send_trace(entry);
}

static bool manage_nothing(u64 *to, const u64 *from, int operation) {
    *to = 0;
    return false;
}

// NativeCachingAllocator::init(this, device_count). The cudaMallocAsync backend never gets here.
static u64 on_native_init(const struct call *call) {
    u64 result = proceed(call);
    torch.device_count = call->arguments[1];
    if (torch.has_tracker || torch.device_count <= 0 || !is_tracing() || !is_recording())
        return result;
    struct function tracker = {{0, 0}, manage_nothing, on_trace};
    ((void (*)(u64, struct function *))torch.add_tracker)(call->arguments[0], &tracker);
    torch.has_tracker = true;
    return result;
}

// The profiler's hooks pass the allocator's totals, and the record's `pool` holds them.
static __attribute__((noinline)) void send_usage(u8 probe, u64 address, s64 size, u64 allocated,
                                                 u64 reserved, u8 device) {
    if (!may_send_event(probe == PROBE_USAGE_OOM)) return;
    bool is_only_source = !is_tracing();
    if (is_only_source) cuda.emptying_sp = 0;
    struct stacks stacks = is_only_source && size > 0 ? python_stacks() : (struct stacks){0, 0};
    struct allocator_record record = allocator_record(probe, device);
    record.header.flags = is_only_source && size < 0 ? free_flags() : 0;
    record.action = is_only_source;
    record.address = address;
    record.size = size;
    record.pool[0] = allocated;
    record.pool[1] = reserved;
    record.stacks = stacks;
    send_event(&record, sizeof record);
}

static bool totals_are_wanted(void) {
    u64 round = LOAD(shared->control.totals_round);
    if (round != LOAD(torch.totals_round)) {
        STORE(torch.totals_round, round);
        STORE(torch.totals_left, TOTALS_A_ROUND);
    }
    return LOAD(torch.totals_left) > 0 && ADD(torch.totals_left, -1) > 0;
}

// Stands in for reportMemoryUsageToProfiler, which runs too often for a general hook.
static OFTEN void on_usage(u64 address, s64 size, u64 allocated, u64 reserved, u64 device) {
    if (is_recording() && (u8)device == DEVICE_TYPE_CUDA) {
        send_unfinished_free();
        if (size > 0 && !LOAD(torch.is_trusted) && is_tracing())
            confirm(address, size, device >> 8);
        if (!is_tracing() || totals_are_wanted())
            send_usage(PROBE_USAGE, address, size, allocated, reserved, device >> 8);
    }
    ((void (*)(u64, s64, u64, u64, u64))torch.real_usage)(address, size, allocated, reserved,
                                                          device);
}

static void note_usage_oom(const u64 *arguments) {
    if ((u8)arguments[3] == DEVICE_TYPE_CUDA)
        send_usage(PROBE_USAGE_OOM, 0, arguments[0], arguments[1], arguments[2], arguments[3] >> 8);
}

// parseArgs(this, text). Both of libstdc++'s strings begin with a pointer to their characters.
static void note_settings(u64 text, u32 form) {
    if (!may_send(true)) return;
    if (form == SETTINGS_OPTIONAL && !*(u8 *)(text + STRING_BYTES))
        text = 0;
    else if (form != SETTINGS_CHARS)
        text = word_at(text);
    struct bytes_record record = {.header = header_for(RECORD_BYTES, PROBE_SETTINGS)};
    if (text) memcpy(record.bytes, (char *)text, strnlen((char *)text, sizeof record.bytes - 1));
    send_event(&record, sizeof record);
}

// setMemoryFraction(this, double, device)
static void note_fraction(const struct call *call) {
    if (!may_send(true)) return;
    struct allocator_record record = allocator_record(PROBE_FRACTION, call->arguments[1]);
    record.action = true;
    memcpy(&record.address, &call->real, sizeof call->real);
    send_event(&record, sizeof record);
}

// The pool calls all begin (this, device, pool).
static void note_pool_call(const struct call *call) {
    if (!may_send(false)) return;
    struct allocator_record record = allocator_record(call->hook->probe, call->arguments[1]);
    memcpy(record.pool, &call->arguments[2], sizeof record.pool);
    send_event(&record, sizeof record);
}

static u64 on_empty_cache(const struct call *call) {
    if (may_send_event(false)) {
        struct stacks stacks = python_stacks();
        struct allocator_record record = allocator_record(PROBE_EMPTY_CACHE, NO_DEVICE);
        record.stacks = stacks;
        send_event(&record, sizeof record);
    }
    cuda.emptying_sp = (u64)call;
    u64 result = proceed(call);
    cuda.emptying_sp = 0;
    return result;
}
