#include <stdint.h>

/* Calls a function of cuda.c with up to four arguments. */
#define CALL(name, ...)                                           \
  do {                                                            \
    int name(uint64_t, uint64_t, uint64_t, uint64_t);             \
    uint64_t arguments[4] = {__VA_ARGS__};                        \
    name(arguments[0], arguments[1], arguments[2], arguments[3]); \
  } while (0)
