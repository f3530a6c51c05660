//! Follows how each site's tensors end: in batches, by the collector, or after a long life.

use super::history::{Batches, Life, Site};
use crate::state::{Allocation, Seen};
use ingcap::StackId;
use rustc_hash::FxHashMap;

/// Fewer frees than this from one site at once are ordinary turnover.
const MIN_BATCH: u64 = 4;

type Sites = FxHashMap<StackId, Site>;

/// The frees since the last request.
#[derive(Default)]
pub(super) struct Frees {
    /// The current run of one site's frees, and whether the collector is making them.
    batch: Option<(StackId, bool, Batches)>,
    collected: Vec<(StackId, Batches)>,
    long_lives: Vec<(StackId, Life)>,
}

impl Frees {
    /// A tensor born before `recent_ns` had a long life.
    #[inline]
    pub fn add(
        &mut self,
        sites: &mut Sites,
        free: &Seen,
        &Allocation { tensor, size, .. }: &Allocation,
        recent_ns: u64,
    ) {
        let (stack, in_gc) = (tensor.stack, free.in_gc());
        if self.batch.is_some_and(|(site, gc, _)| (site, gc) != (stack, in_gc)) {
            self.end_batch(sites);
        }
        let (.., batch) =
            self.batch.get_or_insert((stack, in_gc, Batches { count: 1, ..Batches::default() }));
        batch.blocks += 1;
        batch.bytes += size;
        if tensor.time_ns < recent_ns {
            self.long_lives
                .push((stack, Life { born_ns: tensor.time_ns, freed_ns: free.time_ns() }));
        }
    }

    /// Ends the current batch and collection.
    #[inline]
    pub fn settle(&mut self, sites: &mut Sites) {
        self.end_batch(sites);
        if !self.collected.is_empty() {
            self.end_collection(sites);
        }
    }

    /// Called at an allocation: frees that none follows are only the job winding down.
    #[inline]
    pub fn confirm_lives(&mut self, sites: &mut Sites) {
        while let Some((stack, life)) = self.long_lives.pop() {
            sites.entry(stack).or_default().note_life(life);
        }
    }

    #[inline]
    fn end_batch(&mut self, sites: &mut Sites) {
        match self.batch.take() {
            Some((stack, true, batch)) => self.collected.push((stack, batch)),
            Some((stack, false, batch)) if batch.blocks >= MIN_BATCH => {
                let dropped = &mut sites.entry(stack).or_default().dropped;
                dropped.add(Batches { max_bytes: batch.bytes, ..batch });
            }
            _ => {}
        }
    }

    /// One collection frees the tensors of several sites in no order.
    #[cold]
    fn end_collection(&mut self, sites: &mut Sites) {
        self.collected.sort_unstable_by_key(|(stack, _)| *stack);
        for run in self.collected.chunk_by(|a, b| a.0 == b.0) {
            let mut all = Batches::default();
            run.iter().for_each(|(_, batch)| all.add(*batch));
            let site = sites.entry(run[0].0).or_default();
            site.collected.add(Batches { count: 1, max_bytes: all.bytes, ..all });
        }
        self.collected.clear();
    }
}
