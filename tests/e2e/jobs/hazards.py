"""Jobs that could trip up a library loaded into them: python hazards.py CASE."""

import contextlib
import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

from fake import GIB, MIB, alloc, counters, free, lib, tell, wait


def _engine_run_backward(size: int) -> None:
    ctypes.CDLL("./libengine.so").run(lib.torch_alloc, size, None)


def busy_day() -> None:
    """Streams that hold frees back, backward passes, emptied caches and an OOM, at random."""
    live: list[int] = []
    for step in range(1500):
        stream = random.choice([0, 0, 32, 48])
        live.append(alloc(int(2 ** random.uniform(8, 26)), stream))
        if random.random() < 0.2:
            lib.torch_record_stream(live[-1], random.choice([32, 48]))
        while live and random.random() < 0.48:
            free(live.pop(random.randrange(len(live))))
        if step % 50 == 0:
            lib.fake_stream_set_busy(48, random.random() < 0.5)
            _engine_run_backward(1000 + step)
        if step % 400 == 399:
            lib.torch_empty_cache()
    with contextlib.suppress(MemoryError):
        alloc(100 * GIB)
    tell(counters())


def surroundings() -> None:
    """Tells what a job could notice of a guest."""
    alloc(MIB)
    refused = lib.torch_set_settings(b"no_such_setting:1")
    loader = ctypes.CDLL(None)
    loader.dlerror.restype = ctypes.c_char_p
    status = Path("/proc/self/status").read_text().splitlines()
    maps = Path("/proc/self/maps").read_text().splitlines()
    tell(
        {
            "exception": refused,
            "dlerror": str(loader.dlerror()),
            "cuda_is_global": hasattr(loader, "cudaMalloc"),
            "descriptors": sorted(os.listdir("/proc/self/fd")),
            "status": [it for it in status if it.startswith(("Threads", "SigBlk", "SigCgt"))],
            "allocator": [it.split()[1] for it in maps if it.endswith("libc10_cuda.so")],
            "counters": counters(),
        }
    )


def closes_everything() -> None:
    alloc(1001)
    os.closerange(3, 1 << 16)
    alloc(1002)
    code = f"import sys; sys.path[0] = {sys.path[0]!r}; import fake; fake.alloc(1003)"
    subprocess.run([sys.executable, "-c", code], check=True, close_fds=True)


def killed() -> None:
    tell(os.getpid())
    wait()
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    for size in range(1, 2001):
        alloc(size)
    os.kill(os.getpid(), signal.SIGKILL)


def unread() -> None:
    """Makes more events than a small ring holds, runs out of memory, and starts a child."""
    tell(os.getpid())
    wait()
    for _ in range(20_000):
        free(alloc(512))
    with contextlib.suppress(MemoryError):
        alloc(100 * GIB)
    child = subprocess.run(
        [sys.executable, __file__, "surroundings"], capture_output=True, check=True
    )
    tell(child.stderr.decode())
    wait()


def spin() -> None:
    while True:
        free(alloc(4096))


def workers() -> None:
    """Forks, as a DataLoader does, while daemon threads allocate. They still do at its exit."""
    for _ in range(2):
        threading.Thread(target=spin, daemon=True).start()
    for number in range(8):
        if (child := os.fork()) == 0:
            # Python's own exit would wait for the allocator's lock, which a thread may have held.
            os._exit(number)
        tell([child, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])])


def ranks() -> None:
    """Starts two ranks in sessions of their own, as torchrun does."""
    command = [sys.executable, __file__, "rank"]
    started = [
        subprocess.Popen(command, env={**os.environ, "RANK": rank}, start_new_session=True)
        for rank in "01"
    ]
    tell([[rank.pid, rank.wait()] for rank in started])


def rank() -> None:
    for _ in range(5000):
        free(alloc(1000 + int(os.environ["RANK"])))
    sys.exit(3 * int(os.environ["RANK"]))


def holds_the_gil() -> None:
    """Another thread allocates while this one waits for it with the GIL held."""
    ctypes.PyDLL("./libengine.so").run(lib.torch_alloc, 777, None)


def looks_up_the_driver() -> None:
    """Reaches the driver as NCCL and a statically linked runtime do."""
    look_up, function = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2, ctypes.c_void_p()
    assert look_up(b"cuMemAlloc", ctypes.byref(function), 13000, 0, None) == 0
    allocate = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(function.value or 0)
    tell([allocate(ctypes.byref(function), size) for size in (GIB, 100 * GIB)])


if __name__ == "__main__":
    random.seed(0)
    globals()[sys.argv[1]]()
