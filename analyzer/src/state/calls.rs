//! What calls to the CUDA runtime and driver do to the state.

use super::{Call, DeviceState, Fact, LiveState};
use crate::allocator::settings::Settings;
use crate::input::facts::{MAX_SIZE, MemoryInfo, Request, RestatedBlock};
use ingcap::{Event, Flags, Interference, Missing, Op, StringId, Symbols};

/// A sum of holdings stops here, so that sums of those cannot overflow.
const MAX_HELD: u64 = MAX_SIZE << 8;

/// What the calls of PyTorch's own allocator show.
#[derive(Default)]
pub(super) struct OwnCalls {
    /// Held through them, and not reported by the allocator as a segment.
    pub unreported: u64,
    /// The allocator is seen through them alone.
    pub only: bool,
    /// The address and size of the last segment or page that it let go of.
    pub released: (u64, u64),
    /// The size that it would try next, if it is measuring the room for a cuDNN workspace.
    probe: Option<u64>,
}

/// Whether a call came from PyTorch's allocator, whose code lives in this one library.
pub(crate) fn is_allocator(symbols: &Symbols, library: StringId) -> bool {
    symbols.string(library).rsplit('/').next().is_some_and(|name| name.starts_with("libc10_cuda"))
}

/// The GPU memory that a call holds. Managed memory may lie on the host, so it counts as none.
pub(crate) fn resident(call: &Event) -> u64 {
    let managed = matches!(call.op, Op::CudaMallocManaged | Op::CuMemAllocManaged);
    if managed || call.size > MAX_SIZE { 0 } else { call.size }
}

impl LiveState {
    /// Gives the call, without what it `ended`, and what it did to a tensor.
    pub(super) fn call(
        &mut self,
        index: usize,
        event: &Event,
    ) -> (Call<'static>, Option<Fact<'static>>) {
        self.hold(index, event);
        let interference = Interference::of(event);
        let woke = interference.clone().is_some_and(|what| self.interfere(index, what));

        let (by_allocator, nested) =
            (is_allocator(&self.symbols, event.library), event.flags.has(Flags::NESTED));
        let (device, memory_info) = (&mut self.devices[index], MemoryInfo::of(event));
        device.memory_info = memory_info.or(device.memory_info);
        let own = by_allocator && !nested;
        let pooled = own && matches!(event.op, Op::CudaMallocAsync | Op::CudaFreeAsync);
        if let Some(info) = memory_info.filter(|_| own) {
            device.own_calls.probe = Some(info.free);
        }
        let settings = &self.processes[device.process].settings;
        let tensor = pooled.then(|| device.pooled_tensor(event, settings)).flatten();
        let ended = self.ended.iter().map(|held| held.size).reduce(u64::saturating_add);
        let Event { op, size, duration_ns, library, .. } = *event;
        let call = Call {
            op,
            size,
            duration_ns,
            library,
            succeeded: event.result == 0,
            refused: event.is_refusal(),
            refused_host_memory: event.is_host_refusal(),
            nested,
            by_allocator,
            pooled,
            woke,
            reset: interference == Some(Interference::Reset),
            freed: ended.or_else(|| device.segment_freed_by(event, by_allocator)),
            ended: &[],
            memory_info,
        };
        (call, tensor)
    }

    /// Takes a call or a new segment. Lists the holdings that it `ended`.
    pub(super) fn hold(&mut self, index: usize, event: &Event) {
        let process = &mut self.processes[self.devices[index].process];
        let own_calls = &mut self.devices[index].own_calls;
        // A probed allocator reports each segment before it asks for the next, but not each page.
        let silent = event.op == Op::CudaMalloc && own_calls.unreported > 0;
        let mut coverage = self.coverage.iter().chain(&process.coverage);
        own_calls.only |= silent || coverage.any(|gap| gap.missing == Missing::Tensors);
        self.ended.clear();
        let began = process.holdings.apply(event, |call| self.ended.push(*call));
        let mut adjust = |call: &Event, by: fn(u64, u64) -> u64| {
            if let Some(index) = process.device_index(call.device.unwrap_or(0)) {
                let device = &mut self.devices[index];
                let own = is_allocator(&self.symbols, call.library);
                let total = if own { &mut device.own_calls.unreported } else { &mut device.direct };
                *total = by(*total, resident(call)).min(MAX_HELD);
            }
        };
        self.ended.iter().for_each(|call| adjust(call, u64::saturating_sub));
        if began {
            adjust(event, u64::saturating_add);
        }
    }

    /// Says whether a segment got memory, which is then PyTorch's and no longer the caller's.
    fn interfere(&mut self, index: usize, interference: Interference) -> bool {
        let device = &mut self.devices[index];
        let (range, asleep) = match interference {
            Interference::Reset => {
                device.layout.reset(!device.driver_pool);
                return false;
            }
            Interference::Unmap(range) => (range, true),
            Interference::Map(range) => (range, false),
        };
        let mut woke = false;
        // Addresses are the whole process's, whichever device is current.
        for index in self.processes[device.process].device_indexes().collect::<Vec<_>>() {
            for segment in self.devices[index].layout.plain_segments(range.clone()) {
                self.devices[index].layout.heap.set_asleep(&segment, asleep);
                if !asleep {
                    let (address, size) = (segment.address, segment.size);
                    self.hold(
                        index,
                        &Event { op: Op::SegmentAlloc, address, size, ..Event::default() },
                    );
                    self.ended.clear();
                    woke = true;
                }
            }
        }
        woke
    }
}

impl DeviceState {
    /// Under the `cudaMallocAsync` backend each tensor is one call, and a refusal is the OOM.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDAMallocAsyncAllocator.cpp>
    fn pooled_tensor(&mut self, call: &Event, settings: &Settings) -> Option<Fact<'static>> {
        self.driver_pool = true;
        let allocates = call.op == Op::CudaMallocAsync;
        // `cacheInfo` asks for all that is free, halves that until it succeeds, and frees it again.
        if allocates && self.own_calls.probe.take() == Some(call.size) {
            self.own_calls.probe = call.is_refusal().then_some(call.size / 2);
            return None;
        }
        if call.result != 0 {
            return (allocates && call.is_refusal()).then(|| Fact::Oom(Request::of(call)));
        }
        let op = if allocates { Op::Alloc } else { Op::FreeCompleted };
        let unrounded = RestatedBlock { size: Some(call.size.max(1)), ..RestatedBlock::default() };
        Some(self.layout.apply_to_block(&Event { op, pool: 0, ..*call }, settings, unrounded))
    }

    /// A free that ends no holding may be that of one of PyTorch's segments or pages, which it
    /// reports either just before the call or just after.
    fn segment_freed_by(&mut self, call: &Event, by_allocator: bool) -> Option<u64> {
        let released = &mut self.own_calls.released;
        match call.op {
            _ if call.result != 0 || call.address == 0 => None,
            Op::CuMemUnmap => {
                *released = (0, call.size);
                None
            }
            Op::CuMemRelease if by_allocator => Some(released.1),
            Op::CudaFree if released.0 == call.address => Some(released.1),
            Op::CudaFree => self.layout.heap.segments.at(call.address).map(|segment| segment.size),
            _ => None,
        }
    }
}
