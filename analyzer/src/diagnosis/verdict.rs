//! How the job fared, all findings considered.

use super::{Analysis, Concern, Who};
use crate::findings::{Evidence, Finding, Kind, Severity};
use crate::input::recording::Recording;
use crate::timeline::{Failure, Timeline};
use ingcap::{Missing, Op, Source};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    /// A request for GPU memory failed, and the job did not get past it.
    Oom,
    Warning,
    /// Nothing above `low`.
    Healthy,
    /// The capture holds no GPU memory activity.
    Empty,
}

#[derive(Debug, Clone)]
pub(crate) struct Verdict {
    pub status: Status,
    pub story: Story,
    /// The first finding, if it is serious.
    pub cause: Option<Finding>,
}

#[derive(Debug, Clone)]
pub(crate) enum Story {
    Died(Death),
    Troubled(Trouble),
    Calm(Calm),
    Silent(Silence),
}

#[derive(Debug, Clone)]
pub(crate) struct Death {
    /// Only where there are several allocators.
    pub who: Option<Who>,
    /// The CUDA call that failed, where it was no request of PyTorch's.
    pub call: Option<Op>,
    pub size: u64,
    pub live: Option<u64>,
    pub free: Option<u64>,
    pub gpu_bytes: Option<u64>,
    pub exited_well: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Trouble {
    HostMemory,
    /// It got past an OOM, and later ended badly.
    DiedLater,
    Slowed,
    AtRisk,
}

#[derive(Debug, Clone)]
pub(crate) struct Calm {
    pub view: View,
    /// The length of the window, where only the end of the capture was examined.
    pub window_ns: Option<u64>,
    pub allocations: u64,
    pub peak_tensors: Option<u64>,
    pub peak_reserved: u64,
    pub peak_calls: u64,
    pub gpu_bytes: Option<u64>,
    pub ended_badly: bool,
    pub still_running: bool,
}

/// How much of the job the capture shows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum View {
    Whole,
    Partial,
    OneMoment,
}

/// Why a capture may show no GPU memory.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Silence {
    Window,
    Unrecorded,
    NoCuda,
}

impl Verdict {
    pub(super) fn new(analysis: &Analysis, subject: Option<&Evidence>, all: &[Concern]) -> Self {
        let cause = all.first().map(|concern| &concern.finding).filter(|f| f.is_serious());
        let fatal = subject.and_then(|evidence| Some((evidence, evidence.history.fatal()?)));
        let (status, story) = match (fatal, cause, subject) {
            (Some((evidence, failure)), ..) => {
                (Status::Oom, Story::Died(death(analysis, evidence, failure)))
            }
            (_, Some(cause), _) => (Status::Warning, Story::Troubled(trouble(subject, cause))),
            (.., Some(evidence)) => (Status::Healthy, Story::Calm(calm(analysis, evidence))),
            (.., None) => (Status::Empty, Story::Silent(silence(analysis))),
        };
        Self { status, story, cause: cause.cloned() }
    }

    /// Takes in that part of the input could not be read.
    pub fn doubt(&mut self) {
        if let Story::Calm(Calm { view: view @ View::Whole, .. }) = &mut self.story {
            *view = View::Partial;
        }
    }
}

fn death(analysis: &Analysis, evidence: &Evidence, failure: &Failure) -> Death {
    let Evidence { timeline, history, .. } = *evidence;
    let ledger = history.ledger(&failure.mark);
    Death {
        who: analysis.allocators().nth(1).map(|_| analysis.who(timeline, history)),
        call: Some(failure.event.op).filter(|op| op.is_call()),
        size: failure.event.size,
        live: (history.has_tensors && !timeline.lacks_totals(history)).then_some(ledger.live),
        free: ledger.free,
        gpu_bytes: ledger.total,
        exited_well: evidence.process.succeeded(),
    }
}

fn trouble(subject: Option<&Evidence>, cause: &Finding) -> Trouble {
    let died_later = subject.is_some_and(|it| it.process.failed() && it.history.ooms.count > 0);
    match cause.kind {
        Kind::HostContention if cause.severity == Severity::High => Trouble::HostMemory,
        _ if died_later => Trouble::DiedLater,
        Kind::HostContention | Kind::Churn => Trouble::Slowed,
        _ => Trouble::AtRisk,
    }
}

fn calm(analysis: &Analysis, evidence: &Evidence) -> Calm {
    let Evidence { recording, timeline, history, process, .. } = *evidence;
    let peak = history.fatal_or_peak();
    let ledger = history.ledger(peak);
    let whole = analysis.damage().is_empty()
        && history.has_tensors
        && !timeline.lacks_totals(history)
        && ledger.unknown == 0;
    Calm {
        view: match (timeline.lacks(history, Missing::Trace), whole) {
            (true, _) => View::OneMoment,
            (false, true) => View::Whole,
            (false, false) => View::Partial,
        },
        window_ns: is_window(recording, timeline).then(|| timeline.end_ns - timeline.start_ns),
        allocations: history.allocations,
        peak_tensors: history.has_tensors.then_some(history.peak_allocated.counters.allocated),
        peak_reserved: history.peak_reserved.counters.reserved,
        peak_calls: peak.counters.reserved + peak.direct,
        gpu_bytes: ledger.total,
        ended_badly: process.failed(),
        still_running: process.exit.is_none() && timeline.source() == Source::Recorder,
    }
}

fn silence(analysis: &Analysis) -> Silence {
    if analysis.parts.iter().any(|(recording, timeline)| is_window(recording, timeline)) {
        return Silence::Window;
    }
    let unprobed = analysis
        .timelines()
        .flat_map(|timeline| &timeline.processes)
        .flat_map(|process| &process.coverage)
        .any(|coverage| matches!(coverage.missing, Missing::Calls | Missing::Start));
    if unprobed || !analysis.damage().is_empty() { Silence::Unrecorded } else { Silence::NoCuda }
}

fn is_window(recording: &Recording, timeline: &Timeline) -> bool {
    timeline.start_ns > recording.time_ns().0
}
