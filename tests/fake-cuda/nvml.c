/* A fake libnvidia-ml.so.1. It sees only the process that loaded it. */
#include <stdint.h>
#include <unistd.h>

#include "fake.h"

struct process { unsigned pid; uint64_t used; };

int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = fake_device_count(), OK; }

/* A handle is the device's index plus one. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
  return *device = index + 1, OK;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, uintptr_t *device) {
  return *device = fake_device() + 1, OK;
}

int nvmlDeviceGetComputeRunningProcesses(uintptr_t device, unsigned *count, struct process *out) {
  enum { INSUFFICIENT_SIZE = 7 };
  unsigned room = *count;
  *count = 1;
  if (room == 0) return INSUFFICIENT_SIZE;
  *out = (struct process){getpid(), fake_used(device - 1)};
  return OK;
}

#define UNSUPPORTED(name) int name(void) { return 3; }
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)

/* Leaves the caller's state as it is, which means that there is no fabric. */
int nvmlDeviceGetGpuFabricInfoV(uintptr_t device, void *info) { return OK; }
