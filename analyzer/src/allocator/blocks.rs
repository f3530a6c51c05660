//! Blocks of memory, each linked to its neighbours in the same segment.

use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

/// Names a block until it is removed or merged away. Ids are then reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct BlockId(NonZeroU32);

impl BlockId {
    /// Counts from 0, and stays below the most blocks that there ever were at once.
    pub fn index(self) -> u32 {
        self.0.get() - 1
    }

    pub fn from_index(index: u32) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Block<T> {
    pub address: u64,
    pub size: u64,
    pub prev: Option<BlockId>,
    pub next: Option<BlockId>,
    pub data: T,
}

impl<T> Block<T> {
    pub fn end(&self) -> u64 {
        self.address + self.size
    }

    /// Whether it shares its segment with another block.
    pub fn is_split(&self) -> bool {
        self.prev.is_some() || self.next.is_some()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Blocks<T> {
    slots: Vec<Block<T>>,
    vacant: Vec<BlockId>,
}

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Blocks<T> {
    /// Adds a block with no neighbours.
    pub fn insert(&mut self, address: u64, size: u64, data: T) -> BlockId {
        let block = Block { address, size, prev: None, next: None, data };
        if let Some(id) = self.vacant.pop() {
            self[id] = block;
            return id;
        }
        let id = BlockId::from_index(self.slots.len() as u32);
        self.slots.push(block);
        id
    }

    /// Removes a block. Its neighbours are not joined: each becomes the end of its chain.
    pub fn remove(&mut self, id: BlockId) {
        if let Some(prev) = self[id].prev {
            self[prev].next = None;
        }
        if let Some(next) = self[id].next {
            self[next].prev = None;
        }
        self.vacant.push(id);
    }

    pub fn link(&mut self, first: BlockId, second: BlockId) {
        self[first].next = Some(second);
        self[second].prev = Some(first);
    }

    /// Keeps the first `size` bytes in `id`, and gives the rest to a new block that holds `data`.
    pub fn split(&mut self, id: BlockId, size: u64, data: T) -> BlockId {
        let (next, tail) =
            (self[id].next, self.insert(self[id].address + size, self[id].size - size, data));
        self[id].size = size;
        self.link(id, tail);
        if let Some(next) = next {
            self.link(tail, next);
        }
        tail
    }

    /// Extends `id` over the block after it, if there is one, and removes that block.
    pub fn merge_next(&mut self, id: BlockId) {
        let Some(gone) = self[id].next else { return };
        self[id].size += self[gone].size;
        self[id].next = None;
        if let Some(next) = self[gone].next {
            self.link(id, next);
        }
        self.vacant.push(gone);
    }

    /// The blocks from `first` to the end of its chain.
    pub fn chain(&self, first: BlockId) -> impl Iterator<Item = BlockId> {
        std::iter::successors(Some(first), |&id| self[id].next)
    }
}

impl<T> Index<BlockId> for Blocks<T> {
    type Output = Block<T>;

    fn index(&self, id: BlockId) -> &Block<T> {
        &self.slots[id.0.get() as usize - 1]
    }
}

impl<T> IndexMut<BlockId> for Blocks<T> {
    fn index_mut(&mut self, id: BlockId) -> &mut Block<T> {
        &mut self.slots[id.0.get() as usize - 1]
    }
}
