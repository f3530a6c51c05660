//! Another library's CUDA call failed while PyTorch sat on idle cache.

use super::culprits::{Culprit, Role, Share, rank};
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::Failure;
use crate::whatif::Change;
use ingcap::Op;

#[derive(Debug, Clone)]
pub(crate) struct CacheStarvesDriver {
    pub call: Op,
    pub size: u64,
    pub refusals: u64,
    /// `None` where the layout of most of the cache is unknown, and it may not have been idle.
    pub releasable: Option<u64>,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    let starved = |failure: &&Failure| {
        let ledger = history.ledger(&failure.mark);
        let idle = ledger.releasable + ledger.pinned + ledger.unknown;
        evidence.is_material(idle) && idle + ledger.free.unwrap_or(0) >= failure.event.size
    };
    let failure = history.refusals.kept.iter().rfind(starved)?;
    let ledger = history.ledger(&failure.mark);
    let (idle, call) = (ledger.releasable + ledger.pinned, &failure.event);
    let fatal = history.fatal().is_some_and(|fatal| fatal.mark.at == failure.mark.at);
    let laid_out = ledger.unknown <= idle;
    let cause = CacheStarvesDriver {
        call: call.op,
        size: call.size,
        refusals: history.refusals.count,
        releasable: laid_out.then_some(ledger.releasable),
    };
    let severity = if fatal { Severity::High } else { Severity::Medium };
    let amount = if laid_out { idle } else { ledger.unknown + idle };
    let mut finding = Finding::new(evidence, cause, severity, amount);
    finding.culprits = vec![Culprit::new(evidence.timeline, Role::Refused, Share::from(call))];
    if fatal {
        let idle = (evidence.at_fatal_or_peak.segments.iter())
            .map(|view| Share::one(view.segment.stack, view.holes().map(|hole| hole.size).sum()));
        finding.related =
            rank(evidence.timeline, Role::IdleInSegments, idle.filter(|share| share.bytes > 0));
    }
    let enough = ledger.releasable + ledger.free.unwrap_or(0) >= call.size;
    let first = match enough || !laid_out {
        true if fatal => Fix::change(Action::EmptyCacheFirst, Change::EmptyCacheFirst),
        true => Fix::advice(Action::EmptyCacheFirst),
        false => Fix::advice(Action::CallEarlier),
    };
    finding.fixes = vec![first.at(finding.line()), Fix::advice(Action::LeaveRoom)];
    Some(finding)
}
