// Finds the process's CPython, and reads the calling thread's frames. They cannot change while that
// thread is in here, so no GIL is needed. Another thread's frames are never read.
#pragma once

#include "facts.h"
#include "objects.h"

// A wrong offset would crash the job, so the first walks test every pointer before they follow it.
enum { TRIAL_WALKS = 32 };
// tp_flags, and two of its bits, which are part of Python's stable ABI.
enum { TYPE_FLAGS = 168, TYPE_IS_BYTES = 1 << 27, TYPE_IS_STRING = 1 << 28 };

static struct {
    struct interpreter layout;
    u64 (*own_state)(void), (*main_interpreter)(void);
    int (*is_finalizing)(void);
    void (*free_code)(u64 code);
    int trials_left;
} python OFTEN_READ;

static void code_freed(u64 code);

static bool walks_python(void) { return LOAD(process.python) == PYTHON_WALKED; }

static u64 defined(const char *name) { return definitions_of(name).address; }

// Gives the minor number of a Python 3, or 0. Py_GetVersion may be called at any time.
static u32 read_version(const char *(*get_version)(void)) {
    const char *text = get_version();
    u64 length = strspn(text, "0123456789.");
    memcpy(python_version, text, length < sizeof python_version ? length : 0);
    u32 minor = 0;
    if (!strncmp(text, "3.", 2))
        for (text += 2; *text >= '0' && *text <= '9'; text++) minor = minor * 10 + *text - '0';
    return minor;
}

static u32 prepare_walks(u32 minor) {
    const struct known_python *known = 0;
    for (u32 i = 0; i < shared->plan.python_count && i < MAX_PYTHONS; i++)
        if (shared->plan.pythons[i].minor == minor) known = &shared->plan.pythons[i];
    if (!shared->plan.wants_stacks) return PYTHON_UNWANTED;
    if (!known) return PYTHON_UNKNOWN_VERSION;
    if (defined("_Py_DecRefShared")) return PYTHON_FREE_THREADED;
    if (defined("_Py_ForgetReference") && minor < 13) return PYTHON_TRACES_REFERENCES;

    python.layout = known->layout;
    python.layout.code_type = defined("PyCode_Type");
    python.own_state = (void *)defined("PyGILState_GetThisThreadState");
    python.main_interpreter = (void *)defined("PyInterpreterState_Main");
    python.is_finalizing = (void *)(defined("Py_IsFinalizing") ?: defined("_Py_IsFinalizing"));
    u64 runtime = defined("_PyRuntime"), stated_at = known->threads_head_stated_at;
    if (!python.layout.code_type || !python.own_state || !python.main_interpreter ||
        !python.is_finalizing || !runtime ||
        (stated_at && word_at(runtime + stated_at) != python.layout.threads_head))
        return PYTHON_ODD_LAYOUT;

    python.trials_left = TRIAL_WALKS;
    u64 *deallocator = (u64 *)(python.layout.code_type + TYPE_DEALLOC);
    python.free_code = (void *)*deallocator;
    STORE(*deallocator, (u64)code_freed);
    return PYTHON_WALKED;
}

// Called whenever the process shows that it may use a GPU. Any other is left alone.
static RARE void find_python(void) {
    static u64 is_taken;
    if (LOAD(is_taken)) return;
    u64 get_version = defined("Py_GetVersion");
    if (get_version && replace(&is_taken, false, true))
        learn(&process.python, prepare_walks(read_version((void *)get_version)));
}

// Reads the frame at `address`, and gives the address of its caller.
static INLINE u64 read_frame(u64 address, struct frame *frame) {
    const struct interpreter *layout = &python.layout;
    bool is_shim =
        layout->frame_owner_mask && *(u8 *)(address + layout->frame_owner) >= FIRST_SHIM_OWNER;
    // From 3.14 the pointer's low bits are a tag.
    frame->code = is_shim ? CODE_NONE : word_at(address + layout->frame_code) & ~7ull;
    frame->instruction =
        is_shim ? 0 : word_at(address + layout->frame_instruction) & layout->instruction_mask;
    return word_at(address + layout->frame_previous);
}

static bool is_code(u64 object) {
    return object && word_at(object + OBJECT_TYPE) == python.layout.code_type;
}

static bool has_field(u64 object, u64 offset, u64 type_flag) {
    u64 field = word_at(object + offset);
    u64 type = is_readable(field + OBJECT_TYPE) ? word_at(field + OBJECT_TYPE) : 0;
    return is_readable(type + TYPE_FLAGS) && word_at(type + TYPE_FLAGS) & type_flag;
}

static RARE bool code_is_sound(u64 code) {
    const struct interpreter *layout = &python.layout;
    return has_field(code, layout->code_name, TYPE_IS_STRING) &&
           has_field(code, layout->code_qualified_name, TYPE_IS_STRING) &&
           has_field(code, layout->code_file, TYPE_IS_STRING) &&
           has_field(code, layout->code_table, TYPE_IS_BYTES);
}

static RARE bool frames_are_sound(u64 address) {
    for (u32 depth = 0; depth < MAX_FRAMES && address; depth++) {
        if (!is_readable(address) || !is_readable(address + python.layout.frame_bytes - 8))
            return false;
        struct frame frame;
        address = read_frame(address, &frame);
        if (!frame.code) continue;
        if (!is_readable(frame.code + OBJECT_TYPE)) return false;
        if (is_code(frame.code) && !code_is_sound(frame.code)) return false;
    }
    return true;
}

static RARE u64 give_up_walking(void) {
    learn(&process.python, PYTHON_ODD_LAYOUT);
    return 0;
}

// The calling thread's innermost frame, or 0.
static INLINE u64 own_top_frame(bool has_gil) {
    // At exit Python frees the states of daemon threads under them, having first said so.
    u64 state = walks_python() && (has_gil || !python.is_finalizing()) ? python.own_state() : 0;
    u64 top = state ? word_at(state + python.layout.thread_frame) : 0;
    if (!top || (!has_gil && python.is_finalizing())) return 0;
    bool is_trial = LOAD(python.trials_left) > 0;
    if (is_trial && word_at(state + python.layout.thread_id) != (u64)pthread_self())
        return give_up_walking();
    if (python.layout.cframe_frame != ABSENT) {
        if (is_trial && !is_readable(top + python.layout.cframe_frame)) return give_up_walking();
        top = word_at(top + python.layout.cframe_frame);
    }
    if (!is_trial || !top) return top;
    if (!frames_are_sound(top)) return give_up_walking();
    ADD(python.trials_left, -1);
    return top;
}

static bool collector_is_running(void) {
    u64 interpreter = walks_python() ? python.main_interpreter() : 0;
    return interpreter && int_at(interpreter + python.layout.gc_collecting) == 1;
}
