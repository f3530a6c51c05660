//! How the job fared, all findings considered.

use super::{Analysis, Concern, Who};
use crate::findings::outside_allocator::opaque_pools;
use crate::findings::situation::Situation;
use crate::findings::{Evidence, Finding, Kind, Severity, Shortfall};
use crate::input::recording::Recording;
use crate::program::frameworks;
use crate::timeline::{Timeline, resident};
use ingcap::{Missing, Op, Source};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    /// A request for GPU memory failed, and the job did not get past it.
    Oom,
    /// A finding above `low`, or a doubt about a job that was not seen to end well.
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
    /// Why trouble may have gone unseen.
    pub doubt: Option<Doubt>,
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
    pub situation: Situation,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Trouble {
    HostMemory,
    /// It ended with an error, and a finding gives the likely reason.
    Suspected,
    /// It ended badly, and no finding says why.
    EndedBadly,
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
    pub steps: Option<u64>,
    pub provoked_ooms: u64,
    /// Every process that used a GPU was seen to exit with 0.
    pub ended_well: bool,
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

#[derive(Debug, Clone)]
pub(crate) enum Doubt {
    LostEvents,
    /// Part of the input was cut off or damaged.
    Unread,
    /// A library serves its requests from memory that it took in large blocks.
    OpaquePool {
        package: String,
        bytes: u64,
    },
    /// The job was stopped from outside while this little was free.
    StoppedFull {
        free: u64,
    },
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
        let fatal = subject.and_then(|evidence| Some((evidence, evidence.fatal()?)));
        let (status, story) = match (fatal, cause, subject) {
            (Some((evidence, shortfall)), ..) => {
                (Status::Oom, Story::Died(death(analysis, evidence, shortfall)))
            }
            (_, Some(cause), _) => (Status::Warning, Story::Troubled(trouble(subject, cause, all))),
            (.., Some(evidence)) => (Status::Healthy, Story::Calm(calm(analysis, evidence))),
            (.., None) => (Status::Empty, Story::Silent(silence(analysis))),
        };
        let mut verdict = Self { status, story, cause: cause.cloned(), doubt: None };
        doubt(analysis, subject).into_iter().for_each(|doubt| verdict.admit(doubt));
        verdict
    }

    /// Takes in a reason for doubt. The first is the one that is told.
    pub fn admit(&mut self, doubt: Doubt) {
        self.doubt.get_or_insert(doubt);
        if matches!(&self.story, Story::Calm(calm) if !calm.ended_well) {
            self.status = Status::Warning;
        }
    }

    /// Whether the capture could have shown any trouble that there was.
    pub fn is_conclusive(&self) -> bool {
        match &self.story {
            Story::Died(_) | Story::Troubled(Trouble::HostMemory) => true,
            Story::Troubled(Trouble::Suspected)
            | Story::Calm(Calm { view: View::OneMoment, .. }) => false,
            _ => self.doubt.is_none(),
        }
    }
}

fn doubt(analysis: &Analysis, subject: Option<&Evidence>) -> Option<Doubt> {
    if !analysis.damage().is_empty() {
        return Some(Doubt::LostEvents);
    }
    let evidence = subject?;
    if let Some(free) = evidence.ending.as_ref().and_then(|ending| ending.scarce()) {
        return Some(Doubt::StoppedFull { free });
    }
    let pools = opaque_pools(evidence);
    let largest = pools.iter().max_by_key(|call| call.size)?;
    let package = frameworks::package(evidence.timeline.symbols.string(largest.library))?;
    Some(Doubt::OpaquePool {
        package: package.name.into(),
        bytes: pools.into_iter().map(resident).sum(),
    })
}

fn death(analysis: &Analysis, evidence: &Evidence, shortfall: &Shortfall) -> Death {
    let Evidence { timeline, history, .. } = *evidence;
    let ledger = &shortfall.ledger;
    Death {
        who: analysis.allocators().nth(1).map(|_| analysis.who(timeline, history)),
        call: Some(shortfall.request.op).filter(|op| op.is_call()),
        size: shortfall.request.size,
        live: (history.has_tensors && !timeline.lacks_totals(history)).then_some(ledger.live),
        free: ledger.free,
        gpu_bytes: ledger.total,
        exited_well: evidence.process.succeeded(),
        situation: shortfall.situation,
    }
}

fn trouble(subject: Option<&Evidence>, cause: &Finding, all: &[Concern]) -> Trouble {
    let died_later = subject.is_some_and(|it| it.process.failed() && it.history.ooms.count > 0);
    match cause.kind {
        Kind::HostContention if cause.severity == Severity::High => Trouble::HostMemory,
        _ if all.iter().any(|concern| concern.finding.suspected) => Trouble::Suspected,
        _ if died_later => Trouble::DiedLater,
        _ if subject.is_some_and(|it| it.process.failed()) => Trouble::EndedBadly,
        Kind::HostContention | Kind::Churn => Trouble::Slowed,
        _ => Trouble::AtRisk,
    }
}

fn calm(analysis: &Analysis, evidence: &Evidence) -> Calm {
    let Evidence { recording, timeline, history, process, .. } = *evidence;
    let peak = history.fatal_or_peak();
    let ledger = history.ledger(peak);
    let whole = history.has_tensors
        && !history.driver_pool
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
        steps: evidence.program.step_count().filter(|_| evidence.runs_a_model()),
        provoked_ooms: if evidence.searched { history.ooms.count } else { 0 },
        ended_well: (analysis.allocators())
            .all(|(timeline, history)| timeline.processes[history.process].succeeded()),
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
