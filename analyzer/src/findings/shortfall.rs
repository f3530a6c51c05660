//! The worst moment at which a request met a full GPU.

use super::Evidence;
use super::culprits::{Culprit, Role, Share};
use super::situation::Situation;
use crate::allocator::rules;
use crate::allocator::settings::Settings;
use crate::forecast::{Conditions, Need, Outlook, Unseen};
use crate::input::facts::Request;
use crate::program::frameworks::{self, Meaning};
use crate::program::{Category, Life, Phase, Program, Split};
use crate::timeline::{Failure, History, Ledger, Moment, Timeline, sites};
use ingcap::{Missing, Op, StackId};

/// A size that more tensors than this share, as those of every layer do, points at none of them.
const FEW_TWINS: usize = 4;

/// A step that no earlier one foretells is taken to need one part in this many on top of what it
/// holds, since it is unlikely to have failed at its very peak.
const UNFORETOLD: u64 = 10;

pub(crate) struct Shortfall {
    pub aftermath: Aftermath,
    pub request: Request,
    pub moment: Moment,
    pub ledger: Ledger,
    pub split: Split,
    pub situation: Situation,
    /// What the whole step would have needed, where the job died on a tensor.
    pub need: Option<Need>,
    /// What the driver was asked for: more than the tensor, where a segment is.
    pub wanted: u64,
    /// What the driver could still give, within the memory fraction.
    pub available: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Aftermath {
    Fatal,
    Caught,
    /// The allocator gave back its cache, and then got the memory.
    Retried,
}

impl Shortfall {
    pub(super) fn new(
        timeline: &Timeline,
        history: &History,
        program: &Program,
        (aftermath, failure): (Aftermath, &Failure),
        moment: Moment,
    ) -> Self {
        let (request, ledger) = (failure.request(), history.ledger(&failure.mark));
        let (split, mut situation) =
            (program.split(&moment), Situation::compared(program, moment.at));
        situation.phase =
            situation.phase.filter(|&phase| may_be_in(phase, timeline, request.stack));
        situation.began_late = timeline.lacks(history, Missing::Start);
        let (mut wanted, mut available) = (request.size, ledger.free);
        if !request.is_call() {
            let process = &timeline.processes[history.process];
            let settings = Settings::recorded(
                process.settings.iter().map(|(_, text)| text.as_str()),
                &process.info.torch,
            );
            wanted = rules::segment_size(request.size, &settings);
            if let Some(cap) = history.cap_bytes() {
                available =
                    Some(cap.saturating_sub(ledger.reserved()).min(available.unwrap_or(u64::MAX)));
            }
        }
        let outlook = (aftermath == Aftermath::Fatal && program.died())
            .then(|| Outlook::new(program, Conditions::recorded(timeline, history)));
        let need = outlook.flatten().map(|outlook| outlook.need());
        Self { aftermath, request, moment, ledger, split, situation, need, wanted, available }
    }

    /// The request's stack, or else the last one before it.
    pub(super) fn known_stack(&self, program: &Program) -> StackId {
        let earlier = program.lives().iter().rev().filter(|life| life.born <= self.moment.at);
        let mut stacks = [self.request.stack].into_iter().chain(earlier.map(|life| life.stack));
        stacks.find(|&stack| stack != StackId::NONE).unwrap_or(StackId::NONE)
    }

    /// For a request with no stack, as a snapshot's backward pass has: the last line known before it.
    pub fn nearest_line(&self, evidence: &Evidence) -> Option<Culprit> {
        let known = Some(self.known_stack(&evidence.program));
        let share = Share::one(known.filter(|&known| known != self.request.stack)?, 0);
        Some(Culprit::new(evidence.timeline, Role::Nearest, share))
    }

    /// The backward pass has one line for all that it does. A tensor of the same size from the
    /// forward pass tells which gradient it was making.
    pub fn same_size_as(&self, evidence: &Evidence) -> Option<Culprit> {
        let program = &evidence.program;
        let step = program.locate(self.moment.at).step?;
        let forward = step.passes.iter().rfind(|pass| pass.phase == Phase::Forward)?;
        let alike = |life: &&Life| life.size.abs_diff(self.request.size) < rules::MIN_BLOCK;
        let mut twins = program.lives()[forward.lives.clone()].iter().filter(alike);
        let first = twins.next().filter(|_| self.situation.phase == Some(Phase::Backward))?;
        let share = Share::one(first.stack, first.size);
        (twins.count() < FEW_TWINS).then(|| Culprit::new(evidence.timeline, Role::SameSize, share))
    }

    /// Whether the step could have been finished with this much more.
    pub fn would_fit_with(&self, amount: u64) -> bool {
        amount.saturating_add(self.available.unwrap_or(0)) >= self.still_needed()
    }

    /// On top of what was live, the failed request included.
    pub fn still_needed(&self) -> u64 {
        let foreseen = self.need.map_or(0, |need| need.at_least.saturating_sub(self.split.total()));
        let is_foretold = self.need.is_none_or(|need| need.unseen == Unseen::Nothing);
        let unseen = if is_foretold { 0 } else { self.step_bytes() / UNFORETOLD };
        foreseen.max(self.request.size.saturating_add(unseen))
    }

    /// What the step had taken for itself.
    pub fn step_bytes(&self) -> u64 {
        self.split.sum(Category::comes_with_step)
    }

    /// Whether the request was PyTorch's, and so could have been served from its cache.
    pub fn is_tensor(&self) -> bool {
        !self.request.is_call()
    }
}

/// A step's last phase also covers the plain code that follows it, which a stack gives away.
fn may_be_in(phase: Phase, timeline: &Timeline, stack: StackId) -> bool {
    let means = |meaning| frameworks::any_means(timeline.symbols.frames(stack), meaning);
    match phase {
        _ if stack == StackId::NONE => true,
        Phase::Backward => means(Meaning::Backward),
        Phase::Optimizer => means(Meaning::Optimizes),
        _ => true,
    }
}

/// The request that the job died on, else the last that it caught, else its tightest retry.
pub(super) fn worst<'a>(
    timeline: &Timeline,
    history: &'a History,
) -> Option<(Aftermath, &'a Failure)> {
    // cuDNN asks for workspaces that it can do without, and catches the failure itself.
    let is_probe = |oom: &Failure| {
        let innermost = timeline.symbols.frames(oom.request().stack).next();
        oom.retried_in_place && innermost.is_some_and(|frame| sites::is_library(frame.file))
    };
    let caught =
        || history.failures().filter(|failure| !is_probe(failure)).max_by_key(|f| f.mark.at);
    let retried = || {
        let served = |retry: &&Failure| !matches!(retry.request().op, Op::Oom | Op::Unknown);
        history.retries.kept.iter().filter(served).max_by_key(|retry| retry.mark.counters.active())
    };
    (history.fatal().map(|failure| (Aftermath::Fatal, failure)))
        .or_else(|| caught().map(|failure| (Aftermath::Caught, failure)))
        .or_else(|| retried().map(|failure| (Aftermath::Retried, failure)))
}
