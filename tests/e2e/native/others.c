/* The calls that are not plain allocations, in the sequence that its argument names. */
#include <string.h>

#include "call.h"

static uint64_t word;
#define OUT (uint64_t)&word
enum { REFUSED = 2, OTHER_ERROR = 1 };

static void refusals(void) {
  /* Neither a table of all errors, nor a success, nor another error is a refusal. */
  for (int error = 0; error < 4; error++) CALL(cudaGetErrorString, error);
  CALL(cudaStreamCreateWithFlags, 0, 0);
  CALL(cuModuleLoadData, 0, OTHER_ERROR);
  CALL(cuGraphUpload, OUT);
  /* As after a kernel launch that failed. */
  CALL(cudaGetErrorString, REFUSED);
  CALL(cudaStreamCreateWithFlags, 0, REFUSED);
  CALL(cudaGetErrorString, REFUSED);
  CALL(cuModuleLoadData, 0, REFUSED);
  CALL(cuCtxSetLimit, 0, REFUSED);
  CALL(cudaGraphInstantiate, 0, REFUSED);
  CALL(cuMemPoolCreate, 0, REFUSED);
}

static void host(void) {
  int on_host[] = {1, 0, 3, 0}, in_domain_1_of_device_4[] = {1, 0, 6, 0x0104};
  CALL(cudaMallocHost, OUT, 1);
  CALL(cuMemHostRegister_v2, 0x7000, 2);
  CALL(cudaFreeHost, 0x1000);
  CALL(cuMemHostAlloc, OUT, 1ull << 41);
  CALL(cuMemCreate, OUT, 1ull << 41, (uint64_t)on_host);
  CALL(cuMemCreate, OUT, 3, (uint64_t)in_domain_1_of_device_4);
}

static void contexts(void) {
  CALL(cuMemAlloc_v2, OUT, 1);
  CALL(cuCtxCreate_v2, OUT, 0, 1);
  CALL(cuMemAlloc_v2, OUT, 2);
  CALL(cudaDeviceReset, 0);
  CALL(cuCtxDestroy_v2, 0xd001);
  CALL(cudaDeviceReset, 0);
  CALL(cuDevicePrimaryCtxReset_v2, 3);
}

static void burst(void) {
  for (int i = 0; i < 2000; i++) CALL(cuMemAlloc_v2, OUT, 1);
}

int main(int count, char **words) {
#define RUN_IF_NAMED(name) if (!strcmp(words[1], #name)) name()
  RUN_IF_NAMED(refusals);
  RUN_IF_NAMED(host);
  RUN_IF_NAMED(contexts);
  RUN_IF_NAMED(burst);
  return 0;
}
