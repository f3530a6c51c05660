"""The job whose probe output is job.tape. The tests beside it name its lines."""

import ctypes
import os
import sys

MIB = 1 << 20
lib = ctypes.CDLL(sys.argv[1] + "/libtorch_shim.so")
lib.torch_alloc.restype = ctypes.c_void_p
lib.torch_init()
os.close(1)
sys.stdin.readline()


class Layer:
    def forward(self, size: int, stream: int = 0) -> ctypes.c_void_p:
        return ctypes.c_void_p(lib.torch_alloc(ctypes.c_size_t(size), ctypes.c_void_p(stream)))


small = Layer().forward(1000)
shared = Layer().forward(30 * MIB, stream=32)
lib.fake_stream_set_busy(48, 1)
lib.torch_record_stream(shared, 48)
lib.torch_free(shared)
lib.torch_free(small)
lib.fake_stream_set_busy(48, 0)
lib.torch_set_memory_fraction(ctypes.c_double(1))
Layer().forward(100_000 * MIB)
os._exit(3)
