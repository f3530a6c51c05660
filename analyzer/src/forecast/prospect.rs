//! Replays a workload, and decides whether we would bet on it.

use super::workload::{Growth, Source, Use, Workload};
use super::{Conditions, Unseen};
use crate::program::{Category, Meaning, Program, Split, Step, StepKind};
use crate::whatif::{Outcome, project};
use serde::Serialize;

/// A bet must hold if each step needs this much more than was worked out. Changes are imitated, and
/// the imitations were within a few percent on a real GPU.
const STEP_MARGIN: f64 = 1.08;
/// The same where steps vary, since the next may be larger than any recorded, and where tokens or
/// layers of an unknown kind are still to come.
const WIDE_MARGIN: f64 = 1.25;
/// A bet must also hold if all that was guessed is this much larger.
const GUESS_MARGIN: f64 = 1.25;
/// Steps vary if the largest needs this much more than the smallest.
const VARIATION: f64 = 1.1;
const CURVE_POINTS: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Basis {
    /// From recorded requests.
    Replayed,
    /// From requests that were made up.
    Projected,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Doubt {
    TooClose,
    StepsVary,
    Unseen(Unseen),
    LostEvents,
    UnknownCapacity,
    /// It would fit, if only part of the result is needed at a time.
    ResultMayBeNeeded,
}

#[derive(Debug, Clone)]
pub(crate) struct Prospect {
    pub outcome: Outcome,
    pub doubt: Option<Doubt>,
    pub basis: Basis,
    /// The whole value of `PYTORCH_CUDA_ALLOC_CONF` in the replay.
    pub conf: String,
    pub unseen: Unseen,
    /// As if the card had no limit.
    pub peak_allocated: u64,
    pub at_peak: Split,
    /// What is left at the tightest moment, if it gets through.
    pub headroom: Option<u64>,
    /// Where steps vary: by what percent the largest could grow in that room.
    pub room_for_larger_step: Option<u64>,
    /// Through the last recorded step and what was added after it, thinned.
    pub curve: Vec<Level>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Level {
    /// When the job made this allocation. It has none if it was made up.
    pub time_ns: Option<u64>,
    pub allocated: u64,
}

pub(super) fn steps_vary(program: &Program) -> bool {
    let Some(last) = program.steps().last() else { return false };
    // A loop's own tensors and a library's workspaces differ in a first step for other reasons.
    let largest = |step: &Step| {
        let tells = |&index: &usize| {
            let life = &program.lives()[index];
            life.category.comes_with_step()
                && (step.passes.is_empty()
                    || (program.role(index).is(Meaning::CallsModel) && life.freed() > index + 1))
        };
        let first = step.lives.clone().filter(tells).take(FIRST_OF_A_STEP);
        first.map(|index| program.lives()[index].size).max()
    };
    let steps = program.steps().iter().skip(usize::from(!program.begins_with_setup()));
    let alike = steps.filter(|step| step.kind == last.kind && step.kind != StepKind::Decoding);
    let sizes: Vec<u64> = alike.filter_map(largest).collect();
    let (least, most) = (sizes.iter().min(), sizes.iter().max());
    least.zip(most).is_some_and(|(&least, &most)| most as f64 > least as f64 * VARIATION)
}

/// A step's size shows in its first tensors, which even one that was cut short has made.
const FIRST_OF_A_STEP: usize = 24;

#[derive(Clone)]
pub(super) struct Judge<'a> {
    pub program: &'a Program,
    pub unseen: Unseen,
    pub steps_vary: bool,
    /// Sizes were measured and not imitated, so they need no margin of their own.
    pub is_exact: bool,
}

impl Judge<'_> {
    /// The outcome alone, which is cheaper.
    pub fn outcome(
        &self,
        workload: &Workload,
        conditions: &Conditions,
    ) -> (Outcome, Option<Doubt>) {
        let replay =
            |workload: &Workload| project(&workload.requests(), &conditions.machine).outcome;
        let marginal = |doubt| (Outcome::Marginal, Some(doubt));
        let stressed = self.stressed(workload);
        // Nothing but a failure that needs no guess is certain.
        match replay(stressed.as_ref().unwrap_or(workload)) {
            Outcome::Fits if !self.unseen.is_bounded() => marginal(Doubt::Unseen(self.unseen)),
            Outcome::Fits if conditions.lost_events => marginal(Doubt::LostEvents),
            Outcome::Fits => (Outcome::Fits, None),
            _ if !conditions.knows_capacity => marginal(Doubt::UnknownCapacity),
            Outcome::Fails if stressed.is_none() => (Outcome::Fails, None),
            _ if stressed.is_some() && replay(workload) == Outcome::Fails => (Outcome::Fails, None),
            _ if self.steps_vary => marginal(Doubt::StepsVary),
            _ if self.unseen != Unseen::Nothing => marginal(Doubt::Unseen(self.unseen)),
            _ => marginal(Doubt::TooClose),
        }
    }

    pub fn prospect(&self, workload: &Workload, conditions: &Conditions, basis: Basis) -> Prospect {
        let (outcome, doubt) = self.outcome(workload, conditions);
        let replay = project(&workload.requests(), &conditions.machine);
        let headroom =
            u64::try_from(replay.headroom).ok().filter(|_| replay.outcome != Outcome::Fails);
        let (_, at_peak) = workload.peak();
        let own = at_peak.sum(Category::comes_with_step);
        let is_made_up = workload.uses.iter().any(|tensor| tensor.source != Source::Seen);
        Prospect {
            outcome,
            doubt,
            basis: if is_made_up { Basis::Projected } else { basis },
            conf: conditions.conf.clone(),
            unseen: self.unseen,
            peak_allocated: replay.peak_allocated.max(at_peak.total()),
            at_peak,
            headroom: headroom.filter(|_| conditions.knows_capacity),
            room_for_larger_step: (headroom
                .filter(|_| self.steps_vary && conditions.knows_capacity))
            .and_then(|headroom| (headroom as u128 * 100).checked_div(own.into()))
            .map(|percent| (percent as f64 / STEP_MARGIN) as u64),
            curve: self.curve(workload),
        }
    }

    fn stressed(&self, workload: &Workload) -> Option<Workload> {
        if self.is_exact {
            return None;
        }
        let is_open_ended = matches!(self.unseen, Unseen::Tokens | Unseen::OtherLayers);
        let margin = if self.steps_vary || is_open_ended { WIDE_MARGIN } else { STEP_MARGIN };
        let mut stressed = workload.clone();
        stressed.resize(margin, |tensor| tensor.growth == Growth::Scales);
        stressed
            .resize(GUESS_MARGIN, |t| t.source == Source::Guessed && t.growth == Growth::Scales);
        Some(stressed)
    }

    fn curve(&self, workload: &Workload) -> Vec<Level> {
        let from = self.program.steps().last().map_or(0, |step| step.lives.start) as f64;
        let mut levels = workload.levels();
        levels.retain(|(tensor, _)| tensor.born >= from);
        let highest = |stretch: &[(&Use, u64)]| {
            let (tensor, allocated) = stretch.iter().max_by_key(|(_, allocated)| *allocated)?;
            let life = tensor.life.filter(|_| tensor.source == Source::Seen);
            let time_ns = life.map(|life| self.program.lives()[life].born.time_ns);
            Some(Level { time_ns, allocated: *allocated })
        };
        levels.chunks(levels.len() / CURVE_POINTS + 1).filter_map(highest).collect()
    }
}
