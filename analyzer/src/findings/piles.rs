//! Decides whether the live tensors of one line are a pile that grows, or only the job at work.

use super::Evidence;
use super::growth::{Blocks, MIN_BLOCKS, keeps_growing};
use crate::program::{Step, StepKind};
use crate::timeline::{Moment, Site};
use crate::units::SECOND;
use ingcap::{Frame, StackId};
use std::cell::OnceCell;

/// Two steps that each keep something may both be warming up.
const FEWEST_STEPS: usize = 3;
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

/// What all the piles of one moment are judged against, worked out once.
pub(super) struct Judge<'a> {
    evidence: &'a Evidence<'a>,
    now: &'a Moment,
    /// When each live tensor was made, in order.
    births: Vec<u64>,
    /// The steps that had begun.
    steps: &'a [Step],
    /// Every site that allocated, with its frames outermost first.
    sites: OnceCell<Vec<(StackId, &'a Site, Vec<Frame<'a>>)>>,
}

impl<'a> Judge<'a> {
    pub fn new(evidence: &'a Evidence<'a>, now: &'a Moment) -> Self {
        let mut births: Vec<u64> = now.live().map(|block| block.tensor.time_ns).collect();
        births.sort_unstable();
        let steps = evidence.program.steps();
        let steps = &steps[..steps.partition_point(|step| step.start <= now.at)];
        Self { evidence, now, births, steps, sites: OnceCell::new() }
    }

    /// Whether many tensors were kept, evenly over a stretch of the run.
    pub fn grows_steadily(&self, stack: StackId, blocks: &Blocks) -> bool {
        blocks.len() >= MIN_BLOCKS
            && keeps_growing(self.evidence, self.now, blocks)
            && !self.is_turned_over(stack, blocks)
            && !self.is_built_at_once(blocks)
            && self.outlives_its_call(stack, blocks)
    }

    /// Whether each of the last few steps kept a part of its memory and so raised the floor, which shows a leak
    /// that is too large to last long. `older` tensors from before the recording count as steps.
    pub fn grows_by_steps(&self, stack: StackId, blocks: &Blocks, older: usize) -> bool {
        let keeps = |step: &&Step| {
            let first = blocks.partition_point(|&(born_ns, _)| born_ns < step.start.time_ns);
            step.kind != StepKind::Decoding
                && blocks.get(first).is_some_and(|&(born_ns, _)| born_ns <= step.end.time_ns)
        };
        let Some((current, done)) = self.steps.split_last() else { return false };
        let kept = done.iter().rev().take_while(keeps).count();
        let floors = &self.steps[done.len() - kept..];
        let unseen = if older >= MIN_BLOCKS { FEWEST_STEPS - 1 } else { 0 };
        kept > 0
            && kept + usize::from(keeps(&current)) + unseen >= FEWEST_STEPS
            && floors.windows(2).all(|two| (two[0].floor + 1..two[0].peak).contains(&two[1].floor))
            && !self.is_turned_over(stack, blocks)
            && (current.kind != StepKind::Loop || !self.is_built_at_once(blocks))
    }

    /// For a pile of which the recording saw at most one being made: whether its line lies below the one
    /// that failed, in the same call of one function. It then ran in earlier turns of a loop.
    pub fn is_from_earlier_turns(&self, stack: StackId, blocks: &Blocks, older: usize) -> bool {
        let Some(fatal) = self.evidence.fatal().filter(|_| older >= MIN_BLOCKS) else {
            return false;
        };
        let frames = self.evidence.outermost_first(stack);
        let failed = self.evidence.outermost_first(fatal.known_stack(&self.evidence.program));
        let parting = frames.iter().zip(&failed).find(|(kept, failed)| kept != failed);
        (blocks.is_empty() || (blocks.len() == 1 && !self.is_turned_over(stack, blocks)))
            && !frames.iter().any(|frame| ONE_SHOT.contains(&frame.short_name()))
            && parting.is_some_and(|(kept, failed)| {
                (kept.file, kept.function) == (failed.file, failed.function)
                    && kept.line > failed.line
            })
    }

    /// How far the troughs of allocated memory rose since a time.
    pub fn floor_rise(&self, first_ns: u64) -> u64 {
        let evidence = self.evidence;
        let (first, last) = (evidence.progress(first_ns), evidence.progress(self.now.at.time_ns));
        let floor = |(from, to): (f64, f64)| {
            let within = evidence.history.series.iter().filter(|sample| {
                let along = (evidence.progress(sample.end_ns) - first) / (last - first);
                sample.start <= self.now.at && (from..=to).contains(&along)
            });
            within.filter(|sample| sample.allocations > 0).map(|sample| sample.min_allocated).min()
        };
        let since = &self.steps[self.steps.partition_point(|step| step.end.time_ns < first_ns)..];
        let by_steps =
            since.last().zip(since.first()).map(|(late, early)| (late.floor, early.floor));
        let rises = [floor(LATE).zip(floor(EARLY)), by_steps].into_iter().flatten();
        rises.map(|(late, early)| late.saturating_sub(early)).max().unwrap_or(0)
    }

    /// Whether the site has already freed a tensor of about the pile's age, as it does where they
    /// are activations, a ring buffer, or a cache that is released now and then.
    fn is_turned_over(&self, stack: StackId, blocks: &Blocks) -> bool {
        let (evidence, now_ns) = (self.evidence, self.now.at.time_ns);
        let age = evidence.progress(now_ns) - evidence.progress(blocks[0].0);
        let life = evidence.history.sites.get(&stack).map(|site| site.longest_life);
        life.is_some_and(|life| {
            life.freed_ns <= now_ns
                && evidence.progress(life.freed_ns) - evidence.progress(life.born_ns) >= age / 2.0
        })
    }

    /// Whether the pile took under a second in which little was freed: one structure being built.
    fn is_built_at_once(&self, blocks: &Blocks) -> bool {
        let (evidence, first_ns, now_ns) = (self.evidence, blocks[0].0, self.now.at.time_ns);
        if !evidence.is_timed() || now_ns.saturating_sub(first_ns) >= SECOND {
            return false;
        }
        let made = (evidence.progress(now_ns) - evidence.progress(first_ns))
            * evidence.history.allocations as f64;
        made < MADE_PER_KEPT * (self.births.len() - self.older_than(first_ns)) as f64
    }

    fn older_than(&self, time_ns: u64) -> usize {
        self.births.partition_point(|&born_ns| born_ns < time_ns)
    }

    /// Tells a leak from what one forward pass, backward pass or model load holds.
    fn outlives_its_call(&self, stack: StackId, blocks: &Blocks) -> bool {
        let Some(site) = self.evidence.history.sites.get(&stack) else { return false };
        let frames = self.evidence.outermost_first(stack);
        // Only a call that the user's loop could be around counts: the outermost one of the list.
        let Some(entry) = frames.iter().position(|f| ONE_SHOT.contains(&f.short_name())) else {
            return true;
        };
        let middle_ns = blocks[blocks.len() / 2].0;
        let (mut opener, mut most_calls) = (None::<&Site>, 0);
        for (_, other, path) in self.sites().iter().filter(|(other, ..)| *other != stack) {
            if !path.starts_with(&frames[..entry]) {
                // The program was outside the call while the pile grew.
                if other.first_ns < middle_ns && other.last_ns > middle_ns {
                    return true;
                }
                continue;
            }
            most_calls = most_calls.max(other.calls);
            if other.first_ns < site.first_ns {
                opener = opener.into_iter().chain([*other]).min_by_key(|s| (s.calls, s.first_ns));
            }
        }
        // Whatever comes first in the call ran as often as the call was entered, unless it too is in a
        // loop over layers. One pass through that keeps fewer tensors than the layers have weights.
        let reentered =
            opener.is_some_and(|s| s.calls >= MIN_BLOCKS as u64 && s.last_ns > middle_ns);
        reentered
            && (most_calls >= LAYER_LOOP * site.calls
                || blocks.len() > self.older_than(blocks[0].0))
    }

    fn sites(&self) -> &[(StackId, &'a Site, Vec<Frame<'a>>)] {
        self.sites.get_or_init(|| {
            (self.evidence.history.sites.iter())
                .filter(|(stack, site)| **stack != StackId::NONE && site.calls > 0)
                .map(|(&stack, site)| (stack, site, self.evidence.outermost_first(stack)))
                .collect()
        })
    }
}
