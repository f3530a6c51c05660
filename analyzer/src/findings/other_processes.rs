//! Other processes hold the GPU's memory.

use super::evidence::WORTH_KNOWING;
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::units::ratio;
use ingcap::GpuUser;

#[derive(Debug, Clone)]
pub(crate) struct OtherProcesses {
    pub gpu_bytes: u64,
    pub own_reserved: u64,
    /// Largest first.
    pub neighbours: Vec<Neighbour>,
}

#[derive(Debug, Clone)]
pub(crate) struct Neighbour {
    pub user: GpuUser,
    pub started_by_job: bool,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let ledger = evidence.ledger();
    let (others, total) = (ledger.others?, ledger.total?);
    let severity = (evidence.severity_of(others))
        .or((ratio(others, total) >= WORTH_KNOWING).then_some(Severity::Low))?;
    let neighbour = |user: &GpuUser| {
        let mut processes = evidence.timeline.processes.iter();
        let started_by_job = user.matched
            && processes.any(|p| (p.info.pid, p.info.parent) == (user.pid, evidence.history.pid));
        Neighbour { user: user.clone(), started_by_job }
    };
    let neighbours: Vec<_> = ledger.neighbours.iter().map(neighbour).collect();
    let workers = neighbours.iter().filter(|neighbour| neighbour.started_by_job).count();

    let cause = OtherProcesses { gpu_bytes: total, own_reserved: ledger.reserved(), neighbours };
    let mut finding = Finding::new(evidence, cause, severity, others);
    let arrived = (evidence.history.series.iter())
        .find(|sample| sample.others.is_some_and(|held| held >= others / 2));
    finding.since_ns = arrived.map(|sample| sample.start.time_ns);
    if workers > 1 {
        finding.fixes.push(Fix::advice(Action::NoCudaInWorkers));
    }
    finding.fixes.push(Fix::advice(Action::MoveNeighbour));
    Some(finding)
}
