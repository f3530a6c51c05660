//! The three ways in which cached memory goes back to the driver.

use super::cache::{ListId, State};
use super::{Action, Simulator};
use crate::allocator::blocks::BlockId;

impl Simulator {
    /// `torch.cuda.empty_cache()`, which is also the last resort before an out-of-memory error.
    /// It synchronises, so every deferred free completes.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2859-L2905>
    pub fn empty_cache(&mut self) {
        while let Some((_, &key)) = self.pending.first_key_value() {
            self.note(Action::Completed(key));
            self.free(key);
        }
        let free = self.cache.releasable_lists().flat_map(|list| self.cache.free_from(list, 0));
        for id in free.collect::<Vec<_>>() {
            self.release(id);
        }
    }

    /// With `max_split_size_mb`, releases oversize blocks of the asking stream: one that is big
    /// enough, or else the largest until they add up. Returns whether they did.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2811-L2857>
    pub(super) fn release_oversize(&mut self, list: ListId, size: u64) -> bool {
        let oversize = self.settings.max_split_size;
        if oversize == u64::MAX {
            return false;
        }
        let wanted = size.max(oversize);
        let is_segment =
            |id: &BlockId| !self.cache[*id].data.is_expandable() && !self.cache[*id].is_split();
        let enough = self.cache.free_from(list, wanted).next().filter(is_segment);
        let choices: Vec<_> = match enough {
            Some(id) => vec![id],
            None => {
                let all = self.cache.free_from(list, oversize);
                let smaller: Vec<_> = all.take_while(|&id| self.cache[id].size < wanted).collect();
                smaller.into_iter().rev().filter(is_segment).collect()
            }
        };
        let mut released = 0;
        choices.into_iter().any(|id| {
            released += self.release(id);
            released >= wanted
        })
    }

    /// `garbage_collection_threshold` works only together with a memory fraction.
    #[inline]
    pub(super) fn collects_garbage(&self) -> bool {
        self.cap.is_some() && self.settings.garbage_collection_threshold > 0.0
    }

    /// While over the threshold, releases every large segment that has been idle for at least the
    /// average time.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2629-L2686>
    pub(super) fn collect_garbage(&mut self) {
        let threshold =
            (self.settings.garbage_collection_threshold * self.cap.unwrap_or(0) as f64) as u64;
        if self.stats.reserved <= threshold {
            return;
        }
        let cache = &self.cache;
        let mut idle: Vec<_> = (cache.releasable_lists())
            .filter(|&list| {
                cache.lists[list as usize].pool == 0 && !cache.lists[list as usize].small
            })
            .flat_map(|list| cache.free_from(list, 0))
            .filter(|&id| !cache[id].is_split())
            .map(|id| (id, cache.searches - cache[id].data.freed_at))
            .collect();
        while self.stats.reserved > threshold {
            let count = idle.len();
            let average = idle.iter().map(|(_, age)| age).sum::<u64>() as f64 / count as f64;
            idle.retain(|&(id, age)| {
                (age as f64) < average
                    || self.cache[id].data.is_expandable()
                    || self.release(id) == 0
            });
            if idle.len() == count {
                break;
            }
        }
    }

    /// Gives back what can be given of a free block, and returns its size.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2923-L3069>
    fn release(&mut self, id: BlockId) -> u64 {
        let range = self.cache.releasable_range(id);
        if range.is_empty() {
            return 0;
        }
        let (bytes, mut rest) = (range.end - range.start, id);
        let slot = self.cache[id].data;
        self.note(Action::Released(self.memory(
            slot.list,
            range.start,
            bytes,
            slot.is_expandable(),
        )));
        if slot.is_expandable() {
            let pages = self.cache.carve(id, range);
            rest = self.cache.merge_and_put(pages, State::Unmapped);
        }
        if !self.cache[rest].is_split() {
            self.cache.remove_segment(rest);
        }
        self.stats.reserved -= bytes;
        self.stats.device_frees += 1;
        bytes
    }
}
