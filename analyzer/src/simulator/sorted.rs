//! An ordered set for free lists, which is where a replay spends its time.
//!
//! Most lists hold a few dozen blocks, and one sorted array serves those faster than a
//! `BTreeSet` does. Longer lists are cut into runs, so that an insertion never moves much.

const LONGEST_RUN: usize = 64;

#[derive(Debug, Clone)]
pub(super) struct SortedSet<T> {
    /// In order. Only a sole run may be empty.
    runs: Vec<Vec<(u128, T)>>,
    /// For each run but the last, a key that no key of that run exceeds and no later key is below.
    bounds: Vec<u128>,
}

impl<T> Default for SortedSet<T> {
    fn default() -> Self {
        Self { runs: vec![Vec::new()], bounds: Vec::new() }
    }
}

impl<T: Copy + PartialEq> SortedSet<T> {
    /// The run and index of the first entry whose key is at least `key`, or the end of a run just
    /// before it.
    #[inline]
    fn seek(&self, key: u128) -> (usize, usize) {
        let run = self.bounds.partition_point(|&bound| bound < key);
        (run, self.runs[run].partition_point(|entry| entry.0 < key))
    }

    /// Keys may repeat. Returns whether this one is new.
    #[inline]
    pub fn insert(&mut self, key: u128, value: T) -> bool {
        let (run, index) = self.seek(key);
        let next = self.runs[run].get(index).or_else(|| self.runs.get(run + 1)?.first());
        let is_new = next.is_none_or(|next| next.0 != key);
        self.runs[run].insert(index, (key, value));
        if self.runs[run].len() > LONGEST_RUN {
            let upper = self.runs[run].split_off(LONGEST_RUN / 2);
            self.bounds.insert(run, self.runs[run][LONGEST_RUN / 2 - 1].0);
            self.runs.insert(run + 1, upper);
        }
        is_new
    }

    #[inline]
    pub fn remove(&mut self, key: u128, value: T) {
        let (mut run, mut index) = self.seek(key);
        loop {
            match self.runs[run].get(index) {
                Some(entry) if entry.1 == value => break,
                Some(_) => index += 1,
                None if run + 1 < self.runs.len() => (run, index) = (run + 1, 0),
                None => return,
            }
        }
        self.runs[run].remove(index);
        if self.runs[run].is_empty() && self.runs.len() > 1 {
            self.runs.remove(run);
            self.bounds.remove(run.min(self.bounds.len() - 1));
        }
    }

    /// The values whose keys are at least `key`, in order.
    #[inline]
    pub fn from(&self, key: u128) -> impl DoubleEndedIterator<Item = T> {
        let (run, index) = self.seek(key);
        self.runs[run][index..]
            .iter()
            .chain(self.runs[run + 1..].iter().flatten())
            .map(|entry| entry.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_list_as_it_grows_and_shrinks() {
        let mut rng = fastrand::Rng::with_seed(7);
        let (mut set, mut plain) = (SortedSet::default(), Vec::new());
        let mut keys = Vec::new();
        for value in 0..4000 {
            keys.push(rng.u128(..300));
            if plain.is_empty() || rng.u8(..10) < if value < 1500 { 8 } else { 3 } {
                set.insert(keys[value], value);
                plain.push(value);
            } else {
                let gone = plain.swap_remove(rng.usize(..plain.len()));
                set.remove(keys[gone], gone);
            }
            let least = rng.u128(..300);
            let found: Vec<usize> = set.from(least).collect();
            assert!(found.is_sorted_by_key(|&value| keys[value]));
            let wanted = plain.iter().filter(|&&value| keys[value] >= least);
            assert_eq!(found.iter().sum::<usize>(), wanted.sum::<usize>());
        }
    }
}
