//! Memory that is allocated step after step, and kept.

use super::culprits::{Role, rank};
use super::fixes::{Action, Fix};
use super::growth::{Growth, Outlook};
use super::{Evidence, Finding, Severity, sawtooth};
use crate::units::{MIB, SECOND, ratio};

/// Counters and logged scalars stay under this for hours.
pub(super) const SMALLEST: u64 = MIB;
/// A rate can be trusted after this long,
const WATCHED_NS: u64 = 60 * SECOND;
/// and matters if it fills the GPU within a day.
const IMMINENT_NS: u64 = 86_400 * SECOND;
/// From this size and this share of the memory in use, a pile matters whatever its rate.
const LARGE: (u64, f64) = (16 * MIB, 0.05);

#[derive(Debug, Clone)]
pub(crate) struct Leak {
    /// Or else CUDA allocations.
    pub of_tensors: bool,
    pub blocks: u64,
    pub in_use: u64,
    pub outlook: Outlook,
    pub lookalike: Option<Lookalike>,
}

/// What else a pile could be, in a job that it has not killed.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Lookalike {
    ResultsGathered,
    CacheFilling,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    let allocated = evidence.at_last_request.counters.allocated;
    // In a PyTorch job, growing CUDA allocations are `outside_allocator`.
    let (growth, in_use) = match (history.has_tensors, history.own_calls) {
        (true, _) => (Growth::of_tensors(evidence), allocated),
        (false, 0) => (Growth::of_calls(evidence), history.peak_direct.direct),
        (false, _) => return None,
    };
    let at_shortfall = evidence.shortfall.as_ref().filter(|_| growth.ended);
    let in_use = at_shortfall.map_or(in_use, |shortfall| shortfall.moment.counters.allocated);
    let collected = |stack| {
        history.sites.get(&stack).is_some_and(|site| sawtooth::makes_piles(&site.collected))
    };
    if growth.bytes < SMALLEST || growth.shares.iter().all(|share| collected(share.stack)) {
        return None;
    }
    let dropped = allocated.saturating_sub(evidence.at_fatal_or_end.counters.allocated);
    let cause = Leak {
        of_tensors: history.has_tensors,
        blocks: growth.blocks,
        in_use,
        outlook: growth.outlook(evidence),
        lookalike: (!growth.met_an_oom(evidence)).then_some(match dropped >= growth.bytes {
            true => Lookalike::ResultsGathered,
            false => Lookalike::CacheFilling,
        }),
    };
    let severity = severity(evidence, &growth, in_use)?;
    let mut finding = Finding::new(evidence, cause, severity, growth.bytes);
    finding.culprits = rank(evidence.timeline, Role::Kept, growth.shares.iter().copied());
    finding.since_ns = Some(growth.first_ns);
    finding.grows = true;
    let action = if history.has_tensors { Action::DropReference } else { Action::Free };
    finding.fixes.push(Fix::advice(action).at(finding.line()));
    Some(finding)
}

/// A small leak matters only where the capture is long enough to trust its rate.
pub(super) fn severity(evidence: &Evidence, growth: &Growth, in_use: u64) -> Option<Severity> {
    if growth.met_an_oom(evidence) {
        return (evidence.severity_of(growth.bytes))
            .max(evidence.is_material(growth.bytes).then_some(Severity::Medium));
    }
    let watched_ns = evidence.at_last_request.at.time_ns.saturating_sub(growth.first_ns);
    let imminent = watched_ns >= WATCHED_NS
        && growth.time_left_ns(evidence).is_some_and(|left| left < IMMINENT_NS);
    let large = growth.bytes >= LARGE.0 && ratio(growth.bytes, in_use) >= LARGE.1;
    Some(if large || imminent { Severity::Medium } else { Severity::Low })
}
