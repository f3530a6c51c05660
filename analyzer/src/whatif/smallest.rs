//! The smallest card on which each trial serves every recorded request.
//!
//! More memory does not always help a caching allocator, so this finds a size that passes with one
//! just below it that fails. All trials search side by side, with one probe each a pass.

use super::baseline::{Baseline, Platform};
use super::runner::{Plan, Runner};
use super::scenario::Scenario;
use super::{Options, Outcome, Trial};
use crate::allocator::rules::{SMALL_SEGMENT, round_up};
use crate::simulator::UNLIMITED;

/// The answer is within one part in this many.
const PRECISION: u64 = 200;
/// The search gives up at this many times the live memory.
const FURTHEST: u64 = 256;
/// The first probe lies one part in this many above the live memory, as most jobs waste little.
const FIRST_STRIDE: u64 = 50;
/// Each probe that fails makes the next stride this many times as long.
const STRIDE_GROWTH: u64 = 3;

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

pub(super) fn fill(
    baseline: &Baseline,
    runner: &mut Runner,
    platform: Platform,
    options: &Options,
    tried: &mut [(&Scenario, Trial)],
) {
    let series = &baseline.allocator.series;
    let recorded = baseline.allocator.total.or(series.last().and_then(|sample| sample.capacity));
    let contents = runner.contents(baseline);
    let (peak_live, neighbours) = contents.map_or((0, 0), |has| (has.peak_live, has.neighbours));
    let comparable = baseline.knows_capacity && (options.with_neighbours || neighbours == 0);
    let card = options.capacity.map(|capacity| capacity.card(baseline.allocator).bytes);
    let judged_on = card.or(recorded.filter(|_| comparable));
    let floor = peak_live.min(UNLIMITED).saturating_sub(1);
    let give_up = floor.max(platform.device_total).saturating_mul(FURTHEST).min(UNLIMITED / 2);
    let mut searches: Vec<Search> = (tried.iter())
        .map(|(_, trial)| {
            // The answer must not contradict the trial's own outcome.
            let fails = judged_on
                .filter(|_| trial.outcome == Outcome::Fails)
                .map_or(floor, |size| size.max(floor));
            let got_through =
                trial.outcome != Outcome::Fails && trial.headroom.is_some_and(|left| left >= 0);
            let passes = judged_on.filter(|&size| got_through && size > fails);
            Search { fails, passes, stride: (fails / FIRST_STRIDE).max(2 * SMALL_SEGMENT), give_up }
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
        let plans: Vec<_> = probes
            .iter()
            .map(|&(index, size)| Plan::new(tried[index].0, options.room_on(size), platform))
            .collect();
        for ((index, size), figures) in probes.into_iter().zip(runner.run(baseline, &plans)) {
            let search = &mut searches[index];
            if figures.stop.is_none() {
                search.passes = Some(size);
            } else {
                (search.fails, search.stride) =
                    (size, search.stride.saturating_mul(STRIDE_GROWTH).min(UNLIMITED));
            }
        }
    }
    for ((_, trial), search) in tried.iter_mut().zip(searches) {
        trial.smallest_capacity = search.passes;
    }
}
