//! Freed blocks waited for another stream, as `record_stream` makes them.

use super::culprits::{Role, rank};
use super::evidence::WORTH_KNOWING;
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::State;
use crate::units::ratio;
use crate::whatif::Change;

#[derive(Debug, Clone)]
pub(crate) struct PendingFrees {
    pub blocks: u64,
    pub reserved: u64,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let at_failure = evidence.fatal().and_then(|shortfall| {
        let segments = shortfall.moment.segments.iter().filter(|view| !view.kind.private);
        let unpinned = segments.filter(|view| view.used().all(|b| b.state == State::Pending));
        let held = shortfall.ledger.pending + unpinned.map(|view| view.pinned).sum::<u64>();
        let severity = evidence.severity_of(held).filter(|_| shortfall.ledger.pending > 0)?;
        Some((severity, &shortfall.moment))
    });
    let (severity, moment) = at_failure.unwrap_or_else(|| {
        let share = ratio(evidence.most_pending.counters.pending, evidence.scale());
        let pressed = evidence.shortfall.is_some() && share >= WORTH_KNOWING;
        (if pressed { Severity::Medium } else { Severity::Low }, &evidence.most_pending)
    });
    let (pending, reserved) = (moment.counters.pending, moment.counters.reserved);
    let notable = ratio(pending, reserved) >= WORTH_KNOWING && evidence.is_material(pending);
    if at_failure.is_none() && !notable {
        return None;
    }
    let blocks = || moment.used().filter(|block| block.state == State::Pending);
    let cause = PendingFrees { blocks: blocks().count() as u64, reserved };
    let mut finding = Finding::new(evidence, cause, severity, pending);
    finding.culprits = rank(evidence.timeline, Role::Pending, blocks());
    finding.since_ns = blocks().map(|block| block.tensor.time_ns).min();
    finding.fixes = vec![
        Fix::change(Action::DropRecordStream, Change::NoDeferral),
        Fix::advice(Action::Synchronise),
    ];
    Some(finding)
}
