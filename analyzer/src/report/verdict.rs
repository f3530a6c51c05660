//! The first words of a report.

use super::Analysis;
use super::allocator::AllocatorReport;
use super::explain::Reported;
use crate::findings::{Case, Kind, Severity};
use crate::input::recording::Recording;
use crate::timeline::Timeline;
use crate::units::{bytes, counted, duration, percent, ratio};
use ingcap::{Missing, Source};
use serde::Serialize;

const ALL_CLEAR: &str = "All clear: no GPU memory trouble found.";
const CLEAR_IN_PART: &str = "No GPU memory trouble found in what the capture shows.";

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

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Verdict {
    pub status: Status,
    /// What happened.
    pub headline: String,
    /// Why.
    pub reason: String,
}

impl Verdict {
    pub(super) fn doubt(&mut self) {
        if self.headline == ALL_CLEAR {
            self.headline = CLEAR_IN_PART.into();
        }
    }

    pub(super) fn new(
        analysis: &Analysis,
        subject: Option<(&Case, &AllocatorReport)>,
        findings: &[Reported],
    ) -> Self {
        let first = findings
            .first()
            .map(|reported| &reported.finding)
            .filter(|f| f.severity > Severity::Low);
        let reason = first.map(|finding| format!("{}.", finding.title));
        let several = analysis.allocators().nth(1).is_some();
        match (subject, first) {
            (Some((case, report)), _) if report.failed_request.is_some() => {
                let place =
                    if several { format!(" in {}", report.who.label) } else { String::new() };
                let headline = format!("Out of memory{place}: {}.", failure(report));
                let mut reason =
                    reason.unwrap_or("The capture holds too little to say why.".into());
                if case.process.succeeded() {
                    reason += " The process allocated no more, and exited with 0.";
                }
                Self { status: Status::Oom, headline, reason }
            }
            (_, Some(finding)) => {
                let died_later =
                    subject.is_some_and(|(case, report)| case.process.failed() && report.ooms > 0);
                let headline = match finding.kind {
                    Kind::HostContention if finding.severity == Severity::High => {
                        "Out of host memory, not GPU memory."
                    }
                    _ if died_later => {
                        "The job got past an OOM, and later ended with an error or a signal."
                    }
                    Kind::HostContention | Kind::Churn => {
                        "The job did not die of GPU memory, but it is being slowed down."
                    }
                    _ => "The job did not die of GPU memory in this capture, but it is at risk.",
                };
                Self {
                    status: Status::Warning,
                    headline: headline.into(),
                    reason: reason.unwrap_or_default(),
                }
            }
            (Some((case, report)), None) => all_clear(analysis, case, report),
            (None, None) => Self {
                status: Status::Empty,
                headline: "The capture shows no use of GPU memory.".into(),
                reason: why_empty(analysis).into(),
            },
        }
    }
}

fn why_empty(analysis: &Analysis) -> &'static str {
    if analysis.parts.iter().any(|(recording, timeline)| is_window(recording, timeline)) {
        return "No process held any in the window that --since chose. Earlier events were not examined.";
    }
    let unprobed = analysis
        .timelines()
        .flat_map(|timeline| &timeline.processes)
        .flat_map(|process| &process.coverage)
        .any(|coverage| matches!(coverage.missing, Missing::Calls | Missing::Start));
    match unprobed || !analysis.losses().is_empty() {
        true => {
            "Part of what happened was not recorded, so the job may have used some all the same."
        }
        false => {
            "No process allocated any while it was recorded. The job may have ended before it reached CUDA."
        }
    }
}

fn is_window(recording: &Recording, timeline: &Timeline) -> bool {
    timeline.start_ns > recording.time_ns().0
}

fn failure(report: &AllocatorReport) -> String {
    let Some(request) = &report.failed_request else { return String::new() };
    let what = if request.op == "oom" { "a request" } else { request.op };
    let state = match (
        report.row("live").filter(|_| report.peak_allocated_bytes.is_some()),
        report.ledger.total_bytes,
        report.row("free"),
    ) {
        (Some(live), Some(total), _) => {
            let only = if ratio(live, total) < 0.8 { "only " } else { "" };
            format!(
                " with {only}{} of the {} GPU in live tensors",
                percent(live, total),
                bytes(total)
            )
        }
        (Some(live), None, Some(free)) => {
            format!(" with {} in live tensors and {} free", bytes(live), bytes(free))
        }
        (.., Some(free)) => format!(" with {} free", bytes(free)),
        _ => String::new(),
    };
    format!("{what} for {} failed{state}", bytes(request.site.bytes))
}

fn all_clear(analysis: &Analysis, case: &Case, report: &AllocatorReport) -> Verdict {
    let stateless = case.timeline.lacks(case.allocator, Missing::Trace);
    let whole = analysis.losses().is_empty()
        && case.allocator.has_tensors
        && !case.timeline.lacks_totals(case.allocator)
        && !report.ledger.rows.iter().any(|row| row.name == "unknown");
    let windowed = is_window(case.recording, case.timeline);
    let headline = match (stateless, whole) {
        (true, _) => "The snapshot shows one moment, and cannot tell whether a request failed.",
        _ if windowed => "No GPU memory trouble found in this window.",
        (false, true) => ALL_CLEAR,
        (false, false) => CLEAR_IN_PART,
    };
    let of_total = report
        .ledger
        .total_bytes
        .map_or(String::new(), |total| format!(", on a GPU of {}", bytes(total)));
    let reserved = bytes(report.peak_reserved_bytes);
    let mut reason = match report.peak_allocated_bytes {
        Some(held) if stateless => format!("Tensors held {} of {reserved} reserved.", bytes(held)),
        Some(peak) => format!(
            "Over {}, tensors peaked at {} and reserved memory at {reserved}{of_total}.",
            counted(report.allocations, "allocation"),
            bytes(peak)
        ),
        None => {
            let peak = bytes(
                case.allocator.fatal_or_peak().counters.reserved
                    + case.allocator.fatal_or_peak().direct,
            );
            format!("CUDA allocations peaked at {peak}{of_total}.")
        }
    };
    if windowed {
        let window = duration(case.timeline.end_ns - case.timeline.start_ns);
        reason += &format!(" Only the last {window} of the capture was examined.");
    }
    if case.process.failed() {
        let seen = if windowed { "window" } else { "capture" };
        reason += &format!(
            " The process did end with an error or a signal, for a reason that the {seen} does not show."
        );
    } else if case.process.exit.is_none() && case.timeline.source() == Source::Recorder {
        reason += " The capture ends before the process did.";
    }
    Verdict { status: Status::Healthy, headline: headline.into(), reason }
}
