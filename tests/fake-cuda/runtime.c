/* A fake libcudart. As in the real one, each call goes on to the driver. The build script adds a
 * stub that fails for every other function that PyTorch imports. */
#include <stddef.h>
#include <string.h>

#include "fake.h"

int cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *), cuMemGetInfo_v2(size_t *, size_t *);
int cuEventCreate(void **, unsigned), cuEventDestroy_v2(void *), cuEventRecord(void *, void *);
int cuEventQuery(void *), cuEventSynchronize(void *), cuStreamSynchronize(void *);
int cuCtxSynchronize(void), cuGetErrorString(int, const char **);
int cuGetProcAddress_v2(const char *, void **, int, uint64_t, int *);

static __thread int last_error;
static int noted(int error) { return error ? last_error = error : OK; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = OK;
  return error;
}

const char *cudaGetErrorString(int error) {
  const char *text;
  cuGetErrorString(error, &text);
  return text;
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cudaMalloc(void **address, size_t size) { return noted(cuMemAlloc_v2(address, size)); }
int cudaFree(void *address) { return address ? noted(cuMemFree_v2(address)) : OK; }
int cudaMemGetInfo(size_t *free, size_t *total) { return noted(cuMemGetInfo_v2(free, total)); }

int cudaDriverGetVersion(int *version) { return *version = 13000, OK; }
int cudaGetDeviceCount(int *count) { return *count = fake_device_count(), OK; }
int cudaGetDevice(int *device) { return *device = fake_device(), OK; }
int cudaSetDevice(int device) { return fake_set_device(device), OK; }
int cudaDeviceSynchronize(void) { return cuCtxSynchronize(); }

/* The start of cudaDeviceProp, which CUDA 12 and 13 share. Both are over 1,000 bytes long. */
struct properties { char name[256], ids[32]; size_t total; char rest[704]; };

int cudaGetDeviceProperties(struct properties *properties, int device) {
  *properties = (struct properties){.name = "Fake GPU", .total = fake_capacity(device)};
  return OK;
}

int cudaGetDeviceProperties_v2(struct properties *properties, int device) {
  return cudaGetDeviceProperties(properties, device);
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *found) {
  return cuGetProcAddress_v2(name, function, 0, flags, found);
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     uint64_t flags, int *found) {
  return cuGetProcAddress_v2(name, function, version, flags, found);
}

int cudaEventCreateWithFlags(void **event, unsigned flags) { return cuEventCreate(event, flags); }
int cudaEventDestroy(void *event) { return cuEventDestroy_v2(event); }
int cudaEventRecord(void *event, void *stream) { return cuEventRecord(event, stream); }
int cudaEventQuery(void *event) { return noted(cuEventQuery(event)); }
int cudaEventSynchronize(void *event) { return cuEventSynchronize(event); }

int cudaEventRecordWithFlags(void *event, void *stream, unsigned flags) {
  return cuEventRecord(event, stream);
}

int cudaStreamSynchronize(void *stream) { return cuStreamSynchronize(stream); }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = fake_capturing(), OK; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return OK; }
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { return *low = 0, *high = -3, OK; }

int cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *id) {
  if (id) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}
