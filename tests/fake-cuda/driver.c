/* A fake libcuda.so.1: devices with a capacity, addresses with nothing behind them, and events. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fake.h"

#define MAX_DEVICES 16
#define MAX_STREAMS 1024
#define PAGE (2ull << 20)
#define TOP 0x7f0000000000ull

/* A range of addresses, or a cuMemCreate handle. `device` is -1 where no memory backs it. */
struct range { uint64_t start, size; int device; };
struct stream { void *handle; int busy; uint64_t recorded, completed; };
struct event { struct stream *stream; uint64_t ticket; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct { uint64_t capacity, foreign, used; } devices[MAX_DEVICES];
static int device_count = 1, capturing;
static __thread int current;
static struct range *ranges; /* highest address first */
static size_t range_count;
static uint64_t last_address;
static struct stream streams[MAX_STREAMS];
static size_t stream_count;

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)

__attribute__((constructor)) static void configure(void) {
  const char *count = getenv("FAKE_CUDA_DEVICES"), *capacity = getenv("FAKE_CUDA_CAPACITY");
  if (count && atoi(count) > 0 && atoi(count) <= MAX_DEVICES) device_count = atoi(count);
  for (int i = 0; i < MAX_DEVICES; i++)
    devices[i].capacity = capacity ? strtoull(capacity, NULL, 10) : 80ull << 30;
}

int fake_device_count(void) { return device_count; }
uint64_t fake_capacity(int device) { return devices[device].capacity; }
void fake_set_capacity(int device, uint64_t bytes) { devices[device].capacity = bytes; }
uint64_t fake_foreign(int device) { return devices[device].foreign; }
void fake_set_foreign(int device, uint64_t bytes) { devices[device].foreign = bytes; }
uint64_t fake_used(int device) { return devices[device].used; }
uint64_t fake_last_address(void) { return last_address; }
int fake_device(void) { return current; }
void fake_set_device(int device) { current = device; }
void fake_set_capturing(int value) { capturing = value; }
int fake_capturing(void) { return capturing; }

static uint64_t whole_pages(uint64_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

static uint64_t free_bytes(int device) {
  uint64_t taken = devices[device].used + devices[device].foreign;
  return taken < devices[device].capacity ? devices[device].capacity - taken : 0;
}

/* Like the real driver, this hands out addresses downwards and reuses the highest gap that fits. */
static int claim(uint64_t *address, uint64_t size, int device) {
  uint64_t end = TOP;
  size_t i = 0;
  for (; i < range_count && end - (ranges[i].start + ranges[i].size) < size; i++)
    end = ranges[i].start;
  if (end <= size) return OUT_OF_MEMORY;
  ranges = realloc(ranges, (range_count + 1) * sizeof *ranges);
  memmove(ranges + i + 1, ranges + i, (range_count++ - i) * sizeof *ranges);
  ranges[i] = (struct range){end - size, size, device};
  if (device >= 0) devices[device].used += size;
  *address = last_address = end - size;
  return OK;
}

static int release(uint64_t address) {
  for (size_t i = 0; i < range_count; i++) {
    if (ranges[i].start != address) continue;
    if (ranges[i].device >= 0) devices[ranges[i].device].used -= ranges[i].size;
    memmove(ranges + i, ranges + i + 1, (--range_count - i) * sizeof *ranges);
    return OK;
  }
  return INVALID_VALUE;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
  LOCKED;
  if (size == 0) return INVALID_VALUE;
  if (size > free_bytes(current) / PAGE * PAGE) return OUT_OF_MEMORY;
  return claim(address, whole_pages(size), current);
}

int cuMemFree_v2(uint64_t address) {
  LOCKED;
  return release(address);
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  LOCKED;
  *free = free_bytes(current), *total = devices[current].capacity;
  return OK;
}

int cuMemAddressReserve(uint64_t *address, size_t size, size_t alignment, uint64_t hint,
                        uint64_t flags) {
  LOCKED;
  return claim(address, whole_pages(size), -1);
}

int cuMemAddressFree(uint64_t address, size_t size) {
  LOCKED;
  return release(address);
}

/* The start of CUmemAllocationProp. */
struct properties { int type, handle_types, location_type, device; };

int cuMemCreate(struct range **handle, size_t size, const struct properties *properties,
                uint64_t flags) {
  LOCKED;
  int device = properties ? properties->device : current;
  if (size > free_bytes(device)) return OUT_OF_MEMORY;
  devices[device].used += size;
  *handle = malloc(sizeof **handle);
  **handle = (struct range){0, size, device};
  return OK;
}

int cuMemRelease(struct range *handle) {
  LOCKED;
  devices[handle->device].used -= handle->size;
  free(handle);
  return OK;
}

/* These take the lock only to have a body that a probe can sit in. */
int cuMemMap(uint64_t address, size_t size, size_t offset, struct range *handle, uint64_t flags) {
  LOCKED;
  return size == handle->size ? OK : INVALID_VALUE;
}

int cuMemUnmap(uint64_t address, size_t size) {
  LOCKED;
  return OK;
}

int cuInit(unsigned flags) { return OK; }
int cuMemSetAccess(uint64_t address, size_t size, const void *access, size_t count) { return OK; }
int cuMemGetAllocationGranularity(size_t *size, const void *p, int o) { return *size = PAGE, OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = 0, OK; }
int cuCtxGetCurrent(void **context) { return *context = &devices[current], OK; }
int cuCtxGetDevice(int *device) { return *device = current, OK; }

int cuGetErrorString(int error, const char **text) {
  *text = error == OUT_OF_MEMORY ? "out of memory" : "error in the fake CUDA driver";
  return OK;
}

/* PyTorch 2.5 to 2.7 insist on finding these by name. */
static int unsupported(void) { return NOT_SUPPORTED; }
#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuMemsetD32Async)
UNSUPPORTED(cuStreamWriteValue32)
UNSUPPORTED(cuMulticastAddDevice)
UNSUPPORTED(cuMulticastBindMem)
UNSUPPORTED(cuMulticastCreate)

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
  void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  char newer[128];
  snprintf(newer, sizeof newer, "%s_v2", name);
  *function = dlsym(self, newer) ?: dlsym(self, name) ?: (void *)unsupported;
  if (found) *found = 0;
  return OK;
}

static struct stream *stream_of(void *handle) {
  for (size_t i = 0; i < stream_count; i++)
    if (streams[i].handle == handle) return &streams[i];
  if (stream_count == MAX_STREAMS) abort();
  streams[stream_count].handle = handle;
  return &streams[stream_count++];
}

void fake_stream_set_busy(void *handle, int busy) {
  LOCKED;
  struct stream *stream = stream_of(handle);
  stream->busy = busy;
  if (!busy) stream->completed = stream->recorded;
}

void fake_stream_advance(void *handle, uint64_t events) {
  LOCKED;
  struct stream *stream = stream_of(handle);
  uint64_t waiting = stream->recorded - stream->completed;
  stream->completed += events < waiting ? events : waiting;
}

int cuEventCreate(struct event **event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return OK;
}

int cuEventDestroy_v2(struct event *event) { return free(event), OK; }

int cuEventRecord(struct event *event, void *handle) {
  LOCKED;
  struct stream *stream = stream_of(handle);
  *event = (struct event){stream, ++stream->recorded};
  if (!stream->busy) stream->completed = stream->recorded;
  return OK;
}

int cuEventQuery(struct event *event) {
  LOCKED;
  return event->stream && event->stream->completed < event->ticket ? NOT_READY : OK;
}

int cuEventSynchronize(struct event *event) {
  LOCKED;
  if (event->stream && event->stream->completed < event->ticket)
    event->stream->completed = event->ticket;
  return OK;
}

int cuStreamSynchronize(void *handle) { return fake_stream_advance(handle, UINT64_MAX), OK; }

int cuCtxSynchronize(void) {
  LOCKED;
  for (size_t i = 0; i < stream_count; i++) streams[i].completed = streams[i].recorded;
  return OK;
}
