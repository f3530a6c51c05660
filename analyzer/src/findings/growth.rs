//! Finds the sites whose memory piles up for as long as the job runs, which `leak` and
//! `outside_allocator` both look for.

use super::culprits::Share;
use super::evidence::{Aftermath, Evidence};
use crate::timeline::{Moment, Site, resident};
use crate::units::{self, SECOND};
use ingcap::{Frame, Missing, StackId, StringId};
use std::collections::BTreeMap;

/// Fewer allocations than this make no trend.
const MIN_BLOCKS: usize = 8;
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
/// Building a structure makes few temporaries: under this many allocations for each one kept.
const MADE_PER_KEPT: f64 = 1.5;
/// A site in a loop over layers runs at least this many times as often as one outside it.
const LAYER_LOOP: u64 = 4;
/// The first and last third of the growth, short of the very end, where a job winds down.
const EARLY: (f64, f64) = (0.0, 0.33);
const LATE: (f64, f64) = (0.67, 0.97);

/// Calls that allocate much in one go and keep it, without being a loop of the user's:
/// a forward or backward pass, building or loading a model, an optimizer's first step.
const ONE_SHOT: [&str; 10] = [
    "_wrapped_call_impl",
    "_call_impl",
    "backward",
    "generate",
    "__init__",
    "_apply",
    "from_pretrained",
    "load",
    "load_state_dict",
    "_init_group",
];

/// Memory that has grown steadily and is still growing.
#[derive(Default)]
pub(super) struct Growth {
    pub shares: Vec<Share>,
    pub bytes: u64,
    pub blocks: u64,
    pub first_ns: u64,
    /// The part of `bytes` that was allocated within the window.
    recent_bytes: u64,
    bytes_per_second: f64,
    /// It was found at an OOM that the job caught, and no longer at the end.
    pub ended: bool,
}

/// How fast a pile grows, and where that leads.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Outlook {
    Untimed,
    /// It grew until an OOM.
    Ended {
        bytes_per_second: f64,
    },
    Growing {
        bytes_per_second: f64,
        time_left_ns: Option<u64>,
    },
}

/// The live allocations of one site, as times and sizes.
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
        let mut piles = Piles::new();
        for block in now.live().filter(|block| stackless || block.tensor.stack != StackId::NONE) {
            let key = (
                block.tensor.stack,
                StringId::NONE,
                if stackless { block.tensor.requested } else { 0 },
            );
            piles.entry(key).or_default().push((block.tensor.time_ns, block.size));
        }
        let growth = Self::among(evidence, now, piles, |stack, blocks| {
            !is_turned_over(evidence, now, stack, blocks)
                && !is_built_at_once(evidence, now, blocks)
                && outlives_its_call(evidence, now, stack, blocks)
        });
        let first_ns = growth.first_ns.max(evidence.timeline.start_ns);
        if growth.bytes > 0 && floor_rise(evidence, now, first_ns) >= growth.recent_bytes / 4 {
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
        Self::among(evidence, &evidence.at_last_request, piles, |_, times| {
            evidence.progress(times[times.len() - 1].0) - evidence.progress(times[0].0)
                >= SETUP_SHARE
        })
    }

    fn among(
        evidence: &Evidence,
        now: &Moment,
        piles: Piles,
        is_suspect: impl Fn(StackId, &[(u64, u64)]) -> bool,
    ) -> Self {
        let mut growth = Self { first_ns: u64::MAX, ..Self::default() };
        for ((stack, library, _), mut all) in piles {
            all.sort_unstable();
            let recent =
                &all[all.partition_point(|(time_ns, _)| *time_ns < evidence.timeline.start_ns)..];
            if recent.len() < MIN_BLOCKS
                || !keeps_growing(evidence, now, recent)
                || !is_suspect(stack, recent)
            {
                continue;
            }
            let sum = |blocks: &[(u64, u64)]| blocks.iter().map(|(_, size)| size).sum::<u64>();
            let (first_ns, last_ns) = (recent[0].0, recent[recent.len() - 1].0);
            growth.bytes_per_second +=
                units::ratio(sum(&recent[1..]), last_ns - first_ns) * SECOND as f64;
            growth.shares.push(Share { stack, library, bytes: sum(&all), count: all.len() as u64 });
            growth.bytes += sum(&all);
            growth.recent_bytes += sum(recent);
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
            (true, true) => Outlook::Ended { bytes_per_second },
            (true, false) => {
                Outlook::Growing { bytes_per_second, time_left_ns: self.time_left_ns(evidence) }
            }
        }
    }
}

/// Whether a pile is still growing, or grew for most of a run that then ran out of memory, as when
/// training leaks and evaluation fails.
fn keeps_growing(evidence: &Evidence, now: &Moment, blocks: &[(u64, u64)]) -> bool {
    let (first_ns, last_ns) = (blocks[0].0, blocks[blocks.len() - 1].0);
    let most_of_the_run = evidence.progress(last_ns) - evidence.progress(first_ns) >= 0.5;
    is_steady(evidence, now.at.time_ns, blocks)
        || (evidence.fatal().is_some() && most_of_the_run && is_steady(evidence, last_ns, blocks))
}

/// Whether allocations are spread evenly from the first of them until a time. Warm-up has
/// stopped, and in a pool with turnover the old are few.
fn is_steady(evidence: &Evidence, until_ns: u64, blocks: &[(u64, u64)]) -> bool {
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
fn distinct_moments(blocks: &[(u64, u64)]) -> usize {
    let mean_gap = (blocks[blocks.len() - 1].0 - blocks[0].0) / blocks.len() as u64;
    1 + blocks.windows(2).filter(|pair| pair[1].0 - pair[0].0 >= mean_gap / 4).count()
}

/// Whether the site has already freed a tensor of about the pile's age, as it does where they are
/// activations, a ring buffer, or a cache that is released now and then.
fn is_turned_over(
    evidence: &Evidence,
    now: &Moment,
    stack: StackId,
    blocks: &[(u64, u64)],
) -> bool {
    let now_ns = now.at.time_ns;
    let age = evidence.progress(now_ns) - evidence.progress(blocks[0].0);
    let life = evidence.history.sites.get(&stack).map(|site| site.longest_life);
    life.is_some_and(|life| {
        life.freed_ns <= now_ns
            && evidence.progress(life.freed_ns) - evidence.progress(life.born_ns) >= age / 2.0
    })
}

/// Whether the pile took under a second in which little was freed: one structure being built.
fn is_built_at_once(evidence: &Evidence, now: &Moment, blocks: &[(u64, u64)]) -> bool {
    let (first_ns, now_ns) = (blocks[0].0, now.at.time_ns);
    if !evidence.is_timed() || now_ns.saturating_sub(first_ns) >= SECOND {
        return false;
    }
    let made = (evidence.progress(now_ns) - evidence.progress(first_ns))
        * evidence.history.allocations as f64;
    let kept = now.live().filter(|block| block.tensor.time_ns >= first_ns).count();
    made < MADE_PER_KEPT * kept as f64
}

/// Tells a leak from what one forward pass, backward pass or model load holds.
fn outlives_its_call(
    evidence: &Evidence,
    now: &Moment,
    stack: StackId,
    blocks: &[(u64, u64)],
) -> bool {
    let Some(site) = evidence.history.sites.get(&stack) else { return false };
    let outermost_first =
        |stack| -> Vec<Frame> { evidence.timeline.frames(stack).into_iter().rev().collect() };
    let frames = outermost_first(stack);
    // Only a call that the user's loop could be around counts: the outermost one of the list.
    let Some(entry) = frames.iter().position(|frame| ONE_SHOT.contains(&frame.short_name())) else {
        return true;
    };
    let (mut opener, mut most_calls, middle_ns) = (None::<&Site>, 0, blocks[blocks.len() / 2].0);
    for (&other, record) in &evidence.history.sites {
        if [stack, StackId::NONE].contains(&other) || record.calls == 0 {
            continue;
        }
        if !outermost_first(other).starts_with(&frames[..entry]) {
            // The program was outside the call while the pile grew.
            if record.first_ns < middle_ns && record.last_ns > middle_ns {
                return true;
            }
            continue;
        }
        most_calls = most_calls.max(record.calls);
        if record.first_ns < site.first_ns {
            opener = opener.into_iter().chain([record]).min_by_key(|s| (s.calls, s.first_ns));
        }
    }
    // Whatever comes first in the call ran as often as the call was entered, unless it too is in a
    // loop over layers. One pass through that keeps fewer tensors than the layers have weights.
    let reentered = opener.is_some_and(|s| s.calls >= MIN_BLOCKS as u64 && s.last_ns > middle_ns);
    let older = || now.live().filter(|block| block.tensor.time_ns < blocks[0].0).count();
    reentered && (most_calls >= LAYER_LOOP * site.calls || blocks.len() > older())
}

/// How far the troughs of allocated memory rose, from the first third of the growth to the last.
fn floor_rise(evidence: &Evidence, now: &Moment, first_ns: u64) -> u64 {
    let (first, last) = (evidence.progress(first_ns), evidence.progress(now.at.time_ns));
    let floor = |(from, to): (f64, f64)| {
        let within = evidence.history.series.iter().filter(|sample| {
            sample.start <= now.at
                && (from..=to)
                    .contains(&((evidence.progress(sample.end_ns) - first) / (last - first)))
        });
        within.filter(|sample| sample.allocations > 0).map(|sample| sample.min_allocated).min()
    };
    floor(LATE).zip(floor(EARLY)).map_or(0, |(late, early)| late.saturating_sub(early))
}
