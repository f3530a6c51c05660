//! The report of `explain`: the verdict, each allocator's figures, and the findings.

use super::allocator::AllocatorReport;
use super::processes::{ProcessReport, processes};
use super::ranks::{Ranks, outliers, ranks};
use super::{Analysis, SCHEMA_VERSION};
pub(crate) use crate::diagnosis::Concern as Reported;
use crate::diagnosis::verdict::Doubt;
pub(crate) use crate::diagnosis::verdict::{Status, Verdict};
use crate::diagnosis::{Caveat, Diagnosis, Fixes, diagnose};
use crate::findings::{Evidence, Severity};
use crate::whatif::WhatIf;
use ingcap::Source;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use serde::Serialize;

const LISTED_CAVEATS: usize = 20;

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub schema_version: u32,
    pub lost_events: u64,
    pub synthetic: bool,
    pub verdict: Verdict,
    /// In the order of [`Analysis::allocators`].
    pub allocators: Vec<AllocatorReport>,
    pub findings: Vec<Reported>,
    /// How the allocator that failed first differs from its peers.
    pub ranks: Option<Ranks>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processes: Option<Vec<ProcessReport>>,
    /// What the capture lacks, and how far to trust the replay.
    pub caveats: Vec<String>,
    /// The index of the allocator that the verdict is about.
    #[serde(skip)]
    pub subject: Option<usize>,
    /// The indexes of the allocators whose peaks stand out, the furthest first.
    #[serde(skip)]
    pub outliers: Vec<usize>,
    /// The replays that were made, by the index of their allocator.
    #[serde(skip)]
    pub replays: Vec<(usize, WhatIf)>,
}

impl Report {
    /// Adds what opening the files found damaged. Such a report is never a plain all-clear.
    pub fn add_unread(&mut self, warnings: &[String]) {
        self.caveats.splice(0..0, warnings.iter().cloned());
        if !warnings.is_empty() {
            self.verdict.admit(Doubt::Unread);
        }
    }

    pub fn worst(&self) -> Option<Severity> {
        self.findings.first().map(|reported| reported.finding.severity)
    }
}

pub(crate) fn explain(analysis: &Analysis, per_process: bool) -> Report {
    let (report, _) = report(analysis, diagnose(analysis, Fixes::Replayed));
    Report { processes: per_process.then(|| processes(analysis)), ..report }
}

/// For callers that need the figures and the causes, and no fixes.
pub(crate) fn without_replay(analysis: &Analysis) -> Report {
    report(analysis, diagnose(analysis, Fixes::Untested)).0
}

/// For callers that show the replays and the evidence too.
pub(crate) fn explored<'a>(analysis: &'a Analysis) -> (Report, Vec<Evidence<'a>>) {
    report(analysis, diagnose(analysis, Fixes::Explored))
}

fn report<'a>(analysis: &Analysis, diagnosis: Diagnosis<'a>) -> (Report, Vec<Evidence<'a>>) {
    let Diagnosis { verdict, evidence, subject, peers, concerns, replays, caveats } = diagnosis;
    let allocators: Vec<_> = (evidence.par_iter())
        .map(|each| AllocatorReport::new(each, analysis.who(each.timeline, each.history)))
        .collect();
    let mut seen = FxHashSet::default();
    let caveats = caveats.iter().map(Caveat::to_string);
    let caveats = caveats.filter(|caveat| !caveat.is_empty() && seen.insert(caveat.clone()));
    let report = Report {
        schema_version: SCHEMA_VERSION,
        lost_events: analysis.lost_events(),
        synthetic: analysis.timelines().any(|timeline| timeline.source() == Source::Synthetic),
        verdict,
        ranks: subject.and_then(|index| ranks(&allocators, index, &peers)),
        outliers: outliers(&allocators),
        processes: None,
        allocators,
        findings: concerns,
        caveats: caveats.take(LISTED_CAVEATS).collect(),
        subject,
        replays,
    };
    (report, evidence)
}
