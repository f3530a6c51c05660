/* A pluggable allocator that can give its memory back and take it again at the same addresses, as
 * vLLM's sleep mode does. node_jobs.py builds it. */
#include <stddef.h>
#include <stdint.h>

int cuMemAddressReserve(uint64_t *, size_t, size_t, uint64_t, uint64_t);
int cuMemCreate(uint64_t *, size_t, const void *, uint64_t), cuMemRelease(uint64_t);
int cuMemMap(uint64_t, size_t, size_t, uint64_t, uint64_t), cuMemUnmap(uint64_t, size_t);
int cuMemSetAccess(uint64_t, size_t, const void *, size_t);

enum { PINNED = 1, ON_DEVICE = 1, READ_WRITE = 3 };
static struct segment { uint64_t address, size, handle; int device; } segments[64];
static int count;

static int create_and_map(struct segment *it) {
  int properties[8] = {PINNED, 0, ON_DEVICE, it->device}, access[] = {ON_DEVICE, it->device, READ_WRITE};
  return cuMemCreate(&it->handle, it->size, properties, 0)
             ?: cuMemMap(it->address, it->size, 0, it->handle, 0)
             ?: cuMemSetAccess(it->address, it->size, access, 1);
}

uint64_t allocate(size_t size, int device, void *stream) {
  struct segment *it = &segments[count++];
  *it = (struct segment){.size = size, .device = device};
  return cuMemAddressReserve(&it->address, size, 0, 0, 0) || create_and_map(it) ? 0 : it->address;
}

/* The jobs keep their pool to the end. */
void release(uint64_t address, size_t size, int device, void *stream) {}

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
