// A C interface to PyTorch's real caching allocator, for Rust and ctypes. No exception crosses it.
// Calls act on the thread's device (cudaSetDevice). For streams, see fake.h.
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

extern "C" {
#include "fake.h"
}

// libtorch_cuda would set these two up. The first is missing from older versions.
namespace c10::cuda::detail {
__attribute__((weak)) void init_p2p_access_cache(int64_t devices);
}
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*has)(DeviceIndex));
}

namespace caching = c10::cuda::CUDACachingAllocator;

namespace {
thread_local std::string last_error;

c10::DeviceIndex device() { return static_cast<c10::DeviceIndex>(fake_device()); }

template <class Call> int caught(Call call) {
  try {
    call();
    return 0;
  } catch (const c10::Error &error) {
    last_error = error.msg();
  } catch (const std::exception &error) {
    last_error = error.what();
  }
  return 1;
}

// Newer versions are told of a graph capture apart from the pool that it allocates to.
template <class Allocator> void mark_capture(Allocator *allocator, bool begin) {
  if constexpr (requires { allocator->markCaptureBegin(0); }) {
    begin ? allocator->markCaptureBegin(device()) : allocator->markCaptureEnd(device());
  }
  fake_set_capturing(begin);
}
} // namespace

// Functions that return int give 0 on success. On failure, see torch_last_error.
extern "C" {

const char *torch_last_error() { return last_error.c_str(); }

// Call once, before anything else.
int torch_init() {
  return caught([] {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    caching::get()->init(fake_device_count());
    if (auto init = c10::cuda::detail::init_p2p_access_cache) init(fake_device_count());
  });
}

// Null if the allocator threw, as it does when out of memory.
void *torch_alloc(size_t size, cudaStream_t stream) {
  void *address = nullptr;
  caught([&] { address = caching::get()->raw_alloc_with_stream(size, stream); });
  return address;
}

int torch_free(void *address) {
  return caught([&] { caching::get()->raw_delete(address); });
}

int torch_record_stream(void *address, cudaStream_t stream) {
  c10::DataPtr data(address, address, caching::get()->raw_deleter(), {c10::kCUDA, device()});
  int failed = caught([&] {
    caching::recordStream(data, stream ? c10::cuda::getStreamFromExternal(stream, device())
                                       : c10::cuda::getDefaultCUDAStream(device()));
  });
  data.release_context();
  return failed;
}

int torch_empty_cache() {
  return caught([] { caching::emptyCache(); });
}

int torch_set_memory_fraction(double fraction) {
  return caught([&] { caching::setMemoryFraction(fraction, device()); });
}

// As torch.cuda.memory._set_allocator_settings. PYTORCH_CUDA_ALLOC_CONF works too.
int torch_set_settings(const char *settings) {
  return caught([&] { caching::setAllocatorSettings(settings); });
}

// Until torch_graph_end, every allocation goes to the private pool (0, `pool`), as it does while
// torch.cuda.graph captures.
int torch_graph_begin(uint64_t pool) {
  return caught([&] {
    caching::beginAllocateToPool(device(), {0, pool}, [](cudaStream_t) { return true; });
    mark_capture(caching::get(), true);
  });
}

int torch_graph_end(uint64_t pool) {
  return caught([&] {
    mark_capture(caching::get(), false);
    caching::endAllocateToPool(device(), {0, pool});
  });
}

// As destroying a graph: once for each torch_graph_begin.
int torch_pool_release(uint64_t pool) {
  return caught([&] { caching::releasePool(device(), {0, pool}); });
}

struct torch_stats {
  int64_t allocated, reserved, active, inactive_split, peak_allocated, peak_reserved;
  int64_t retries, ooms, device_allocs, device_frees;
};

int torch_get_stats(torch_stats *out) {
  return caught([&] {
    auto stats = caching::getDeviceStats(device());
    *out = {stats.allocated_bytes[0].current, stats.reserved_bytes[0].current,
            stats.active_bytes[0].current,    stats.inactive_split_bytes[0].current,
            stats.allocated_bytes[0].peak,    stats.reserved_bytes[0].peak,
            stats.num_alloc_retries,          stats.num_ooms,
            stats.num_device_alloc,           stats.num_device_free};
  });
}
}
