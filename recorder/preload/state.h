// What the library knows of its process and of each thread.
#pragma once

#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "shared.h"

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_RELEASE)
#define ADD(word, amount) __atomic_fetch_add(&(word), amount, __ATOMIC_ACQ_REL)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

// Between two tensors PyTorch runs enough code to empty the nearest caches, so an event costs about
// as much as the lines and pages that it touches. These keep its code, and its data, together.
#define RARE __attribute__((cold, noinline))
#define OFTEN __attribute__((hot))
#define INLINE __attribute__((always_inline)) inline
#define OFTEN_READ __attribute__((section(".data")))

// Leaves errno as it was when the enclosing block ends, since the job may be about to read it.
#define KEEP_ERRNO __attribute__((cleanup(restore_errno), unused)) int kept_errno = errno
static void restore_errno(int *kept) { errno = *kept; }

// Null in a process that is not recorded.
static OFTEN_READ struct shared *shared;

static struct {
    u32 pid, forks;
    u64 identity;
    char first_name[16];
    u32 view, python, gaps;
    // The facts are sent again before the next record whenever these two differ.
    u64 facts_known, facts_sent;
    bool has_events;
} process OFTEN_READ;

struct thread {
    u32 tid;
    bool is_autograd, is_unnamed;
    bool is_vital; // whether what it now sends may use the end of the ring
    u64 *waiting_place;
};

// A preloaded library may use this model, in which an access cannot allocate.
#define PER_THREAD static __thread __attribute__((tls_model("initial-exec")))
PER_THREAD struct thread thread;

static bool replace(u64 *word, u64 expected, u64 value) {
    return __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQ_REL,
                                       __ATOMIC_ACQUIRE);
}

static u64 word_at(u64 address) { return *(volatile u64 *)address; }
static u32 int_at(u64 address) { return *(volatile u32 *)address; }

static bool is_recording(void) { return !LOAD(shared->control.closed); }

static void learn(u32 *fact, u32 value) {
    STORE(*fact, value);
    ADD(process.facts_known, 1);
}

static void note_gap(u32 gap) {
    if (!(process.gaps & gap)) learn(&process.gaps, process.gaps | gap);
}

static RARE void meet_thread(void) {
    KEEP_ERRNO;
    char name[16] = {0};
    prctl(PR_GET_NAME, name);
    thread.is_autograd = !memcmp(name, "pt_autog", 8);
    // Older releases do not name the autograd threads.
    thread.is_unnamed = !memcmp(name, process.first_name, 8);
    thread.tid = syscall(SYS_gettid);
}

// The kernel reads the mask before it refuses the nonsensical `how`, and no sandbox forbids the
// call.
static RARE bool is_readable(u64 address) {
    KEEP_ERRNO;
    return address && (syscall(SYS_rt_sigprocmask, ~0, address, 0, 8) == 0 || errno != EFAULT);
}

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}
