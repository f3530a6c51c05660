//! The host held the job back: no CPU for its CUDA calls, or no memory for the process.

use super::churn::Time;
use super::culprits::{Culprit, Role, Share};
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::{Process, Timeline};
use crate::units::{SECOND, ratio};
use ingcap::Op;
use std::collections::BTreeMap;

/// Any thread waits for less than this time, or this share of the run, on a quiet host.
const ORDINARY_WAIT: (u64, f64) = (SECOND / 10, 0.01);
/// From this time and share, the waits show in a job's speed.
const HARMFUL_WAIT: (u64, f64) = (SECOND / 4, 0.05);
/// Reading files stalls tasks on memory for less than this share of the time.
const ORDINARY_STALLS: f64 = 0.05;
const LISTED_RIVALS: usize = 3;

#[derive(Debug, Clone)]
pub(crate) enum HostContention {
    Cpu {
        waits: u64,
        time: Time,
        rivals: Vec<Rivals>,
        host_stalls: Option<Stalls>,
    },
    /// CUDA refused to pin host memory.
    PinnedMemory {
        call: Op,
        size: u64,
        refusals: u64,
    },
    /// By the kernel, for lack of host memory.
    Killed {
        name: String,
        pid: u32,
        time_ns: u64,
    },
}

/// Processes with one parent and one name, such as a pool of workers.
#[derive(Debug, Clone)]
pub(crate) struct Rivals {
    pub name: String,
    pub processes: u64,
    pub ran_ns: u64,
    pub kin: Kin,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kin {
    DataLoader,
    Worker,
    Stranger,
}

/// How long some task on the host waited, out of a period.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stalls {
    pub ns: u64,
    pub period_ns: u64,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    pinned_memory(evidence).or_else(|| cpu(evidence))
}

fn pinned_memory(evidence: &Evidence) -> Option<Finding> {
    let refusals = &evidence.history.host_refusals;
    let last = *refusals.kept.last()?;
    let fatal = evidence.process.failed() && evidence.fatal().is_none();
    let cause =
        HostContention::PinnedMemory { call: last.op, size: last.size, refusals: refusals.count };
    let mut finding =
        Finding::new(evidence, cause, if fatal { Severity::High } else { Severity::Medium }, 0);
    finding.culprits = vec![Culprit::new(evidence.timeline, Role::Refused, Share::from(last))];
    finding.fixes.push(Fix::advice(Action::LessHostMemory));
    Some(finding)
}

fn cpu(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    // Waits belong to the process, so only its first device speaks of them.
    let first = evidence.timeline.allocators.iter().find(|a| a.process == history.process)?;
    let waits = &evidence.process.waits;
    let time = Time::of(evidence, waits.waited_ns);
    let reaches = |(ns, share)| time.ns >= ns && time.share() >= share;
    if first.device != history.device || !reaches(ORDINARY_WAIT) {
        return None;
    }
    let severity = if reaches(HARMFUL_WAIT) { Severity::Medium } else { Severity::Low };
    let rivals = rivals(evidence);
    let action = match rivals.first() {
        Some(first) if first.kin != Kin::Stranger => Action::FewerWorkers,
        _ => Action::OwnCpus,
    };
    let pressure = &evidence.timeline.pressure;
    let host_stalls = (pressure.period_ns > 0)
        .then_some(Stalls { ns: pressure.cpu_some_ns, period_ns: pressure.period_ns });
    let cause = HostContention::Cpu { waits: waits.waits, time, rivals, host_stalls };
    let mut finding = Finding::new(evidence, cause, severity, 0);
    finding.since_ns = Some(waits.first_ns);
    finding.host_memory_stalls = memory_stalls(evidence);
    let sites = evidence.process.calls.values().flat_map(|stats| &stats.sites);
    let slowest =
        sites.filter(|(site, _)| !site.nested).max_by_key(|(site, load)| (load.total_ns, **site));
    finding.culprits.extend(
        slowest.map(|site| Culprit::new(evidence.timeline, Role::SlowestCalls, Share::from(site))),
    );
    finding.fixes.push(Fix::advice(action));
    Some(finding)
}

/// Those that ran longest first.
fn rivals(evidence: &Evidence) -> Vec<Rivals> {
    let mut pools: BTreeMap<(u32, &str), (u64, u64)> = BTreeMap::new();
    for ((parent, name, _), ran_ns) in &evidence.process.waits.rivals {
        let (processes, total_ns) = pools.entry((*parent, name)).or_default();
        (*processes, *total_ns) = (*processes + 1, total_ns.saturating_add(*ran_ns));
    }
    let pool = |((parent, name), (processes, ran_ns)): ((u32, &str), _)| {
        let kin = match (parent == evidence.history.pid, name) {
            // PyTorch gives this name to every DataLoader worker.
            (true, "pt_data_worker") => Kin::DataLoader,
            (true, _) => Kin::Worker,
            (false, _) => Kin::Stranger,
        };
        Rivals { name: name.into(), processes, ran_ns, kin }
    };
    let mut pools: Vec<_> = pools.into_iter().map(pool).collect();
    pools.sort_by_key(|pool| std::cmp::Reverse(pool.ran_ns));
    pools.truncate(LISTED_RIVALS);
    pools
}

pub(super) fn memory_stalls(evidence: &Evidence) -> Option<Stalls> {
    let pressure = &evidence.timeline.pressure;
    let stalls = Stalls { ns: pressure.memory_some_ns, period_ns: pressure.period_ns };
    (ratio(stalls.ns, stalls.period_ns) >= ORDINARY_STALLS).then_some(stalls)
}

/// A finding for a process that the kernel killed for lack of host memory.
pub(crate) fn killed(timeline: &Timeline, process: &Process) -> Option<Finding> {
    let (time_ns, _) = process
        .exit
        .filter(|(time_ns, exit)| exit.host_oom_kill && *time_ns >= timeline.start_ns)?;
    let cause =
        HostContention::Killed { name: process.info.name.clone(), pid: process.info.pid, time_ns };
    let mut finding = Finding::bare(cause.into(), Severity::High, 0);
    finding.since_ns = Some(time_ns);
    finding.fixes.push(Fix::advice(Action::LessHostMemory));
    Some(finding)
}
