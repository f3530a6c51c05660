//! Events: the frequent, fixed-size facts.

use crate::{StackId, StringId};

/// One allocator event or one finished CUDA call. [`Op`] says what the fields hold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Event {
    /// Nanoseconds since the capture began. For a call, when it returned.
    pub time_ns: u64,
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    /// PyTorch's pool id `(a, b)` as `a << 32 | b`. Zero is the default pool. For a call, the
    /// context from `cuCtxCreate` that it was made in, or zero for the device's primary context.
    pub pool: u64,
    pub aux: u64,
    pub duration_ns: u64,
    pub pid: u32,
    pub tid: u32,
    pub stack: StackId,
    /// Path of the native library that made a call.
    pub library: StringId,
    /// A call's `cudaError_t` or `CUresult`.
    pub result: i32,
    pub op: Op,
    pub flags: Flags,
    /// The process's own device number; `Process::devices` maps it to a GPU.
    pub device: Option<u8>,
}

/// `cudaErrorMemoryAllocation`, and `CUDA_ERROR_OUT_OF_MEMORY`.
const OUT_OF_MEMORY: i32 = 2;

impl Event {
    /// Whether this is a call that failed for lack of GPU memory.
    pub fn is_refusal(&self) -> bool {
        self.result == OUT_OF_MEMORY && self.op.is_call() && !self.op.is_host_memory()
    }

    /// Whether this is a call that failed to get pinned host memory.
    pub fn is_host_refusal(&self) -> bool {
        self.result == OUT_OF_MEMORY && self.op.is_host_memory()
    }
}

/// Circumstances of an event.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Flags(pub u16);

impl Flags {
    pub const NONE: Self = Self(0);
    /// A driver call made inside a runtime call that is recorded too.
    pub const NESTED: Self = Self(1);
    /// The per-thread-stream variant of a call.
    pub const PER_THREAD_STREAM: Self = Self(1 << 1);
    /// Happened inside `empty_cache()`.
    pub const IN_EMPTY_CACHE: Self = Self(1 << 2);
    /// Happened while Python's cycle collector was running.
    pub const IN_GC: Self = Self(1 << 3);
    /// The thread had no Python frames: the stack is that of the thread in `backward()`.
    pub const BORROWED_STACK: Self = Self(1 << 4);
    /// In a checkpoint: a block whose free was requested and has not completed.
    pub const PENDING: Self = Self(1 << 5);
    /// In a checkpoint: `aux` is the block's true size, not the room that it found.
    pub const SIZED: Self = Self(1 << 6);
    /// In a checkpoint: a mapping that keeps the memory of a released handle alive.
    pub const KEEPS_HANDLE: Self = Self(1 << 7);

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }
}

impl std::ops::BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What a successful CUDA call does to GPU memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Allocates,
    Frees,
    Neither,
}

macro_rules! ops {
    ($($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal, $effect:ident;)*) => {
        /// The kind of an event. Codes 1 to 31 are PyTorch's allocator, 32 to 63 the CUDA
        /// runtime, and 64 to 127 the driver.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u16)]
        #[non_exhaustive]
        pub enum Op {
            /// Written by a later version.
            #[default]
            Unknown = 0,
            $($(#[$doc])* $variant = $code,)*
        }

        impl Op {
            pub const ALL: &[Op] = &[$(Op::$variant),*];

            pub fn from_code(code: u16) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Unknown,
                }
            }

            /// PyTorch's name for an allocator event, or the call's name without suffixes.
            pub fn name(self) -> &'static str {
                match self {
                    Self::Unknown => "unknown",
                    $(Self::$variant => $name,)*
                }
            }

            pub fn effect(self) -> Effect {
                match self {
                    Self::Unknown => Effect::Neither,
                    $(Self::$variant => Effect::$effect,)*
                }
            }
        }
    };
}

ops! {
    /// `size` is the requested size. In a checkpoint, `aux` is the free room that the block found
    /// at its address, or 0 if that is unknown.
    Alloc = 1, "alloc", Neither;
    /// `size` is the requested size, or 0 if that is unknown.
    FreeRequested = 2, "free_requested", Neither;
    /// The block can be reused. With no `FreeRequested` before it, it stands for both.
    FreeCompleted = 3, "free_completed", Neither;
    SegmentAlloc = 4, "segment_alloc", Neither;
    SegmentFree = 5, "segment_free", Neither;
    /// Pages of an expandable segment.
    SegmentMap = 6, "segment_map", Neither;
    SegmentUnmap = 7, "segment_unmap", Neither;
    /// `size` is the request as PyTorch reports it, and `address` the device's free bytes.
    Oom = 8, "oom", Neither;
    /// `empty_cache()` was entered. With no `device` it covers them all.
    EmptyCache = 9, "empty_cache", Neither;
    /// PyTorch's own counters after the event before: `address` is allocated bytes and `size`
    /// reserved bytes. They size what was there before recording began.
    Totals = 10, "totals", Neither;
    /// The owner of the private pool `pool` gave it up, so its cache may now be released.
    PoolRelease = 11, "pool_release", Neither;

    CudaMalloc = 32, "cudaMalloc", Allocates;
    CudaFree = 33, "cudaFree", Frees;
    CudaMallocManaged = 34, "cudaMallocManaged", Allocates;
    CudaMallocAsync = 35, "cudaMallocAsync", Allocates;
    CudaMallocFromPoolAsync = 36, "cudaMallocFromPoolAsync", Allocates;
    CudaFreeAsync = 37, "cudaFreeAsync", Frees;
    /// `size` is pitch times height, and `aux` the pitch.
    CudaMallocPitch = 38, "cudaMallocPitch", Allocates;
    CudaStreamSynchronize = 39, "cudaStreamSynchronize", Neither;
    CudaDeviceSynchronize = 40, "cudaDeviceSynchronize", Neither;
    /// `address` is free bytes and `size` total bytes.
    CudaMemGetInfo = 41, "cudaMemGetInfo", Neither;
    /// See [`Op::ends_context`].
    CudaDeviceReset = 42, "cudaDeviceReset", Neither;
    /// Also `cudaMallocHost`. See [`Op::is_host_memory`].
    CudaHostAlloc = 43, "cudaHostAlloc", Neither;
    CudaFreeHost = 44, "cudaFreeHost", Neither;
    CudaHostRegister = 45, "cudaHostRegister", Neither;
    CudaHostUnregister = 46, "cudaHostUnregister", Neither;
    // These take GPU memory of a size that they do not state, and are recorded only when refused.
    CudaStreamCreate = 47, "cudaStreamCreate", Neither;
    CudaDeviceSetLimit = 48, "cudaDeviceSetLimit", Neither;
    CudaGraphInstantiate = 49, "cudaGraphInstantiate", Neither;
    CudaGraphUpload = 50, "cudaGraphUpload", Neither;
    CudaMemPoolCreate = 51, "cudaMemPoolCreate", Neither;
    /// Also its 3D and mipmapped forms.
    CudaMallocArray = 52, "cudaMallocArray", Neither;
    CudaIpcOpenMemHandle = 53, "cudaIpcOpenMemHandle", Neither;
    CudaDeviceEnablePeerAccess = 54, "cudaDeviceEnablePeerAccess", Neither;
    /// See [`Op::is_reported_failure`].
    CudaGetErrorString = 63, "cudaGetErrorString", Neither;

    CuMemAlloc = 64, "cuMemAlloc", Allocates;
    CuMemFree = 65, "cuMemFree", Frees;
    CuMemAllocManaged = 66, "cuMemAllocManaged", Allocates;
    CuMemAllocAsync = 67, "cuMemAllocAsync", Allocates;
    CuMemAllocFromPoolAsync = 68, "cuMemAllocFromPoolAsync", Allocates;
    CuMemFreeAsync = 69, "cuMemFreeAsync", Frees;
    /// `size` is pitch times height, and `aux` the pitch.
    CuMemAllocPitch = 70, "cuMemAllocPitch", Allocates;
    CuStreamSynchronize = 71, "cuStreamSynchronize", Neither;
    CuCtxSynchronize = 72, "cuCtxSynchronize", Neither;
    /// `address` is free bytes and `size` total bytes.
    CuMemGetInfo = 73, "cuMemGetInfo", Neither;
    /// `address` is the handle. In a checkpoint, `aux` is where it is mapped.
    CuMemCreate = 74, "cuMemCreate", Allocates;
    /// `address` is the handle.
    CuMemRelease = 75, "cuMemRelease", Frees;
    /// `aux` is the handle.
    CuMemMap = 76, "cuMemMap", Neither;
    CuMemUnmap = 77, "cuMemUnmap", Neither;
    CuMemAddressReserve = 78, "cuMemAddressReserve", Neither;
    CuMemAddressFree = 79, "cuMemAddressFree", Neither;
    CuMemSetAccess = 80, "cuMemSetAccess", Neither;
    /// `address` is the context. The first of these on a device takes the context's own memory.
    CuDevicePrimaryCtxRetain = 81, "cuDevicePrimaryCtxRetain", Neither;
    /// `address` is the context.
    CuCtxCreate = 82, "cuCtxCreate", Neither;
    /// See [`Op::ends_context`].
    CuDevicePrimaryCtxReset = 83, "cuDevicePrimaryCtxReset", Neither;
    /// `pool` is the context that was destroyed.
    CuCtxDestroy = 84, "cuCtxDestroy", Neither;
    /// Also `cuMemAllocHost`. See [`Op::is_host_memory`].
    CuMemHostAlloc = 85, "cuMemHostAlloc", Neither;
    CuMemFreeHost = 86, "cuMemFreeHost", Neither;
    CuMemHostRegister = 87, "cuMemHostRegister", Neither;
    CuMemHostUnregister = 88, "cuMemHostUnregister", Neither;
    /// `cuMemCreate` with a location on the host, which is recorded only when refused.
    CuMemCreateOnHost = 89, "cuMemCreate (host)", Neither;
    // These take GPU memory of a size that they do not state, and are recorded only when refused.
    CuStreamCreate = 90, "cuStreamCreate", Neither;
    CuCtxSetLimit = 91, "cuCtxSetLimit", Neither;
    CuGraphInstantiate = 92, "cuGraphInstantiate", Neither;
    CuGraphUpload = 93, "cuGraphUpload", Neither;
    CuMemPoolCreate = 94, "cuMemPoolCreate", Neither;
    /// Also its 3D and mipmapped forms.
    CuArrayCreate = 95, "cuArrayCreate", Neither;
    CuIpcOpenMemHandle = 96, "cuIpcOpenMemHandle", Neither;
    CuCtxEnablePeerAccess = 97, "cuCtxEnablePeerAccess", Neither;
    CuModuleLoad = 98, "cuModuleLoad", Neither;
    CuModuleGetFunction = 99, "cuModuleGetFunction", Neither;
    CuLibraryLoad = 100, "cuLibraryLoad", Neither;
    CuLibraryGetModule = 101, "cuLibraryGetModule", Neither;
    CuFuncLoad = 102, "cuFuncLoad", Neither;
    CuMulticastBindMem = 103, "cuMulticastBindMem", Neither;
    CuKernelGetFunction = 104, "cuKernelGetFunction", Neither;
    /// See [`Op::is_reported_failure`].
    CuGetErrorName = 127, "cuGetErrorName", Neither;
}

impl Op {
    /// Whether this is a call to the CUDA runtime or driver.
    pub fn is_call(self) -> bool {
        self as u16 >= 32
    }

    pub fn is_driver_call(self) -> bool {
        self as u16 >= 64
    }

    /// Whether a success frees all that the process holds in one context: the one in `pool`, or
    /// with 0 the primary context of `device`, where PyTorch's segments are. Memory from
    /// `cuMemCreate` and from the asynchronous calls belongs to no context, and stays.
    pub fn ends_context(self) -> bool {
        matches!(self, Self::CudaDeviceReset | Self::CuDevicePrimaryCtxReset | Self::CuCtxDestroy)
    }

    /// Whether the call is about pinned host memory, which takes nothing from the GPU.
    pub fn is_host_memory(self) -> bool {
        use Op::*;
        matches!(self, CudaHostAlloc | CudaFreeHost | CudaHostRegister | CudaHostUnregister)
            || matches!(self, CuMemHostAlloc | CuMemFreeHost | CuMemCreateOnHost)
            || matches!(self, CuMemHostRegister | CuMemHostUnregister)
    }

    /// Whether this stands for a refused call that is not recorded itself, such as a kernel launch.
    /// What was seen is that `library` then asked CUDA for the text of "out of memory".
    pub fn is_reported_failure(self) -> bool {
        matches!(self, Self::CudaGetErrorString | Self::CuGetErrorName)
    }
}
