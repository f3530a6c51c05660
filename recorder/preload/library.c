// The library that `ingero-record --engine preload` loads into a job. It sends the records of
// records.h through shared memory, as the eBPF probes do through the kernel.
//
// It must never harm the job. So it changes no code, only pointers in data; it starts no thread,
// handles no signal, keeps no descriptor, calls no malloc, takes no lock of its own and never waits
// for the recorder. It needs nothing newer than glibc 2.17.
#include "imports.h"
#include "methods.h"

#include <sys/shm.h>
#include <sys/stat.h>

// The linker's names for the two ends of this library.
extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char _end[] __attribute__((visibility("hidden")));

static bool is_own_code(u64 address) { return address >= (u64)__ehdr_start && address < (u64)_end; }

static u64 dispatch(struct call *call) {
    if (!is_recording()) return proceed(call);
    // After a tail call from a hooked function, the return address is that of its hook.
    if (is_own_code(call->caller) && (u64)call < cuda.call_sp)
        call->caller = ((struct call *)cuda.call_sp)->caller;
    const u64 *arguments = call->arguments;
    switch (call->hook->probe) {
    case PROBE_CALL:
        return on_call(call);
    case PROBE_EMPTY_CACHE:
        return on_empty_cache(call);
    case HOOK_LOOKUP:
        return on_lookup(call);
    case HOOK_NATIVE_INIT:
        return on_native_init(call);
    case PROBE_ERROR_TEXT:
        note_error_text(call);
        break;
    case PROBE_SET_DEVICE:
        cuda.current = (struct context){0, arguments[0]};
        break;
    case PROBE_SET_CONTEXT:
        enter_context(known_context(arguments[0]));
        break;
    case PROBE_POP_CONTEXT:
        cuda.current = cuda.outer;
        break;
    case PROBE_SETTINGS:
        note_settings(arguments[1], call->hook->detail);
        break;
    case PROBE_FRACTION:
        note_fraction(call);
        break;
    case PROBE_POOL_HOLD:
    case PROBE_POOL_RELEASE:
    case PROBE_ASYNC_BACKEND:
        note_pool_call(call);
        break;
    case PROBE_USAGE_OOM:
        note_usage_oom(arguments);
        break;
    }
    return proceed(call);
}

static void announce_process(void) {
    process.pid = syscall(SYS_getpid);
    process.identity = now();
    process.has_events = false;
    process.facts_known++;
    prctl(PR_GET_NAME, process.first_name);
    struct process_record record = process_record(RECORD_START);
    if (is_recording()) send(&record, sizeof record);
}

static u64 pid_namespace(void) {
    // `stat` is a function of libc only from 2.33.
    struct stat file;
    return syscall(SYS_newfstatat, AT_FDCWD, "/proc/self/ns/pid", &file, 0) ? 0 : file.st_ino;
}

// The recorder would take a pid of another namespace for some other process's.
static bool is_stranger(struct shared *memory) {
    u64 own = pid_namespace();
    if (!own || own == memory->plan.pid_namespace) return false;
    ADD(memory->control.strangers, 1);
    return true;
}

static void in_forked_child(void) {
    KEEP_ERRNO;
    if (is_recording() && is_stranger(shared)) {
        static struct shared nothing;
        nothing.control.closed = true;
        shared = &nothing;
    }
    memset(waiting_stacks, 0, sizeof waiting_stacks);
    thread = (struct thread){0};
    process.forks++;
    announce_process();
}

// The recorder sees that a process has gone, but only a parent can ask the kernel for its status.
static void at_exit(int status, void *unused) {
    struct process_record record = process_record(RECORD_EXITING);
    record.status = status & 0xff;
    if (is_recording()) send(&record, sizeof record);
}

static u64 take_number(const char **text) {
    u64 number = 0;
    for (; **text >= '0' && **text <= '9'; ++*text) number = number * 10 + **text - '0';
    if (**text) ++*text;
    return number;
}

// The variable reads "segment:token". It may have travelled to another machine, as srun and ssh
// take it, where that number is some other segment or none.
static struct shared *attach(void) {
    const char *text = getenv("INGERO_RECORD_RING");
    if (!text) return 0;
    u64 id = take_number(&text), token = take_number(&text);
    struct shmid_ds segment;
    if (shmctl(id, IPC_STAT, &segment) || segment.shm_segsz <= RING_OFFSET) return 0;
    bool is_private = !(segment.shm_perm.mode & 077) && segment.shm_perm.uid == geteuid();
    struct shared *memory = is_private ? shmat(id, 0, 0) : (void *)-1;
    if (memory == (void *)-1) return 0;
    if (memory->plan.token == token && memory->plan.ring_bytes == segment.shm_segsz - RING_OFFSET &&
        !LOAD(memory->control.closed) && !is_stranger(memory))
        return memory;
    shmdt(memory);
    return 0;
}

int __register_atfork(void (*before)(void), void (*parent)(void), void (*child)(void), void *owner);

// Libraries that the program links to are set up before this one, so the first of them begins.
__attribute__((constructor)) static void begin(void) {
    static bool has_begun;
    if (has_begun || !environ) return;
    has_begun = true;
    KEEP_ERRNO;
    struct shared *memory = attach();
    if (!memory) return;
    ring = (u8 *)memory + RING_OFFSET;
    ring_bytes = memory->plan.ring_bytes;
    shared = memory;
    add_variables(&first_variables, FACT_FIRST_VARIABLE);
    announce_process();
    __register_atfork(0, 0, in_forked_child, 0);
    on_exit(at_exit, 0);
}

// The way in. The start-up code that the C library puts in every program and library calls it,
// if it exists, after that object is relocated and before its constructors run. Wrapping dlopen
// instead would change which folders dlopen searches, since that depends on its caller.
__attribute__((visibility("default"))) void __gmon_start__(void) {
    begin();
    KEEP_ERRNO;
    struct object object;
    if (!shared || !is_recording() || !find_object_at((u64)__builtin_return_address(0), &object))
        return;
    if (!object.symbols || !object.names || is_own_code(object.start)) return;
    const char *name = *object.path ? file_name(object.path) : program_invocation_short_name;
    remember_library(object.start, object.end, name);
    // The driver's own workings are left alone.
    if (exported(&object, "cuInit")) return;
    bool is_allocator = process.view == VIEW_NO_TORCH && find_wanted(IN_FILE_NAMES, name);
    hook_imports(&object, is_allocator);
    if (is_allocator) hook_allocator(&object);
}

// A program built with AddressSanitizer would otherwise refuse to start behind a preloaded library.
// Its check is for libraries that replace malloc. A program's own options take the place of these.
__attribute__((visibility("default"))) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}
