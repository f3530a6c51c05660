/* An NVML for the recorder: three GPUs, used by whoever the file `users` lists as `GPU PID BYTES`.
 * The files `no-driver` and `unified` make it fail in those ways, and `open` exists while it is. */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9 };

struct memory { unsigned version; uint64_t total, reserved, free, used; };
struct process { unsigned pid; uint64_t used; unsigned instances[2]; };

int nvmlInit_v2(void) {
  return access("no-driver", F_OK) ? fclose(fopen("open", "w")) : DRIVER_NOT_LOADED;
}

int nvmlShutdown(void) { return unlink("open"), 0; }
int nvmlDeviceGetMinorNumber(long device, unsigned *minor) { return *minor = device, 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 3, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { return *device = index, 0; }
int nvmlDeviceGetUUID(long device, char *text) { return sprintf(text, "GPU-%ld", device), 0; }
int nvmlDeviceGetName(long device, char *text) { return sprintf(text, "Fake GPU"), 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *count, struct process *out) {
  FILE *file = fopen("users", "r");
  struct process user = {0};
  unsigned found = 0, room = *count;
  for (long gpu; file && fscanf(file, "%ld %u %lu", &gpu, &user.pid, &user.used) == 3;)
    if (gpu == device && found++ < room) out[found - 1] = user;
  if (file) fclose(file);
  *count = found;
  return found > room ? 7 : 0;
}

int nvmlDeviceGetMemoryInfo_v2(long device, struct memory *memory) {
  if (!access("unified", F_OK)) return NOT_SUPPORTED;
  struct process users[8];
  unsigned count = 8;
  nvmlDeviceGetComputeRunningProcesses_v3(device, &count, users);
  *memory = (struct memory){.total = 81ull << 30, .reserved = 1ull << 30};
  while (count--) memory->used += users[count].used;
  /* With the file `growing`, each reading is overtaken at once by the users that it lists. */
  rename("growing", "users");
  memory->free = memory->total - memory->reserved - memory->used;
  return 0;
}
