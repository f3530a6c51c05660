//! The host held the job back: no CPU for its CUDA calls, or no memory for the process.

use super::case::Case;
use super::churn::{active_ns, time_share};
use super::culprits::{Culprit, Share};
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::timeline::{Process, Timeline};
use crate::units::{SECOND, counted, duration, percent, ratio};
use std::collections::BTreeMap;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    // Waits belong to the process, so only its first device speaks of them.
    let first =
        case.timeline.allocators.iter().find(|other| other.process == case.allocator.process)?;
    (first.device == case.allocator.device).then(|| cpu(case)).flatten()
}

fn cpu(case: &Case) -> Option<Finding> {
    let waits = &case.process.waits;
    let share = ratio(waits.waited_ns, active_ns(case).max(waits.waited_ns));
    if waits.waited_ns < SECOND / 10 || share < 0.01 {
        return None;
    }
    let severity = if share >= 0.05 && waits.waited_ns >= SECOND / 4 {
        Severity::Medium
    } else {
        Severity::Low
    };

    // Rivals with one parent and one name are a pool of workers.
    let mut pools: BTreeMap<(u32, &str), (u64, u64)> = BTreeMap::new();
    for ((parent, name, _), ran_ns) in &waits.rivals {
        let (processes, total_ns) = pools.entry((*parent, name)).or_default();
        (*processes, *total_ns) = (*processes + 1, total_ns.saturating_add(*ran_ns));
    }
    let mut pools: Vec<_> = pools.into_iter().collect();
    pools.sort_by_key(|(_, (_, ran_ns))| std::cmp::Reverse(*ran_ns));
    let is_own = |parent: u32| parent == case.allocator.pid;
    let name = |&((parent, name), (processes, _)): &((u32, &str), (u64, u64))| match (
        name,
        is_own(parent),
    ) {
        // PyTorch gives this name to every DataLoader worker.
        ("pt_data_worker", true) => {
            format!("{} of this job", counted(processes, "DataLoader worker"))
        }
        (_, true) => format!("{} of this job ({name})", counted(processes, "worker")),
        (_, false) if processes == 1 => name.to_owned(),
        (_, false) => format!("{processes} {name} processes"),
    };

    let behind = pools.first().map_or(String::new(), |pool| format!(", behind {}", name(pool)));
    let title = format!(
        "The threads that drive the GPU waited {} for a CPU{behind}",
        duration(waits.waited_ns)
    );
    let mut finding = Finding::new(Kind::HostContention, severity, 0, title);
    finding.since_ns = Some(waits.first_ns);
    let rivals: Vec<_> = pools
        .iter()
        .take(3)
        .map(|pool| format!("{} for {}", name(pool), duration(pool.1.1)))
        .collect();
    finding.root = format!(
        "The job's GPU threads have been ready to run without a CPU{}. In their place ran {}.",
        case.since(finding.since_ns),
        if rivals.is_empty() {
            "processes that the capture does not name".into()
        } else {
            rivals.join("; ")
        }
    );
    finding.effect =
        format!("{} took {}.", counted(waits.waits, "wait"), time_share(case, waits.waited_ns));
    let pressure = &case.timeline.pressure;
    if pressure.period_ns > 0 {
        finding.effect += &format!(
            " Some task on the host lacked a CPU {} of the time.",
            percent(pressure.cpu_some_ns, pressure.period_ns)
        );
    }
    finding.compounding.extend(memory_pressure(case));
    let sites =
        case.process.calls.values().flat_map(|stats| &stats.sites).filter(|(site, _)| !site.nested);
    finding.culprits.extend(sites.max_by_key(|(site, load)| (load.total_ns, **site)).map(
        |(site, load)| {
            let share = Share {
                stack: site.stack,
                library: site.library,
                bytes: load.bytes,
                count: load.calls,
            };
            Culprit::new(case.timeline, "most time in CUDA calls", share)
        },
    ));
    finding.fixes.push(Fix::advice(match pools.first() {
        Some(((parent, _), _)) if is_own(*parent) => "Use fewer workers (num_workers), or give the job more CPUs, so that one stays free for the thread that drives the GPU.",
        _ => "Give the job CPUs of its own (taskset, or a cpuset), or move the other work off this node.",
    }));
    Some(finding)
}

pub(super) fn memory_pressure(case: &Case) -> Option<String> {
    let pressure = &case.timeline.pressure;
    (ratio(pressure.memory_some_ns, pressure.period_ns) >= 0.05).then(|| {
        format!(
            "The host was short of memory: tasks stalled on it {} of the time.",
            percent(pressure.memory_some_ns, pressure.period_ns)
        )
    })
}

/// A finding for a process that the kernel killed for lack of host memory.
pub(crate) fn killed(timeline: &Timeline, process: &Process) -> Option<Finding> {
    let (time_ns, _) = process
        .exit
        .filter(|(time_ns, exit)| exit.host_oom_kill && *time_ns >= timeline.start_ns)?;
    let title = format!(
        "The kernel killed {} (pid {}) for lack of host memory",
        process.info.name, process.info.pid
    );
    let mut finding = Finding::new(Kind::HostContention, Severity::High, 0, title);
    finding.since_ns = Some(time_ns);
    finding.root = format!(
        "The host or the job's container ran out of RAM at {}. This is not GPU memory.",
        duration(time_ns)
    );
    finding.effect = "The process died of SIGKILL, with no Python traceback.".into();
    finding.fixes.push(Fix::advice("Use fewer DataLoader workers or a smaller prefetch_factor, or raise the job's memory limit."));
    Some(finding)
}
