"""Jobs whose memory moves outside PyTorch's allocator, or whose recorder is in trouble.

    ingero-record --buffer 256KiB -o CASE.ingcap -- python node_jobs.py CASE

Each needs an 80 GB GPU to itself. Several can be started at once: they take turns.
"""

import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

MIB, GIB = 1 << 20, 1 << 30
kept: list[object] = []


def buffer(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def nccl_starved() -> None:
    """NCCL sets itself up at the first collective, when PyTorch's idle cache has the card."""
    value = torch.ones(1024, device="cuda")
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    buffer(torch.cuda.mem_get_info()[0] - 24 * MIB)
    torch.distributed.all_reduce(value)


def launch_starved() -> None:
    """A kernel is loaded at its first launch, and there is no room for it."""
    value = torch.empty(64, 64, device="cuda")
    buffer(torch.cuda.mem_get_info()[0] - 4 * MIB)
    value.sort().values.cumsum(0).softmax(0).topk(3).values.sum().item()


def fall_asleep() -> ctypes.CDLL:
    """Loads 60 GiB into a pool, and gives the memory back behind PyTorch's back."""
    library = f"{tempfile.mkdtemp()}/sleeper.so"
    source = Path(__file__).with_name("sleeper.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "allocate", "release")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        kept.extend([allocator, pool, [buffer(20 * GIB) for _ in range(3)]])
    time.sleep(0.3)
    engine = ctypes.CDLL(library)
    engine.fall_asleep()
    return engine


def train() -> None:
    activations = buffer(50 * GIB)
    time.sleep(0.3)
    del activations


def sleep_and_wake() -> None:
    engine = fall_asleep()
    train()
    torch.cuda.empty_cache()
    error = engine.wake_up()
    time.sleep(0.3)
    os._exit(error)


def failed_wake() -> None:
    engine = fall_asleep()
    train()
    error = engine.wake_up()
    time.sleep(0.3)
    os._exit(error)


def full_ring() -> None:
    """Stops its recorder, overfills the ring, and then runs out of memory."""
    buffer(MIB)
    time.sleep(0.3)
    os.kill(os.getppid(), signal.SIGSTOP)
    try:
        for _ in range(20_000):
            buffer(MIB)
        kept.extend(buffer(10 * GIB) for _ in range(6))
        buffer(30 * GIB)
    finally:
        os.kill(os.getppid(), signal.SIGCONT)


def device_reset() -> None:
    """Takes 50 GiB twice, with a reset and no free between."""
    runtime = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).split('.')[0]}")
    kept.extend([buffer(50 * GIB), torch.empty(MIB, pin_memory=True)])
    time.sleep(0.3)
    runtime.cudaDeviceReset()
    error = runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(50 * GIB))
    time.sleep(0.3)
    os._exit(error)


if __name__ == "__main__":
    turn = os.open(f"{tempfile.gettempdir()}/ingero-gpu.lock", os.O_CREAT)
    fcntl.flock(turn, fcntl.LOCK_EX)
    # The job before may still be giving its memory back.
    while torch.cuda.mem_get_info()[0] < 77 * GIB:
        time.sleep(0.1)
    globals()[sys.argv[1]]()
