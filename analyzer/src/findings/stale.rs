//! Finds tensors that have outlived their use without piling up.

use super::Evidence;
use super::culprits::Share;
use super::sawtooth::is_collected;
use crate::program::Category;
use crate::program::frameworks::{self, Meaning};
use crate::timeline::{BlockView, Failure, Moment, sites};
use ingcap::{Frame, StackId};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    /// Read from a file onto the GPU, beside the weights that it was copied into.
    Checkpoint,
    /// Made by an attempt that ran out of memory.
    FailedAttempt,
    EarlierStep,
}

pub(super) struct Stale {
    pub origin: Origin,
    pub shares: Vec<Share>,
    pub bytes: u64,
    pub first_ns: u64,
}

/// Those of the origin that holds most.
pub(super) fn find(evidence: &Evidence, now: &Moment) -> Option<Stale> {
    let program = &evidence.program;
    let ooms = || evidence.history.ooms.kept.iter().filter(|oom| oom.mark.at < now.at);
    let failed_steps: Vec<_> = ooms()
        .filter_map(|oom| {
            Some(program.locate(oom.mark.at).step?.start.time_ns..=oom.mark.at.time_ns)
        })
        .collect();
    let mut attempt = ooms().next_back().and_then(|oom| Attempt::retried(evidence, oom));
    let first_step_ns = program.steps().first().map_or(u64::MAX, |step| step.start.time_ns);
    // Calls between which nothing is freed are parts of one pass, such as its layers.
    let steps_end = program.steps().windows(2).any(|two| two[1].floor < two[0].peak);

    let mut by_origin: BTreeMap<Origin, Vec<&BlockView>> = BTreeMap::new();
    for block in now.live() {
        let (category, born_ns) = (program.category(&block.tensor), block.tensor.time_ns);
        let is_model = category.is_state() || category == Category::Workspace;
        let origin = match category {
            _ if !is_model && attempt.as_mut().is_some_and(|it| it.made(evidence, block)) => {
                Origin::FailedAttempt
            }
            Category::Retained if failed_steps.iter().any(|step| step.contains(&born_ns)) => {
                Origin::FailedAttempt
            }
            Category::Retained if born_ns < first_step_ns && is_loaded(evidence, block) => {
                Origin::Checkpoint
            }
            Category::Retained if steps_end && !is_collected(evidence, block.tensor.stack) => {
                Origin::EarlierStep
            }
            _ => continue,
        };
        by_origin.entry(origin).or_default().push(block);
    }
    let stale = |(origin, blocks): (Origin, Vec<&BlockView>)| Stale {
        origin,
        bytes: blocks.iter().map(|block| block.size).sum(),
        first_ns: blocks.iter().map(|block| block.tensor.time_ns).min().unwrap_or(0),
        shares: blocks.into_iter().map(Share::from).collect(),
    };
    by_origin.into_iter().map(stale).max_by_key(|stale| stale.bytes)
}

fn is_loaded(evidence: &Evidence, block: &BlockView) -> bool {
    frameworks::any_means(evidence.timeline.symbols.frames(block.tensor.stack), Meaning::Loads)
}

/// A call that ran out of memory, and whose function was then called again from another line, as
/// from an `except` block.
struct Attempt<'a> {
    /// Outermost first, down to the line that made the call.
    path: Vec<Frame<'a>>,
    failed_ns: u64,
    stacks_within: FxHashMap<StackId, bool>,
}

impl<'a> Attempt<'a> {
    fn retried(evidence: &'a Evidence, oom: &Failure) -> Option<Self> {
        let mut path = evidence.outermost_first(oom.request().stack);
        let retry = evidence.outermost_first(evidence.shortfall.as_ref()?.request.stack);
        let parting = path.iter().zip(&retry).position(|(a, b)| a != b)?;
        let same_function = |depth: usize| {
            let pair = path.get(depth).zip(retry.get(depth));
            pair.is_some_and(|(a, b)| (a.file, a.function) == (b.file, b.function))
        };
        let is_own = !sites::is_library(path[parting].file);
        if !is_own || !same_function(parting) || !same_function(parting + 1) {
            return None;
        }
        path.truncate(parting + 1);
        Some(Self { path, failed_ns: oom.mark.at.time_ns, stacks_within: FxHashMap::default() })
    }

    fn made(&mut self, evidence: &Evidence, block: &BlockView) -> bool {
        let stack = block.tensor.stack;
        let within = || evidence.outermost_first(stack).starts_with(&self.path);
        block.tensor.time_ns <= self.failed_ns
            && *self.stacks_within.entry(stack).or_insert_with(within)
    }
}
