//! Another library in the same process holds memory that PyTorch cannot see.

use super::culprits::{Culprit, Role, rank};
use super::evidence::WORTH_KNOWING;
use super::fixes::{Action, Fix};
use super::growth::{Growth, Outlook};
use super::{Evidence, Finding, Severity, leak};
use crate::program::frameworks;
use crate::timeline::resident;
use crate::units::{GIB, ratio};
use ingcap::Event;

/// CUDA's context, kernels and library handles take one part in this many of a small card,
const CONTEXT_PART: u64 = 8;
/// and between these amounts on any.
const CONTEXT: (u64, u64) = (GIB, 2 * GIB);

#[derive(Debug, Clone)]
pub(crate) enum OutsideAllocator {
    /// `pile` is how many of the allocations piled up without a free, and where that leads.
    Recorded { allocations: u64, gpu_bytes: Option<u64>, pile: Option<(u64, Outlook)> },
    /// The job ended with an error, and what fails inside such a pool leaves no trace in CUDA.
    OpaquePool { gpu_bytes: Option<u64> },
    /// It is missing from the GPU, and no recorded call took it.
    Missing { gpu_bytes: u64, in_this_process: bool },
    /// The GPU's size is unknown, but PyTorch could get less than it once had.
    RoomShrank { from: u64, to: u64 },
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let in_pytorch = evidence.history.has_tensors || evidence.history.own_calls > 0;
    let seen = in_pytorch.then(|| recorded(evidence).or_else(|| unseen(evidence))).flatten();
    [in_opaque_pool(evidence), seen].into_iter().flatten().max_by_key(|finding| finding.severity)
}

/// The allocations inside which a library serves its own requests: those of a package that is known
/// to do so, and any single one of much of the GPU. Empty unless they are worth knowing of.
pub(crate) fn opaque_pools<'a>(evidence: &'a Evidence) -> Vec<&'a Event> {
    let is_large = |bytes| ratio(bytes, evidence.history.total.unwrap_or(0)) >= WORTH_KNOWING;
    let is_pool = |call: &&Event| {
        let package = frameworks::package(evidence.timeline.symbols.string(call.library));
        package.is_some_and(|package| package.has_pool) || is_large(resident(call))
    };
    let pools: Vec<_> = evidence.at_last_request.direct.iter().filter(is_pool).collect();
    if is_large(pools.iter().copied().map(resident).sum()) { pools } else { Vec::new() }
}

fn in_opaque_pool(evidence: &Evidence) -> Option<Finding> {
    let pools = evidence.crash().map(|_| opaque_pools(evidence)).filter(|all| !all.is_empty())?;
    let cause = OutsideAllocator::OpaquePool { gpu_bytes: evidence.history.total };
    let mut finding = Finding::suspect(evidence, cause, pools.iter().copied().map(resident).sum());
    finding.since_ns = pools.iter().map(|call| call.time_ns).min();
    finding.culprits = rank(evidence.timeline, Role::Held, pools);
    Some(finding)
}

fn recorded(evidence: &Evidence) -> Option<Finding> {
    let moment = evidence.at_shortfall_or_last_request();
    let direct: u64 = moment.direct.iter().map(resident).sum();
    let growth = Growth::of_calls(evidence);
    let growing = growth.bytes >= leak::SMALLEST;
    let in_use = direct + moment.counters.allocated;
    let severity = (evidence.severity_of(direct))
        .max(growing.then(|| leak::severity(evidence, &growth, in_use).unwrap_or(Severity::Low)))
        .max((ratio(direct, evidence.scale()) >= WORTH_KNOWING).then_some(Severity::Low))?;

    let cause = OutsideAllocator::Recorded {
        allocations: moment.direct.len() as u64,
        gpu_bytes: evidence.history.total,
        pile: growing.then(|| (growth.blocks, growth.outlook(evidence))),
    };
    let mut finding = Finding::new(evidence, cause, severity, direct);
    finding.culprits = rank(evidence.timeline, Role::Held, &moment.direct);
    finding.since_ns = moment.direct.iter().map(|call| call.time_ns).min();
    finding.grows = growth.bytes > direct / 2;
    if growing {
        let leaking = rank(evidence.timeline, Role::Held, growth.shares.iter().copied());
        finding.fixes.push(Fix::advice(Action::Free).at(leaking.first().map(Culprit::site)));
    }
    finding.fixes.push(Fix::advice(Action::ShareAllocator));
    Some(finding)
}

fn unseen(evidence: &Evidence) -> Option<Finding> {
    let shortfall = evidence.shortfall.as_ref().filter(|_| !evidence.process.uses_driver_pool())?;
    let ledger = &shortfall.ledger;
    let room = ledger.reserved() + ledger.free?;
    let earlier_peak = &evidence.history.peak_reserved;
    let (amount, cause) = match ledger.total {
        Some(gpu_bytes) => {
            let amount =
                ledger.outside.map_or(ledger.unattributed, |outside| outside - ledger.direct);
            let context = (gpu_bytes / CONTEXT_PART).clamp(CONTEXT.0, CONTEXT.1);
            let cause =
                OutsideAllocator::Missing { gpu_bytes, in_this_process: ledger.outside.is_some() };
            (Some(amount).filter(|&amount| amount > context)?, cause)
        }
        None if earlier_peak.at < shortfall.moment.at => {
            let from = earlier_peak.counters.reserved;
            (from.checked_sub(room)?, OutsideAllocator::RoomShrank { from, to: room })
        }
        None => return None,
    };
    let mut finding = Finding::new(evidence, cause, evidence.severity_of(amount)?, amount);
    finding.fixes.push(Fix::advice(Action::RecordHolder));
    Some(finding)
}
