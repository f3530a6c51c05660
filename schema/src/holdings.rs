//! Memory that one process holds straight from the CUDA runtime or driver.

use crate::{Effect, Event, Flags, Op};
use std::collections::BTreeMap;
use std::ops::Range;

/// Matches allocating calls with their frees. Nested calls are passed over, so that memory counts
/// once, and so is memory that turns out to be a segment of PyTorch's allocator.
#[derive(Debug, Clone, Default)]
pub struct Holdings {
    by_address: BTreeMap<u64, Event>,
    by_handle: BTreeMap<u64, Event>,
    handle_at: BTreeMap<u64, u64>,
}

impl Holdings {
    /// The calls whose memory is still held.
    pub fn iter(&self) -> impl Iterator<Item = &Event> {
        self.by_address.values().chain(self.by_handle.values())
    }

    pub fn count(&self) -> usize {
        self.by_address.len() + self.by_handle.len()
    }

    /// Takes a call or segment event, and tells `dropped` of each holding that it ends.
    /// Returns whether the event began a holding.
    pub fn apply(&mut self, event: &Event, mut dropped: impl FnMut(&Event)) -> bool {
        if event.result != 0 || event.flags.has(Flags::NESTED) {
            return false;
        }
        let range = event.address..event.address.saturating_add(event.size);
        match event.op {
            Op::CuMemCreate => {
                self.forget_handle(event.address).inspect(&mut dropped);
                self.by_handle.insert(event.address, Event { aux: 0, ..*event });
                self.map(event.address, event.aux);
                return true;
            }
            Op::CuMemMap if !event.flags.has(Flags::KEEPS_HANDLE) => {
                self.map(event.aux, event.address)
            }
            Op::CuMemRelease => match self.forget_handle(event.address) {
                // The driver frees a released handle only when its mapping goes.
                Some(held) if held.aux != 0 => {
                    let flags = held.flags | Flags::KEEPS_HANDLE;
                    let kept = Event { op: Op::CuMemMap, address: held.aux, aux: 0, flags, ..held };
                    self.by_address.insert(kept.address, kept).inspect(&mut dropped);
                }
                Some(held) => dropped(&held),
                None => {}
            },
            op if op.ends_context() => {
                let in_context = |held: &Event| {
                    belongs_to_a_context(held.op)
                        && held.pool == event.pool
                        && (event.pool != 0
                            || held.device.unwrap_or(0) == event.device.unwrap_or(0))
                };
                self.by_address
                    .extract_if(.., |_, held| in_context(held))
                    .for_each(|(_, held)| dropped(&held));
            }
            Op::CuMemUnmap | Op::SegmentAlloc | Op::SegmentMap => {
                for (_, held) in self.by_address.extract_if(range.clone(), |_, _| true) {
                    dropped(&held);
                }
                for (_, handle) in self.handle_at.extract_if(range, |_, _| true) {
                    if event.op != Op::CuMemUnmap {
                        self.by_handle.remove(&handle).inspect(&mut dropped);
                    } else if let Some(held) = self.by_handle.get_mut(&handle) {
                        held.aux = 0;
                    }
                }
            }
            op if op.effect() == Effect::Frees => {
                self.by_address.remove(&event.address).inspect(&mut dropped);
            }
            op if (op == Op::CuMemMap || op.effect() == Effect::Allocates)
                && event.address != 0 =>
            {
                self.by_address.insert(event.address, *event).inspect(&mut dropped);
                return true;
            }
            _ => {}
        }
        false
    }

    fn map(&mut self, handle: u64, address: u64) {
        if let Some(held) = self.by_handle.get_mut(&handle)
            && held.aux == 0
            && address != 0
        {
            held.aux = address;
            self.handle_at.insert(address, handle);
        }
    }

    fn forget_handle(&mut self, handle: u64) -> Option<Event> {
        let held = self.by_handle.remove(&handle)?;
        self.handle_at.remove(&held.aux);
        Some(held)
    }
}

/// Mapped memory and the driver's pools outlive every context.
fn belongs_to_a_context(op: Op) -> bool {
    use Op::*;
    !matches!(op, CuMemMap | CudaMallocAsync | CudaMallocFromPoolAsync)
        && !matches!(op, CuMemAllocAsync | CuMemAllocFromPoolAsync)
}

/// What a call does to PyTorch's plain segments, which PyTorch does not hear of.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Interference {
    /// The primary context of the call's device ended, and took them all.
    Reset,
    /// Those that begin in this range lose their memory, as in vLLM's sleep mode.
    Unmap(Range<u64>),
    /// Those that begin in this range have memory again.
    Map(Range<u64>),
}

impl Interference {
    pub fn of(call: &Event) -> Option<Self> {
        let from = |start: u64| start..start.saturating_add(call.size);
        match call.op {
            _ if call.result != 0 || call.flags.has(Flags::NESTED) => None,
            op if op.ends_context() && call.pool == 0 => Some(Self::Reset),
            Op::CuMemUnmap => Some(Self::Unmap(from(call.address))),
            Op::CuMemMap => Some(Self::Map(from(call.address))),
            // A checkpoint states a handle and its mapping at once.
            Op::CuMemCreate if call.aux != 0 => Some(Self::Map(from(call.aux))),
            _ => None,
        }
    }
}
