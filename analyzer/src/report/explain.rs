//! The report of `explain`: the verdict, each allocator's figures, and the findings.

use super::allocator::AllocatorReport;
use super::processes::{ProcessReport, processes};
use super::ranks::{Ranks, ranks};
pub(crate) use super::verdict::{Status, Verdict};
use super::{Analysis, SCHEMA_VERSION, Who};
use crate::findings::{self, Case, Finding, Kind, Severity};
use crate::whatif::WhatIf;
use ingcap::Source;
use rayon::prelude::*;
use serde::Serialize;
use std::cmp::Reverse;

/// Replaying costs a pass over the capture, so only the most troubled allocators get one.
const REPLAYED: usize = 4;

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
    /// The replays that were made, by the index of their allocator.
    #[serde(skip)]
    pub replays: Vec<(usize, WhatIf)>,
}

/// A finding, and whom it concerns.
#[derive(Debug, Serialize)]
pub(crate) struct Reported {
    #[serde(flatten)]
    pub finding: Finding,
    pub pid: u32,
    pub device: Option<u8>,
    pub label: String,
    /// Others with a finding of the same kind at the same line.
    pub also: Vec<Who>,
    #[serde(skip)]
    pub allocator: Option<usize>,
}

impl Report {
    /// Adds what opening the files found damaged. Such a report is never a plain all-clear.
    pub fn add_unread(&mut self, warnings: &[String]) {
        self.caveats.splice(0..0, warnings.iter().cloned());
        if !warnings.is_empty() {
            self.verdict.doubt();
        }
    }

    pub fn worst(&self) -> Option<Severity> {
        self.findings.first().map(|reported| reported.finding.severity)
    }
}

pub(crate) fn explain(analysis: &Analysis, per_process: bool) -> Report {
    Report { processes: per_process.then(|| processes(analysis)), ..build(analysis, REPLAYED) }
}

/// For callers that need the figures and the causes, and no fixes.
pub(crate) fn without_replay(analysis: &Analysis) -> Report {
    build(analysis, 0)
}

fn build(analysis: &Analysis, replayed: usize) -> Report {
    let cases: Vec<Case> = analysis
        .parts
        .par_iter()
        .flat_map_iter(|(recording, timeline)| Case::gather(recording, timeline))
        .collect();
    let (allocators, detected): (Vec<_>, Vec<_>) = cases
        .par_iter()
        .map(|case| {
            (
                AllocatorReport::new(case, analysis.who(case.timeline, case.allocator)),
                findings::detect(case),
            )
        })
        .unzip();

    // Whoever failed first comes first: the others may only have followed.
    let mut order: Vec<usize> = (0..cases.len()).collect();
    order.sort_by_key(|&index| {
        let failed = allocators[index].failed_unix_ns;
        let severity =
            detected[index].first().map(|finding| finding.severity).filter(|&s| s > Severity::Low);
        (
            failed.is_none(),
            failed,
            Reverse(severity),
            Reverse(allocators[index].peak_reserved_bytes),
        )
    });
    let mut findings = merge(&order, detected, &allocators);

    let mut replays = Vec::new();
    for own in findings.chunk_by_mut(|a, b| a.allocator == b.allocator).take(replayed) {
        let Some(index) = own[0].allocator else { continue };
        let serious = own
            .iter_mut()
            .map(|reported| &mut reported.finding)
            .filter(|f| f.severity > Severity::Low);
        let what_if = findings::test_fixes(&cases[index], &mut serious.collect::<Vec<_>>());
        replays.extend(what_if.map(|what_if| (index, what_if)));
    }
    findings.iter_mut().for_each(|reported| findings::leave_untested(&mut reported.finding));
    findings.extend(host_kills(analysis));
    findings.sort_by_key(|reported| Reverse(reported.finding.severity));

    let subject = order.first().copied();
    let caveats = caveats(analysis, &replays);
    Report {
        schema_version: SCHEMA_VERSION,
        lost_events: analysis.lost_events(),
        synthetic: analysis.timelines().any(|timeline| timeline.source() == Source::Synthetic),
        verdict: Verdict::new(
            analysis,
            subject.map(|index| (&cases[index], &allocators[index])),
            &findings,
        ),
        ranks: subject.and_then(|index| ranks(&allocators, index)),
        processes: None,
        allocators,
        findings,
        caveats,
        subject,
        replays,
    }
}

/// Lists findings in the allocators' `order`, and each cause at each line once.
fn merge(
    order: &[usize],
    mut detected: Vec<Vec<Finding>>,
    allocators: &[AllocatorReport],
) -> Vec<Reported> {
    let mut merged: Vec<Reported> = Vec::new();
    let mut seen: rustc_hash::FxHashMap<(Kind, Option<String>), usize> = Default::default();
    for &index in order {
        let who = &allocators[index].who;
        for finding in std::mem::take(&mut detected[index]) {
            let key = (finding.kind, finding.culprits.first().map(|culprit| culprit.location()));
            match seen
                .get(&key)
                .filter(|&&first| merged[first].finding.severity >= finding.severity)
            {
                Some(&first) => merged[first].also.push(who.clone()),
                None => {
                    seen.insert(key, merged.len());
                    let (pid, device, label) = (who.pid, Some(who.device), who.label.clone());
                    merged.push(Reported {
                        finding,
                        pid,
                        device,
                        label,
                        also: Vec::new(),
                        allocator: Some(index),
                    });
                }
            }
        }
    }
    merged
}

fn host_kills<'a>(analysis: &'a Analysis) -> impl Iterator<Item = Reported> + 'a {
    let kills = analysis.timelines().flat_map(|timeline| {
        timeline.processes.iter().filter_map(move |process| {
            Some((findings::killed(timeline, process)?, process.info.pid))
        })
    });
    kills.take(3).map(|(finding, pid)| Reported {
        finding,
        pid,
        device: None,
        label: format!("pid {pid}"),
        also: Vec::new(),
        allocator: None,
    })
}

fn caveats(analysis: &Analysis, replays: &[(usize, WhatIf)]) -> Vec<String> {
    let mut all = analysis.losses();
    for timeline in analysis.timelines() {
        // A process with no GPU memory, such as a launcher, lacks everything and needs none of it.
        let mut relevant: Vec<_> = timeline.gpu_processes().map(|(_, process)| process).collect();
        if relevant.is_empty() {
            relevant.extend(&timeline.processes);
        }
        let of_processes = relevant.into_iter().flat_map(|process| &process.coverage);
        all.extend(
            timeline.coverage.iter().chain(of_processes).map(|coverage| coverage.detail.clone()),
        );
        if timeline.source() != Source::Snapshot
            && timeline.allocators.iter().any(|a| !a.has_tensors)
            && all.is_empty()
        {
            all.push("Where no tensor events were recorded, only CUDA calls are shown.".into());
        }
    }
    all.extend(replays.iter().take(1).flat_map(|(_, what_if)| what_if.caveats.iter().cloned()));
    let mut seen = rustc_hash::FxHashSet::default();
    all.retain(|caveat| !caveat.is_empty() && seen.insert(caveat.clone()));
    all.truncate(20);
    all
}
