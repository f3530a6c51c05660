//! The smallest card on which each trial serves every recorded request.
//!
//! More memory does not always help a caching allocator, so this finds a size that passes with one
//! just below it that fails. All trials search side by side, with one probe each a pass.

use super::candidates::Trial;
use super::replay::{self, Replay, Room};
use super::steps::Seen;
use super::subject::Subject;
use super::{Outcome, Run};
use crate::allocator::rules::{SMALL_SEGMENT, round_up};
use crate::simulator::UNLIMITED;

/// The answer is within one part in this many.
const PRECISION: u64 = 200;
/// The search gives up at this many times the live memory.
const FURTHEST: u64 = 256;

struct Search {
    fails: u64,
    passes: Option<u64>,
    /// How far above `fails` to look next. It grows, since the answer is usually close.
    stride: u64,
    give_up: u64,
}

impl Search {
    fn probe(&self) -> Option<u64> {
        let next = match self.passes {
            Some(passes) if passes - self.fails <= (passes / PRECISION).max(2 * SMALL_SEGMENT) => {
                return None;
            }
            Some(passes) => self.stride.min((passes - self.fails) / 2),
            None => self.stride,
        };
        Some(round_up(self.fails + next, SMALL_SEGMENT)).filter(|&size| size <= self.give_up)
    }
}

/// `card` is the size that `runs` were judged on, if it was not the recorded one.
pub(super) fn fill(
    subject: &Subject,
    seen: &Seen,
    card: Option<u64>,
    trials: &[&Trial],
    runs: &mut [Run],
) {
    let series = &subject.allocator.series;
    let recorded = subject.allocator.total.or(series.last().and_then(|sample| sample.capacity));
    let judged_on = card.or(recorded.filter(|_| subject.knows_capacity));
    let floor = seen.peak_live.min(UNLIMITED).saturating_sub(1);
    let give_up =
        floor.max(subject.platform.device_total).saturating_mul(FURTHEST).min(UNLIMITED / 2);
    let mut searches: Vec<Search> = (runs.iter())
        .map(|run| {
            // The answer must not contradict the run's own outcome.
            let fails = judged_on
                .filter(|_| run.outcome == Outcome::Fails)
                .map_or(floor, |size| size.max(floor));
            let got_through =
                run.outcome != Outcome::Fails && run.headroom.is_some_and(|left| left >= 0);
            let passes = judged_on.filter(|&size| got_through && size > fails);
            Search { fails, passes, stride: (fails / 50).max(2 * SMALL_SEGMENT), give_up }
        })
        .collect();
    loop {
        let probes: Vec<_> = searches
            .iter()
            .enumerate()
            .filter_map(|(index, search)| Some((index, search.probe()?)))
            .collect();
        if probes.is_empty() {
            break;
        }
        let mut replays: Vec<_> = probes
            .iter()
            .map(|&(index, size)| Replay::new(subject, trials[index], Room::Card(size)))
            .collect();
        replay::run_all(subject, &mut replays);
        for ((index, size), replay) in probes.into_iter().zip(replays) {
            let search = &mut searches[index];
            if replay.stop.is_none() {
                search.passes = Some(size);
            } else {
                (search.fails, search.stride) =
                    (size, search.stride.saturating_mul(3).min(UNLIMITED));
            }
        }
    }
    runs.iter_mut().zip(searches).for_each(|(run, search)| run.smallest_capacity = search.passes);
}
