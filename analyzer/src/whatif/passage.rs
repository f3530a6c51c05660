//! Cuts requests into passages, and notices those that it has met before.
//!
//! Cuts are placed by the last few requests alone, as a backup tool cuts files. So every repeat of
//! a training step is cut in the same places, although nothing here knows what a step is.

use super::requests::{Answer, Request};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// One request in two to this power ends a passage: short beside a step, and long beside a look-up.
const CUT_BITS: u32 = 9;
const SHORTEST: usize = 128;
const LONGEST: usize = 4096;
/// How many requests are remembered, in about 56 MiB.
const MOST_REMEMBERED: usize = 1 << 20;
/// Odd, and with no pattern in its bits: 2^64 over the golden ratio.
const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Passages with the same `id` hold the same requests.
#[derive(Debug)]
pub(super) struct Passage {
    pub id: u64,
    pub requests: Box<[Request]>,
}

#[derive(Default)]
pub(super) struct Cutter {
    open: Vec<Request>,
    /// Each request shifts it by a bit, so it depends on the last 64.
    recent: u64,
    /// The sum of the open requests' digests.
    hash: u64,
    /// Where `recent` was last at its lowest. A short step may hold no cut, and is then cut here.
    fallback: Option<Cut>,
    known: FxHashMap<u64, Arc<Passage>>,
    remembered: usize,
    count: u64,
    overflowed: bool,
}

#[derive(Clone, Copy)]
struct Cut {
    recent: u64,
    length: usize,
    hash: u64,
}

impl Cutter {
    /// Gives the passage that the request ends, if it ends one.
    #[inline]
    pub fn push(&mut self, request: Request) -> Option<Arc<Passage>> {
        let digest = digest(&request);
        self.recent = (self.recent << 1).wrapping_add(digest);
        self.hash = self.hash.wrapping_add(digest);
        self.open.push(request);
        let here = self.here();
        if here.length < SHORTEST {
            return None;
        }
        if here.recent >> (u64::BITS - CUT_BITS) == 0 {
            return Some(self.cut(here));
        }
        if self.fallback.is_none_or(|lowest| here.recent <= lowest.recent) {
            self.fallback = Some(here);
        }
        (here.length >= LONGEST).then(|| self.cut(self.fallback.unwrap_or(here)))
    }

    /// Ends the open passage.
    pub fn finish(&mut self) -> Arc<Passage> {
        self.cut(self.here())
    }

    #[inline]
    fn here(&self) -> Cut {
        Cut { recent: self.recent, length: self.open.len(), hash: self.hash }
    }

    fn cut(&mut self, cut: Cut) -> Arc<Passage> {
        let same = |known: &&Arc<Passage>| *known.requests == self.open[..cut.length];
        let known = self.known.get(&cut.hash).filter(same).cloned();
        let passage = known.unwrap_or_else(|| self.remember(cut));
        self.open.drain(..cut.length);
        (self.hash, self.fallback) = (self.hash.wrapping_sub(cut.hash), None);
        passage
    }

    /// Whether there were more distinct requests than it remembers.
    pub fn has_overflowed(&self) -> bool {
        self.overflowed
    }

    fn remember(&mut self, Cut { length, hash, .. }: Cut) -> Arc<Passage> {
        if self.remembered + length > MOST_REMEMBERED {
            self.known.clear();
            (self.remembered, self.overflowed) = (0, true);
        }
        self.remembered += length;
        self.count += 1;
        let passage = Arc::new(Passage { id: self.count, requests: self.open[..length].into() });
        self.known.insert(hash, passage.clone());
        passage
    }
}

#[inline]
fn digest(request: &Request) -> u64 {
    let word = match *request {
        Request::Alloc(ref alloc) => {
            let address = if let Answer::At(address) = alloc.answer { address } else { 0 };
            (alloc.tensor.size ^ address.rotate_left(20)).wrapping_mul(MIXER)
                ^ u64::from(alloc.tensor.key)
        }
        Request::Free(key) | Request::Defer(key) => !u64::from(key),
        _ => 1,
    };
    let mixed = word.wrapping_mul(MIXER);
    mixed ^ (mixed >> 32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_step_is_kept_about_once_and_nothing_is_lost() {
        for length in [1, 7, 300, 701, 1500, 5000, 20_000] {
            let mut rng = fastrand::Rng::with_seed(length.into());
            let step = (0..length).map(|key| Request::alloc(key, rng.u64(..1 << 30)));
            let requests = step.collect::<Vec<_>>().repeat(100_000 / length as usize);
            let mut cutter = Cutter::default();
            let mut all: Vec<_> = requests.iter().filter_map(|&next| cutter.push(next)).collect();
            all.push(cutter.finish());
            assert!(all.iter().flat_map(|passage| &passage.requests).eq(&requests));
            // The first and the last passage are cut otherwise.
            let most = length as usize + 4 * LONGEST;
            assert!(cutter.remembered <= most, "{length}: {}", cutter.remembered);
        }
    }
}
