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
}

pub struct Call {
    pub symbol: &'static str,
    pub op: Op,
    pub shape: Shape,
}

macro_rules! calls {
    ($($symbol:literal $op:ident $shape:ident,)*) => {
        &[$(Call { symbol: $symbol, op: Op::$op, shape: Shape::$shape }),*]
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
};

/// Calls that only tell which device a thread is on.
const DEVICE_CALLS: [(&str, u32, u32); 8] = [
    ("cudaSetDevice", abi::PROBE_SET_DEVICE, 0),
    ("cuCtxSetCurrent", abi::PROBE_SET_CONTEXT, 0),
    ("cuCtxPushCurrent_v2", abi::PROBE_SET_CONTEXT, 0),
    ("cuCtxPopCurrent_v2", abi::PROBE_POP_CONTEXT, 0),
    ("cuDevicePrimaryCtxRetain", abi::PROBE_NEW_CONTEXT, 1),
    ("cuCtxCreate_v2", abi::PROBE_NEW_CONTEXT, 2 | abi::CONTEXT_CURRENT),
    ("cuCtxCreate_v3", abi::PROBE_NEW_CONTEXT, 4 | abi::CONTEXT_CURRENT),
    ("cuCtxCreate_v4", abi::PROBE_NEW_CONTEXT, 3 | abi::CONTEXT_CURRENT),
];

impl Shape {
    fn outputs(self) -> u32 {
        match self {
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

/// The probes for a runtime or driver library.
pub fn points(file: &File) -> Result<Vec<Point>> {
    let calls = CALLS.iter().zip(0..);
    let calls =
        calls.map(|(call, index)| (call.symbol, abi::PROBE_CALL, index | call.shape.outputs()));
    let wanted: Vec<_> = calls.chain(DEVICE_CALLS).collect();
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
