/* Runs a command in another root, as a container's runtime does: enter ROOT COMMAND...
 * It gives up the two capabilities that doing so takes. */
#include <linux/capability.h>
#include <sys/prctl.h>
#include <unistd.h>

int main(int count, char **words) {
  return chroot(words[1]) || chdir("/") || prctl(PR_CAPBSET_DROP, CAP_SYS_CHROOT) ||
         prctl(PR_CAPBSET_DROP, CAP_SETPCAP) || execvp(words[2], words + 2);
}
