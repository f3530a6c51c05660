//! One process on one device: who it is, and the incidents marked on its timeline.

use super::Chosen;
use super::changes::{Changes, changes};
use super::latency::{Latency, latency};
use super::places::Place;
use super::stacks::Stacks;
use super::summary::Site;
use super::trials::{Trials, trials};
use crate::report::Who;
use crate::report::explain::Report;
use crate::timeline::Failure;
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct View<'a> {
    /// Its place among all allocators, by rank and pid.
    index: usize,
    who: &'a Who,
    process: &'a str,
    gpu: Option<&'a str>,
    torch: &'a str,
    timed: bool,
    peak_allocated: Option<u64>,
    peak_reserved: u64,
    total: Option<u64>,
    cap: Option<u64>,
    request: Option<Site>,
    /// Set where the request was a CUDA call, and not a tensor.
    failed_call: Option<&'static str>,
    has_pins: bool,
    /// The event at which `explain` takes its ledger.
    focus: u64,
    pub places: Vec<Place>,
    marks: Vec<Incident>,
    /// Stretches of time whose events were lost.
    gaps: Vec<(u64, u64)>,
    latency: Vec<Latency>,
    trials: Option<Trials>,
    changes: Option<Changes>,
}

#[derive(Serialize)]
struct Incident {
    kind: Kind,
    event: u64,
    bytes: Option<u64>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Fatal,
    Caught,
    Retry,
    Onset,
}

impl<'a> View<'a> {
    pub fn new(chosen: &Chosen<'a>, report: &Report, stacks: &mut Stacks) -> Self {
        let Chosen { timeline, history, report: own, .. } = *chosen;
        let gaps = timeline.gaps.iter().take(chosen.detail.marks);
        let failed = history.fatal().map(|failure| failure.request().op);
        Self {
            index: chosen.index,
            who: &own.who,
            process: &own.process,
            gpu: own.gpu.as_deref(),
            torch: &timeline.processes[history.process].info.torch,
            timed: own.timed,
            peak_allocated: own.peak_allocated_bytes,
            peak_reserved: own.peak_reserved_bytes,
            total: own.ledger.total_bytes,
            cap: history.cap_bytes(),
            request: own.failed_request.as_ref().map(|request| Site::new(&request.site, stacks)),
            failed_call: failed.filter(|op| op.is_call()).map(|op| op.name()),
            has_pins: !chosen.pins.is_empty(),
            focus: history.fatal_or_peak().at.events,
            places: Vec::new(),
            marks: incidents(chosen),
            gaps: gaps.map(|gap| (gap.time_ns.start, gap.time_ns.end)).collect(),
            latency: latency(chosen),
            trials: trials(chosen, report),
            changes: changes(chosen, report),
        }
    }

    /// The events that the page names.
    pub fn marked_events(&self) -> Vec<u64> {
        let marks = self.marks.iter().map(|mark| mark.event);
        marks.chain(self.places.iter().map(|place| place.event)).collect()
    }
}

fn incidents(chosen: &Chosen) -> Vec<Incident> {
    let Chosen { history, detail, onset_ns, .. } = *chosen;
    let spread = |kind, all: Vec<&Failure>| -> Vec<Incident> {
        let stride = all.len().div_ceil(detail.marks.max(1)).max(1);
        let mark = |failure: &Failure| Incident {
            kind,
            event: failure.mark.at.events,
            bytes: Some(failure.request().size),
        };
        all.into_iter().step_by(stride).map(mark).collect()
    };
    let onset = onset_ns.and_then(|ns| history.series.iter().find(|sample| sample.end_ns >= ns));
    let mut all = spread(Kind::Retry, history.retries.kept.iter().collect());
    all.extend(spread(Kind::Caught, history.failures().filter(|f| f.survived).collect()));
    all.extend(onset.map(|sample| Incident {
        kind: Kind::Onset,
        event: sample.start.events,
        bytes: None,
    }));
    all.extend(spread(Kind::Fatal, history.fatal().into_iter().collect()));
    all
}
