//! Other processes hold the GPU's memory.

use super::culprits::{Role, Share, rank};
use super::evidence::WORTH_KNOWING;
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::CallStats;
use crate::units::ratio;
use ingcap::{GpuUser, Op, StackId};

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
    let children = neighbours.iter().filter(|neighbour| neighbour.started_by_job);
    let contexts: Vec<_> = children
        .filter_map(|child| {
            Some(Share::one(first_use(evidence, child.user.pid)?, child.user.bytes))
        })
        .collect();

    let cause = OtherProcesses { gpu_bytes: total, own_reserved: ledger.reserved(), neighbours };
    let mut finding = Finding::new(evidence, cause, severity, others);
    let arrived = (evidence.history.series.iter())
        .find(|sample| sample.others.is_some_and(|held| held >= others / 2));
    finding.since_ns = arrived.map(|sample| sample.start.time_ns);
    finding.culprits = rank(evidence.timeline, Role::Context, contexts);
    if workers > 1 {
        finding.fixes.push(Fix::advice(Action::NoCudaInWorkers));
    }
    finding.fixes.push(Fix::advice(Action::MoveNeighbour));
    Some(finding)
}

/// The line at which a process got its context: the call that made it, or else its first tensor, or
/// else its earliest kind of call.
fn first_use(evidence: &Evidence, pid: u32) -> Option<StackId> {
    let timeline = evidence.timeline;
    let process = timeline.processes.iter().rfind(|process| process.info.pid == pid)?;
    let line = |stats: &CallStats| stats.sites.keys().map(|site| site.stack).filter(is_known).min();
    let mut opening = (process.calls.iter())
        .filter(|((_, op), _)| matches!(op, Op::CuDevicePrimaryCtxRetain | Op::CuCtxCreate));
    let first_tensor = || {
        let sites = timeline.allocators.iter().filter(|it| it.pid == pid).flat_map(|it| &it.sites);
        let used = sites.filter(|(stack, site)| is_known(stack) && site.calls > 0);
        used.min_by_key(|(stack, site)| (site.first_ns, **stack)).map(|(stack, _)| *stack)
    };
    let first_call = || {
        let calls = process.calls.values();
        calls.filter_map(|stats| Some((stats.windows.keys().next()?, line(stats)?))).min()
    };
    (opening.find_map(|(_, stats)| line(stats)))
        .or_else(first_tensor)
        .or_else(|| first_call().map(|(_, stack)| stack))
}

fn is_known(stack: &StackId) -> bool {
    *stack != StackId::NONE
}
