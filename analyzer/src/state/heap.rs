//! Segments and their blocks at recorded addresses, with running totals of what is idle.

use super::Counters;
use crate::allocator::blocks::{Block, BlockId, Blocks};
use ingcap::{Extent, Ranges, StackId};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Free,
    Live,
    Pending,
}

/// What the program put in a block.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Tensor {
    pub requested: u64,
    pub stack: StackId,
    pub time_ns: u64,
}

/// The traits of a segment that decide whether its idle memory can be given back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Kind {
    pub small: bool,
    /// In a private pool whose owner still holds it.
    pub private: bool,
    /// Unmapped behind PyTorch's back, so that its blocks count for nothing.
    pub asleep: bool,
    /// The page size of an expandable segment, else 0.
    pub page: u32,
    /// Pages begin at addresses with this remainder.
    pub phase: u32,
}

impl Kind {
    pub fn is_expandable(self) -> bool {
        self.page != 0
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Content {
    pub state: State,
    pub kind: Kind,
    pub tensor: Tensor,
    /// Those of the tensor's request.
    pub stream: u64,
    pub pool: u64,
}

impl Content {
    pub(super) fn free(kind: Kind) -> Self {
        Self { state: State::Free, kind, tensor: Tensor::default(), stream: 0, pool: 0 }
    }
}

/// One `cudaMalloc`, or one unbroken mapped range of an expandable segment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Segment {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub pool: u64,
    pub stack: StackId,
    pub time_ns: u64,
}

impl Segment {
    pub fn end(&self) -> u64 {
        self.address + self.size
    }
}

impl Extent for Segment {
    fn range(&self) -> Range<u64> {
        self.address..self.end()
    }

    fn part(&self, range: Range<u64>) -> Self {
        Self { address: range.start, size: range.end - range.start, ..*self }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Heap {
    pub blocks: Blocks<Content>,
    pub segments: Ranges<Segment>,
    pub counters: Counters,
    by_address: FxHashMap<u64, BlockId>,
    /// PyTorch always takes the front of a free block, so order is kept only once it is needed.
    ordered: Option<BTreeMap<u64, BlockId>>,
    /// The last block made. A checkpoint lists blocks in order, so the next one falls inside it.
    newest: u64,
}

impl Heap {
    pub fn count(&self) -> usize {
        self.by_address.len()
    }

    pub(super) fn at(&self, address: u64) -> Option<BlockId> {
        self.by_address.get(&address).copied()
    }

    pub(super) fn containing(&mut self, address: u64) -> Option<BlockId> {
        if let Some(id) = self.at(address) {
            return Some(id);
        }
        let segment = self.segments.holding(address)?.address;
        let covers =
            |&id: &BlockId| (self.blocks[id].address..self.blocks[id].end()).contains(&address);
        if let Some(id) = self.at(self.newest).filter(covers).or(self.at(segment).filter(covers)) {
            return Some(id);
        }
        let all = &self.by_address;
        let ordered =
            self.ordered.get_or_insert_with(|| all.iter().map(|(a, id)| (*a, *id)).collect());
        ordered.range(..=address).next_back().map(|(_, id)| *id)
    }

    pub fn ids(&self, segment: &Segment) -> impl Iterator<Item = BlockId> {
        self.at(segment.address).into_iter().flat_map(|head| self.blocks.chain(head))
    }

    pub fn chain(&self, segment: &Segment) -> impl Iterator<Item = &Block<Content>> {
        self.ids(segment).map(|id| &self.blocks[id])
    }

    pub fn is_expandable(&self, segment: &Segment) -> bool {
        self.kind(segment).is_some_and(Kind::is_expandable)
    }

    pub fn kind(&self, segment: &Segment) -> Option<Kind> {
        self.chain(segment).next().map(|head| head.data.kind)
    }

    /// Takes `size` bytes at `address` out of the free block `id`, and gives their block, which
    /// the caller fills and counts.
    #[inline]
    pub(super) fn occupy(&mut self, mut id: BlockId, address: u64, size: u64) -> BlockId {
        self.uncount(id);
        if self.blocks[id].address < address {
            let front = id;
            id = self.split(front, address);
            self.count_idle(front);
        }
        if self.blocks[id].size > size {
            let rest = self.split(id, address + size);
            self.count_idle(rest);
        }
        self.blocks[id].data.state = State::Live;
        id
    }

    /// Frees a block that is in use, and gives the free block that it ends up in.
    pub(super) fn vacate(&mut self, id: BlockId) -> BlockId {
        self.blocks[id].data.state = State::Free;
        let Block { prev, next, .. } = self.blocks[id];
        for neighbour in [prev, next].into_iter().flatten() {
            self.uncount(neighbour);
        }
        self.coalesce(id)
    }

    /// Adds a segment at addresses that are unused. Mapped pages join the ranges that they touch.
    pub(super) fn add(&mut self, mut segment: Segment, mut kind: Kind) {
        let (start, end) = (segment.address, segment.end());
        let mut touching = |address: u64| {
            let other = *self.segments.holding(address)?;
            let id = self.containing(address)?;
            let same = (other.stream, other.pool) == (segment.stream, segment.pool);
            (same && self.blocks[id].data.kind.is_expandable()).then_some((other, id))
        };
        let (before, after) = match kind.is_expandable() {
            true => (start.checked_sub(1).and_then(&mut touching), touching(end)),
            false => (None, None),
        };
        if let Some((_, id)) = before.or(after) {
            kind = self.blocks[id].data.kind;
        }
        let id = self.blocks.insert(start, segment.size, Content::free(kind));
        self.index(id);
        self.counters.reserved += segment.size;
        if let Some((other, tail)) = before {
            self.uncount(tail);
            self.blocks.link(tail, id);
            segment = Segment { size: other.size + segment.size, ..other };
        }
        if let Some((other, head)) = after {
            self.uncount(head);
            self.blocks.link(id, head);
            self.segments.remove(other.address);
            segment.size += other.size;
        }
        self.segments.insert(segment);
        self.coalesce(id);
    }

    /// Removes a segment, or a piece of one, which lies inside the free block `id`.
    pub(super) fn remove(&mut self, piece: &Segment, mut id: BlockId) {
        let Range { start, end } = piece.range();
        self.set_asleep(piece, false);
        self.uncount(id);
        let mut kept = [None; 2];
        if self.blocks[id].address < start {
            kept[0] = Some(id);
            id = self.split(id, start);
        }
        if self.blocks[id].end() > end {
            kept[1] = Some(self.split(id, end));
        }
        self.unindex(start);
        self.blocks.remove(id);
        kept.into_iter().flatten().for_each(|id| self.count_idle(id));
        self.counters.reserved -= end - start;
        self.segments.cut(piece);
    }

    /// Changes the kind of every block of the segment that begins at `address`.
    pub(super) fn retag(&mut self, address: u64, change: impl Fn(&mut Kind)) {
        let mut next = self.at(address);
        while let Some(id) = next {
            self.uncount(id);
            self.uncount_used(id);
            change(&mut self.blocks[id].data.kind);
            self.count_idle(id);
            self.count_used(id);
            next = self.blocks[id].next;
        }
    }

    /// Puts a plain segment to sleep, or wakes it.
    pub(super) fn set_asleep(&mut self, segment: &Segment, asleep: bool) {
        if self.kind(segment).is_some_and(|kind| kind.asleep != asleep) {
            self.retag(segment.address, |kind| kind.asleep = asleep);
            let Counters { reserved: awake, asleep: sleeping, .. } = &mut self.counters;
            let (from, to) = if asleep { (awake, sleeping) } else { (sleeping, awake) };
            (*from, *to) = (*from - segment.size, *to + segment.size);
        }
    }

    #[inline]
    pub(super) fn count_used(&mut self, id: BlockId) {
        self.adjust_used(id, |total, bytes| *total += bytes);
    }

    #[inline]
    pub(super) fn uncount_used(&mut self, id: BlockId) {
        self.adjust_used(id, |total, bytes| *total -= bytes);
    }

    #[inline]
    fn adjust_used(&mut self, id: BlockId, adjust: impl Fn(&mut u64, u64)) {
        let (block, counters) = (&self.blocks[id], &mut self.counters);
        match block.data.state {
            _ if block.data.kind.asleep => {}
            State::Live => {
                adjust(&mut counters.allocated, block.size);
                adjust(&mut counters.requested, block.data.tensor.requested);
            }
            State::Pending => adjust(&mut counters.pending, block.size),
            State::Free => {}
        }
    }

    /// Merges a free block with its free neighbours, none of which is counted, and counts it.
    fn coalesce(&mut self, mut id: BlockId) -> BlockId {
        let Block { prev, next, .. } = self.blocks[id];
        if let Some(next) = next.filter(|&next| self.blocks[next].data.state == State::Free) {
            self.unindex(self.blocks[next].address);
            self.blocks.merge_next(id);
        }
        if let Some(prev) = prev.filter(|&prev| self.blocks[prev].data.state == State::Free) {
            self.unindex(self.blocks[id].address);
            self.blocks.merge_next(prev);
            id = prev;
        }
        self.newest = self.blocks[id].address;
        self.count_idle(id);
        id
    }

    fn split(&mut self, id: BlockId, address: u64) -> BlockId {
        let Block { address: start, data, .. } = self.blocks[id];
        let rest = self.blocks.split(id, address - start, data);
        self.index(rest);
        rest
    }

    fn index(&mut self, id: BlockId) {
        self.newest = self.blocks[id].address;
        self.by_address.insert(self.newest, id);
        if let Some(ordered) = &mut self.ordered {
            ordered.insert(self.newest, id);
        }
    }

    fn unindex(&mut self, address: u64) {
        self.by_address.remove(&address);
        if let Some(ordered) = &mut self.ordered {
            ordered.remove(&address);
        }
    }

    fn count_idle(&mut self, id: BlockId) {
        self.adjust_idle(id, |total, bytes| *total += bytes);
    }

    fn uncount(&mut self, id: BlockId) {
        self.adjust_idle(id, |total, bytes| *total -= bytes);
    }

    #[inline]
    fn adjust_idle(&mut self, id: BlockId, adjust: impl Fn(&mut u64, u64)) {
        let (block, counters) = (&self.blocks[id], &mut self.counters);
        if block.data.state != State::Free || block.data.kind.asleep {
            return;
        }
        let releasable = releasable(block);
        adjust(&mut counters.releasable, releasable);
        adjust(&mut counters.pinned, block.size - releasable);
        if block.data.kind.private {
            adjust(&mut counters.private, block.size);
        }
        // PyTorch leaves expandable segments out of this counter.
        if block.is_split() && !block.data.kind.is_expandable() {
            adjust(&mut counters.inactive_split, block.size);
        }
    }
}

/// How much of a free block could go back to the driver.
#[inline]
pub(crate) fn releasable(block: &Block<Content>) -> u64 {
    let kind = block.data.kind;
    if kind.private {
        0
    } else if kind.is_expandable() {
        let (page, phase) = (u64::from(kind.page), u64::from(kind.phase));
        let to_boundary = (phase + page - block.address % page) % page;
        block.size.saturating_sub(to_boundary) / page * page
    } else if block.is_split() {
        0
    } else {
        block.size
    }
}
