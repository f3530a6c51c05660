//! Tries the changes to a job's code that apply to it, and says what it needs without any.

use super::complete::complete;
use super::prospect::{Judge, steps_vary};
use super::workload::{Growth, Source, Workload};
use super::{Basis, Conditions, Doubt, Prospect, Purpose, Unseen, growth};
use crate::program::{Category, Framework, Meaning, Program, Split, StepKind};
use crate::whatif::Outcome;

/// Batches are mostly powers of two. Beyond the last of these, another change is the better one.
const BATCH_PARTS: [u32; 6] = [2, 4, 8, 16, 32, 64];
const PIECES: [u32; 3] = [8, 32, 256];
const CARDS: [u32; 8] = [2, 4, 8, 16, 32, 64, 128, 256];
/// Working in pieces gains too little unless the operation holds one part in this many of the peak.
const HUGE: u64 = 4;
/// A change that takes less than this share off the peak is not worth the user's time.
const LEAST_GAIN: f64 = 0.03;
/// Where the rest of the model is unknown, what was seen should take no more than this share of
/// the card.
const SEEN_SHARE: f64 = 0.25;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CodeChange {
    Release,
    NoGrad,
    /// Each step is run in so many parts.
    SmallerBatch {
        parts: u32,
        with_checkpointing: bool,
    },
    Checkpointing,
    /// `in_head` if it follows a model's last layer, as the loss over the logits does.
    Chunk {
        size: u64,
        pieces: u32,
        in_head: bool,
    },
    ShrinkState(Shrink),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shrink {
    FactorOptimizer,
    Freeze,
    Quantise,
    Shard { cards: u32 },
}

#[derive(Debug, Clone)]
pub(crate) struct Remedy {
    pub change: CodeChange,
    /// Other settings than the job's, without which it would not fit.
    pub conf: Option<String>,
    pub trains: bool,
    /// The capture does not show whether the job trains.
    pub is_conditional: bool,
    pub prospect: Prospect,
}

/// What the job needs as it is.
#[derive(Debug, Clone, Copy, serde::Serialize)]
pub(crate) struct Need {
    /// Without anything that was guessed, and for inference if the job may not be training.
    #[serde(rename = "at_least_bytes")]
    pub at_least: u64,
    /// With the guesses, if there is anything to base them on.
    #[serde(rename = "expected_bytes")]
    pub expected: Option<u64>,
    #[serde(rename = "categories")]
    pub at_peak: Split,
    /// Parameters, gradients and optimizer state at once, without anything that was guessed.
    #[serde(rename = "state_bytes")]
    pub state: u64,
    pub unseen: Unseen,
    /// What stays at the peak with no batch at all.
    #[serde(skip)]
    pub without_batch: u64,
    #[serde(skip)]
    pub capacity: u64,
    /// The capture does not show whether the job trains.
    #[serde(skip)]
    pub is_conditional: bool,
}

/// A job carried past its OOM.
pub(crate) struct Outlook<'a> {
    judge: Judge<'a>,
    conditions: Conditions,
    workload: Workload,
    trains: bool,
    /// The same taken for inference, if the capture leaves that open.
    if_inference: Option<Workload>,
}

impl CodeChange {
    /// Orders changes by what they ask of the user: first what changes no result and costs no time.
    pub fn cost(self) -> u32 {
        match self {
            Self::Release => 1,
            Self::NoGrad => 2,
            Self::SmallerBatch { parts: 2, with_checkpointing: false } => 3,
            Self::Checkpointing => 4,
            Self::SmallerBatch { with_checkpointing: false, .. } => 5,
            Self::SmallerBatch { .. } => 6,
            Self::Chunk { .. } => 7,
            Self::ShrinkState(Shrink::FactorOptimizer | Shrink::Quantise) => 8,
            Self::ShrinkState(Shrink::Shard { .. }) => 9,
            Self::ShrinkState(Shrink::Freeze) => 10,
        }
    }

    /// Says whether the workload has what it changes.
    pub(super) fn apply(self, workload: &mut Workload, program: &Program) -> bool {
        let has =
            |workload: &Workload, category| workload.uses.iter().any(|t| t.category == category);
        let uses = |framework| program.frameworks().contains(&framework);
        let checkpoint =
            |workload: &mut Workload| !program.any(Meaning::Checkpoints) && workload.checkpoint();
        match self {
            Self::Release => return workload.release(program),
            Self::NoGrad => return workload.keep_no_graph(program),
            Self::Checkpointing => return checkpoint(workload),
            Self::SmallerBatch { with_checkpointing: true, .. } if !checkpoint(workload) => {
                return false;
            }
            Self::SmallerBatch { .. } if workload.steps.iter().all(|s| s.passes.is_empty()) => {
                return false;
            }
            Self::SmallerBatch { parts, .. } => workload.split_batch(parts),
            Self::Chunk { size, pieces, .. } => workload.chunk(size, pieces),
            Self::ShrinkState(_) if !has(workload, Category::Parameters) => return false,
            Self::ShrinkState(Shrink::Quantise) if has(workload, Category::Gradients) => {
                return false;
            }
            Self::ShrinkState(Shrink::Quantise) => workload.quantise(),
            Self::ShrinkState(Shrink::Shard { .. })
                if uses(Framework::Fsdp) || uses(Framework::DeepSpeed) =>
            {
                return false;
            }
            Self::ShrinkState(Shrink::Shard { cards }) => workload.shard(cards),
            Self::ShrinkState(_)
                if !has(workload, Category::Optimizer) || uses(Framework::Peft) =>
            {
                return false;
            }
            Self::ShrinkState(Shrink::FactorOptimizer) => workload.factor_optimizer(),
            Self::ShrinkState(Shrink::Freeze) => workload.freeze(),
        }
        true
    }
}

impl<'a> Outlook<'a> {
    pub fn new(program: &'a Program, conditions: Conditions) -> Option<Self> {
        if program.lives().is_empty() || program.lives().len() > super::workload::MOST_LIVES {
            return None;
        }
        let growth = growth::judge(program);
        let (workload, unseen) = complete(program, &growth, Purpose::Training);
        let kind = program.steps().last().map(|step| step.kind);
        let if_inference = (kind == Some(StepKind::Undecided) && program.died())
            .then(|| complete(program, &growth, Purpose::Inference).0);
        let trains = workload.steps.last().is_some_and(|step| step.kind == StepKind::Training);
        let judge = Judge { program, unseen, steps_vary: steps_vary(program), is_exact: false };
        Some(Self { judge, conditions, workload, trains, if_inference })
    }

    pub fn need(&self) -> Need {
        let mut known = self.if_inference.as_ref().unwrap_or(&self.workload).clone();
        known.uses.retain(|tensor| tensor.source != Source::Guessed);
        let at_least = known.peak().1.total();
        known.uses.retain(|tensor| {
            tensor.growth == Growth::Fixed && tensor.category != Category::Retained
        });
        let without_batch = known.peak().1;
        let (at_peak, unseen) = (self.workload.peak().1, self.judge.unseen);
        Need {
            at_least,
            expected: (unseen.is_bounded() && unseen != Unseen::OtherLayers)
                .then(|| at_peak.total()),
            at_peak,
            unseen,
            state: without_batch.sum(Category::is_state),
            without_batch: without_batch.total(),
            capacity: self.conditions.capacity(),
            is_conditional: self.if_inference.is_some(),
        }
    }

    /// The job as it is, with the card to itself.
    pub fn alone(&self) -> Option<Prospect> {
        Some(self.judge.prospect(&self.workload, &self.conditions.alone()?, Basis::Replayed))
    }

    /// For memory that is held for no reason. While it piles up, no other change does more than
    /// put the OOM off.
    pub fn against_retention(&self) -> Vec<Remedy> {
        [CodeChange::Release, CodeChange::NoGrad]
            .into_iter()
            .filter_map(|c| self.best(&[c]))
            .collect()
    }

    pub fn smaller_batch(&self, with_checkpointing: bool) -> Option<Remedy> {
        self.best(&BATCH_PARTS.map(|parts| CodeChange::SmallerBatch { parts, with_checkpointing }))
    }

    /// For a job that needs more than there is.
    pub fn against_shortage(&self) -> Vec<Remedy> {
        let fits = |remedy: &Remedy| remedy.prospect.outcome == Outcome::Fits;
        let mut found = self.against_retention();
        found.retain(|remedy| remedy.prospect.outcome != Outcome::Fails);
        found.extend(self.smaller_batch(false));
        found.extend(self.best(&[CodeChange::Checkpointing]));
        if !found.iter().any(|remedy| fits(remedy) && remedy.trains == self.trains) {
            found.extend(self.smaller_batch(true).filter(fits));
        }
        if let Some((size, in_head)) = self.workload.huge_operation(HUGE) {
            let best = self.best(&PIECES.map(|pieces| CodeChange::Chunk { size, pieces, in_head }));
            found.extend(best.filter(|remedy| !in_head || fits(remedy)));
        }
        let state = self.workload.peak().1.sum(Category::is_state);
        if 2 * state >= self.conditions.capacity() {
            let singly = [Shrink::FactorOptimizer, Shrink::Freeze, Shrink::Quantise];
            found.extend(
                singly.into_iter().filter_map(|how| self.best(&[CodeChange::ShrinkState(how)])),
            );
            found.extend(
                self.best(&CARDS.map(|cards| CodeChange::ShrinkState(Shrink::Shard { cards }))),
            );
        }
        found
    }

    /// The first of ever stronger changes that we would bet on, or else the last.
    fn best(&self, changes: &[CodeChange]) -> Option<Remedy> {
        let inference = self.if_inference.as_ref().filter(|_| changes[0] == CodeChange::NoGrad);
        let before = inference.unwrap_or(&self.workload);
        let expandable = self.conditions.expandable_for(before);
        let capacity = self.conditions.capacity();
        let mut last = None;
        for &change in changes {
            let mut after = before.clone();
            if !change.apply(&mut after, self.judge.program) {
                return None;
            }
            let peak = after.peak().1.total();
            let fits = |conditions: &&Conditions| {
                peak <= capacity && self.judge.outcome(&after, conditions).0 == Outcome::Fits
            };
            let conditions = [&self.conditions].into_iter().chain(&expandable).find(fits);
            let is_modest =
                !self.judge.unseen.is_bounded() && peak as f64 <= capacity as f64 * SEEN_SHARE;
            last = Some((change, after, peak, conditions));
            if conditions.is_some() || is_modest {
                break;
            }
        }
        let (change, after, peak, conditions) = last?;
        if peak as f64 > before.peak().1.total() as f64 * (1.0 - LEAST_GAIN) {
            return None;
        }
        let conditions = conditions.unwrap_or(&self.conditions);
        let basis = if change == CodeChange::Release { Basis::Replayed } else { Basis::Projected };
        let mut prospect = self.judge.prospect(&after, conditions, basis);
        if matches!(change, CodeChange::Chunk { in_head: false, .. })
            && prospect.outcome != Outcome::Fails
        {
            (prospect.outcome, prospect.doubt) =
                (Outcome::Marginal, Some(Doubt::ResultMayBeNeeded));
        }
        Some(Remedy {
            change,
            conf: (conditions.conf != self.conditions.conf).then(|| conditions.conf.clone()),
            trains: self.trains && inference.is_none(),
            is_conditional: self.if_inference.is_some(),
            prospect,
        })
    }
}
