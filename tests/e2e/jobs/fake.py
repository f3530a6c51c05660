"""PyTorch's real allocator over the fake driver, for the jobs beside this file."""

import ctypes
import json
import os
import sys
from ctypes import c_char_p, c_double, c_int64, c_size_t, c_uint64, c_void_p

MIB, GIB = 1 << 20, 1 << 30
COUNTERS = ("allocated", "reserved", "active", "inactive_split", "peak_allocated", "peak_reserved")

lib = ctypes.CDLL(os.environ["FAKE_TORCH"] + "/libtorch_shim.so")
for name, arguments in {
    "torch_alloc": [c_size_t, c_void_p],
    "torch_free": [c_void_p],
    "torch_record_stream": [c_void_p, c_void_p],
    "torch_set_memory_fraction": [c_double],
    "torch_set_settings": [c_char_p],
    "torch_graph_begin": [c_uint64],
    "torch_graph_end": [c_uint64],
    "torch_pool_release": [c_uint64],
}.items():
    getattr(lib, name).argtypes = arguments
lib.torch_alloc.restype = c_void_p
assert lib.torch_init() == 0


def alloc(size: int, stream: int = 0) -> int:
    address: int | None = lib.torch_alloc(size, stream)
    if address is None:
        raise MemoryError
    return address


def free(address: int) -> None:
    assert lib.torch_free(address) == 0


def counters() -> dict[str, int]:
    values = (c_int64 * 16)()
    assert lib.torch_get_stats(values) == 0
    return dict(zip(COUNTERS, values, strict=False))


def tell(value: object) -> None:
    """Give the test one line of JSON."""
    print(json.dumps(value), flush=True)


def wait() -> None:
    """Wait for the test to send a line, or to close standard input."""
    sys.stdin.readline()
