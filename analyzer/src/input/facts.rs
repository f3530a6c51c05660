//! What an event's fields mean. The format packs several meanings into `address` and `aux`, and
//! this is the one place that unpacks them.

use ingcap::{Event, Flags, Op, StackId, StringId};

/// No GPU has an address or a size beyond these, and below them no sum overflows.
const MAX_ADDRESS: u64 = 1 << 58;
pub(crate) const MAX_SIZE: u64 = 1 << 41;

/// An OOM or a call may be for any size at all.
#[inline]
pub(crate) fn is_possible(event: &Event) -> bool {
    (event.address <= MAX_ADDRESS && event.size <= MAX_SIZE)
        || event.op == Op::Oom
        || event.op.is_call()
}

/// A request for memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Request {
    /// `Oom` for a tensor that PyTorch could not place, or the call that was made.
    pub op: Op,
    pub size: u64,
    pub stream: u64,
    pub pool: u64,
    pub stack: StackId,
    /// The native library that made a call.
    pub library: StringId,
    /// What was free on the device, where PyTorch's OOM says so.
    pub device_free: Option<u64>,
}

impl Request {
    pub fn of(event: &Event) -> Self {
        let Event { op, size, stream, pool, stack, library, .. } = *event;
        let device_free = (op == Op::Oom && event.address <= MAX_SIZE).then_some(event.address);
        Self { op, size, stream, pool, stack, library, device_free }
    }

    /// Whether it went straight to CUDA, so that PyTorch's cache could not have served it.
    pub fn is_call(&self) -> bool {
        self.op.is_call()
    }
}

/// PyTorch's own counters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Totals {
    pub allocated: u64,
    pub reserved: u64,
}

impl Totals {
    pub fn of(event: &Event) -> Option<Self> {
        (event.op == Op::Totals).then_some(Self { allocated: event.address, reserved: event.size })
    }
}

/// What `cudaMemGetInfo` or `cuMemGetInfo` answered.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct MemoryInfo {
    pub free: u64,
    pub total: u64,
}

impl MemoryInfo {
    pub fn of(event: &Event) -> Option<Self> {
        let answered =
            matches!(event.op, Op::CuMemGetInfo | Op::CudaMemGetInfo) && event.result == 0;
        answered.then_some(Self { free: event.address, total: event.size })
    }
}

/// What a checkpoint adds about a block that it restates.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RestatedBlock {
    /// The free room that it found at its address.
    pub room: Option<u64>,
    /// Its true size, with rounding and any remainder.
    pub size: Option<u64>,
    pub pending: bool,
}

impl RestatedBlock {
    pub fn of(alloc: &Event) -> Self {
        let room = Some(alloc.aux).filter(|room| (alloc.size.max(1)..=MAX_SIZE).contains(room));
        Self {
            room,
            size: room.filter(|_| alloc.flags.has(Flags::SIZED)),
            pending: alloc.flags.has(Flags::PENDING),
        }
    }
}

/// The device address or handle that an event concerns.
pub(crate) fn address_of(event: &Event) -> Option<u64> {
    Some(event.address).filter(|&address| address > 0 && !reports_bytes(event))
}

/// What an event states besides an address and a size: free or allocated bytes, a handle or a pitch.
pub(crate) fn second_figure(event: &Event) -> Option<u64> {
    if reports_bytes(event) { Some(event.address) } else { Some(event.aux).filter(|&aux| aux > 0) }
}

fn reports_bytes(event: &Event) -> bool {
    matches!(event.op, Op::Oom | Op::Totals | Op::CudaMemGetInfo | Op::CuMemGetInfo)
}
