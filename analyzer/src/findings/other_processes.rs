//! Other processes hold the GPU's memory.

use super::case::Case;
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::units::{bytes, percent, ratio};
use ingcap::GpuUser;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    let ledger = case.ledger();
    let (others, total) = (ledger.others?, ledger.total?);
    let severity = case.blame(others).or((ratio(others, total) >= 0.25).then_some(Severity::Low))?;
    let title =
        format!("Other processes held {}, {} of the GPU", bytes(others), percent(others, total));
    let mut finding = Finding::new(Kind::OtherProcesses, severity, others, title);

    let is_child = |user: &GpuUser| {
        let mut processes = case.timeline.processes.iter();
        user.matched
            && processes.any(|p| (p.info.pid, p.info.parent) == (user.pid, case.allocator.pid))
    };
    let describe = |user: &GpuUser| {
        let name =
            user.name.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("process");
        let child = if is_child(user) { ", started by this job" } else { "" };
        format!("{name} (pid {}{child}) held {}", user.pid, bytes(user.bytes))
    };
    let mut holders: Vec<String> = ledger.neighbours.iter().take(4).map(describe).collect();
    if ledger.neighbours.len() > holders.len() {
        holders.push(format!("{} more held the rest", ledger.neighbours.len() - holders.len()));
    }
    let arrived = case
        .allocator
        .series
        .iter()
        .find(|sample| sample.others.is_some_and(|held| held >= others / 2));
    finding.since_ns = arrived.map(|sample| sample.start.time_ns);
    finding.root =
        format!("The GPU has been shared{}: {}.", case.since(finding.since_ns), holders.join("; "));
    finding.effect = format!(
        "{} PyTorch had reserved {} in this process.",
        case.consequence(),
        bytes(ledger.reserved())
    );
    if ledger.neighbours.iter().filter(|user| is_child(user)).count() > 1 {
        let advice = "Keep CUDA out of worker processes, or use fewer: each one that touches the GPU gets a context and a cache of its own.";
        finding.fixes.push(Fix::advice(advice));
    }
    finding.fixes.push(Fix::advice(
        "Stop the other process, give it another GPU (CUDA_VISIBLE_DEVICES), or cap it with set_per_process_memory_fraction().",
    ));
    Some(finding)
}
