//! Expandable segments: a long range of addresses, with pages mapped in as they are needed.

use super::cache::{ListId, State};
use super::{Action, OutOfMemory, Request, Simulator, UNLIMITED};
use crate::allocator::blocks::BlockId;
use crate::allocator::rules;
use crate::allocator::settings::Reserve;
use crate::allocator::version::Version;

impl Simulator {
    /// Chooses between an expandable best fit and the `larger` free blocks after it.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2560-L2618>
    #[inline]
    pub(super) fn best_expandable_fit(
        &self,
        mut best: BlockId,
        mut larger: impl Iterator<Item = BlockId>,
    ) -> Option<BlockId> {
        let is_expandable = |id| self.cache[id].data.is_expandable();
        if !self.settings.expandable_segments {
            return larger.find(|&id| !is_expandable(id));
        }
        // A block counts as the size that it could grow to. The search stops at the first block
        // that is no better.
        let reach = |id| {
            let block = &self.cache[id];
            let gap = block
                .next
                .map(|next| &self.cache[next])
                .filter(|next| next.data.state == State::Unmapped);
            block.size + gap.map_or(0, |gap| gap.size)
        };
        while is_expandable(best)
            && let Some(next) = larger.next().filter(|&next| reach(next) < reach(best))
        {
            best = next;
        }
        Some(best)
    }

    /// Maps pages until there is a free block of `size` bytes. Pages that were mapped before a
    /// refusal stay.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2363-L2394>
    pub(super) fn expand(
        &mut self,
        list: ListId,
        size: u64,
        request: &Request,
    ) -> Result<BlockId, OutOfMemory> {
        let mut id = match self.lowest_room(list, size) {
            Some(id) => id,
            // From 2.15, a request that no segment could hold does not start one.
            None if self.version >= Version::v2(15) && size > self.span(list).0 => {
                return Err(OutOfMemory {
                    short_by: (self.stats.reserved + size).saturating_sub(self.capacity),
                });
            }
            None => self.reserve_addresses(list, request.segment_address),
        };
        if self.cache[id].data.state == State::Unmapped {
            id = self.map(id, size)?;
        }
        while let missing @ 1.. = size.saturating_sub(self.cache[id].size) {
            let gap = self.cache[id].next.ok_or(OutOfMemory { short_by: missing })?;
            id = self.map(gap, missing)?;
        }
        Ok(id)
    }

    /// The start of the lowest run of free and unmapped blocks that has a gap and is long enough.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2239-L2293>
    fn lowest_room(&self, list: ListId, size: u64) -> Option<BlockId> {
        let usable = |id: &BlockId| self.cache[*id].data.state != State::Taken;
        let mut starts =
            self.cache.unmapped(list).map(|gap| self.cache[gap].prev.filter(usable).unwrap_or(gap));
        starts.find(|&start| {
            let end = self.cache[start].address + size;
            self.cache.chain(start).take_while(usable).any(|id| self.cache[id].end() >= end)
        })
    }

    /// Starts an expandable segment.
    pub(super) fn reserve_addresses(&mut self, list: ListId, address: Option<u64>) -> BlockId {
        let (span, page) = self.span(list);
        let address = self.place(span, address);
        self.cache.add_segment(list, address, span, Some(page))
    }

    /// The address space of a new expandable segment, and its page size.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L359-L379>
    fn span(&self, list: ListId) -> (u64, u64) {
        let full = self.device_total + self.device_total / 8;
        let wanted = match self.settings.expandable_reserve {
            Some(Reserve::OfDevice(share)) => (share * self.device_total as f64) as u64,
            Some(Reserve::Gib(gib)) => (gib * (1u64 << 30) as f64) as u64,
            None => full,
        };
        let page =
            rules::page_size(self.cache.lists[list as usize].small, &self.settings).min(UNLIMITED);
        (rules::round_up(wanted.min(full).max(1), page), page)
    }

    /// Maps the first pages of a gap, and returns the free block that they become part of.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2295-L2361>
    fn map(&mut self, gap: BlockId, wanted: u64) -> Result<BlockId, OutOfMemory> {
        let (address, page) = (self.cache[gap].address, self.cache[gap].data.page);
        let bytes = rules::round_up(wanted, page).min(self.cache[gap].size);
        self.reserve(bytes)?;
        self.note(Action::Obtained(self.memory(self.cache[gap].data.list, address, bytes, true)));
        let id = self.cache.carve(gap, address..address + bytes);
        Ok(self.cache.merge_and_put(id, State::Free))
    }
}
