//! What the HTML page shows: the report of `explain`, and each allocator's history for drawing.
//!
//! Every part has a fixed allowance, so the page's size does not depend on the capture's. These
//! fields are private to the page, and no part of the JSON contract.

mod chart;
mod detail;
mod flame;
mod latency;
mod map;
mod stacks;
mod tiles;
mod trials;

use super::allocator::{AllocatorReport, LedgerReport};
use super::explain::{Report, Reported, Verdict};
use super::ranks::Ranks;
use super::{Analysis, Who};
use crate::findings::{Culprit, Fix, Kind, Role, Severity};
use crate::input::recording::Recording;
use crate::timeline::{History, Timeline};
use detail::Detail;
use serde::Serialize;
use stacks::{Stack, Stacks};
use std::cmp::Reverse;

const MOST_VIEWS: usize = 128;
const MOST_FINDINGS: usize = 12;

#[derive(Serialize)]
pub(crate) struct Page<'a> {
    verdict: &'a Verdict,
    synthetic: bool,
    source: Source<'a>,
    findings: Vec<Cause<'a>>,
    findings_left_out: usize,
    ranks: &'a Option<Ranks>,
    caveats: &'a [String],
    /// The most troubled first.
    views: Vec<View<'a>>,
    views_left_out: usize,
    stacks: Stacks,
}

#[derive(Serialize)]
struct Source<'a> {
    /// Without its folder, which says nothing to a colleague and may name the user.
    name: &'a str,
    recordings: usize,
    events: u64,
    started_unix_ms: Option<u64>,
    version: &'static str,
}

#[derive(Serialize)]
struct Cause<'a> {
    kind: Kind,
    severity: Severity,
    title: String,
    label: &'a str,
    also: usize,
    root: String,
    effect: String,
    compounding: Vec<String>,
    fixes: Vec<Remedy<'a>>,
    sites: Vec<Site>,
}

#[derive(Serialize)]
struct Remedy<'a> {
    #[serde(flatten)]
    fix: &'a Fix,
    only_settings: bool,
    remark: bool,
}

#[derive(Serialize)]
struct Site {
    bytes: u64,
    count: u64,
    role: Role,
    location: String,
    stack: Stack,
}

/// One process on one device.
#[derive(Serialize)]
struct View<'a> {
    /// Its place among all allocators, by rank and pid.
    index: usize,
    who: &'a Who,
    process: &'a str,
    gpu: Option<&'a str>,
    torch: &'a str,
    timed: bool,
    peak_allocated: Option<u64>,
    peak_reserved: u64,
    ooms: u64,
    retries: u64,
    request: Option<Site>,
    /// Set where the request was a CUDA call, and not a tensor.
    failed_call: Option<&'static str>,
    ledger: &'a LedgerReport,
    chart: chart::Chart,
    map: map::Map,
    flames: Vec<flame::Flame>,
    latency: Vec<latency::Latency>,
    trials: Option<trials::Trials>,
}

/// An allocator that gets a view.
struct Chosen<'a> {
    index: usize,
    /// Index into `Analysis::parts`.
    part: usize,
    recording: &'a Recording,
    timeline: &'a Timeline,
    allocator: &'a History,
    report: &'a AllocatorReport,
    /// When its trouble began.
    onset_ns: Option<u64>,
    detail: Detail,
}

pub(crate) fn page<'a>(analysis: &'a Analysis, report: &'a Report) -> Page<'a> {
    let chosen = choose(analysis, report);
    // Stacks are admitted until their allowance is spent, so those that matter most go first.
    let mut stacks = Stacks::default();
    let listed = &report.findings[..report.findings.len().min(MOST_FINDINGS)];
    let findings = listed.iter().map(|reported| cause(reported, &mut stacks)).collect();
    let mut views: Vec<View> = chosen.iter().map(|each| view(each, report, &mut stacks)).collect();
    let mut pictures = map::gather(analysis, &chosen);
    for ((each, view), pictures) in chosen.iter().zip(&mut views).zip(&mut pictures) {
        for mut picture in pictures.extract_if(.., |picture| picture.live.is_some()) {
            let live = picture.live.take();
            view.map.add(each, picture, &mut stacks);
            view.flames.extend(live.and_then(|live| live.into_flame(each, &mut stacks)));
        }
    }
    for ((each, view), pictures) in chosen.iter().zip(&mut views).zip(pictures) {
        pictures.into_iter().for_each(|picture| view.map.add(each, picture, &mut stacks));
    }
    Page {
        verdict: &report.verdict,
        synthetic: report.synthetic,
        source: source(analysis),
        findings,
        findings_left_out: report.findings.len() - listed.len(),
        ranks: &report.ranks,
        caveats: &report.caveats,
        views_left_out: report.allocators.len() - views.len(),
        views,
        stacks,
    }
}

fn choose<'a>(analysis: &'a Analysis, report: &'a Report) -> Vec<Chosen<'a>> {
    let all = analysis.parts.iter().enumerate().flat_map(|(part, (recording, timeline))| {
        timeline.allocators.iter().map(move |allocator| (part, *recording, timeline, allocator))
    });
    let mut all: Vec<_> = all.zip(&report.allocators).enumerate().collect();
    let serious = |index| {
        (report.findings.iter())
            .find(move |r| r.allocator == Some(index) && r.finding.severity > Severity::Low)
    };
    all.sort_by_cached_key(|&(index, (_, own))| {
        (
            Some(index) != report.subject,
            own.failed_unix_ns.is_none(),
            own.failed_unix_ns,
            serious(index).is_none(),
            Reverse(own.peak_reserved_bytes),
        )
    });
    all.truncate(MOST_VIEWS);
    let details = Detail::shares(all.len());
    (all.into_iter().zip(details))
        .map(|((index, ((part, recording, timeline, allocator), own)), detail)| Chosen {
            index,
            part,
            recording,
            timeline,
            allocator,
            report: own,
            onset_ns: match serious(index) {
                Some(reported) => reported.finding.since_ns,
                None => {
                    own.failed_request.as_ref().and_then(|_| own.fragmentation.as_ref()?.onset_ns)
                }
            },
            detail,
        })
        .collect()
}

fn view<'a>(chosen: &Chosen<'a>, report: &Report, stacks: &mut Stacks) -> View<'a> {
    let own = chosen.report;
    View {
        index: chosen.index,
        who: &own.who,
        process: &own.process,
        gpu: own.gpu.as_deref(),
        torch: &chosen.timeline.processes[chosen.allocator.process].info.torch,
        timed: own.timed,
        peak_allocated: own.peak_allocated_bytes,
        peak_reserved: own.peak_reserved_bytes,
        ooms: own.ooms,
        retries: own.retries,
        request: own.failed_request.as_ref().map(|request| site(&request.site, stacks)),
        failed_call: own.failed_request.as_ref().map(|r| r.op).filter(|&op| op != "oom"),
        ledger: &own.ledger,
        chart: chart::chart(chosen),
        map: map::Map::default(),
        flames: Vec::new(),
        latency: latency::latency(chosen),
        trials: trials::trials(chosen, report),
    }
}

fn cause<'a>(reported: &'a Reported, stacks: &mut Stacks) -> Cause<'a> {
    let finding = &reported.finding;
    let remedy = |fix: &'a Fix| Remedy {
        fix,
        only_settings: fix.changes_only_settings(),
        remark: fix.is_remark(),
    };
    let culprits = finding.culprits.iter().chain(finding.related.iter().take(2));
    Cause {
        kind: finding.kind,
        severity: finding.severity,
        title: finding.title(),
        label: &reported.label,
        also: reported.also.len(),
        root: finding.root(),
        effect: finding.effect(),
        compounding: finding.compounding(),
        fixes: finding.fixes.iter().map(remedy).collect(),
        sites: culprits.map(|culprit| site(culprit, stacks)).collect(),
    }
}

fn site(culprit: &Culprit, stacks: &mut Stacks) -> Site {
    Site {
        bytes: culprit.bytes,
        count: culprit.count,
        role: culprit.role,
        location: culprit.location(),
        stack: stacks.of_culprit(culprit),
    }
}

fn source<'a>(analysis: &'a Analysis) -> Source<'a> {
    let name = analysis.timelines().next().map_or("", |timeline| &timeline.name);
    let starts = analysis.timelines().filter_map(|timeline| timeline.capture.as_ref());
    Source {
        name: name.rsplit(['/', '\\']).next().unwrap_or(name),
        recordings: analysis.parts.len(),
        events: analysis.timelines().map(|timeline| timeline.events).sum(),
        started_unix_ms: starts.map(|c| c.started_unix_ns / 1_000_000).filter(|&ms| ms > 0).min(),
        version: env!("CARGO_PKG_VERSION"),
    }
}
