//! Tensors that are kept after their use: piled up step after step, regrown, or simply left behind.

use super::culprits::{Role, Share, rank, rank_callers};
use super::fixes::{Action, Fix};
use super::growth::{Growth, Outlook};
use super::stale::{self, Origin};
use super::{Evidence, Finding, Severity, fragmentation, regrown, sawtooth};
use crate::program::StepKind;
use crate::timeline::Moment;
use crate::units::{MIB, SECOND, ratio};
use rustc_hash::FxHashSet;

/// Counters and logged scalars stay under this for hours.
pub(super) const SMALLEST: u64 = MIB;
/// A rate can be trusted after this long,
const WATCHED_NS: u64 = 60 * SECOND;
/// and matters if it fills the GPU within a day.
const IMMINENT_NS: u64 = 86_400 * SECOND;
/// From this size and this share of the memory at work, a pile matters whatever its rate.
const LARGE: (u64, f64) = (16 * MIB, 0.05);
/// A pile that took this share of what the job's constant memory left over is what filled the GPU.
const FILLED: f64 = 0.1;
/// A hook or an output keeps what a line or two of a model make. Autograd keeps many lines' worth.
const LINES_OF_A_GRAPH: usize = 5;

#[derive(Debug, Clone)]
pub(crate) struct Leak {
    pub shape: Shape,
    pub in_use: u64,
    /// `None` for what does not grow.
    pub outlook: Option<Outlook>,
    pub lookalike: Option<Lookalike>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    Tensors(u64),
    CudaAllocations(u64),
    /// Whole autograd graphs, as a running sum of losses keeps them.
    Graphs,
    /// One tensor, replaced by a larger one this many times.
    Regrown(u64),
    Stale(Origin),
}

/// What else a pile could be.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Lookalike {
    ResultsGathered,
    CacheFilling,
    WeightsLoading,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let both = [left_behind(evidence), growing(evidence)];
    // What piles up has outlived its use too, so it has to be much the smaller to give way.
    let weight =
        |finding: &Finding| finding.bytes.saturating_mul(if finding.grows { 2 } else { 1 });
    both.into_iter().flatten().max_by_key(|finding| (finding.severity, weight(finding)))
}

fn growing(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    let last = &evidence.at_last_request;
    // In a PyTorch job, growing CUDA allocations are `outside_allocator`.
    let (growth, shape) = match (history.has_tensors, history.own_calls) {
        (true, _) => of_tensors(evidence),
        (false, 0) => {
            let growth = Growth::of_calls(evidence);
            let shape = Shape::CudaAllocations(growth.blocks);
            (growth, shape)
        }
        (false, _) => return None,
    };
    let now = if growth.ended { evidence.at_shortfall_or_last_request() } else { last };
    let in_use =
        if history.has_tensors { now.counters.allocated } else { history.peak_direct.direct };
    let collected = |share: &Share| sawtooth::is_collected(evidence, share.stack);
    if growth.bytes < SMALLEST || growth.shares.iter().all(collected) {
        return None;
    }
    let dropped =
        last.counters.allocated.saturating_sub(evidence.at_fatal_or_end.counters.allocated);
    let lookalike = match growth.met_an_oom(evidence) {
        true => is_loading(evidence, now, &growth).then_some(Lookalike::WeightsLoading),
        false if dropped >= growth.bytes => Some(Lookalike::ResultsGathered),
        false => Some(Lookalike::CacheFilling),
    };
    let mut severity = severity(evidence, &growth, in_use)?;
    if lookalike == Some(Lookalike::WeightsLoading) {
        severity = Severity::Low;
    }
    let cause = Leak { shape, in_use, outlook: Some(growth.outlook(evidence)), lookalike };
    let mut finding = Finding::new(evidence, cause, severity, growth.bytes);
    finding.culprits = match shape {
        Shape::Graphs => rank_callers(evidence.timeline, Role::Kept, growth.shares),
        _ => rank(evidence.timeline, Role::Kept, growth.shares),
    };
    finding.since_ns = Some(growth.first_ns);
    finding.grows = true;
    let action = if history.has_tensors { Action::DropReference } else { Action::Free };
    finding.fixes.push(Fix::advice(action).at(finding.line()));
    Some(finding)
}

fn of_tensors(evidence: &Evidence) -> (Growth, Shape) {
    let piles = Growth::of_tensors(evidence);
    match regrown::find(evidence, &evidence.at_last_request) {
        Some((regrown, times)) if regrown.bytes > piles.bytes => (regrown, Shape::Regrown(times)),
        _ if keeps_graphs(evidence, &piles) => (piles, Shape::Graphs),
        _ => {
            let shape = Shape::Tensors(piles.blocks);
            (piles, shape)
        }
    }
}

fn keeps_graphs(evidence: &Evidence, piles: &Growth) -> bool {
    let program = &evidence.program;
    let passes = program.steps().iter().rev().take(2).flat_map(|step| &step.passes);
    let layers = passes.flat_map(|pass| &pass.layers);
    let in_layers: FxHashSet<_> =
        layers.flat_map(|layer| &program.lives()[layer.lives.clone()]).map(|l| l.stack).collect();
    piles.shares.iter().filter(|share| in_layers.contains(&share.stack)).count() >= LINES_OF_A_GRAPH
}

/// A loop that runs no model may be loading one. If its tensors strand at least half as much as they
/// hold, that waste is what the capture can vouch for.
fn is_loading(evidence: &Evidence, now: &Moment, growth: &Growth) -> bool {
    let stacks: FxHashSet<_> = growth.shares.iter().map(|share| share.stack).collect();
    let pins = fragmentation::pins(now.segments.iter());
    let stranded: u64 =
        pins.filter(|(pin, _)| stacks.contains(&pin.tensor.stack)).map(|(_, bytes)| bytes).sum();
    evidence.program.steps().iter().all(|step| step.kind == StepKind::Loop)
        && stranded >= growth.bytes / 2
}

fn left_behind(evidence: &Evidence) -> Option<Finding> {
    let now = evidence.shortfall.as_ref().map_or(&evidence.at_fatal_or_peak, |it| &it.moment);
    let stale = stale::find(evidence, now).filter(|stale| evidence.is_material(stale.bytes))?;
    let severity = match (evidence.severity_of(stale.bytes), stale.origin) {
        // A job that goes on may yet use what an earlier step left it.
        (Some(Severity::High), Origin::EarlierStep) if !evidence.runs_a_model() => return None,
        (Some(Severity::High), _) => Severity::High,
        (_, Origin::EarlierStep) => return None,
        (severity, _) => severity.unwrap_or(Severity::Low),
    };
    let shape = Shape::Stale(stale.origin);
    let cause = Leak { shape, in_use: now.counters.allocated, outlook: None, lookalike: None };
    let mut finding = Finding::new(evidence, cause, severity, stale.bytes);
    finding.culprits = rank_callers(evidence.timeline, Role::Kept, stale.shares);
    finding.since_ns = Some(stale.first_ns);
    finding.fixes.push(Fix::advice(Action::DropReference).at(finding.line()));
    Some(finding)
}

/// A small leak matters only where the capture is long enough to trust its rate.
pub(super) fn severity(evidence: &Evidence, growth: &Growth, in_use: u64) -> Option<Severity> {
    let constant = in_use.saturating_sub(growth.bytes);
    if growth.met_an_oom(evidence) {
        let filled = evidence.fatal().is_some_and(|shortfall| {
            let constant = constant.saturating_sub(shortfall.step_bytes());
            ratio(growth.bytes, evidence.scale().saturating_sub(constant)) >= FILLED
                && growth.bytes >= LARGE.0
                && shortfall.would_fit_with(growth.bytes)
        });
        return (evidence.severity_of(growth.bytes))
            .max(evidence.is_material(growth.bytes).then_some(Severity::Medium))
            .max(filled.then_some(Severity::High));
    }
    let watched_ns = evidence.at_last_request.at.time_ns.saturating_sub(growth.first_ns);
    let imminent = watched_ns >= WATCHED_NS
        && growth.time_left_ns(evidence).is_some_and(|left| left < IMMINENT_NS);
    // Beside a huge constant base, a pile is held against the room that the base leaves.
    let at_work = in_use.min(evidence.scale().saturating_sub(constant).max(growth.bytes));
    let large = growth.bytes >= LARGE.0 && ratio(growth.bytes, at_work) >= LARGE.1;
    Some(if large || imminent { Severity::Medium } else { Severity::Low })
}
