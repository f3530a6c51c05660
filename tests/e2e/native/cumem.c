/* An allocator like that of vLLM's sleep mode, over the fake driver. Preloaded, it stands between
 * PyTorch and cudaMalloc as a MemPool's allocator does. */
#include <stddef.h>
#include <stdint.h>

int cuMemAddressReserve(uint64_t *, size_t, size_t, uint64_t, uint64_t);
int cuMemCreate(uint64_t *, size_t, const void *, uint64_t), cuMemRelease(uint64_t);
int cuMemMap(uint64_t, size_t, size_t, uint64_t, uint64_t), cuMemUnmap(uint64_t, size_t);
int cuMemAlloc_v2(uint64_t *, size_t);

static struct segment { uint64_t address, size, handle; } segments[64];
static int count, in_pool;

static int create_and_map(struct segment *segment) {
  int on_device_0[8] = {1, 0, 1, 0};
  return cuMemCreate(&segment->handle, segment->size, on_device_0, 0)
             ?: cuMemMap(segment->address, segment->size, 0, segment->handle, 0);
}

void use_pool(int is_used) { in_pool = is_used; }

int cudaMalloc(uint64_t *address, size_t size) {
  if (!in_pool) return cuMemAlloc_v2(address, size);
  cuMemAddressReserve(address, size, 0, 0, 0);
  segments[count] = (struct segment){*address, size};
  return create_and_map(&segments[count++]);
}

void fall_asleep(void) {
  for (int i = 0; i < count; i++) {
    cuMemUnmap(segments[i].address, segments[i].size);
    cuMemRelease(segments[i].handle);
  }
}

int wake_up(void) {
  int error = 0;
  for (int i = 0; i < count && !error; i++) error = create_and_map(&segments[i]);
  return error;
}
