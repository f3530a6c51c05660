//! What the HTML page shows: the report of `explain`, and each allocator's run for drawing.
//!
//! Every part has a fixed allowance, so the page's size does not depend on the capture's. These
//! fields are private to the page, and no part of the JSON contract.

mod bands;
mod changes;
mod detail;
mod difference;
mod latency;
mod places;
mod run;
mod sizes;
mod stacks;
mod stills;
mod summary;
mod table;
mod tiles;
mod trace;
mod trials;
mod view;

pub(crate) use {difference::Difference, sizes::Sizes};

use super::Analysis;
use super::allocator::AllocatorReport;
use super::explain::{Report, Verdict};
use super::ranks::Ranks;
use crate::findings::{Evidence, Kind};
use crate::input::recording::Recording;
use crate::program::{Phase, Program};
use crate::timeline::{History, Timeline};
use detail::Detail;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;
use stacks::Stacks;
use std::cmp::Reverse;
use summary::{Cause, Source};
use view::View;

/// More than anyone would pick through. Those that failed or hold most are kept.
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
    pub difference: Option<Difference>,
    pub sizes: Option<Sizes>,
    phases: &'static [Phase],
    stacks: Stacks,
    /// One for each view. They are most of the page, and are packed apart from its text.
    #[serde(skip)]
    pub runs: Vec<run::Run>,
}

/// An allocator that gets a view.
struct Chosen<'a> {
    /// Among all allocators.
    index: usize,
    /// Among the recordings, each of which numbers its own stacks.
    part: usize,
    recording: &'a Recording,
    timeline: &'a Timeline,
    history: &'a History,
    program: &'a Program,
    report: &'a AllocatorReport,
    /// When its trouble began.
    onset_ns: Option<u64>,
    /// The idle bytes that a tensor pins, by its address and time.
    pins: FxHashMap<(u64, u64), u64>,
    detail: Detail,
}

pub(crate) fn page<'a>(
    analysis: &'a Analysis,
    evidence: &'a [Evidence],
    report: &'a Report,
) -> Page<'a> {
    let chosen = choose(analysis, evidence, report);
    // Stacks are admitted until their allowance is spent, so those that matter most go first.
    let mut stacks = Stacks::default();
    let listed = &report.findings[..report.findings.len().min(MOST_FINDINGS)];
    let findings = listed.iter().map(|reported| Cause::new(reported, &mut stacks)).collect();
    let mut views: Vec<View> =
        chosen.iter().map(|each| View::new(each, report, &mut stacks)).collect();
    let read: Vec<_> = (chosen.par_iter().zip(&mut views))
        .map(|(each, view)| {
            let Chosen { recording, timeline, history, program, detail, .. } = *each;
            let steps = program.all_steps(recording, timeline, history);
            view.places = places::places(history, program.steps(), &steps);
            let in_full = places::in_full(history, &view.places, detail.lives);
            let trace = trace::trace(each, in_full, view.marked_events());
            (steps, stills::stills(each, &trace, &view.places), trace)
        })
        .collect();
    let runs = (chosen.iter().zip(read))
        .map(|(each, (steps, stills, trace))| run::run(each, &steps, trace, &stills, &mut stacks))
        .collect();
    Page {
        verdict: &report.verdict,
        synthetic: report.synthetic,
        source: Source::new(analysis),
        findings,
        findings_left_out: report.findings.len() - listed.len(),
        ranks: &report.ranks,
        caveats: &report.caveats,
        views_left_out: report.allocators.len() - views.len(),
        views,
        difference: None,
        sizes: None,
        phases: &run::PHASES,
        stacks,
        runs,
    }
}

fn choose<'a>(
    analysis: &Analysis,
    evidence: &'a [Evidence],
    report: &'a Report,
) -> Vec<Chosen<'a>> {
    let serious = |index| {
        (report.findings.iter()).find(move |r| r.allocator == Some(index) && r.finding.is_serious())
    };
    let mut order: Vec<usize> = (0..evidence.len()).collect();
    order.sort_by_cached_key(|&index| {
        let failed = evidence[index].failed_unix_ns();
        let size = report.allocators[index].peak_reserved_bytes;
        let is_sound = serious(index).is_none();
        (Some(index) != report.subject, failed.is_none(), failed, is_sound, Reverse(size))
    });
    order.truncate(MOST_VIEWS);
    let details = Detail::shares(order.len());
    let chosen = |(index, detail): (usize, Detail)| {
        let (evidence, own) = (&evidence[index], &report.allocators[index]);
        let Evidence { recording, timeline, history, .. } = *evidence;
        let of_failure = || own.failed_request.as_ref().and(own.fragmentation.as_ref()?.onset_ns);
        let is_fragmented = report.findings.iter().any(|reported| {
            let is_own = reported.allocator == Some(index) || reported.also.contains(&own.who);
            is_own && reported.finding.kind == Kind::Fragmentation
        });
        Chosen {
            index,
            part: analysis.timelines().take_while(|&other| !std::ptr::eq(other, timeline)).count(),
            recording,
            timeline,
            history,
            program: &evidence.program,
            report: own,
            onset_ns: serious(index).map_or_else(of_failure, |reported| reported.finding.since_ns),
            pins: (evidence.pins().filter(|_| is_fragmented))
                .map(|(block, stranded)| ((block.address, block.tensor.time_ns), stranded))
                .collect(),
            detail,
        }
    };
    order.into_iter().zip(details).map(chosen).collect()
}
