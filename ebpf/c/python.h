// SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
// Walks CPython's frames. An event carries only a hash of its stack; the frames and the code
// objects are copied once, while they are certain to be alive.
#pragma once

#include "output.h"

enum { FEW_FRAMES = 64, MAX_PYTHON_THREADS = 1024 };

#define PYTHON_OR_RETURN                                                         \
    struct thread *thread = find_thread();                                       \
    if (!thread) return 0;                                                       \
    struct interpreter *python = bpf_map_lookup_elem(&interpreters, &thread->pid); \
    u32 *current = only(&generations);                                           \
    if (!python || !current) return 0

static __always_inline u64 mix(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 32;
}

static __always_inline u8 *copied(struct thread *thread, u64 offset) {
    asm volatile("" : "+r"(offset));
    return thread->copy + (offset > WINDOW_BYTES + SPARE_BYTES ? 0 : offset);
}

static __always_inline u64 copied_word(struct thread *thread, u64 offset) {
    return *(u64 *)copied(thread, offset);
}

// Empties the window, and has it filled when a frame just below `address` is next read.
static __always_inline void aim_window(struct thread *thread, u64 address) {
    thread->window_start = thread->window_end = address;
}

// Reads the frame at `address`, and gives the address of its caller.
//
// What a walk costs is its number of reads. From 3.11 a thread's frames lie one above another, so
// one read brings about ten. Those of generators, and the shims on the C stack, are read singly.
static __always_inline u64 read_frame(struct thread *thread, struct interpreter *python,
                                      u64 address, struct frame *frame) {
    u64 size = python->frame_bytes & 0x7f, end = address + size;
    if (thread->window_start - 1 - address < WINDOW_BYTES) {
        // The page below may not be mapped.
        u64 length = (address & 0xfff) + size;
        asm volatile("" : "+r"(length));
        if (length > WINDOW_BYTES) length = WINDOW_BYTES;
        bpf_probe_read_user(thread->copy, length, (void *)end - length);
        thread->window_start = end - length;
        thread->window_end = end;
    }
    u64 at = address - thread->window_start;
    int is_apart = address < thread->window_start || end > thread->window_end;
    if (is_apart) bpf_probe_read_user(thread->copy + (at = WINDOW_BYTES), size, (void *)address);

    u8 *bytes = copied(thread, at);
    u8 owner = bytes[python->frame_owner & 0x7f] & python->frame_owner_mask;
    // From 3.14 the pointer's low bits are a tag.
    frame->code = *(u64 *)(bytes + (python->frame_code & 0x78)) & ~7ull;
    frame->instruction = *(u64 *)(bytes + (python->frame_instruction & 0x78));
    frame->instruction &= python->instruction_mask;
    if (owner >= FIRST_SHIM_OWNER) *frame = (struct frame){CODE_NONE, 0};
    if (is_apart && owner == OWNED_BY_THREAD) aim_window(thread, address);
    return *(u64 *)(bytes + (python->frame_previous & 0x78));
}

// Copies a thread state as far as its id, and gives whether it is the running thread's. The id is
// a pthread_t, which lies at the thread pointer or just below it.
static __always_inline int read_state(struct thread *thread, struct interpreter *python, u64 state) {
    bpf_probe_read_user(thread->copy + WINDOW_BYTES, (u8)(python->thread_id + 8), (void *)state);
    return thread->pointer - copied_word(thread, WINDOW_BYTES + python->thread_id) < 4096;
}

// The innermost frame of the state that was last read, ready to be walked from.
static __always_inline u64 top_frame(struct thread *thread, struct interpreter *python) {
    u64 top = copied_word(thread, WINDOW_BYTES + python->thread_frame);
    if (top && python->cframe_frame != ABSENT) top = read_word(top + python->cframe_frame);
    aim_window(thread, top + 1);
    return top;
}

static __always_inline u64 seed(struct interpreter *python, u32 generation) {
    return mix(mix(python->id, python->epoch), generation);
}

static __always_inline struct pair code_key(struct interpreter *python, u32 generation,
                                            u64 code) {
    return (struct pair){mix(python->id, generation), code};
}

static __always_inline struct span string_span(struct interpreter *python, u64 string) {
    u32 state = read_int(string + UNICODE_STATE), width = state >> 2 & 7;
    u64 data = string + (state & UNICODE_ASCII ? python->ascii_data : python->compact_data);
    if (!(state & UNICODE_COMPACT)) data = read_word(string + python->compact_data);
    return (struct span){data, read_word(string + OBJECT_LENGTH) * width, width, 0};
}

static __always_inline void copy_span(void *to, u64 room, struct span *span) {
    u64 length = span->length;
    // Keeps the compiler from testing one register and passing another.
    asm volatile("" : "+r"(length));
    if (length <= room) span->copied = !bpf_probe_read_user(to, length, (void *)span->address);
}

static __always_inline int send_code(struct thread *thread, struct interpreter *python, u64 code,
                                     struct span *table, const u64 table_room) {
    struct code_record *record = reserve(sizeof *record + table_room, thread->is_vital);
    if (!record) return 0;
    record->header = header_for(RECORD_CODE, thread->pid, thread->tid);
    record->address = code;
    record->first_line = read_int(code + python->code_first_line);
    record->first_traceable =
        python->code_first_traceable == ABSENT ? 0 : read_int(code + python->code_first_traceable);
    record->name = string_span(python, read_word(code + python->code_qualified_name));
    record->file = string_span(python, read_word(code + python->code_file));
    record->table = *table;
    copy_span(record->name_bytes, NAME_BYTES, &record->name);
    copy_span(record->file_bytes, FILE_BYTES, &record->file);
    copy_span(record + 1, table_room, &record->table);
    send(record);
    return 1;
}

enum { DESCRIBE_FAILED, DESCRIBE_NOT_CODE, DESCRIBE_UNTRACKED, DESCRIBE_DONE };

__noinline int describe_code(u64 code) {
    PYTHON_OR_RETURN;
    u32 generation = *current;
    struct pair key = code_key(python, generation, code);
    if (bpf_map_lookup_elem(&sent_codes, &key)) return DESCRIBE_DONE;
    u64 type = read_word(code + OBJECT_TYPE);
    if (type != python->code_type) return type ? DESCRIBE_NOT_CODE : DESCRIBE_FAILED;
    u64 bytes = read_word(code + python->code_table);
    struct span table = {bytes + BYTES_DATA, read_word(bytes + OBJECT_LENGTH), 1, 0};
    // A reservation's size must be a constant.
    int sent = table.length <= 1 << 10    ? send_code(thread, python, code, &table, 1 << 10)
               : table.length <= 16 << 10 ? send_code(thread, python, code, &table, 16 << 10)
                                          : send_code(thread, python, code, &table, 128 << 10);
    if (!sent) return DESCRIBE_FAILED;
    int full = bpf_map_update_elem(&sent_codes, &key, &generation, UPDATE_ANY);
    return full ? DESCRIBE_UNTRACKED : DESCRIBE_DONE;
}

// Takes `thread->walk` one frame further.
__noinline int describe_frame(u64 address) {
    PYTHON_OR_RETURN;
    struct frame frame;
    thread->walk.next = read_frame(thread, python, address, &frame);
    thread->walk.hash = mix(mix(thread->walk.hash, frame.code), frame.instruction);
    int outcome = frame.code ? describe_code(frame.code) : DESCRIBE_NOT_CODE;
    if (outcome == DESCRIBE_NOT_CODE) frame.code = CODE_NONE;
    if (outcome == DESCRIBE_FAILED) frame.code = CODE_UNREADABLE;
    if (outcome == DESCRIBE_FAILED || outcome == DESCRIBE_UNTRACKED) thread->walk.incomplete = 1;
    thread->walk.frame = frame;
    return 0;
}

static __always_inline u64 send_frames(struct thread *thread, const u64 room) {
    struct stack_record *record =
        reserve(sizeof *record + room * sizeof(struct frame), thread->is_vital);
    if (!record) return 0;
    record->header = header_for(RECORD_STACK, thread->pid, thread->tid);
    record->depth = 0;
    struct frame *frames = (struct frame *)(record + 1);
    for (u64 i = 0; i < room && thread->walk.next; i++) {
        describe_frame(thread->walk.next);
        frames[i] = thread->walk.frame;
        record->depth = i + 1;
    }
    u64 id = record->id = thread->walk.hash | 1;
    send(record);
    return id;
}

// The stack is hashed afresh, since one borrowed from another thread may have moved on.
__noinline u64 send_stack(u64 top, u64 depth) {
    PYTHON_OR_RETURN;
    u32 generation = *current;
    aim_window(thread, top + 1);
    thread->walk = (struct walk){.next = top, .hash = seed(python, generation)};
    u64 id = depth <= FEW_FRAMES ? send_frames(thread, FEW_FRAMES) : send_frames(thread, MAX_FRAMES);
    if (id && !thread->walk.incomplete)
        bpf_map_update_elem(&sent_stacks, &id, &generation, UPDATE_ANY);
    return id;
}

__noinline u64 identify_stack(u64 top) {
    PYTHON_OR_RETURN;
    u64 hash = seed(python, *current), address = top, depth = 0;
    for (; depth < MAX_FRAMES && address; depth++) {
        struct frame frame;
        address = read_frame(thread, python, address, &frame);
        hash = mix(mix(hash, frame.code), frame.instruction);
    }
    hash |= 1;
    return bpf_map_lookup_elem(&sent_stacks, &hash) ? hash : send_stack(top, depth);
}

// The GIL is released around most of PyTorch, so the running thread is not the one that holds it.
__noinline u64 own_top_frame(void) {
    PYTHON_OR_RETURN;
    if (thread->python_thread && read_state(thread, python, thread->python_thread)) {
        u64 top = top_frame(thread, python);
        if (top) return top;
    }
    // A thread can only have gained a state if the interpreter has made one since the last search.
    if (!thread->interpreter) thread->interpreter = read_word(python->main_interpreter);
    u64 made = read_word(thread->interpreter + python->threads_made);
    if (made == thread->threads_made) return 0;
    thread->threads_made = made;
    thread->python_thread = 0;
    u64 state = read_word(thread->interpreter + python->threads_head);
    for (u32 i = 0; i < MAX_PYTHON_THREADS && state; i++) {
        if (read_state(thread, python, state)) {
            thread->python_thread = state;
            return top_frame(thread, python);
        }
        state = copied_word(thread, WINDOW_BYTES + python->thread_next);
    }
    return 0;
}

// The top frame of another thread, if it is one of the functions that wait for the autograd engine.
__noinline u64 frame_in_backward(u64 state) {
    PYTHON_OR_RETURN;
    u64 top = read_state(thread, python, state) ? 0 : top_frame(thread, python);
    if (!top) return 0;
    struct frame frame;
    read_frame(thread, python, top, &frame);
    if (!frame.code) return 0;
    if (frame.code == thread->backward_code && python->epoch == thread->backward_epoch) return top;
    u64 string = read_word(frame.code + python->code_name), name[3] = {};
    bpf_probe_read_user_str(name, sizeof name, (void *)string + python->ascii_data);
    int waits = (name[0] == 0x64617267 /* "grad" */ && thread->is_autograd) ||
                (name[0] == 0x647261776b636162 /* "backward" */ && name[1] == 0) ||
                (name[0] == 0x5f656e69676e655f && name[1] == 0x6b6361625f6e7572 &&
                 name[2] == 0x64726177 /* "_engine_run_backward" */);
    if (!waits) return 0;
    thread->backward_code = frame.code;
    thread->backward_epoch = python->epoch;
    return top;
}

__noinline u64 backward_top_frame(void) {
    PYTHON_OR_RETURN;
    u64 top = thread->backward_thread ? frame_in_backward(thread->backward_thread) : 0;
    if (top) return top;
    thread->backward_thread = 0;
    u64 state = read_word(read_word(python->main_interpreter) + python->threads_head);
    for (u32 i = 0; i < MAX_PYTHON_THREADS && state; i++) {
        if ((top = frame_in_backward(state))) {
            thread->backward_thread = state;
            return top;
        }
        state = read_word(state + python->thread_next);
    }
    return 0;
}

static __always_inline struct stacks python_stacks(struct thread *thread, int is_vital) {
    thread->is_vital = is_vital;
    struct stacks stacks = {};
    u64 top = own_top_frame();
    if (top) stacks.own = identify_stack(top);
    // The autograd thread has frames of its own inside hooks and custom functions.
    if ((thread->is_autograd || (!top && thread->is_unnamed)) && (top = backward_top_frame()))
        stacks.backward = identify_stack(top);
    return stacks;
}

static __always_inline int collector_is_running(struct thread *thread) {
    struct interpreter *python = bpf_map_lookup_elem(&interpreters, &thread->pid);
    if (!python) return 0;
    if (!thread->interpreter) thread->interpreter = read_word(python->main_interpreter);
    return read_int(thread->interpreter + python->gc_collecting) == 1;
}

// The address may next hold another function, so nothing that was hashed with it is valid now.
static __always_inline void forget_code(u32 pid, u64 code) {
    struct interpreter *python = bpf_map_lookup_elem(&interpreters, &pid);
    u32 *current = only(&generations);
    if (!python || !current) return;
    struct pair key = code_key(python, *current, code);
    if (bpf_map_delete_elem(&sent_codes, &key) == 0) python->epoch++;
}
