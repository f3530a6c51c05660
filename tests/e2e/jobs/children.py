"""Starts a child in each usual way. Every child allocates at once, and tells its pid and size."""

import multiprocessing
import os
import subprocess
import sys

from fake import alloc, tell


def work(size: int) -> None:
    alloc(size)
    tell([os.getpid(), size])


if __name__ == "__main__" and len(sys.argv) > 1:
    work(int(sys.argv[1]))
elif __name__ == "__main__":
    for size, context in enumerate(map(multiprocessing.get_context, ["fork", "spawn"]), 1001):
        child = context.Process(target=work, args=(size,))  # type: ignore[attr-defined]
        child.start()
        child.join()
    subprocess.run([sys.executable, __file__, "1003"], check=True)
    subprocess.run([sys.executable, __file__, "1004"], check=True, start_new_session=True)
    work(1005)
    os.execv(sys.executable, [sys.executable, __file__, "1006"])
