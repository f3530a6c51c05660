/* Stands in for PyTorch's autograd engine: works on a thread of its own while the caller waits. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stddef.h>

struct task { void *(*alloc)(size_t, void *); int size; void (*hook)(void); };

static void *work(void *argument) {
  struct task *task = argument;
  pthread_setname_np(pthread_self(), "pt_autograd_0");
  if (task->hook) task->hook();
  else task->alloc(task->size, NULL);
  return NULL;
}

int run(void *alloc, int size, void *hook) {
  pthread_t thread;
  struct task task = {alloc, size, hook};
  return pthread_create(&thread, NULL, work, &task) || pthread_join(thread, NULL);
}
