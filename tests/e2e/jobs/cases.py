"""Small jobs on PyTorch's allocator: python cases.py CASE. Each tells the test what to expect."""

import contextlib
import ctypes
import gc
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from fake import GIB, MIB, alloc, counters, free, lib, tell, wait


def every_event() -> None:
    small, shared = alloc(1000), alloc(30 * MIB, stream=32)
    tell([small, shared])
    lib.fake_stream_set_busy(48, 1)
    lib.torch_record_stream(shared, 48)
    free(shared)
    free(small)
    lib.fake_stream_set_busy(48, 0)
    lib.torch_empty_cache()

    lib.torch_set_memory_fraction(0.123)
    lib.torch_set_settings(b"max_split_size_mb:64")
    for _ in range(2):
        lib.torch_graph_begin(7)
        free(alloc(5 * MIB))
        lib.torch_graph_end(7)
    lib.torch_pool_release(7)
    alloc(2000)
    lib.torch_pool_release(7)

    class Cycle:
        def __init__(self) -> None:
            self.address, self.itself = alloc(4096), self

        def __del__(self) -> None:
            free(self.address)

    Cycle()
    gc.collect()


def catch_oom() -> None:
    for _ in range(3):
        try:
            alloc(100 * GIB)
        except MemoryError:
            tell("caught")
    alloc(GIB)
    tell("carried on")


def shuffle(live: list[int], steps: int) -> None:
    for _ in range(steps):
        live.append(alloc(int(2 ** random.uniform(8, 27))))
        while live and random.random() < 0.48:
            free(live.pop(random.randrange(len(live))))


def mixed() -> None:
    """Mixed sizes and lifetimes, and then a request that cannot be met."""
    shuffle([], 1500)
    with contextlib.suppress(MemoryError):
        alloc(100 * GIB)
    tell(counters())
    sys.exit(1)


def on_request() -> None:
    """Holds some memory, and then takes as many steps as each line of input says."""
    live: list[int] = []
    shuffle(live, 200)
    tell(os.getpid())
    for line in sys.stdin:
        if line == "end\n":
            break
        shuffle(live, int(line.strip() or 100))
        tell(counters())


def pin_segments() -> None:
    """Leaves 16 segments of 4 GiB, each with 1 GiB in use."""
    for segment in [alloc(4 * GIB) for _ in range(16)]:
        free(segment)
    pairs = [(alloc(GIB), alloc(3 * GIB)) for _ in range(16)]
    for _, large in pairs:
        free(large)


def idle_then_oom() -> None:
    pin_segments()
    tell(os.getpid())
    wait()
    alloc(17 * GIB)


def own_settings() -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "garbage_collection_threshold:0.9"
    lib.torch_set_settings(b"expandable_segments:False")
    idle_then_oom()


def oversized_step() -> None:
    for count in [30] * 100 + [400]:
        step = [alloc(256 * MIB) for _ in range(count)]
        time.sleep(0.004)
        for address in step:
            free(address)


def falls_back() -> None:
    lib.cudaSetDevice(1)
    with contextlib.suppress(MemoryError):
        alloc(100 * GIB)
    lib.cudaSetDevice(0)
    alloc(GIB)


def flood_then_oom() -> None:
    """Makes more events than a small ring holds, fills the GPU, and asks for more."""
    tell(os.getpid())
    wait()
    for _ in range(5000):
        free(alloc(MIB))
    for _ in range(6):
        alloc(10 * GIB)
    alloc(30 * GIB)


def many_ooms() -> None:
    tell(os.getpid())
    wait()
    for _ in range(2000):
        with contextlib.suppress(MemoryError):
            alloc(100 * GIB)
    alloc(90 * GIB)


def fall_asleep() -> ctypes.CDLL:
    """Loads 60 GiB into a pool, and gives the memory back behind PyTorch's back, as vLLM does."""
    engine = ctypes.CDLL("./cumem.so")
    lib.torch_graph_begin(1)
    engine.use_pool(1)
    for _ in range(3):
        alloc(20 * GIB)
    engine.use_pool(0)
    lib.torch_graph_end(1)
    engine.fall_asleep()
    return engine


def sleep_and_wake() -> None:
    engine = fall_asleep()
    free(alloc(50 * GIB))
    lib.torch_empty_cache()
    sys.exit(engine.wake_up())


def failed_wake() -> None:
    engine = fall_asleep()
    free(alloc(50 * GIB))
    sys.exit(engine.wake_up())


def starved_stream() -> None:
    """Leaves the GPU to idle cache, so that another library cannot even make a stream."""
    driver = ctypes.CDLL("./libcuda.so.1")
    free(alloc(80 * GIB - 20 * MIB))
    lib.cudaMemGetInfo(ctypes.byref(ctypes.c_size_t()), ctypes.byref(ctypes.c_size_t()))
    sys.exit(driver.cuStreamCreate(0, 2))


def reset() -> None:
    driver = ctypes.CDLL("./libcuda.so.1")
    alloc(30 * GIB)
    driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_size_t()), GIB)
    driver.cudaDeviceReset()
    driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_size_t()), MIB)


def tight_loop() -> None:
    for index in range(100_000):
        free(alloc(256 << index % 8))


def endless_code() -> None:
    kept = [compile(f"free(alloc({size}))", f"{size}.py", "exec") for size in range(1, 25_001)]
    for code in kept:
        exec(code)


def long_run() -> None:
    """Keeps a block throughout, and runs out of memory once, early on."""
    alloc(123_456)
    live: list[int] = []
    for step in range(120):
        shuffle(live, 500)
        while live:
            free(live.pop())
        if step == 12:
            with contextlib.suppress(MemoryError):
                alloc(100 * GIB)
        time.sleep(0.05)


def second_device() -> None:
    """Chooses its GPUs only after its start, as many scripts do."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,0"
    lib.cudaSetDevice(1)
    alloc(MIB)
    tell(os.getpid())
    wait()


def async_backend() -> None:
    lib.torch_alloc(MIB, 0)


def crowded() -> None:
    """Spins in a CUDA call on one CPU, beside a busy child."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    # Keeps the rest of the machine off that CPU, where it would be the rival instead.
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_RR, os.sched_param(1))
    driver = ctypes.CDLL("./libcuda.so.1")
    code = "open('/proc/self/comm', 'w').write('pt_data_worker')\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", code]) as worker:
        while Path(f"/proc/{worker.pid}/comm").read_text() != "pt_data_worker\n":
            time.sleep(0.01)
        tell([os.getpid(), worker.pid])
        for _ in range(5):
            driver.cuCtxSynchronize_v2(200_000)
        worker.kill()


def host_memory_hog() -> None:
    alloc(MIB)
    tell(os.getpid())
    wait()
    tell(len(b"x" * GIB))


if __name__ == "__main__":
    random.seed(0)
    globals()[sys.argv[1]]()
