// A hook stands between a caller and one function, and passes arguments and result through as they
// are. C++ exceptions pass through it too, so nothing may rely on the code after the call.
#pragma once

#include "state.h"

// As many as any hooked function has. Passing on more than were given only copies some stack.
enum { MAX_ARGUMENTS = 10 };
#define PARAMETERS u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j, double real

struct hook {
    u64 target;
    u32 probe, detail;
};

struct call {
    const struct hook *hook;
    u64 caller, arguments[MAX_ARGUMENTS];
    double real; // the first floating-point argument
};

static u64 proceed(const struct call *call) {
    const u64 *a = call->arguments;
    u64 (*target)(PARAMETERS) = (void *)call->hook->target;
    return target(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], call->real);
}

static __attribute__((noinline)) u64 dispatch(struct call *call);

// Each hook has a function of its own, compiled in, so no executable memory is made at run time.
// They are numbered in octal.
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n)                                    \
    EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) \
    EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define EACH_HOOK(X)                                        \
    SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01) SIXTY_FOUR(X, 02) \
    SIXTY_FOUR(X, 03) SIXTY_FOUR(X, 04) SIXTY_FOUR(X, 05)
enum { MAX_HOOKS = 6 * 64 };

static struct hook hooks[MAX_HOOKS];
static u64 hook_count;

#define DEFINE_ENTRY(n)                                                                    \
    static u64 entry_##n(PARAMETERS) {                                                     \
        u64 caller = (u64)__builtin_return_address(0);                                     \
        return dispatch(&(struct call){&hooks[n], caller, {a, b, c, d, e, f, g, h, i, j}, real}); \
    }
EACH_HOOK(DEFINE_ENTRY)
#define NAME_ENTRY(n) entry_##n,
static u64 (*const entries[MAX_HOOKS])(PARAMETERS) = {EACH_HOOK(NAME_ENTRY)};

// What to call in place of `target`. That is `target` itself if no hook is left.
static u64 hooked(u64 target, const struct wanted *wanted) {
    for (u64 i = 0; i < LOAD(hook_count) && i < MAX_HOOKS; i++) {
        struct hook *hook = &hooks[i];
        bool is_same = LOAD(hook->target) == target && hook->probe == wanted->probe &&
                       hook->detail == wanted->detail;
        if (is_same || target == (u64)entries[i]) return (u64)entries[i];
    }
    u64 i = ADD(hook_count, 1);
    if (i >= MAX_HOOKS) {
        note_gap(GAP_UNHOOKED_CALLS);
        return target;
    }
    hooks[i].probe = wanted->probe;
    hooks[i].detail = wanted->detail;
    STORE(hooks[i].target, target);
    return (u64)entries[i];
}

static bool matches(const u8 *pattern, const char *name) {
    for (; *pattern != '*'; pattern++, name++) {
        if (*pattern != (u8)*name) return false;
        if (!*name) return true;
    }
    do {
        if (matches(pattern + 1, name)) return true;
    } while (*name++);
    return false;
}

static u32 wanted_count(void) {
    return shared->plan.wanted_count < MAX_WANTED ? shared->plan.wanted_count : MAX_WANTED;
}

// The first entry for that place which `name` matches. PyTorch imports tens of thousands of names,
// so the plan is sorted by place and first letter, and the search starts by bisecting it.
static const struct wanted *find_wanted(u32 place, const char *name) {
    const struct wanted *all = shared->plan.wanted, *end = all + wanted_count();
    for (const struct wanted *high = end; all < high;) {
        const struct wanted *middle = all + (high - all) / 2;
        if (middle->place < place || (middle->place == place && middle->pattern[0] < (u8)*name))
            all = middle + 1;
        else
            high = middle;
    }
    for (; all < end && all->place == place && all->pattern[0] == (u8)*name; all++)
        if (matches(all->pattern, name)) return all;
    return 0;
}
