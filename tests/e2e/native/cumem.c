/* The GPU jobs' sleeping allocator, over the fake driver. Preloaded, it stands between PyTorch and
 * cudaMalloc as a MemPool's allocator does. */
#include "../../gpu/sleeper.c"

int cuMemAlloc_v2(uint64_t *, size_t);

static int in_pool;

void use_pool(int is_used) { in_pool = is_used; }

int cudaMalloc(uint64_t *address, size_t size) {
  enum { OUT_OF_MEMORY = 2 };
  if (!in_pool) return cuMemAlloc_v2(address, size);
  return (*address = allocate(size, 0, NULL)) ? 0 : OUT_OF_MEMORY;
}
