//! Follows one allocator's events. Blocks go where the events say, so no placement policy is
//! assumed, and whatever stands in an event's way is taken to have been freed by a lost one.

use super::Counters;
use super::heap::{Heap, Kind, Segment, State, Tensor};
use crate::allocator::blocks::BlockId;
use crate::allocator::rules;
use crate::allocator::settings::Settings;
use ingcap::{Event, Flags, Op};
use rustc_hash::{FxHashMap, FxHashSet};

/// No GPU has an address or a size beyond these, and below them no sum overflows.
const MAX_ADDRESS: u64 = 1 << 58;
pub(super) const MAX_SIZE: u64 = 1 << 41;

/// An OOM may be for any size at all.
#[inline]
pub(super) fn is_possible(event: &Event) -> bool {
    (event.address <= MAX_ADDRESS && event.size <= MAX_SIZE)
        || event.op == Op::Oom
        || event.op.is_call()
}

/// A block in a segment that the capture never saw.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stray {
    pub size: u64,
    pub state: State,
    pub tensor: Tensor,
}

/// What an event did to a block that the layout knows.
#[derive(Debug, Clone, Copy)]
pub(super) enum Change {
    None,
    /// The program let go of this tensor, which has this size.
    Freed(Tensor, u64),
}

#[derive(Debug, Default)]
pub(super) struct Layout {
    pub heap: Heap,
    pub strays: FxHashMap<u64, Stray>,
    stray_bytes: u64,
    /// What PyTorch's own totals hold beyond the blocks and segments that were seen.
    pub unseen_allocated: u64,
    unseen_reserved: u64,
    last_unseen_free: u64,
    released_pools: FxHashSet<u64>,
}

impl Layout {
    #[inline]
    pub fn counters(&self) -> Counters {
        let mut counters = self.heap.counters;
        let unseen = self.unseen_reserved.max(self.stray_bytes + self.unseen_allocated);
        if unseen > 0 {
            counters.allocated += self.unseen_allocated;
            counters.requested += self.unseen_allocated;
            counters.reserved += unseen;
            counters.partial = true;
        }
        counters
    }

    pub fn count(&self) -> usize {
        self.heap.count() + self.strays.len()
    }

    /// Takes an allocator event. `restated` ones come from a checkpoint.
    #[inline]
    pub fn apply(&mut self, event: &Event, settings: &Settings, restated: bool) -> Change {
        if !is_possible(event) {
            return Change::None;
        }
        match event.op {
            Op::Alloc => self.allocate(event, settings, restated),
            Op::FreeRequested | Op::FreeCompleted => return self.free(event, settings),
            Op::SegmentAlloc | Op::SegmentMap if event.size > 0 => self.reserve(event, settings),
            Op::SegmentFree | Op::SegmentUnmap => {
                let seen = self.release(event.address, event.address + event.size);
                self.unseen_reserved =
                    self.unseen_reserved.saturating_sub(event.size.saturating_sub(seen));
            }
            Op::PoolRelease if self.released_pools.insert(event.pool) => {
                let of_pool =
                    self.heap.segments.values().filter(|segment| segment.pool == event.pool);
                for address in of_pool.map(|segment| segment.address).collect::<Vec<_>>() {
                    self.heap.retag(address, |kind| kind.private = false);
                }
            }
            Op::Totals if event.address <= MAX_SIZE => {
                self.unseen_allocated = event.address.saturating_sub(self.heap.counters.allocated);
                self.unseen_reserved = event.size.saturating_sub(self.heap.counters.reserved);
                // Where every segment is known, so is every block in them.
                if self.unseen_reserved == 0 {
                    self.unseen_allocated = 0;
                }
            }
            _ => {}
        }
        Change::None
    }

    fn allocate(&mut self, event: &Event, settings: &Settings, restated: bool) {
        let address = event.address;
        let tensor = Tensor { requested: event.size, stack: event.stack, time_ns: event.time_ns };
        let state =
            if restated && event.flags.has(Flags::PENDING) { State::Pending } else { State::Live };
        let found_room = Some(event.aux)
            .filter(|&room| restated && room >= event.size.max(1) && room <= MAX_SIZE);
        let sized = found_room.filter(|_| event.flags.has(Flags::SIZED));
        let rounded = sized.unwrap_or_else(|| rules::round_size(event.size, settings));

        let size = if let Some(id) = self.clear(address, address + event.size.max(1)) {
            let block = &self.heap.blocks[id];
            let (kind, gap) = (block.data.kind, block.end() - address);
            let room = found_room.map_or(gap, |room| room.min(gap));
            let small = rules::is_small(rounded);
            let splits = room > rounded
                && rules::should_split(rounded, room - rounded, kind.is_expandable(), settings);
            let size = if splits { rounded } else { room };
            self.heap.occupy(id, address, size, state, tensor);
            if small && !kind.small && kind.is_expandable() {
                self.mark_small(address, settings);
            }
            size
        } else {
            if let Some(old) = self.strays.insert(address, Stray { size: rounded, state, tensor }) {
                self.stray_bytes -= old.size;
                self.uncount(old.state, old.size, old.tensor);
            }
            self.stray_bytes += rounded;
            rounded
        };
        let counters = &mut self.heap.counters;
        if state == State::Live {
            counters.allocated += size;
            counters.requested += event.size;
        } else {
            counters.pending += size;
        }
    }

    /// A mapped range shows which pool it serves only when a block lands in it.
    fn mark_small(&mut self, address: u64, settings: &Settings) {
        let Some(start) = self.heap.segment_at(address).map(|segment| segment.address) else {
            return;
        };
        let (page, phase) = paging(start, true, settings);
        self.heap.retag(start, |kind| *kind = Kind { small: true, page, phase, ..*kind });
    }

    /// Gives the free block that covers a range, if one segment does.
    #[inline]
    fn clear(&mut self, start: u64, end: u64) -> Option<BlockId> {
        let mut id = self.heap.containing(start)?;
        loop {
            let block = &self.heap.blocks[id];
            let obstacle = match block.data.state {
                State::Free if block.end() >= end => return Some(id),
                State::Free => block.next?,
                _ => id,
            };
            let block = &self.heap.blocks[obstacle];
            self.uncount(block.data.state, block.size, block.data.tensor);
            id = self.heap.vacate(obstacle);
        }
    }

    fn free(&mut self, event: &Event, settings: &Settings) -> Change {
        let completed = event.op == Op::FreeCompleted;
        let (state, size, tensor);
        if let Some(id) = self.heap.at(event.address) {
            let block = &mut self.heap.blocks[id];
            (state, size, tensor) = (block.data.state, block.size, block.data.tensor);
            if state == State::Free {
                return Change::None;
            }
            block.data.state = State::Pending;
            if completed {
                self.heap.vacate(id);
            }
        } else if let Some(stray) = self.strays.get_mut(&event.address) {
            Stray { state, size, tensor } = *stray;
            stray.state = State::Pending;
            if completed {
                self.strays.remove(&event.address);
                self.stray_bytes -= size;
            }
        } else {
            if !completed || self.last_unseen_free != event.address {
                let size = rules::round_size(event.size, settings);
                self.unseen_allocated = self.unseen_allocated.saturating_sub(size);
            }
            self.last_unseen_free = event.address;
            return Change::None;
        }
        self.uncount(state, size, tensor);
        if !completed {
            self.heap.counters.pending += size;
        }
        if state == State::Live { Change::Freed(tensor, size) } else { Change::None }
    }

    #[inline]
    fn uncount(&mut self, state: State, size: u64, tensor: Tensor) {
        let counters = &mut self.heap.counters;
        if state == State::Live {
            counters.allocated -= size;
            counters.requested -= tensor.requested;
        } else {
            counters.pending -= size;
        }
    }

    fn reserve(&mut self, event: &Event, settings: &Settings) {
        let Event { address, size, stream, pool, stack, time_ns, .. } = *event;
        self.release(address, address + size);
        self.released_pools.remove(&pool);
        let (small, (page, phase)) = if event.op == Op::SegmentMap {
            let small = !size.is_multiple_of(rules::page_size(false, settings).max(1));
            (small, paging(address, small, settings))
        } else {
            (size == rules::segment_size(1, settings), (0, 0))
        };
        let segment = Segment { address, size, stream, pool, stack, time_ns };
        self.heap.add(segment, Kind { small, private: pool != 0, page, phase });
    }

    /// Removes a range, and every plain segment that reaches into it. Gives the bytes removed.
    fn release(&mut self, start: u64, end: u64) -> u64 {
        let before = self.heap.counters.reserved;
        while start < end
            && let Some((_, &segment)) = self.heap.segments.range(..end).next_back()
            && segment.end() > start
        {
            let paged =
                self.heap.chain(&segment).next().is_some_and(|head| head.data.kind.is_expandable());
            let (from, to) = match paged {
                true => (start.max(segment.address), end.min(segment.end())),
                false => (segment.address, segment.end()),
            };
            let Some(id) = self.clear(from, to) else { break };
            self.heap.remove(segment, id, from, to);
        }
        before - self.heap.counters.reserved
    }
}

/// The page size and phase of a mapped range that begins at `start`.
fn paging(start: u64, small: bool, settings: &Settings) -> (u32, u32) {
    let page = rules::page_size(small, settings).clamp(1, u32::MAX.into());
    (page as u32, (start % page) as u32)
}
