//! Starting from a layout that was recorded, for traces that begin in the middle of a run.

use super::cache::State;
use super::{Key, Simulator, UNLIMITED};

/// A segment, or one mapped range of an expandable segment.
#[derive(Debug, Clone, Default)]
pub(crate) struct AdoptedSegment {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub pool: u64,
    pub small: bool,
    pub expandable: bool,
    /// The blocks in use, lowest first.
    pub blocks: Vec<AdoptedBlock>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct AdoptedBlock {
    pub key: Key,
    pub address: u64,
    pub size: u64,
}

impl Simulator {
    /// Takes over a segment as it lies, whatever the capacity. Give segments lowest first. Blocks
    /// that overlap or stick out are left out.
    pub(crate) fn adopt(&mut self, segment: &AdoptedSegment) {
        let &AdoptedSegment { address, size, .. } = segment;
        if size == 0 || size > UNLIMITED.saturating_sub(self.stats.reserved) || address > 1 << 62 {
            return;
        }
        let list = self.cache.list(segment.pool, segment.stream, segment.small);
        let mut free = if segment.expandable {
            let holds = |id: &_| {
                self.cache[*id].address <= address && address + size <= self.cache[*id].end()
            };
            let gap = self.cache.unmapped(list).find(holds);
            let gap = gap.unwrap_or_else(|| self.reserve_addresses(list, Some(address)));
            let end = (address + size).min(self.cache[gap].end());
            self.stats.reserved += end - address;
            let pages = self.cache.carve(gap, address..end);
            self.cache.merge_and_put(pages, State::Free)
        } else {
            self.place(size, Some(address));
            self.stats.reserved += size;
            self.cache.add_segment(list, address, size, None)
        };
        self.stats.peak_reserved = self.stats.peak_reserved.max(self.stats.reserved);
        for block in &segment.blocks {
            let range = block.address..block.address.saturating_add(block.size);
            if range.is_empty()
                || range.start < self.cache[free].address
                || range.end > self.cache[free].end()
            {
                continue;
            }
            let id = self.cache.carve(free, range);
            self.hold(block.key, id);
            match self.cache[id].next {
                Some(next) if self.cache[next].data.state == State::Free => free = next,
                _ => break,
            }
        }
    }
}
