//! The allocator's blocks, and the ordered lists in which free and unmapped ones wait.

use super::free_list::{Entry, FreeList};
use crate::allocator::blocks::{Block, BlockId, Blocks};
use crate::allocator::rules::round_up;
use crate::allocator::version::Version;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::{Index, Range};

pub(super) type ListId = u32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// In no list: allocated, pending, or being worked on.
    Taken,
    Free,
    /// Address space of an expandable segment with no memory behind it.
    Unmapped,
}

/// Which of several free blocks of one size is the best fit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Ties {
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L723-L731>
    #[default]
    LowestAddress,
    /// The one whose `Block` object PyTorch made first (pytorch/pytorch#178362).
    OldestBlock,
    /// The lowest one in the oldest segment (pytorch/pytorch#183591).
    OldestSegment,
}

impl Ties {
    pub fn of(version: Version) -> Self {
        match version.cmp(&Version::v2(12)) {
            Ordering::Less => Self::LowestAddress,
            Ordering::Equal => Self::OldestBlock,
            Ordering::Greater => Self::OldestSegment,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Slot {
    pub state: State,
    pub list: ListId,
    /// Tells segments apart, whose made-up addresses may overlap.
    pub segment: u32,
    /// Where the segment begins.
    origin: u64,
    /// Orders blocks of one size, lowest first.
    rank: u64,
    /// The page size of an expandable segment, or else zero.
    pub page: u64,
    /// [`Cache::searches`] when the block became free.
    pub freed_at: u64,
}

impl Slot {
    pub fn is_expandable(&self) -> bool {
        self.page != 0
    }
}

/// The blocks of one pool, stream and size class. No request is served across lists.
#[derive(Debug, Clone)]
pub(super) struct List {
    pub pool: u64,
    pub stream: u64,
    pub small: bool,
    /// False for a private pool that still has an owner.
    pub may_release: bool,
    free: FreeList<BlockId>,
    /// By address.
    unmapped: BTreeSet<(u64, BlockId)>,
    releasable: u64,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Cache {
    ties: Ties,
    last_rank: u64,
    segments: u32,
    blocks: Blocks<Slot>,
    pub lists: Vec<List>,
    list_ids: FxHashMap<(u64, u64, bool), ListId>,
    /// The large list and the small one that were last asked for.
    recent_lists: [Option<(u64, u64, ListId)>; 2],
    released_pools: FxHashSet<u64>,
    /// Searches of the default large pool: the clock by which garbage collection ages blocks.
    pub searches: u64,
    pub inactive_split: u64,
    /// What emptying the cache would give back.
    pub releasable: u64,
}

#[inline]
fn entry(block: &Block<Slot>, id: BlockId) -> Entry<BlockId> {
    Entry::new(block.size, block.data.rank, block.data.segment, id)
}

impl Index<BlockId> for Cache {
    type Output = Block<Slot>;

    #[inline]
    fn index(&self, id: BlockId) -> &Block<Slot> {
        &self.blocks[id]
    }
}

impl Cache {
    pub fn new(ties: Ties) -> Self {
        Self { ties, ..Self::default() }
    }

    #[inline]
    pub fn list(&mut self, pool: u64, stream: u64, small: bool) -> ListId {
        match self.recent_lists[usize::from(small)] {
            Some(recent) if (recent.0, recent.1) == (pool, stream) => recent.2,
            _ => {
                let id = self.find_list(pool, stream, small);
                self.recent_lists[usize::from(small)] = Some((pool, stream, id));
                id
            }
        }
    }

    fn find_list(&mut self, pool: u64, stream: u64, small: bool) -> ListId {
        *self.list_ids.entry((pool, stream, small)).or_insert_with(|| {
            let may_release = pool == 0 || self.released_pools.contains(&pool);
            let (free, unmapped) = Default::default();
            self.lists.push(List {
                pool,
                stream,
                small,
                may_release,
                free,
                unmapped,
                releasable: 0,
            });
            (self.lists.len() - 1) as ListId
        })
    }

    pub fn release_pool(&mut self, pool: u64) {
        self.released_pools.insert(pool);
        for list in self.lists.iter_mut().filter(|list| list.pool == pool && !list.may_release) {
            list.may_release = true;
            self.releasable += list.releasable;
        }
    }

    /// Free blocks of at least `size` bytes, best fit first.
    pub fn free_from(&self, list: ListId, size: u64) -> impl Iterator<Item = BlockId> {
        self.lists[list as usize].free.from(size)
    }

    /// The first of [`Cache::free_from`].
    #[inline]
    pub fn best_fit(&mut self, list: ListId, size: u64) -> Option<BlockId> {
        self.lists[list as usize].free.best_fit(size)
    }

    /// The rest of them, just after [`Cache::best_fit`].
    #[inline]
    pub fn worse_fits(&self, list: ListId, size: u64) -> impl Iterator<Item = BlockId> {
        self.lists[list as usize].free.again_from(size).skip(1)
    }

    /// The lists in which emptying the cache would find something.
    pub fn releasable_lists(&self) -> impl Iterator<Item = ListId> {
        (0..)
            .zip(&self.lists)
            .filter(|(_, list)| list.may_release && list.releasable > 0)
            .map(|(id, _)| id)
    }

    /// Unmapped blocks, lowest first.
    pub fn unmapped(&self, list: ListId) -> impl Iterator<Item = BlockId> {
        self.lists[list as usize].unmapped.iter().map(|entry| entry.1)
    }

    pub fn chain(&self, first: BlockId) -> impl Iterator<Item = BlockId> {
        self.blocks.chain(first)
    }

    /// Adds a free segment, or with a `page` size an unmapped expandable one.
    pub fn add_segment(
        &mut self,
        list: ListId,
        address: u64,
        size: u64,
        page: Option<u64>,
    ) -> BlockId {
        let rank = if self.ties == Ties::LowestAddress { address } else { self.new_ranks(size) };
        self.segments = self.segments.wrapping_add(1);
        let slot = Slot {
            segment: self.segments,
            rank,
            state: State::Taken,
            list,
            origin: address,
            page: page.unwrap_or(0),
            freed_at: 0,
        };
        let id = self.blocks.insert(address, size, slot);
        self.put(id, if page.is_some() { State::Unmapped } else { State::Free });
        id
    }

    /// Forgets a segment that is one block.
    pub fn remove_segment(&mut self, id: BlockId) {
        self.take(id);
        self.blocks.remove(id);
    }

    /// Cuts a taken block after `size` bytes, and returns the rest, also taken.
    #[inline]
    fn split(&mut self, id: BlockId, size: u64) -> BlockId {
        let mut slot = self.blocks[id].data;
        if self.ties != Ties::OldestBlock {
            slot.rank = slot.rank.wrapping_add(size);
        }
        self.blocks.split(id, size, slot)
    }

    /// Keeps the first `size` bytes of a taken block, and lists the rest as free.
    #[inline]
    pub fn trim(&mut self, id: BlockId, size: u64) {
        let rest = self.split(id, size);
        self.renew(id);
        self.put(rest, State::Free);
    }

    /// Marks the part of a split for which PyTorch makes a new object.
    #[inline]
    fn renew(&mut self, id: BlockId) {
        if self.ties == Ties::OldestBlock {
            self.blocks[id].data.rank = self.new_ranks(1);
        }
    }

    fn new_ranks(&mut self, count: u64) -> u64 {
        let first = self.last_rank;
        self.last_rank = first.wrapping_add(count);
        first
    }

    /// Takes the part `range` of a listed block. What lies around it stays as it was.
    pub fn carve(&mut self, mut id: BlockId, range: Range<u64>) -> BlockId {
        let Block { address, size, data: Slot { state, .. }, .. } = self.blocks[id];
        self.take(id);
        if range.start > address {
            let before = id;
            id = self.split(before, range.start - address);
            self.renew(before);
            self.put(before, state);
        }
        if range.end < address + size {
            let after = self.split(id, range.end - range.start);
            self.renew(after);
            self.put(after, state);
        }
        id
    }

    /// Takes a block out of its list.
    #[inline]
    pub fn take(&mut self, id: BlockId) {
        let block = &self.blocks[id];
        let list = &mut self.lists[block.data.list as usize];
        if block.data.state == State::Unmapped {
            list.unmapped.remove(&(block.address, id));
        } else {
            list.free.remove(entry(block, id));
            self.count(id, |total, bytes| *total -= bytes);
        }
        self.blocks[id].data.state = State::Taken;
    }

    /// Lists a taken block as free or unmapped.
    #[inline]
    pub fn put(&mut self, id: BlockId, state: State) {
        let block = &mut self.blocks[id];
        block.data = Slot { state, freed_at: self.searches, ..block.data };
        let list = &mut self.lists[block.data.list as usize];
        if state == State::Unmapped {
            list.unmapped.insert((block.address, id));
        } else {
            list.free.insert(entry(block, id));
            self.count(id, |total, bytes| *total += bytes);
        }
    }

    /// Joins a taken block with the neighbours that are in `state`, and lists the whole.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2474-L2505>
    #[inline]
    pub fn merge_and_put(&mut self, mut id: BlockId, state: State) -> BlockId {
        if let Some(next) = self[id].next.filter(|&next| self[next].data.state == state) {
            self.take(next);
            self.blocks.merge_next(id);
        }
        if let Some(prev) = self[id].prev.filter(|&prev| self[prev].data.state == state) {
            self.take(prev);
            if self.ties == Ties::OldestBlock {
                self.blocks[prev].data.rank = self[id].data.rank;
            }
            self.blocks.merge_next(prev);
            id = prev;
        }
        self.put(id, state);
        id
    }

    /// The addresses of a free block that could go back to the driver: all of an unsplit segment,
    /// or the whole pages of an expandable one.
    #[inline]
    pub fn releasable_range(&self, id: BlockId) -> Range<u64> {
        let block = &self.blocks[id];
        let Slot { origin, page, .. } = block.data;
        if page == 0 || block.size < page {
            let whole = page == 0 && !block.is_split();
            return block.address..if whole { block.end() } else { block.address };
        }
        origin + round_up(block.address - origin, page)..block.end() - (block.end() - origin) % page
    }

    #[inline]
    fn count(&mut self, id: BlockId, change: impl Fn(&mut u64, u64)) {
        let (block, range) = (&self.blocks[id], self.releasable_range(id));
        if !range.is_empty() {
            let list = &mut self.lists[block.data.list as usize];
            change(&mut list.releasable, range.end - range.start);
            if list.may_release {
                change(&mut self.releasable, range.end - range.start);
            }
        } else if !block.data.is_expandable() {
            change(&mut self.inactive_split, block.size);
        }
    }
}
