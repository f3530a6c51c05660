//! Finds the sites whose memory piles up for as long as the job runs, which `leak` and
//! `outside_allocator` both look for.

use super::case::{Case, Outcome};
use super::culprits::Share;
use crate::timeline::{Moment, Site, resident};
use crate::units::{self, SECOND, bytes};
use ingcap::{Frame, Missing, StackId, StringId};
use std::collections::BTreeMap;

/// Fewer allocations than this make no trend.
const MIN_BLOCKS: usize = 8;
const STRETCHES: usize = 4;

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

/// The live allocations of one site, as times and sizes.
type Piles = BTreeMap<(StackId, StringId, u64), Vec<(u64, u64)>>;

impl Growth {
    /// A job that caught its OOM may have dropped the pile since, so that moment is tried too.
    pub fn of_tensors(case: &Case) -> Self {
        let growth = Self::of_tensors_at(case, &case.at_last_request);
        match &case.crisis {
            Some(crisis) if growth.bytes == 0 && crisis.outcome == Outcome::Caught => {
                Self { ended: true, ..Self::of_tensors_at(case, &crisis.moment) }
            }
            _ => growth,
        }
    }

    fn of_tensors_at(case: &Case, now: &Moment) -> Self {
        // Without stacks, only equal sizes suggest a common origin.
        let stackless = case.timeline.lacks(case.allocator, Missing::Stacks)
            || case.timeline.symbols.count() == 0;
        let mut piles = Piles::new();
        for block in now.live().filter(|block| stackless || block.tensor.stack != StackId::NONE) {
            let key = (
                block.tensor.stack,
                StringId::NONE,
                if stackless { block.tensor.requested } else { 0 },
            );
            piles.entry(key).or_default().push((block.tensor.time_ns, block.size));
        }
        let growth = Self::among(case, now, piles, |stack, blocks| {
            !is_turned_over(case, now, stack, blocks)
                && !is_built_at_once(case, now, blocks)
                && outlives_its_call(case, now, stack, blocks)
        });
        let first_ns = growth.first_ns.max(case.timeline.start_ns);
        if growth.bytes > 0 && floor_rise(case, now, first_ns) >= growth.recent_bytes / 4 {
            growth
        } else {
            Self::default()
        }
    }

    pub fn of_calls(case: &Case) -> Self {
        let mut piles = Piles::new();
        for call in &case.at_last_request.direct {
            piles
                .entry((call.stack, call.library, 0))
                .or_default()
                .push((call.time_ns, resident(call)));
        }
        Self::among(case, &case.at_last_request, piles, |_, times| {
            case.progress(times[times.len() - 1].0) - case.progress(times[0].0) >= 0.3
        })
    }

    fn among(
        case: &Case,
        now: &Moment,
        piles: Piles,
        is_suspect: impl Fn(StackId, &[(u64, u64)]) -> bool,
    ) -> Self {
        let mut growth = Self { first_ns: u64::MAX, ..Self::default() };
        for ((stack, library, _), mut all) in piles {
            all.sort_unstable();
            let recent =
                &all[all.partition_point(|(time_ns, _)| *time_ns < case.timeline.start_ns)..];
            if recent.len() < MIN_BLOCKS
                || !keeps_growing(case, now, recent)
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
    pub fn met_an_oom(&self, case: &Case) -> bool {
        self.ended || case.fatal().is_some()
    }

    /// The time until the growth uses up what the job's recent peaks left free.
    pub fn time_left_ns(&self, case: &Case) -> Option<u64> {
        let series = &case.allocator.series;
        let recent = || series.iter().filter(|sample| case.progress(sample.end_ns) >= 0.9);
        let capacity = case.allocator.sample_at(case.at_last_request.at)?.capacity?;
        let capacity = capacity.min(case.allocator.cap_bytes().unwrap_or(u64::MAX));
        let room = capacity.saturating_sub(recent().map(|sample| sample.peak.active()).max()?);
        (case.is_timed() && self.bytes_per_second > 0.0)
            .then(|| (room as f64 / self.bytes_per_second * 1e9) as u64)
    }

    /// The rate, and the time left if the job is still alive, as sentences.
    pub fn outlook(&self, case: &Case) -> String {
        if !case.is_timed() {
            return "The capture has no times, so the rate is unknown.".into();
        }
        let rate = match self.bytes_per_second {
            fast if fast >= units::MIB as f64 => format!("{} a second", bytes(fast as u64)),
            slow => format!("{} an hour", bytes((slow * 3600.0) as u64)),
        };
        match (self.met_an_oom(case), self.time_left_ns(case)) {
            (true, _) => format!("It grew by {rate}."),
            (false, Some(left)) => format!(
                "It grows by {rate}, which would fill the GPU in about {}.",
                units::duration(left)
            ),
            (false, None) => format!(
                "It grows by {rate}. The GPU's free memory is unknown, and so is the time left."
            ),
        }
    }
}

/// Whether a pile is still growing, or grew for most of a run that then ran out of memory, as when
/// training leaks and evaluation fails.
fn keeps_growing(case: &Case, now: &Moment, blocks: &[(u64, u64)]) -> bool {
    let (first_ns, last_ns) = (blocks[0].0, blocks[blocks.len() - 1].0);
    let most_of_the_run = case.progress(last_ns) - case.progress(first_ns) >= 0.5;
    is_steady(case, now.at.time_ns, blocks)
        || (case.fatal().is_some() && most_of_the_run && is_steady(case, last_ns, blocks))
}

/// Whether allocations are spread evenly from the first of them until a time. Warm-up has
/// stopped, and in a pool with turnover the old are few.
fn is_steady(case: &Case, until_ns: u64, blocks: &[(u64, u64)]) -> bool {
    let (first, now) = (case.progress(blocks[0].0), case.progress(until_ns));
    if now <= first {
        return false;
    }
    let mut counts = [0; STRETCHES];
    for (time_ns, _) in blocks {
        let along = (case.progress(*time_ns) - first) / (now - first);
        counts[((along * STRETCHES as f64) as usize).min(STRETCHES - 1)] += 1;
    }
    let silence = (now - case.progress(blocks[blocks.len() - 1].0)) / (now - first);
    let per_block = 1.0 / distinct_moments(blocks) as f64;
    counts.iter().all(|&count| count * STRETCHES * 5 >= blocks.len() * 2)
        && silence <= (3.0 * per_block).max(0.03)
}

/// Allocations made in one burst count once.
fn distinct_moments(blocks: &[(u64, u64)]) -> usize {
    let mean_gap = (blocks[blocks.len() - 1].0 - blocks[0].0) / blocks.len() as u64;
    1 + blocks.windows(2).filter(|pair| pair[1].0 - pair[0].0 >= mean_gap / 4).count()
}

/// Whether the site has already freed a tensor of about the pile's age, as it does where they are
/// activations, a ring buffer, or a cache that is released now and then.
fn is_turned_over(case: &Case, now: &Moment, stack: StackId, blocks: &[(u64, u64)]) -> bool {
    let now_ns = now.at.time_ns;
    let age = case.progress(now_ns) - case.progress(blocks[0].0);
    let life = case.allocator.sites.get(&stack).map(|site| site.longest_life);
    life.is_some_and(|life| {
        life.freed_ns <= now_ns
            && case.progress(life.freed_ns) - case.progress(life.born_ns) >= age / 2.0
    })
}

/// Whether the pile took under a second in which little was freed: one structure being built.
fn is_built_at_once(case: &Case, now: &Moment, blocks: &[(u64, u64)]) -> bool {
    let (first_ns, now_ns) = (blocks[0].0, now.at.time_ns);
    if !case.is_timed() || now_ns.saturating_sub(first_ns) >= SECOND {
        return false;
    }
    let made =
        (case.progress(now_ns) - case.progress(first_ns)) * case.allocator.allocations as f64;
    let kept = now.live().filter(|block| block.tensor.time_ns >= first_ns).count();
    made < 1.5 * kept as f64
}

/// Tells a leak from what one forward pass, backward pass or model load holds.
fn outlives_its_call(case: &Case, now: &Moment, stack: StackId, blocks: &[(u64, u64)]) -> bool {
    let Some(site) = case.allocator.sites.get(&stack) else { return false };
    let outermost_first =
        |stack| -> Vec<Frame> { case.timeline.frames(stack).into_iter().rev().collect() };
    let frames = outermost_first(stack);
    // Only a call that the user's loop could be around counts: the outermost one of the list.
    let Some(entry) = frames.iter().position(|frame| ONE_SHOT.contains(&frame.function)) else {
        return true;
    };
    let (mut opener, mut most_calls, middle_ns) = (None::<&Site>, 0, blocks[blocks.len() / 2].0);
    for (&other, record) in &case.allocator.sites {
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
    reentered && (most_calls >= 4 * site.calls || blocks.len() > older())
}

/// How far the troughs of allocated memory rose, from the first third of the growth to the last.
fn floor_rise(case: &Case, now: &Moment, first_ns: u64) -> u64 {
    let (first, last) = (case.progress(first_ns), case.progress(now.at.time_ns));
    let floor = |from: f64, to: f64| {
        let within = case.allocator.series.iter().filter(|sample| {
            sample.start <= now.at
                && (from..=to).contains(&((case.progress(sample.end_ns) - first) / (last - first)))
        });
        within.filter(|sample| sample.allocations > 0).map(|sample| sample.min_allocated).min()
    };
    floor(0.67, 0.97).zip(floor(0.0, 0.33)).map_or(0, |(late, early)| late.saturating_sub(early))
}
