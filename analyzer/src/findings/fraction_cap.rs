//! The job's own memory fraction refused what the GPU could have given.

use super::culprits::{Role, rank};
use super::fixes::{Action, Fix};
use super::shortfall::Aftermath;
use super::{Evidence, Finding, Severity};
use crate::units::MIB;
use crate::whatif::Change;

/// The driver may refuse a request that would leave less than this.
const DRIVER_SLACK: u64 = 64 * MIB;

#[derive(Debug, Clone)]
pub(crate) struct FractionCap {
    /// `None` where the cap shows only in the refusal.
    pub cap: Option<u64>,
    pub fraction: Option<f64>,
    pub reserved: u64,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    let shortfall = (evidence.shortfall.as_ref())
        .filter(|shortfall| shortfall.is_tensor() && shortfall.aftermath != Aftermath::Retried)?;
    let (free, reserved) = (shortfall.ledger.free?, shortfall.ledger.reserved());
    let (cap, needed) = (history.cap_bytes(), reserved.saturating_add(shortfall.wanted));
    let refused_by_cap = match cap {
        Some(cap) => needed > cap && free >= shortfall.wanted,
        // Had the driver refused, the capture would hold that call.
        None => {
            free >= shortfall.wanted.saturating_add(DRIVER_SLACK) && history.own_refusals.count == 0
        }
    };
    if !refused_by_cap {
        return None;
    }
    let idle = shortfall.ledger.pinned + shortfall.ledger.releasable;
    let decisive =
        shortfall.aftermath == Aftermath::Fatal && free + idle >= shortfall.still_needed();
    let severity = if decisive { Severity::High } else { Severity::Medium };
    let cause = FractionCap { cap, fraction: history.cap.and_then(|cap| cap.fraction), reserved };
    let mut finding = Finding::new(evidence, cause, severity, free);
    finding.culprits = rank(evidence.timeline, Role::Live, shortfall.moment.live());
    finding.fixes.push(Fix::change(Action::RaiseFraction { needed }, Change::NoFraction));
    Some(finding)
}
