/* The calls that PyTorch's allocator does not make, with CUDA's signatures. Every allocation is at
 * 0x1000 times its size, and one of over a terabyte is refused. */
#include <stdint.h>
#include <time.h>
typedef uint64_t u64;

/* Each function gets a body of its own, as in the real libraries. */
#define API __attribute__((noipa)) int
#define ALLOC(name, ...) \
  API name(u64 *out, u64 size, ##__VA_ARGS__) { return size >> 40 ? 2 : (*out = size << 12, 0); }
#define PITCHED(name) \
  API name(u64 *out, u64 *pitch, u64 width, u64 height) { return *out = 0x9000, *pitch = 512, 0; }
#define PLAIN(name) API name() { return 0; }

ALLOC(cuMemAlloc_v2)
ALLOC(cuMemAllocManaged, int flags)
ALLOC(cuMemAllocAsync, u64 stream)
ALLOC(cuMemAllocAsync_ptsz, u64 stream)
ALLOC(cuMemAllocFromPoolAsync, u64 pool, u64 stream)
ALLOC(cuMemCreate, void *properties)
ALLOC(cuMemAddressReserve)
ALLOC(cudaMallocManaged, int flags)
ALLOC(cudaMallocAsync_ptsz, u64 stream)
PITCHED(cuMemAllocPitch_v2)
PITCHED(cudaMallocPitch)
PLAIN(cuMemFree_v2)
PLAIN(cuMemFreeAsync)
PLAIN(cudaFreeAsync_ptsz)
PLAIN(cuMemMap)
PLAIN(cuMemUnmap)
PLAIN(cuMemRelease)
PLAIN(cudaStreamSynchronize_ptsz)
PLAIN(cuCtxSetCurrent)
PLAIN(cudaSetDevice)

API cuMemGetInfo_v2(u64 *free, u64 *total) { return *free = 30, *total = 80, 0; }
API cuDevicePrimaryCtxRetain(u64 *context, int device) { return *context = 0xc000 + device, 0; }

/* Built with -O2, this is a tail call. */
API cudaMalloc(u64 *out, u64 size) { return cuMemAlloc_v2(out, size); }

/* Spins, as the driver does, for that many microseconds. */
API cuCtxSynchronize_v2(int microseconds) {
  struct timespec began, now;
  clock_gettime(CLOCK_MONOTONIC, &began);
  do clock_gettime(CLOCK_MONOTONIC, &now);
  while ((now.tv_sec - began.tv_sec) * 1000000 + (now.tv_nsec - began.tv_nsec) / 1000 < microseconds);
  return 0;
}

/* Contexts. */
API cuCtxCreate_v2(u64 *context, int flags, int device) { return *context = 0xd000 + device, 0; }
PLAIN(cuCtxDestroy_v2)
PLAIN(cuDevicePrimaryCtxReset_v2)
PLAIN(cudaDeviceReset)

/* Pinned host memory. */
ALLOC(cuMemHostAlloc, int flags)
ALLOC(cudaMallocHost)
PLAIN(cuMemHostRegister_v2)
PLAIN(cudaFreeHost)

/* These take memory of no stated size. Each gives its second argument as its result. */
#define UNSIZED(name) API name(u64 first, int result) { return result; }
UNSIZED(cuStreamCreate)
UNSIZED(cuModuleLoadData)
UNSIZED(cuCtxSetLimit)
UNSIZED(cudaGraphInstantiate)
UNSIZED(cuMemPoolCreate)
API cudaStreamCreateWithFlags(u64 first, int result) { return cuStreamCreate(first, result); }

/* A call that is recorded only when refused, around one that always is. */
API cuGraphUpload(u64 *out) { return cuMemAlloc_v2(out, 11); }

PLAIN(cudaGetErrorString)
