//! Follows one allocator's events, and pairs each free with its tensor. Blocks go where the events
//! say, so no placement policy is assumed, and whatever stands in an event's way is taken to have
//! been freed by a lost one.

use super::heap::{Content, Heap, Kind, Segment, State, Tensor};
use super::{Allocation, Counters, Fact};
use crate::allocator::blocks::BlockId;
use crate::allocator::rules;
use crate::allocator::settings::Settings;
use crate::input::facts::{MAX_SIZE, Request, RestatedBlock, Totals, is_possible};
use ingcap::{Event, Op};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::ops::Range;

#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub heap: Heap,
    /// What PyTorch's own totals hold beyond the blocks and segments that were seen.
    pub unseen_allocated: u64,
    unseen_reserved: u64,
    last_unseen_free: u64,
    /// Blocks in segments that the capture never saw, by address. They have no neighbours.
    strays: FxHashMap<u64, BlockId>,
    stray_bytes: u64,
    pub(super) released_pools: BTreeSet<u64>,
    /// What stood in the last event's way.
    pub(super) vanished: Vec<Allocation>,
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

    /// The blocks that are live or pending: those in segments by address, then the strays.
    pub fn in_use(&self) -> impl Iterator<Item = Allocation> {
        let blocks = self.heap.segments.iter().flat_map(|segment| self.heap.ids(segment));
        let used = blocks.filter(|&id| self.heap.blocks[id].data.state != State::Free);
        used.map(|id| self.allocation(id)).chain(self.strays())
    }

    /// The blocks in use whose segments the capture never saw, by address.
    pub fn strays(&self) -> impl Iterator<Item = Allocation> {
        let mut ids: Vec<BlockId> = self.strays.values().copied().collect();
        ids.sort_unstable_by_key(|&id| self.heap.blocks[id].address);
        ids.into_iter().map(|id| self.allocation(id))
    }

    /// Whether a block in use is live or pending.
    pub fn state_of(&self, allocation: &Allocation) -> State {
        self.heap.blocks[BlockId::from_index(allocation.slot)].data.state
    }

    #[inline]
    fn allocation(&self, id: BlockId) -> Allocation {
        let block = &self.heap.blocks[id];
        let Content { stream, pool, tensor, .. } = block.data;
        Allocation {
            slot: id.index(),
            address: block.address,
            size: block.size,
            stream,
            pool,
            tensor,
        }
    }

    /// Takes an allocation or a free.
    #[inline]
    pub(super) fn apply_to_block(
        &mut self,
        event: &Event,
        settings: &Settings,
        restated: RestatedBlock,
    ) -> Fact<'static> {
        match event.op {
            _ if !is_possible(event) => Fact::Impossible,
            Op::Alloc => Fact::Alloc(self.allocate(event, settings, restated)),
            _ => self.free(event, settings),
        }
    }

    /// Takes any other allocator event, or any that a checkpoint restates.
    pub(super) fn apply(&mut self, event: &Event, settings: &Settings) -> Fact<'static> {
        let Event { address, size, pool, .. } = *event;
        match event.op {
            _ if !is_possible(event) => Fact::Impossible,
            Op::Alloc | Op::FreeRequested | Op::FreeCompleted => {
                self.apply_to_block(event, settings, RestatedBlock::of(event))
            }
            Op::SegmentAlloc | Op::SegmentMap if size > 0 => self.reserve(event, settings),
            Op::SegmentFree | Op::SegmentUnmap => {
                let seen = self.release(address..address + size);
                self.unseen_reserved =
                    self.unseen_reserved.saturating_sub(size.saturating_sub(seen));
                Fact::SegmentReleased { address, size, stream: event.stream, pool }
            }
            Op::PoolRelease => {
                self.release_pool(pool);
                Fact::PoolReleased(pool)
            }
            Op::Oom => Fact::Oom(Request::of(event)),
            Op::EmptyCache => Fact::EmptyCache { all_devices: event.device.is_none() },
            _ => match Totals::of(event).filter(|totals| totals.allocated <= MAX_SIZE) {
                Some(totals) => self.learn(totals),
                None => Fact::Other,
            },
        }
    }

    fn learn(&mut self, totals: Totals) -> Fact<'static> {
        let Counters { allocated, reserved, asleep, .. } = self.heap.counters;
        self.unseen_allocated = totals.allocated.saturating_sub(allocated + asleep);
        self.unseen_reserved = totals.reserved.saturating_sub(reserved + asleep);
        // Where every segment is known, so is every block in them.
        if self.unseen_reserved == 0 {
            self.unseen_allocated = 0;
        }
        Fact::Totals
    }

    fn release_pool(&mut self, pool: u64) {
        if self.released_pools.insert(pool) {
            let of_pool = self.heap.segments.iter().filter(|segment| segment.pool == pool);
            for address in of_pool.map(|segment| segment.address).collect::<Vec<_>>() {
                self.heap.retag(address, |kind| kind.private = false);
            }
        }
    }

    #[inline]
    fn allocate(
        &mut self,
        event: &Event,
        settings: &Settings,
        restated: RestatedBlock,
    ) -> Allocation {
        let Event { address, stream, pool, .. } = *event;
        let rounded = restated.size.unwrap_or_else(|| rules::round_size(event.size, settings));
        let id = match self.clear(address..address + event.size.max(1)) {
            Some(id) => {
                let block = &self.heap.blocks[id];
                let (kind, gap) = (block.data.kind, block.end() - address);
                let room = restated.room.map_or(gap, |room| room.min(gap));
                let splits = room > rounded
                    && rules::should_split(rounded, room - rounded, kind.is_expandable(), settings);
                self.heap.occupy(id, address, if splits { rounded } else { room })
            }
            None => self.add_stray(address, rounded),
        };
        let block = &mut self.heap.blocks[id];
        let tensor = Tensor { requested: event.size, stack: event.stack, time_ns: event.time_ns };
        let state = if restated.pending { State::Pending } else { State::Live };
        block.data = Content { state, tensor, stream, pool, kind: block.data.kind };
        let (size, kind) = (block.size, block.data.kind);
        self.heap.count_used(id);
        if rules::is_small(rounded) && !kind.small && kind.is_expandable() {
            self.mark_small(address, settings);
        }
        Allocation { slot: id.index(), address, size, stream, pool, tensor }
    }

    fn add_stray(&mut self, address: u64, size: u64) -> BlockId {
        if let Some(&old) = self.strays.get(&address) {
            self.evict(old);
            self.remove_stray(old);
        }
        let id = self.heap.blocks.insert(address, size, Content::free(Kind::default()));
        self.strays.insert(address, id);
        self.stray_bytes += size;
        id
    }

    fn remove_stray(&mut self, id: BlockId) {
        self.strays.remove(&self.heap.blocks[id].address);
        self.stray_bytes -= self.heap.blocks[id].size;
        self.heap.blocks.remove(id);
    }

    /// A mapped range shows which pool it serves only when a block lands in it.
    fn mark_small(&mut self, address: u64, settings: &Settings) {
        let Some(start) = self.heap.segments.holding(address).map(|segment| segment.address) else {
            return;
        };
        let (page, phase) = paging(start, true, settings);
        self.heap.retag(start, |kind| *kind = Kind { small: true, page, phase, ..*kind });
    }

    /// Gives the free block that covers a range, if one segment does.
    #[inline]
    fn clear(&mut self, range: Range<u64>) -> Option<BlockId> {
        let mut id = self.heap.containing(range.start)?;
        loop {
            let block = &self.heap.blocks[id];
            let obstacle = match block.data.state {
                State::Free if block.end() >= range.end => return Some(id),
                State::Free => block.next?,
                _ => id,
            };
            self.evict(obstacle);
            id = self.heap.vacate(obstacle);
        }
    }

    #[cold]
    fn evict(&mut self, id: BlockId) {
        self.heap.uncount_used(id);
        self.vanished.push(self.allocation(id));
    }

    #[inline]
    fn free(&mut self, event: &Event, settings: &Settings) -> Fact<'static> {
        let completed = event.op == Op::FreeCompleted;
        let placed = self.heap.at(event.address);
        let Some(id) = placed.or_else(|| self.strays.get(&event.address).copied()) else {
            if !completed || self.last_unseen_free != event.address {
                let size = rules::round_size(event.size, settings);
                self.unseen_allocated = self.unseen_allocated.saturating_sub(size);
            }
            self.last_unseen_free = event.address;
            return Fact::UnknownFree { size: event.size, completed };
        };
        let (state, allocation) = (self.heap.blocks[id].data.state, self.allocation(id));
        if state == State::Free {
            return Fact::UnknownFree { size: event.size, completed };
        }
        self.heap.uncount_used(id);
        match (completed, placed) {
            (true, Some(_)) => _ = self.heap.vacate(id),
            (true, None) => self.remove_stray(id),
            (false, _) => {
                self.heap.blocks[id].data.state = State::Pending;
                self.heap.count_used(id);
            }
        }
        match (state == State::Live, completed) {
            (true, true) => Fact::Free(allocation),
            (true, false) => Fact::FreeDeferred(allocation),
            (false, true) => Fact::FreeCompleted(allocation),
            (false, false) => Fact::Other,
        }
    }

    /// The plain segments that begin in a range.
    pub(super) fn plain_segments(&self, range: Range<u64>) -> Vec<Segment> {
        let segments = self.heap.segments.beginning_in(range);
        segments.filter(|segment| !self.heap.is_expandable(segment)).copied().collect()
    }

    /// The context ended, and took all but expandable segments and the driver's pool.
    pub(super) fn reset(&mut self, strays_too: bool) {
        for segment in self.plain_segments(0..u64::MAX) {
            self.release(segment.address..segment.end());
        }
        (self.unseen_allocated, self.unseen_reserved) = (0, 0);
        for stray in self.strays().filter(|_| strays_too).collect::<Vec<_>>() {
            self.evict(BlockId::from_index(stray.slot));
            self.remove_stray(BlockId::from_index(stray.slot));
        }
    }

    fn reserve(&mut self, event: &Event, settings: &Settings) -> Fact<'static> {
        let Event { address, size, stream, pool, stack, time_ns, .. } = *event;
        self.release(address..address + size);
        self.released_pools.remove(&pool);
        let expandable = event.op == Op::SegmentMap;
        let (small, (page, phase)) = if expandable {
            let small = !size.is_multiple_of(rules::page_size(false, settings).max(1));
            (small, paging(address, small, settings))
        } else {
            (size == rules::segment_size(1, settings), (0, 0))
        };
        let segment = Segment { address, size, stream, pool, stack, time_ns };
        self.heap.add(segment, Kind { small, private: pool != 0, asleep: false, page, phase });
        Fact::SegmentObtained { segment, expandable }
    }

    /// Removes a range, and every plain segment that reaches into it. Gives the bytes removed.
    fn release(&mut self, range: Range<u64>) -> u64 {
        let before = self.heap.counters.reserved;
        while let Some(piece) = self.heap.segments.overlap(&range, |s| self.heap.is_expandable(s))
            && let Some(id) = self.clear(piece.address..piece.end())
        {
            self.heap.remove(&piece, id);
        }
        before - self.heap.counters.reserved
    }
}

/// The page size and phase of a mapped range that begins at `start`.
fn paging(start: u64, small: bool, settings: &Settings) -> (u32, u32) {
    let page = rules::page_size(small, settings).clamp(1, u32::MAX.into());
    (page as u32, (start % page) as u32)
}
