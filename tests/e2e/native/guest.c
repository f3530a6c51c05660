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

/* Something for RTLD_NEXT to look past. */
int getloadavg(double *loads, int count) { return -1; }

__attribute__((destructor)) static void tell(void) {
  int (*next)(double *, int) = dlsym(RTLD_NEXT, "getloadavg");
  void *own = dlsym(RTLD_DEFAULT, "getloadavg");
  if (mallocs) printf("[%d, %d, %d]\n", mallocs, reports, next && next != own);
}
