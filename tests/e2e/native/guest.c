/* Another preloaded library. It stands in for cudaMalloc, as memory savers do, and for the function
 * through which torch.profiler hears of tensors, and tells how often each was called. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#define USAGE "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

static int mallocs, reports;

int cudaMalloc(void **address, size_t size) {
  int (*real)(void **, size_t) = dlsym(dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD), "cudaMalloc");
  return mallocs++, real(address, size);
}

void report(void) __asm__(USAGE);
void report(void) { reports++; }

/* RTLD_NEXT counts from the caller. The recorder's library comes after this one and exports that
 * name, so it is not found if that library has made the call in this one's place. */
__attribute__((destructor)) static void tell(void) {
  if (mallocs) printf("[%d, %d, %d]\n", mallocs, reports, dlsym(RTLD_NEXT, "__gmon_start__") != NULL);
}
