//! The CUDA calls that are recorded, and where each keeps its arguments.

use super::elf::Elf;
use crate::kernel::Point;
use anyhow::Result;
use ingcap::Op;
use ingero_probes as abi;
use std::fs::File;

/// A call's parameters. `*x` is written by the call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Nothing,
    /// `(*address, size)`
    Alloc,
    /// `(*address, size, stream)`
    AllocOnStream,
    /// `(*address, size, pool, stream)`
    AllocFromPool,
    /// `(*address, *pitch, width, height)`
    AllocPitched,
    /// `(*handle, size, properties)`
    Create,
    /// `(address)`
    Free,
    /// `(address, stream)`
    FreeOnStream,
    /// `(address, size)`
    Range,
    /// `(address, size, offset, handle)`
    Map,
    /// `(stream)`
    Stream,
    /// `(*free, *total)`
    Info,
    /// Any. It takes memory of a size that it does not state, and is recorded only when refused.
    Unsized,
    /// `(*context, device)`
    RetainContext,
    /// `(*context, ...)`, with the device as the parameter of this number.
    CreateContext(u32),
    /// `(context)`
    DestroyContext,
    /// `(device)`
    ResetDevice,
    /// `()`
    ResetCurrentDevice,
    /// `(error, ...)`
    ErrorText,
}

pub struct Call {
    pub symbol: &'static str,
    pub op: Op,
    pub shape: Shape,
}

macro_rules! calls {
    ($($symbol:literal $op:ident $shape:ident $(($place:literal))?,)*) => {
        &[$(Call { symbol: $symbol, op: Op::$op, shape: Shape::$shape $(($place))? }),*]
    };
}

/// A record names its call by its place here. `_ptsz` is the per-thread-stream form.
pub const CALLS: &[Call] = calls! {
    "cudaMalloc" CudaMalloc Alloc,
    "cudaFree" CudaFree Free,
    "cudaMallocManaged" CudaMallocManaged Alloc,
    "cudaMallocAsync" CudaMallocAsync AllocOnStream,
    "cudaMallocAsync_ptsz" CudaMallocAsync AllocOnStream,
    "cudaMallocFromPoolAsync" CudaMallocFromPoolAsync AllocFromPool,
    "cudaMallocFromPoolAsync_ptsz" CudaMallocFromPoolAsync AllocFromPool,
    "cudaFreeAsync" CudaFreeAsync FreeOnStream,
    "cudaFreeAsync_ptsz" CudaFreeAsync FreeOnStream,
    "cudaMallocPitch" CudaMallocPitch AllocPitched,
    "cudaStreamSynchronize" CudaStreamSynchronize Stream,
    "cudaStreamSynchronize_ptsz" CudaStreamSynchronize Stream,
    "cudaDeviceSynchronize" CudaDeviceSynchronize Nothing,
    "cudaMemGetInfo" CudaMemGetInfo Info,
    "cuMemAlloc_v2" CuMemAlloc Alloc,
    "cuMemFree_v2" CuMemFree Free,
    "cuMemAllocManaged" CuMemAllocManaged Alloc,
    "cuMemAllocAsync" CuMemAllocAsync AllocOnStream,
    "cuMemAllocAsync_ptsz" CuMemAllocAsync AllocOnStream,
    "cuMemAllocFromPoolAsync" CuMemAllocFromPoolAsync AllocFromPool,
    "cuMemAllocFromPoolAsync_ptsz" CuMemAllocFromPoolAsync AllocFromPool,
    "cuMemFreeAsync" CuMemFreeAsync FreeOnStream,
    "cuMemFreeAsync_ptsz" CuMemFreeAsync FreeOnStream,
    "cuMemAllocPitch_v2" CuMemAllocPitch AllocPitched,
    "cuStreamSynchronize" CuStreamSynchronize Stream,
    "cuStreamSynchronize_ptsz" CuStreamSynchronize Stream,
    "cuCtxSynchronize" CuCtxSynchronize Nothing,
    "cuCtxSynchronize_v2" CuCtxSynchronize Nothing,
    "cuMemGetInfo_v2" CuMemGetInfo Info,
    "cuMemCreate" CuMemCreate Create,
    "cuMemRelease" CuMemRelease Free,
    "cuMemMap" CuMemMap Map,
    "cuMemUnmap" CuMemUnmap Range,
    "cuMemAddressReserve" CuMemAddressReserve Alloc,
    "cuMemAddressFree" CuMemAddressFree Range,
    "cuMemSetAccess" CuMemSetAccess Range,

    "cudaDeviceReset" CudaDeviceReset ResetCurrentDevice,
    "cuDevicePrimaryCtxRetain" CuDevicePrimaryCtxRetain RetainContext,
    "cuDevicePrimaryCtxReset" CuDevicePrimaryCtxReset ResetDevice,
    "cuDevicePrimaryCtxReset_v2" CuDevicePrimaryCtxReset ResetDevice,
    "cuCtxCreate_v2" CuCtxCreate CreateContext(2),
    "cuCtxCreate_v3" CuCtxCreate CreateContext(4),
    "cuCtxCreate_v4" CuCtxCreate CreateContext(3),
    "cuCtxDestroy_v2" CuCtxDestroy DestroyContext,

    "cudaHostAlloc" CudaHostAlloc Alloc,
    "cudaMallocHost" CudaHostAlloc Alloc,
    "cudaFreeHost" CudaFreeHost Free,
    "cudaHostRegister" CudaHostRegister Range,
    "cudaHostUnregister" CudaHostUnregister Free,
    "cuMemHostAlloc" CuMemHostAlloc Alloc,
    "cuMemAllocHost_v2" CuMemHostAlloc Alloc,
    "cuMemFreeHost" CuMemFreeHost Free,
    "cuMemHostRegister_v2" CuMemHostRegister Range,
    "cuMemHostUnregister" CuMemHostUnregister Free,

    "cudaStreamCreate" CudaStreamCreate Unsized,
    "cudaStreamCreateWithFlags" CudaStreamCreate Unsized,
    "cudaStreamCreateWithPriority" CudaStreamCreate Unsized,
    "cudaDeviceSetLimit" CudaDeviceSetLimit Unsized,
    "cudaGraphInstantiate" CudaGraphInstantiate Unsized,
    "cudaGraphInstantiateWithFlags" CudaGraphInstantiate Unsized,
    "cudaGraphUpload" CudaGraphUpload Unsized,
    "cudaMemPoolCreate" CudaMemPoolCreate Unsized,
    "cudaMallocArray" CudaMallocArray Unsized,
    "cudaMalloc3DArray" CudaMallocArray Unsized,
    "cudaMallocMipmappedArray" CudaMallocArray Unsized,
    "cudaIpcOpenMemHandle" CudaIpcOpenMemHandle Unsized,
    "cudaDeviceEnablePeerAccess" CudaDeviceEnablePeerAccess Unsized,
    "cuStreamCreate" CuStreamCreate Unsized,
    "cuStreamCreateWithPriority" CuStreamCreate Unsized,
    "cuCtxSetLimit" CuCtxSetLimit Unsized,
    "cuGraphInstantiateWithFlags" CuGraphInstantiate Unsized,
    "cuGraphInstantiateWithParams" CuGraphInstantiate Unsized,
    "cuGraphInstantiateWithParams_ptsz" CuGraphInstantiate Unsized,
    "cuGraphUpload" CuGraphUpload Unsized,
    "cuGraphUpload_ptsz" CuGraphUpload Unsized,
    "cuMemPoolCreate" CuMemPoolCreate Unsized,
    "cuArrayCreate_v2" CuArrayCreate Unsized,
    "cuArray3DCreate_v2" CuArrayCreate Unsized,
    "cuMipmappedArrayCreate" CuArrayCreate Unsized,
    "cuIpcOpenMemHandle_v2" CuIpcOpenMemHandle Unsized,
    "cuCtxEnablePeerAccess" CuCtxEnablePeerAccess Unsized,
    "cuModuleLoad" CuModuleLoad Unsized,
    "cuModuleLoadData" CuModuleLoad Unsized,
    "cuModuleLoadDataEx" CuModuleLoad Unsized,
    "cuModuleLoadFatBinary" CuModuleLoad Unsized,
    "cuModuleGetFunction" CuModuleGetFunction Unsized,
    "cuLibraryLoadData" CuLibraryLoad Unsized,
    "cuLibraryLoadFromFile" CuLibraryLoad Unsized,
    "cuLibraryGetModule" CuLibraryGetModule Unsized,
    "cuKernelGetFunction" CuKernelGetFunction Unsized,
    "cuFuncLoad" CuFuncLoad Unsized,
    "cuMulticastBindMem" CuMulticastBindMem Unsized,
    "cuMulticastBindAddr" CuMulticastBindMem Unsized,

    "cudaGetErrorString" CudaGetErrorString ErrorText,
    "cudaGetErrorName" CudaGetErrorString ErrorText,
    // Not cuGetErrorString, which NVIDIA's libraries call dozens of times a step when all is well.
    "cuGetErrorName" CuGetErrorName ErrorText,
};

/// Calls that only tell which device a thread is on.
const DEVICE_CALLS: [(&str, u32, u32); 4] = [
    ("cudaSetDevice", abi::PROBE_SET_DEVICE, 0),
    ("cuCtxSetCurrent", abi::PROBE_SET_CONTEXT, 0),
    ("cuCtxPushCurrent_v2", abi::PROBE_SET_CONTEXT, 0),
    ("cuCtxPopCurrent_v2", abi::PROBE_POP_CONTEXT, 0),
];

impl Shape {
    fn probe(self) -> u32 {
        if self == Self::ErrorText { abi::PROBE_ERROR_TEXT } else { abi::PROBE_CALL }
    }

    /// What the probes must know of it.
    fn detail(self) -> u32 {
        let new_context =
            |place| abi::CALL_OUT_0 | abi::CALL_NEW_CONTEXT | place << abi::CALL_DEVICE_SHIFT;
        match self {
            Self::Unsized => abi::CALL_IF_REFUSED,
            Self::RetainContext => new_context(1),
            Self::CreateContext(place) => new_context(place) | abi::CONTEXT_CREATED,
            Self::DestroyContext | Self::ResetDevice | Self::ResetCurrentDevice => {
                abi::CALL_ENDS_CONTEXT
            }
            Self::Alloc | Self::AllocOnStream | Self::AllocFromPool => abi::CALL_OUT_0,
            Self::AllocPitched | Self::Info => abi::CALL_OUT_0 | abi::CALL_OUT_1,
            Self::Create => abi::CALL_OUT_0 | abi::CALL_LOCATION,
            _ => 0,
        }
    }
}

pub fn is_library(name: &str) -> bool {
    // Wheels rename what they bundle, as in libcudart-45e7f3ed.so.12.
    ["libcuda.so", "libcuda-", "libcudart.so", "libcudart-"].iter().any(|it| name.starts_with(it))
}

/// Each function to watch, with the probe and the detail of its cookie.
pub fn wanted() -> Vec<(&'static str, u32, u32)> {
    let numbered = CALLS.iter().zip(0..);
    let calls = numbered
        .map(|(call, index)| (call.symbol, call.shape.probe(), index | call.shape.detail()));
    calls.chain(DEVICE_CALLS).collect()
}

/// Of the calls that only show a refusal or host memory, those that PyTorch, NCCL and Triton reach.
const MOST_TELLING: [&str; 12] = [
    "cuStreamCreate",
    "cuStreamCreateWithPriority",
    "cuCtxSetLimit",
    "cuGraphInstantiateWithFlags",
    "cuMemPoolCreate",
    "cuModuleLoadData",
    "cuLibraryLoadData",
    "cuKernelGetFunction",
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
];
/// Some libraries call it before each launch: twelve times a step in a small training job.
const CALLED_EACH_STEP: &str = "cuKernelGetFunction";

/// Reasons to probe less than everything.
#[derive(Debug, Clone, Copy, Default)]
pub struct Economy {
    /// Each probe delays the recorder's exit, as perf events do.
    pub few_probes: bool,
    /// The user asked for the cheapest recording.
    pub few_hits: bool,
}

impl Economy {
    fn leaves_out(self, symbol: &str) -> bool {
        let is_extra = |call: &Call| call.shape == Shape::Unsized || call.op.is_host_memory();
        let is_rare = CALLS.iter().any(|call| call.symbol == symbol && is_extra(call))
            && !MOST_TELLING.contains(&symbol);
        self.few_probes && is_rare || self.few_hits && symbol == CALLED_EACH_STEP
    }
}

/// The probes for a runtime or driver library.
pub fn points(file: &File, economy: Economy) -> Result<Vec<Point>> {
    let mut wanted = wanted();
    wanted.retain(|(symbol, ..)| !economy.leaves_out(symbol));
    let elf = Elf::exporting(file, |name| wanted.iter().any(|(symbol, ..)| *symbol == name))?;
    let mut points: Vec<Point> = Vec::new();
    for (name, probe, detail) in wanted {
        let symbol = elf.symbol(name).filter(|symbol| symbol.is_function);
        // Two names can be one function.
        if let Some(offset) = symbol.and_then(|symbol| elf.entry(symbol.address))
            && points.iter().all(|point| point.offset != offset)
        {
            points.push(Point { offset, probe, detail });
        }
    }
    Ok(points)
}
