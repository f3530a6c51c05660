//! Chooses and runs the analyses: builds the timelines, runs the detectors on each allocator, decides
//! whose fixes are replayed, and reaches a verdict.

mod analysis;
mod caveats;
mod peers;
pub(crate) mod verdict;

pub(crate) use analysis::{Analysis, Who};
pub(crate) use caveats::{Caveat, Loss};
pub(crate) use peers::Peer;

use crate::findings::{self, Evidence, Finding, Kind, Location, fixes, host_contention};
use crate::whatif::{self, WhatIf};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;
use verdict::Verdict;

/// Replaying costs a pass over the capture, so only the most troubled allocators get one.
const REPLAYED: usize = 4;
/// The kernel kills workers by the dozen, and the first few tell the story.
const LISTED_KILLS: usize = 3;

pub(crate) struct Diagnosis<'a> {
    pub verdict: Verdict,
    /// In the order of [`Analysis::allocators`]. The indexes below refer to it.
    pub evidence: Vec<Evidence<'a>>,
    /// The allocator that the verdict is about.
    pub subject: Option<usize>,
    /// Those like the subject, if it failed.
    pub peers: Vec<Peer>,
    pub concerns: Vec<Concern>,
    pub replays: Vec<(usize, WhatIf)>,
    pub caveats: Vec<Caveat>,
}

/// A finding, and whom it concerns.
#[derive(Debug, Serialize)]
pub(crate) struct Concern {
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

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Fixes {
    Replayed,
    /// Settings are replayed for the subject too, even if no finding asks for them.
    Explored,
    Untested,
}

pub(crate) fn diagnose<'a>(analysis: &'a Analysis, wanted: Fixes) -> Diagnosis<'a> {
    let evidence: Vec<Evidence> = (analysis.parts.par_iter())
        .flat_map_iter(|(recording, timeline)| Evidence::gather(recording, timeline))
        .collect();
    let mut detected: Vec<_> = evidence.par_iter().map(findings::detect).collect();
    // Where one rank ran out of memory, that is why the others ended with an error.
    if evidence.iter().any(|each| each.fatal().is_some()) {
        detected.iter_mut().for_each(|findings| findings.retain(|finding| !finding.suspected));
    }

    // Whoever failed first comes first: the others may only have followed.
    let mut order: Vec<usize> = (0..evidence.len()).collect();
    order.sort_by_cached_key(|&index| {
        let failed = evidence[index].failed_unix_ns();
        let severity = detected[index].first().filter(|f| f.is_serious()).map(|f| f.severity);
        let size = evidence[index].history.peak_reserved.counters.reserved;
        (failed.is_none(), failed, Reverse(severity), Reverse(size))
    });
    let mut concerns = merge(analysis, &evidence, &order, detected);
    let mut replays = match wanted {
        Fixes::Replayed | Fixes::Explored => replay(&evidence, &mut concerns),
        Fixes::Untested => Vec::new(),
    };
    concerns.iter_mut().for_each(|concern| fixes::leave_untested(&mut concern.finding));
    concerns.extend(host_kills(analysis));
    concerns.sort_by_key(|concern| Reverse(concern.finding.severity));

    let subject = order.first().copied();
    let caveats = caveats::caveats(analysis, replays.first().map(|(_, what_if)| what_if));
    let unasked =
        |index: &usize| wanted == Fixes::Explored && replays.iter().all(|it| it.0 != *index);
    if let Some(index) = subject.filter(unasked) {
        let Evidence { recording, timeline, history, .. } = evidence[index];
        let what_if = whatif::search(recording, timeline, history, &whatif::Options::default());
        replays.extend(what_if.ok().map(|what_if| (index, what_if)));
    }
    Diagnosis {
        verdict: Verdict::new(analysis, subject.map(|index| &evidence[index]), &concerns),
        caveats,
        peers: subject.map_or(Vec::new(), |index| peers::peers(&evidence, index)),
        evidence,
        subject,
        concerns,
        replays,
    }
}

/// Lists findings in the allocators' `order`, and each cause at each line once.
fn merge(
    analysis: &Analysis,
    evidence: &[Evidence],
    order: &[usize],
    mut detected: Vec<Vec<Finding>>,
) -> Vec<Concern> {
    let mut merged: Vec<Concern> = Vec::new();
    let mut seen: FxHashMap<(Kind, Option<Location>), usize> = FxHashMap::default();
    for &index in order {
        for finding in std::mem::take(&mut detected[index]) {
            let who = analysis.who(evidence[index].timeline, evidence[index].history);
            let key = (finding.kind, finding.line());
            match seen.get(&key).filter(|&&at| merged[at].finding.severity >= finding.severity) {
                Some(&first) => merged[first].also.push(who),
                None => {
                    seen.insert(key, merged.len());
                    merged.push(Concern {
                        finding,
                        pid: who.pid,
                        device: Some(who.device),
                        label: who.label,
                        also: Vec::new(),
                        allocator: Some(index),
                    });
                }
            }
        }
    }
    merged
}

fn replay(evidence: &[Evidence], concerns: &mut [Concern]) -> Vec<(usize, WhatIf)> {
    let by_allocator = concerns.chunk_by_mut(|a, b| a.allocator == b.allocator);
    let replay = |own: &mut [Concern]| {
        let index = own[0].allocator?;
        let serious = own.iter_mut().map(|concern| &mut concern.finding).filter(|f| f.is_serious());
        Some((index, fixes::test(&evidence[index], &mut serious.collect::<Vec<_>>())?))
    };
    by_allocator.take(REPLAYED).filter_map(replay).collect()
}

fn host_kills<'a>(analysis: &'a Analysis) -> impl Iterator<Item = Concern> + 'a {
    let kills = analysis.timelines().flat_map(|timeline| {
        timeline.processes.iter().filter_map(move |process| {
            Some((host_contention::killed(timeline, process)?, process.info.pid))
        })
    });
    kills.take(LISTED_KILLS).map(|(finding, pid)| Concern {
        finding,
        pid,
        device: None,
        label: format!("pid {pid}"),
        also: Vec::new(),
        allocator: None,
    })
}
