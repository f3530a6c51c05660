//! One small detector for each cause. Each reads a [`Case`] and gives at most one finding.

mod cache_starves_driver;
mod capacity;
mod case;
mod churn;
mod culprits;
mod fixes;
mod fraction_cap;
mod fragmentation;
mod growth;
mod host_contention;
mod leak;
mod other_processes;
mod outside_allocator;
mod pending_frees;
mod private_pools;
mod sawtooth;
mod stream_pools;
#[cfg(test)]
mod tests;

pub(crate) use case::Case;
pub(crate) use culprits::{Culprit, Share, by_line};
pub(crate) use fixes::{Fix, OWN_SETTINGS, export, leave_untested, test_fixes};
pub(crate) use fragmentation::onset_ns;
pub(crate) use host_contention::killed;

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(into = "&str")]
pub(crate) enum Kind {
    Fragmentation,
    StreamPools,
    PendingFrees,
    PrivatePools,
    Leak,
    Sawtooth,
    Capacity,
    FractionCap,
    OutsideAllocator,
    CacheStarvesDriver,
    OtherProcesses,
    Churn,
    HostContention,
}

impl From<Kind> for &'static str {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Fragmentation => "fragmentation",
            Kind::StreamPools => "stream_pools",
            Kind::PendingFrees => "pending_frees",
            Kind::PrivatePools => "private_pools",
            Kind::Leak => "leak",
            Kind::Sawtooth => "sawtooth",
            Kind::Capacity => "capacity",
            Kind::FractionCap => "fraction_cap",
            Kind::OutsideAllocator => "outside_allocator",
            Kind::CacheStarvesDriver => "cache_starves_driver",
            Kind::OtherProcesses => "other_processes",
            Kind::Churn => "churn",
            Kind::HostContention => "host_contention",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, clap::ValueEnum)]
#[serde(into = "&str")]
pub(crate) enum Severity {
    /// Worth knowing
    Low,
    /// Slowed the job, or brought it near to failing
    Medium,
    /// Stopped the job
    High,
}

impl From<Severity> for &'static str {
    fn from(severity: Severity) -> Self {
        match severity {
            Severity::Low => "low",
            Severity::Medium => "medium",
            Severity::High => "high",
        }
    }
}

/// A cause, as a chain: root, effect, what compounded it, and fixes.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    /// The cause as one clause, without a full stop.
    pub title: String,
    /// The memory that the cause accounts for. It orders findings of one severity.
    pub bytes: u64,
    pub root: String,
    pub since_ns: Option<u64>,
    pub effect: String,
    pub compounding: Vec<String>,
    pub culprits: Vec<Culprit>,
    /// Lines that took part without being to blame, such as those that created pinned segments.
    pub related: Vec<Culprit>,
    pub fixes: Vec<Fix>,
    /// The memory piles up, so it would have used up any room.
    #[serde(skip)]
    grows: bool,
}

impl Finding {
    fn new(kind: Kind, severity: Severity, bytes: u64, title: String) -> Self {
        Self {
            kind,
            severity,
            title,
            bytes,
            root: String::new(),
            since_ns: None,
            effect: String::new(),
            compounding: Vec::new(),
            culprits: Vec::new(),
            related: Vec::new(),
            fixes: Vec::new(),
            grows: false,
        }
    }
}

/// Everything wrong with one allocator, most important first. Fixes are not yet tested.
pub(crate) fn detect(case: &Case) -> Vec<Finding> {
    let detectors = [
        fraction_cap::detect,
        cache_starves_driver::detect,
        fragmentation::detect,
        stream_pools::detect,
        pending_frees::detect,
        private_pools::detect,
        leak::detect,
        sawtooth::detect,
        outside_allocator::detect,
        other_processes::detect,
        churn::detect,
        host_contention::detect,
    ];
    let mut findings: Vec<Finding> = detectors.iter().filter_map(|detect| detect(case)).collect();
    // Plain shortage is what remains when nothing else explains the trouble.
    findings.extend(capacity::detect(case, &findings));
    if case.timeline.lacks_totals(case.allocator) {
        findings.retain(|f| matches!(f.kind, Kind::Leak | Kind::Sawtooth | Kind::PendingFrees));
    }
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
    findings.sort_by_key(|f| std::cmp::Reverse((f.severity, refuses(f), f.bytes)));

    // Any of several causes may have been the last straw, but a much smaller one only compounds.
    if let [first, rest @ ..] = findings.as_mut_slice() {
        for minor in
            rest.iter_mut().filter(|finding| refuses(first) || finding.bytes < first.bytes / 2)
        {
            minor.severity = minor.severity.min(Severity::Medium);
        }
    }

    let summaries: Vec<_> =
        findings.iter().map(|f| (f.kind, f.severity, f.title.clone())).collect();
    if let Some(first) = findings.first_mut() {
        let others = summaries[1..].iter().filter(|(_, severity, _)| *severity > Severity::Low);
        first.compounding = others.map(|(_, _, title)| format!("{title}.")).collect();
        // Whatever the cause, people will ask whether a setting would do.
        if case.fatal().is_some_and(|crisis| crisis.is_tensor())
            && !first.fixes.iter().any(Fix::is_settings)
        {
            first.fixes.push(Fix::settings());
        }
        if first.kind != Kind::HostContention {
            first.compounding.extend(host_contention::memory_pressure(case));
        }
    }
    findings
}
