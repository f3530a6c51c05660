/* A program with no Python and no PyTorch, whose first act is a CUDA call. It links to cuda.c. */
#include "call.h"

int main(void) {
  uint64_t words[2], out = (uint64_t)&words[0], other = (uint64_t)&words[1];
  int on_device_5[] = {1, 0, 1, 5}, on_host[] = {1, 0, 3, 0};
  CALL(cudaMalloc, out, 1);
  CALL(cuMemAlloc_v2, out, 1ull << 41);
  CALL(cuMemFree_v2, 0x1000);
  CALL(cudaSetDevice, 2);
  CALL(cudaMallocManaged, out, 2, 1);
  CALL(cuMemAllocManaged, out, 3, 1);
  CALL(cudaMallocAsync_ptsz, out, 4, 0x10);
  CALL(cuMemAllocAsync, out, 5, 0x20);
  CALL(cuMemAllocAsync_ptsz, out, 6, 0x30);
  CALL(cuMemAllocFromPoolAsync, out, 7, 0xbad, 0x40);
  CALL(cudaFreeAsync_ptsz, 0x4000, 0x10);
  CALL(cuMemFreeAsync, 0x5000, 0x20);
  CALL(cuDevicePrimaryCtxRetain, out, 3);
  CALL(cuCtxSetCurrent, words[0]);
  CALL(cudaMallocPitch, out, other, 500, 2);
  CALL(cuMemAllocPitch_v2, out, other, 500, 4);
  CALL(cuMemAddressReserve, out, 8);
  CALL(cuMemCreate, out, 9, (uint64_t)on_device_5);
  CALL(cuMemCreate, out, 10, (uint64_t)on_host);
  CALL(cuMemMap, 0x8000, 9, 0, 0x9000);
  CALL(cuMemUnmap, 0x8000, 9);
  CALL(cuMemRelease, 0x9000);
  CALL(cuMemGetInfo_v2, out, other);
  CALL(cudaStreamSynchronize_ptsz, 0x10);
  CALL(cuCtxSynchronize_v2, 20000);
  return 0;
}
