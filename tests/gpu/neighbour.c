/* What whole-node recording costs a process that uses no GPU: the nanoseconds of one system call,
 * one mapping of memory, and one switch between two processes on a CPU. Run it with no recorder,
 * beside an idle one, and beside one that has a GPU process to watch.
 *
 *     cc -O2 neighbour.c -o neighbour && taskset -c 2 ./neighbour
 */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int there[2], back[2];
static char byte;

static void call(void) { syscall(SYS_getppid); }
static void map(void) { munmap(mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096); }
static void round_trip(void) { (void)!(write(there[1], &byte, 1) + read(back[0], &byte, 1)); }

static double nanoseconds(void (*step)(void), int count) {
  struct timespec began, ended;
  clock_gettime(CLOCK_MONOTONIC, &began);
  for (int i = 0; i < count; i++) step();
  clock_gettime(CLOCK_MONOTONIC, &ended);
  return ((ended.tv_sec - began.tv_sec) * 1e9 + (ended.tv_nsec - began.tv_nsec)) / count;
}

int main(void) {
  if (pipe(there) || pipe(back)) return 1;
  if (!fork()) {
    close(there[1]);
    while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1) {}
    return 0;
  }
  printf("call %.0f  ", nanoseconds(call, 300000));
  printf("map %.0f  ", nanoseconds(map, 20000));
  printf("switch %.0f\n", nanoseconds(round_trip, 10000) / 2);
}
