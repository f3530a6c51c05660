"""Turns the preload engine off and on from inside the job that it records, for benchmark.py.

The engine cannot attach to a running job, and two starts of a job differ by more than it costs.
Off, the library's hooks only pass calls on, and its tracker is taken out of PyTorch's list, so that
PyTorch does not prepare events for it either.
"""

import ctypes
import os
import struct
from collections.abc import Iterator
from pathlib import Path

ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
FUNCTION_BYTES = 32
# More than either of PyTorch's allocator objects takes.
OBJECT_BYTES = 64 << 10


def mappings(name: str) -> list[tuple[range, str]]:
    rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    found = [(row[0].split("-"), row[-1]) for row in rows if name in row[-1]]
    return [(range(int(start, 16), int(end, 16)), path) for (start, end), path in found]


def words(address: int, size: int) -> tuple[int, ...]:
    """As many as can be read."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        try:
            data = os.pread(memory.fileno(), size, address)
        except (OSError, OverflowError):
            return ()
    return struct.unpack_from(f"{len(data) // 8}Q", data)


def vectors(address: int, size: int) -> Iterator[tuple[int, int]]:
    """What looks like a std::vector of `size` bytes in an object: its place and its contents'."""
    found = words(address, OBJECT_BYTES)
    for index, (start, end, room) in enumerate(zip(found, found[1:], found[2:], strict=False)):
        if end - start == size and end <= room:
            yield address + 8 * index, start


def tracker_list(devices: int) -> int:
    """The address of the first GPU's list of trackers, which holds only the library's."""
    library = [span for span, _ in mappings("libingero-preload")]
    allocator = ctypes.c_uint64.in_dll(ctypes.CDLL(mappings("libc10_cuda")[0][1]), ALLOCATOR)
    for _, per_device in vectors(allocator.value, 8 * devices):
        for device in words(per_device, 8):
            for place, function in vectors(device, FUNCTION_BYTES):
                if any(it in span for it in words(function, FUNCTION_BYTES) for span in library):
                    return place
    raise LookupError("the library has no tracker in this process")


class Switch:
    def __init__(self, devices: int) -> None:
        place = tracker_list(devices)
        self.start, self.end = (ctypes.c_uint64.from_address(place + it) for it in (0, 8))
        attach = ctypes.CDLL(None).shmat
        attach.restype = ctypes.c_void_p
        segment = int(os.environ["INGERO_RECORD_RING"].split(":")[0])
        # The first word of recorder/preload/shared.h's `struct shared`.
        self.closed = ctypes.c_uint64.from_address(attach(segment, None, 0))

    def turn(self, on: bool) -> None:
        """Call it only while no other thread allocates."""
        self.closed.value = not on
        self.end.value = self.start.value + FUNCTION_BYTES * on
