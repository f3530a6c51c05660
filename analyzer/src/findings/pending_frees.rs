//! Freed blocks waited for another stream, as `record_stream` makes them.

use super::case::Case;
use super::culprits::{first_location, rank};
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::timeline::State;
use crate::units::{bytes, counted, percent, ratio};
use crate::whatif::Change;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    let at_failure =
        case.fatal().and_then(|crisis| Some((case.blame(crisis.ledger.pending)?, &crisis.moment)));
    let (severity, moment) = at_failure.unwrap_or_else(|| {
        let pending = case.most_pending.counters.pending;
        let pressed = case.crisis.is_some() && ratio(pending, case.scale()) >= 0.25;
        (if pressed { Severity::Medium } else { Severity::Low }, &case.most_pending)
    });
    let (pending, reserved) = (moment.counters.pending, moment.counters.reserved);
    if at_failure.is_none() && (ratio(pending, reserved) < 0.25 || !case.is_material(pending)) {
        return None;
    }
    let blocks = || moment.used().filter(|block| block.state == State::Pending);
    let title = format!("{} was freed, but still waiting for another stream", bytes(pending));
    let mut finding = Finding::new(Kind::PendingFrees, severity, pending, title);
    finding.culprits = rank(case.timeline, "pending", blocks());
    finding.since_ns = blocks().map(|block| block.tensor.time_ns).min();
    finding.root = format!(
        "Tensors from {} were used on a second stream (record_stream), so their blocks cannot be reused until it catches up. The host ran ahead of it{}.",
        first_location(&finding.culprits),
        case.since(finding.since_ns),
    );
    finding.effect = format!(
        "{} held {} of reserved memory. {}",
        counted(blocks().count() as u64, "freed block"),
        percent(pending, reserved),
        case.consequence()
    );
    finding.fixes = vec![
        Fix::change(
            "Drop record_stream, and make the allocating stream wait for the other one (wait_stream) before the tensor is freed.",
            Change::NoDeferral,
        ),
        Fix::advice(
            "Synchronise with the other stream every few steps, so that the host cannot run far ahead.",
        ),
    ];
    Some(finding)
}
