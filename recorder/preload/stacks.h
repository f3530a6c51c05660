// An event carries only a hash of its stack. The frames and the code objects are sent once, while
// they are certain to be alive.
#pragma once

#include "interpreter.h"

// Each has room for two of the drain's generations. An entry lies within PROBES of its home.
enum { STACK_PLACES = 1 << 15, CODE_PLACES = 1 << 15, PROBES = 8, STAMP_SHIFT = 48 };
enum { MAX_TABLE_BYTES = 128 << 10 };

static u64 sent_stacks[STACK_PLACES + PROBES];
// Each is an address, under the stamp of the generation that it was sent in.
static u64 sent_codes[CODE_PLACES + PROBES];
// Changes when a code object that is in some stack is freed.
static OFTEN_READ u64 code_epoch;

static const u64 GOLDEN_RATIO = 0x9e3779b97f4a7c15;

static u64 mix(u64 hash, u64 word) {
    hash = (hash ^ word) * GOLDEN_RATIO;
    return hash ^ hash >> 32;
}

// A forked child has sent nothing under its own pid, so a fork begins a generation too.
static u64 stamp(void) { return (u16)(LOAD(shared->control.generation) + process.forks); }

static u64 seed(void) {
    return mix(mix(mix(process.identity, process.pid), LOAD(code_epoch)), stamp());
}

// One multiplication a frame. Addresses differ in their low halves, so the two do not cancel.
static u64 add_frame(u64 hash, struct frame frame) {
    u64 word = frame.instruction + (frame.code << 32 | frame.code >> 32);
    return ((hash << 23 | hash >> 41) ^ word) * GOLDEN_RATIO;
}

static u64 *places_of_code(u64 code) { return &sent_codes[mix(0, code) % CODE_PLACES]; }
static u64 *places_of_stack(u64 id) { return &sent_stacks[(id >> 1) % STACK_PLACES]; }

static bool contains(u64 *places, u64 entry) {
    for (u32 i = 0; i < PROBES; i++)
        if (LOAD(places[i]) == entry) return true;
    return false;
}

// Stands in for the code type's deallocator. The address may next hold another function, so nothing
// that was hashed with it is valid now.
static void code_freed(u64 code) {
    u64 *places = places_of_code(code);
    for (u32 i = 0; i < PROBES; i++) {
        if ((LOAD(places[i]) ^ code) << (64 - STAMP_SHIFT)) continue;
        STORE(places[i], 0);
        ADD(code_epoch, 1);
    }
    python.free_code(code);
}

// Gives false if there is no room. Evicting a code object would let it be freed unnoticed.
static bool track_code(u64 *places, u64 entry) {
    for (u32 i = 0; i < PROBES; i++) {
        u64 old = LOAD(places[i]);
        bool is_stale = !old || (old ^ entry) >> STAMP_SHIFT;
        if (is_stale && replace(&places[i], old, entry)) return true;
    }
    return false;
}

static void track_stack(u64 id) {
    u64 *places = places_of_stack(id);
    for (u32 i = 0; i < PROBES; i++)
        if (replace(&places[i], 0, id)) return;
    // Old entries cannot be told from current ones. One that is still in use is merely sent again.
    static u32 turn;
    STORE(places[ADD(turn, 1) % PROBES], id);
}

// Text that is too long for the record is left for the recorder to read from the process.
static struct span copy_string(u64 string, u8 *copy, u64 room) {
    u32 state = int_at(string + UNICODE_STATE), width = state >> 2 & 7;
    u64 data =
        string + (state & UNICODE_ASCII ? python.layout.ascii_data : python.layout.compact_data);
    if (!(state & UNICODE_COMPACT)) data = word_at(string + python.layout.compact_data);
    u64 length = word_at(string + OBJECT_LENGTH) * width;
    bool fits = data && length <= room;
    if (fits) memcpy(copy, (void *)data, length);
    return (struct span){data, length, width, fits};
}

static bool send_code(u64 code) {
    const struct interpreter *layout = &python.layout;
    if (!code_is_sound(code)) return give_up_walking();
    struct code_record record = {.header = header_for(RECORD_CODE, 0), .address = code};
    record.first_line = int_at(code + layout->code_first_line);
    if (layout->code_first_traceable != ABSENT)
        record.first_traceable = int_at(code + layout->code_first_traceable);
    record.name =
        copy_string(word_at(code + layout->code_qualified_name), record.name_bytes, NAME_BYTES);
    record.file = copy_string(word_at(code + layout->code_file), record.file_bytes, FILE_BYTES);
    u64 table = word_at(code + layout->code_table), length = word_at(table + OBJECT_LENGTH);
    bool fits = length <= MAX_TABLE_BYTES;
    record.table = (struct span){table + BYTES_DATA, length, 1, fits};
    return send_parts(&record, sizeof record, (void *)record.table.address, fits ? length : 0);
}

// Gives false if the stack has to be sent again the next time.
static bool describe_frame(struct frame *frame) {
    if (!is_code(frame->code)) {
        frame->code = CODE_NONE;
        return true;
    }
    u64 *places = places_of_code(frame->code), entry = stamp() << STAMP_SHIFT ^ frame->code;
    if (contains(places, entry)) return true;
    if (send_code(frame->code)) return track_code(places, entry);
    frame->code = CODE_UNREADABLE;
    return false;
}

static RARE u64 send_stack(u64 address, u64 id) {
    struct frame frames[MAX_FRAMES];
    struct stack_record record = {header_for(RECORD_STACK, 0), id, 0};
    bool is_complete = true;
    for (; record.depth < MAX_FRAMES && address; record.depth++) {
        address = read_frame(address, &frames[record.depth]);
        is_complete &= describe_frame(&frames[record.depth]);
    }
    if (!send_parts(&record, sizeof record, frames, record.depth * sizeof *frames)) return 0;
    if (is_complete)
        track_stack(id);
    else
        ADD(code_epoch, 1); // One of its code objects may be freed unnoticed.
    return id;
}

static OFTEN u64 identify_stack(u64 top) {
    u64 hash = seed(), address = top;
    for (u32 depth = 0; depth < MAX_FRAMES && address; depth++) {
        struct frame frame;
        address = read_frame(address, &frame);
        hash = add_frame(hash, frame);
    }
    hash = mix(hash, 0) | 1;
    return contains(places_of_stack(hash), hash) ? hash : send_stack(top, hash);
}
