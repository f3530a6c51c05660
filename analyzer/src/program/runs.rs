//! Groups allocations into runs: a call of a model, a backward pass, or the optimizer's work.

use super::frameworks::Meaning;
use super::roles::{Activity, PathId};
use super::{Window, layers};
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    /// From this place in the program.
    Call(PathId),
    Backward,
    Optimizer,
}

#[derive(Debug, Clone)]
pub(super) struct Run {
    pub work: Work,
    pub lives: Range<usize>,
}

pub(super) fn find(window: &Window) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for index in window.inherited..window.lives.len() {
        let role = window.role(index);
        let work = match role.activity {
            Activity::Forward => Work::Call(role.caller),
            Activity::Backward => Work::Backward,
            // Only a model that has been called can have a backward pass.
            Activity::Unrecorded if !runs.is_empty() => Work::Backward,
            Activity::Optimizing if !runs.is_empty() => Work::Optimizer,
            _ => continue,
        };
        let restarted = window.gave_up_before(index);
        match runs.last_mut() {
            Some(run) if run.work == work && run.lives.end == index && !restarted => {
                run.lives.end += 1
            }
            _ => runs.push(Run { work, lives: index..index + 1 }),
        }
    }
    // An optimizer may run the whole step in a closure, and what lies between the passes is no update.
    let is_between = |index: usize| {
        let (before, after) = (runs[index.saturating_sub(1)].site(), runs.get(index + 1));
        runs[index].work == Work::Optimizer
            && before.is_some()
            && after.is_some_and(|run| run.work == Work::Backward)
    };
    let kept = (0..runs.len()).filter(|&index| !is_between(index)).map(|index| runs[index].clone());
    kept.flat_map(|run| split_calls(window, run)).collect()
}

/// A loop may call a model again with no allocation in between. Its `forward` then starts over.
fn split_calls(window: &Window, run: Run) -> Vec<Run> {
    let mut starts = vec![run.lives.start];
    if matches!(run.work, Work::Call(_)) {
        let visits = layers::visits(window, run.lives.clone(), 0);
        let again = visits.iter().skip(1).filter(|(line, _)| *line == visits[0].0);
        starts.extend(again.map(|(_, lives)| lives.start));
    }
    starts.push(run.lives.end);
    starts.windows(2).map(|pair| Run { work: run.work, lives: pair[0]..pair[1] }).collect()
}

impl Run {
    pub fn is(&self, window: &Window, meaning: Meaning) -> bool {
        window.role(self.lives.start).is(meaning)
    }

    pub fn site(&self) -> Option<PathId> {
        if let Work::Call(site) = self.work { Some(site) } else { None }
    }

    /// Whether a backward pass let go of something that this run made, before its own end.
    pub fn feeds(&self, window: &Window, backward: &Run) -> bool {
        let during = backward.lives.start + 1..backward.lives.end;
        window.lives[self.lives.clone()].iter().any(|life| during.contains(&life.freed()))
    }
}
