//! Runs the detectors, and weighs their findings against each other.

use super::capacity::Capacity;
use super::fixes::Fix;
use super::{Cause, DETECTORS, Evidence, Finding, Kind, Severity, host_contention};

/// Everything wrong with one allocator, most important first. Fixes are not yet tested.
pub(crate) fn detect(evidence: &Evidence) -> Vec<Finding> {
    let mut findings: Vec<Finding> =
        DETECTORS.iter().filter_map(|detect| detect(evidence)).collect();
    drop_explained_shortage(&mut findings);
    if evidence.timeline.lacks_totals(evidence.history) {
        findings.retain(|f| matches!(f.kind, Kind::Leak | Kind::Sawtooth | Kind::PendingFrees));
    }
    order(&mut findings);

    if let [first, rest @ ..] = findings.as_mut_slice() {
        first.compounded_by = rest.iter().filter(|other| other.is_serious()).cloned().collect();
        // Whatever the cause, people will ask whether a setting would do.
        if evidence.fatal().is_some_and(|shortfall| shortfall.is_tensor())
            && !first.fixes.iter().any(Fix::is_settings)
        {
            first.fixes.push(Fix::settings());
        }
        if first.kind != Kind::HostContention {
            first.host_memory_stalls = host_contention::memory_stalls(evidence);
        }
    }
    findings
}

/// Plain shortage is what remains when nothing else explains the trouble.
fn drop_explained_shortage(findings: &mut Vec<Finding>) {
    let takes_memory = |f: &&Finding| f.takes_memory() && f.kind != Kind::Capacity;
    let explained = findings.iter().filter(takes_memory).map(|f| f.severity).max();
    let suspected = findings.iter().filter(takes_memory).any(|f| f.suspected);
    findings.retain(|finding| match finding.cause {
        Cause::Capacity(Capacity::Retries { .. }) => explained.is_none(),
        Cause::Capacity(Capacity::Search { .. }) => true,
        Cause::Capacity(Capacity::EndedFull { .. }) => !suspected,
        Cause::Capacity(_) => explained < Some(finding.severity.max(Severity::Medium)),
        _ => true,
    });
}

fn order(findings: &mut [Finding]) {
    // These two refuse a request that the GPU could have served, so the rest only follows from them.
    // A leak is the exception: it would have reached any cap, and outgrown a smaller cache.
    let leaks = findings.iter().filter(|f| f.grows && f.severity == Severity::High);
    let leaked = leaks.map(|f| f.bytes).max().unwrap_or(0);
    let outgrown = |finding: &Finding| match finding.kind {
        Kind::FractionCap => leaked > 0,
        Kind::CacheStarvesDriver => leaked > finding.bytes,
        _ => false,
    };
    let refuses = |finding: &Finding| {
        matches!(finding.kind, Kind::FractionCap | Kind::CacheStarvesDriver) && !outgrown(finding)
    };
    for finding in findings.iter_mut().filter(|finding| outgrown(finding)) {
        finding.severity = Severity::Medium;
    }
    // What grows comes before what does not, since it would use up any room that was won.
    findings.sort_by_key(|f| {
        let fatal_growth = f.grows && f.severity == Severity::High;
        let weight = (f.severity, refuses(f), fatal_growth, f.suspected, f.takes_memory(), f.bytes);
        (std::cmp::Reverse(weight), f.kind == Kind::Capacity)
    });

    // Any of several causes may have been the last straw, but one under half the size only compounds.
    if let [first, rest @ ..] = findings {
        for minor in rest.iter_mut().filter(|f| refuses(first) || f.bytes < first.bytes / 2) {
            minor.severity = minor.severity.min(Severity::Medium);
        }
    }
}
