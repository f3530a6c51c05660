//! An ordered set of free blocks, which is where a replay spends its time.
//!
//! A job mostly splits or merges the very block that it last freed, so that one is kept aside and
//! never sorted in. The others lie in short sorted runs, which beat a `BTreeSet` at these sizes.

/// An insertion moves up to this many entries, which takes about as long as finding their run.
const LONGEST_RUN: usize = 32;

/// Ordered by size, then rank, then segment. No two blocks agree in all three.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Entry<T> {
    size: u64,
    rank: u64,
    segment: u32,
    value: T,
}

impl<T> Entry<T> {
    #[inline]
    pub fn new(size: u64, rank: u64, segment: u32, value: T) -> Self {
        Self { size, rank, segment, value }
    }

    #[inline]
    fn precedes(&self, other: &Self) -> bool {
        let key = |entry: &Self| u128::from(entry.size) << 64 | u128::from(entry.rank);
        // One comparison, with no branch to mispredict.
        key(self) < key(other) + u128::from(self.segment < other.segment)
    }
}

#[derive(Debug, Clone)]
pub(super) struct FreeList<T> {
    newest: Option<Entry<T>>,
    /// In order. Only a sole run may be empty.
    runs: Vec<Vec<Entry<T>>>,
    /// For each run but the last, an entry that none of that run follows and all later ones do.
    bounds: Vec<Entry<T>>,
    /// The run and index of the last best fit, which is likely to be removed next.
    last_fit: (usize, usize),
}

impl<T> Default for FreeList<T> {
    fn default() -> Self {
        Self { newest: None, runs: vec![Vec::new()], bounds: Vec::new(), last_fit: (0, 0) }
    }
}

impl<T: Copy + PartialEq> FreeList<T> {
    #[inline]
    pub fn insert(&mut self, entry: Entry<T>) {
        if let Some(older) = self.newest.replace(entry) {
            self.sort_in(older);
        }
    }

    #[inline]
    pub fn remove(&mut self, entry: Entry<T>) {
        if self.newest.take_if(|newest| newest.value == entry.value).is_none() {
            self.remove_sorted(entry);
        }
    }

    /// The first of [`FreeList::from`].
    #[inline]
    pub fn best_fit(&mut self, size: u64) -> Option<T> {
        let (mut run, mut index) = self.seek(|entry| entry.size < size);
        if index == self.runs[run].len() && run + 1 < self.runs.len() {
            (run, index) = (run + 1, 0);
        }
        self.last_fit = (run, index);
        let best = match (self.runs[run].get(index), &self.newest) {
            (Some(sorted), Some(newest)) if newest.size < size || sorted.precedes(newest) => sorted,
            (_, Some(newest)) if newest.size >= size => newest,
            (sorted, _) => sorted?,
        };
        Some(best.value)
    }

    /// The blocks of at least `size` bytes, in order.
    #[inline]
    pub fn from(&self, size: u64) -> impl Iterator<Item = T> {
        self.onwards(size, self.seek(|entry| entry.size < size))
    }

    /// As [`FreeList::from`], just after [`FreeList::best_fit`] for the same size.
    #[inline]
    pub fn again_from(&self, size: u64) -> impl Iterator<Item = T> {
        self.onwards(size, self.last_fit)
    }

    #[inline]
    fn onwards(&self, size: u64, (mut run, mut index): (usize, usize)) -> impl Iterator<Item = T> {
        let mut newest = self.newest.as_ref().filter(|newest| newest.size >= size);
        std::iter::from_fn(move || {
            if index == self.runs[run].len() && run + 1 < self.runs.len() {
                (run, index) = (run + 1, 0);
            }
            let sorted = self.runs[run].get(index);
            let next = newest.take_if(|newest| sorted.is_none_or(|other| newest.precedes(other)));
            index += usize::from(next.is_none() && sorted.is_some());
            Some(next.or(sorted)?.value)
        })
    }

    /// The run and index of the first entry that is not `before`, or the end of a run just ahead.
    #[inline]
    fn seek(&self, before: impl Fn(&Entry<T>) -> bool) -> (usize, usize) {
        let run = self.bounds.partition_point(&before);
        (run, self.runs[run].partition_point(&before))
    }

    fn sort_in(&mut self, entry: Entry<T>) {
        let (run, index) = self.seek(|other| other.precedes(&entry));
        self.runs[run].insert(index, entry);
        if self.runs[run].len() > LONGEST_RUN {
            let upper = self.runs[run].split_off(LONGEST_RUN / 2);
            self.bounds.insert(run, self.runs[run][LONGEST_RUN / 2 - 1]);
            self.runs.insert(run + 1, upper);
        }
    }

    fn remove_sorted(&mut self, entry: Entry<T>) {
        let holds = |&(run, index): &(usize, usize)| {
            let found = self.runs.get(run).and_then(|run| run.get(index));
            found.is_some_and(|found| found.value == entry.value)
        };
        let sought = || Some(self.seek(|other| other.precedes(&entry))).filter(holds);
        let Some((run, index)) = Some(self.last_fit).filter(holds).or_else(sought) else { return };
        self.runs[run].remove(index);
        if self.runs[run].is_empty() && self.runs.len() > 1 {
            self.runs.remove(run);
            self.bounds.remove(run.min(self.bounds.len() - 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_list_as_it_grows_and_shrinks() {
        let mut rng = fastrand::Rng::with_seed(7);
        let (mut list, mut plain) = (FreeList::default(), Vec::new());
        let entry = |(size, rank, segment)| Entry::new(size, rank, segment, segment);
        for segment in 0..4000 {
            if plain.is_empty() || rng.u8(..10) < if segment < 1500 { 8 } else { 3 } {
                let block = (rng.u64(..100), rng.u64(..3), segment);
                list.insert(entry(block));
                plain.insert(plain.partition_point(|other| *other < block), block);
            } else {
                list.remove(entry(plain.remove(rng.usize(..plain.len()))));
            }
            let size = rng.u64(..101);
            let wanted = || plain.iter().filter(|block| block.0 >= size).map(|block| block.2);
            assert_eq!(list.best_fit(size), wanted().next());
            assert!(list.from(size).eq(wanted()) && list.again_from(size).eq(wanted()));
        }
    }
}
