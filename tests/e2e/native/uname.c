/* Preloaded, it gives the kernel the version of RHEL 10's. */
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

int uname(struct utsname *name) {
  int result = syscall(SYS_uname, name);
  strcpy(name->release, "6.12.0-55.9.1.el10_0.x86_64");
  return result;
}
