//! Finds the sites whose memory piles up for as long as the job runs, which `leak` and
//! `outside_allocator` both look for.

use super::Evidence;
use super::culprits::Share;
use super::piles::Judge;
use super::shortfall::Aftermath;
use crate::program::{Category, Phase};
use crate::timeline::{BlockView, Moment, resident};
use crate::units::{self, SECOND};
use ingcap::{Missing, StackId, StringId};
use std::collections::BTreeMap;

/// Fewer allocations than this make no trend.
pub(super) const MIN_BLOCKS: usize = 8;
/// Steady growth puts allocations in each of this many stretches of its life,
const STRETCHES: usize = 4;
/// and at least this part of an even share in each, which leaves room for uneven steps.
const LEAST_OF_EVEN_SHARE: f64 = 0.4;
/// A pile has stopped after this many of its usual gaps without an allocation,
const SILENT_GAPS: f64 = 3.0;
/// though not before this share of its life, since a job winds down without allocating.
const SILENT_SHARE: f64 = 0.03;
/// Libraries set themselves up within a shorter share of the run than this.
const SETUP_SHARE: f64 = 0.3;
/// The time left is judged by the peaks from this far into the run.
const RECENT_FROM: f64 = 0.9;
/// Frees elsewhere may hide some of a pile, but the floor must rise by one part in this many of it.
const SHOWS_IN_FLOOR: u64 = 4;

/// Memory that has grown steadily and is still growing.
#[derive(Default)]
pub(super) struct Growth {
    pub shares: Vec<Share>,
    pub bytes: u64,
    pub blocks: u64,
    pub first_ns: u64,
    /// The part of `bytes` that was allocated within the window, where that is enough to move the floor.
    pub recent_bytes: u64,
    pub bytes_per_second: f64,
    /// It was found at an OOM that the job caught, and no longer at the end.
    pub ended: bool,
}

/// How fast a pile grows, and where that leads.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Outlook {
    Untimed,
    /// Fewer than two of its allocations were recorded.
    Unseen,
    /// It grew until an OOM.
    Ended {
        bytes_per_second: f64,
    },
    Growing {
        bytes_per_second: f64,
        time_left_ns: Option<u64>,
    },
}

/// The live allocations of one site, as times and sizes, oldest first.
pub(super) type Blocks = [(u64, u64)];
type Piles = BTreeMap<(StackId, StringId, u64), Vec<(u64, u64)>>;

impl Growth {
    /// A job that caught its OOM may have dropped the pile since, so that moment is tried too.
    pub fn of_tensors(evidence: &Evidence) -> Self {
        let growth = Self::of_tensors_at(evidence, &evidence.at_last_request);
        match &evidence.shortfall {
            Some(shortfall) if growth.bytes == 0 && shortfall.aftermath == Aftermath::Caught => {
                Self { ended: true, ..Self::of_tensors_at(evidence, &shortfall.moment) }
            }
            _ => growth,
        }
    }

    fn of_tensors_at(evidence: &Evidence, now: &Moment) -> Self {
        // Without stacks, only equal sizes suggest a common origin.
        let stackless = evidence.timeline.lacks(evidence.history, Missing::Stacks)
            || evidence.timeline.symbols.count() == 0;
        let pass_ns = cut_pass_ns(evidence, now).max(evidence.timeline.start_ns.saturating_add(1));
        let may_leak = |block: &&BlockView| {
            let category = evidence.program.category(&block.tensor);
            (stackless || block.tensor.stack != StackId::NONE)
                && block.tensor.time_ns < pass_ns
                && !matches!(category, Category::Parameters | Category::Optimizer)
        };
        let mut piles = Piles::new();
        for block in now.live().filter(may_leak) {
            let key = (
                block.tensor.stack,
                StringId::NONE,
                if stackless { block.tensor.requested } else { 0 },
            );
            piles.entry(key).or_default().push((block.tensor.time_ns, block.size));
        }
        let judge = Judge::new(evidence, now);
        let growth = Self::among(evidence, piles, |stack, blocks, older| {
            judge.is_from_earlier_turns(stack, blocks, older)
                || judge.grows_by_steps(stack, blocks, older)
                || judge.grows_steadily(stack, blocks)
        });
        let first_ns = growth.first_ns.max(evidence.timeline.start_ns);
        if growth.bytes > 0 && judge.floor_rise(first_ns) >= growth.recent_bytes / SHOWS_IN_FLOOR {
            growth
        } else {
            Self::default()
        }
    }

    pub fn of_calls(evidence: &Evidence) -> Self {
        let mut piles = Piles::new();
        for call in &evidence.at_last_request.direct {
            piles
                .entry((call.stack, call.library, 0))
                .or_default()
                .push((call.time_ns, resident(call)));
        }
        Self::among(evidence, piles, |_, calls, _| {
            let span =
                || evidence.progress(calls[calls.len() - 1].0) - evidence.progress(calls[0].0);
            calls.len() >= MIN_BLOCKS
                && keeps_growing(evidence, &evidence.at_last_request, calls)
                && span() >= SETUP_SHARE
        })
    }

    /// `grows` is given a pile's blocks from within the window, and the count of older ones.
    fn among(
        evidence: &Evidence,
        piles: Piles,
        grows: impl Fn(StackId, &Blocks, usize) -> bool,
    ) -> Self {
        let mut growth = Self { first_ns: u64::MAX, ..Self::default() };
        for ((stack, library, _), mut all) in piles {
            all.sort_unstable();
            // A snapshot dates what came before its trace to the trace's start.
            let recent =
                &all[all.partition_point(|(time_ns, _)| *time_ns <= evidence.timeline.start_ns)..];
            if !grows(stack, recent, all.len() - recent.len()) {
                continue;
            }
            let sum = |blocks: &Blocks| blocks.iter().map(|(_, size)| size).sum::<u64>();
            if let [(first_ns, _), .., (last_ns, _)] = recent {
                growth.bytes_per_second +=
                    units::ratio(sum(&recent[1..]), last_ns - first_ns) * SECOND as f64;
            }
            growth.shares.push(Share { stack, library, bytes: sum(&all), count: all.len() as u64 });
            growth.bytes += sum(&all);
            growth.recent_bytes += if recent.len() > 1 { sum(recent) } else { 0 };
            growth.blocks += all.len() as u64;
            growth.first_ns = growth.first_ns.min(all[0].0);
        }
        growth
    }

    /// Whether the pile is as it stood at an OOM, fatal or caught, and so grows no further.
    pub fn met_an_oom(&self, evidence: &Evidence) -> bool {
        self.ended || evidence.fatal().is_some()
    }

    /// The time until the growth uses up what the job's recent peaks left free.
    pub fn time_left_ns(&self, evidence: &Evidence) -> Option<u64> {
        let series = &evidence.history.series;
        let recent =
            || series.iter().filter(|sample| evidence.progress(sample.end_ns) >= RECENT_FROM);
        let capacity = evidence.history.sample_at(evidence.at_last_request.at)?.capacity?;
        let capacity = capacity.min(evidence.history.cap_bytes().unwrap_or(u64::MAX));
        let room = capacity.saturating_sub(recent().map(|sample| sample.peak.active()).max()?);
        (evidence.is_timed() && self.bytes_per_second > 0.0)
            .then(|| (room as f64 / self.bytes_per_second * 1e9) as u64)
    }

    pub fn outlook(&self, evidence: &Evidence) -> Outlook {
        let bytes_per_second = self.bytes_per_second;
        match (evidence.is_timed(), self.met_an_oom(evidence)) {
            (false, _) => Outlook::Untimed,
            _ if bytes_per_second == 0.0 => Outlook::Unseen,
            (true, true) => Outlook::Ended { bytes_per_second },
            (true, false) => {
                Outlook::Growing { bytes_per_second, time_left_ns: self.time_left_ns(evidence) }
            }
        }
    }
}

/// When the call of the model began that a failure cut short. Its tensors had no chance to be freed.
fn cut_pass_ns(evidence: &Evidence, now: &Moment) -> u64 {
    let failed = evidence.shortfall.as_ref().is_some_and(|it| it.moment.at == now.at);
    let passes = evidence.program.locate(now.at).step.into_iter().flat_map(|step| &step.passes);
    let mut calls = passes.filter(|pass| matches!(pass.phase, Phase::Forward | Phase::Inference));
    calls.rfind(|pass| failed && pass.start <= now.at).map_or(u64::MAX, |pass| pass.start.time_ns)
}

/// Whether a pile is still growing, or grew for most of a run that then ran out of memory, as when
/// training leaks and evaluation fails.
pub(super) fn keeps_growing(evidence: &Evidence, now: &Moment, blocks: &Blocks) -> bool {
    let (first_ns, last_ns) = (blocks[0].0, blocks[blocks.len() - 1].0);
    let most_of_the_run = evidence.progress(last_ns) - evidence.progress(first_ns) >= 0.5;
    is_steady(evidence, now.at.time_ns, blocks)
        || (evidence.fatal().is_some() && most_of_the_run && is_steady(evidence, last_ns, blocks))
}

/// Whether allocations are spread evenly from the first of them until a time. Warm-up has
/// stopped, and in a pool with turnover the old are few.
fn is_steady(evidence: &Evidence, until_ns: u64, blocks: &Blocks) -> bool {
    let (first, now) = (evidence.progress(blocks[0].0), evidence.progress(until_ns));
    if now <= first {
        return false;
    }
    let mut counts = [0; STRETCHES];
    for (time_ns, _) in blocks {
        let along = (evidence.progress(*time_ns) - first) / (now - first);
        counts[((along * STRETCHES as f64) as usize).min(STRETCHES - 1)] += 1;
    }
    let silence = (now - evidence.progress(blocks[blocks.len() - 1].0)) / (now - first);
    let per_block = 1.0 / distinct_moments(blocks) as f64;
    counts
        .iter()
        .all(|&count| (count * STRETCHES) as f64 >= blocks.len() as f64 * LEAST_OF_EVEN_SHARE)
        && silence <= (SILENT_GAPS * per_block).max(SILENT_SHARE)
}

/// Allocations made in one burst count once.
fn distinct_moments(blocks: &Blocks) -> usize {
    let mean_gap = (blocks[blocks.len() - 1].0 - blocks[0].0) / blocks.len() as u64;
    1 + blocks.windows(2).filter(|pair| pair[1].0 - pair[0].0 >= mean_gap / 4).count()
}
