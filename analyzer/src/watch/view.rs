//! What `watch` shows at one time. These values are its JSON.

use super::job::{Job, Studied};
use super::trend::Growth;
use crate::diagnosis::{Analysis, Who};
use crate::findings::{Culprit, Role, Share, by_line};
use crate::program::{Category, Split};
use crate::report::allocator::{Row, rows};
use crate::state::{DeviceState, State};
use crate::timeline::{History, Ledger, Mark, Timeline};
use crate::units::SECOND;
use serde::Serialize;
use std::ops::RangeInclusive;

const LISTED_LINES: usize = 5;
/// Over fewer steps than this, the swings within a step can look like growth.
const STEPS_TO_JUDGE: usize = 8;
/// A job with no steps is judged over this much time or more.
const TIME_TO_JUDGE_NS: u64 = 30 * SECOND;

#[derive(Debug, Default, Serialize)]
pub(crate) struct View {
    pub schema_version: u32,
    /// There are recordings, and all of them have been closed.
    pub finished: bool,
    /// How long ago the last new data came. Null before the first.
    pub silence_ns: Option<u64>,
    /// Events were lost or skipped, so totals may be off.
    pub incomplete: bool,
    pub allocators: Vec<Watched>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Watched {
    #[serde(flatten)]
    pub who: Who,
    pub process: String,
    pub gpu: Option<String>,
    pub status: Status,
    /// Since the recording began.
    pub time_ns: u64,
    /// `now`, or for a job that has ended `oom` or `peak`. The figures down to `categories` are of then.
    pub at: &'static str,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: u64,
    pub total_bytes: Option<u64>,
    pub ledger: Vec<Row>,
    pub categories: Split,
    /// The most that was allocated in each recent step, oldest first.
    pub step_peaks_bytes: Vec<u64>,
    pub ooms: u64,
    pub last_oom: Option<Oom>,
    /// Null until the job has run for long enough to tell.
    pub growing: Option<Vec<Growing>>,
    /// Until the growth uses up what the recent peak left free.
    pub time_left_ns: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    Running,
    /// It ended, and had not got past a failed request.
    Oom,
    /// It ended with an error or a signal.
    Failed,
    Exited,
    /// The recording ended before the process did.
    Unrecorded,
}

#[derive(Debug, Serialize)]
pub(crate) struct Oom {
    pub time_ns: u64,
    #[serde(flatten)]
    pub site: Culprit,
}

#[derive(Debug, Serialize)]
pub(crate) struct Growing {
    pub bytes_per_second: u64,
    /// Its bytes are those that are live. Tensors are not counted.
    #[serde(flatten, serialize_with = "without_count")]
    pub site: Culprit,
}

fn without_count<S: serde::Serializer>(site: &Culprit, out: S) -> Result<S::Ok, S::Error> {
    let Culprit { bytes, library, stack, blamed, .. } = site;
    serde_json::json!({ "bytes": bytes, "library": library, "stack": stack, "blamed": blamed })
        .serialize(out)
}

/// `analysis` holds the timelines of all jobs, and `index` says which is this one's.
pub(super) fn watched(job: &Job, analysis: &Analysis, index: usize) -> Vec<Watched> {
    let timeline = &analysis.parts[index].1;
    let one = |(history, studied): (&History, &Studied)| {
        let index = job.index_of(history, timeline)?;
        let (device, observed) = (&job.follower.state().devices[index], job.observed.get(&index)?);
        let process = &timeline.processes[history.process];
        let status = match studied.last_split {
            None => Status::Running,
            Some(_) if history.fatal().is_some() => Status::Oom,
            Some(_) if process.failed() => Status::Failed,
            Some(_) if process.exit.is_some() => Status::Exited,
            Some(_) => Status::Unrecorded,
        };
        let now =
            Mark { at: job.follower.at(), counters: device.counters(), direct: device.direct };
        let (at, mark) = match status {
            Status::Running => ("now", &now),
            Status::Oom => ("oom", history.fatal_or_peak()),
            _ => ("peak", history.fatal_or_peak()),
        };
        let ledger = history.ledger(mark);
        let spans_ns = spans_to_judge(studied, now.at.time_ns);
        let growth = observed.trend.growth(spans_ns).filter(|_| status == Status::Running);
        let rate = growth.as_ref().and_then(|growth| growth.overall);
        Some(Watched {
            who: analysis.who(timeline, history),
            process: process.info.name.clone(),
            gpu: history.gpu.as_ref().map(|gpu| gpu.name.clone()),
            status,
            time_ns: mark.at.time_ns,
            at,
            allocated_bytes: history.has_tensors.then_some(mark.counters.allocated),
            reserved_bytes: mark.counters.reserved,
            total_bytes: ledger.total,
            ledger: rows(&ledger, history.has_tensors || history.own_calls == 0),
            categories: studied.last_split.unwrap_or_else(|| split(studied, device, &ledger)),
            step_peaks_bytes: studied.steps.iter().map(|step| step.bytes).collect(),
            ooms: observed.ooms,
            last_oom: (observed.last_oom).map(|(time_ns, share)| Oom {
                time_ns,
                site: Culprit::new(timeline, Role::AskedFor, share),
            }),
            time_left_ns: rate.and_then(|rate| time_left_ns(history, &ledger, studied, rate)),
            growing: growth.map(|growth| growing(timeline, growth)),
        })
    };
    timeline.allocators.iter().zip(&job.studied).filter_map(one).collect()
}

fn split(studied: &Studied, device: &DeviceState, ledger: &Ledger) -> Split {
    let mut split = Split::default();
    for block in device.layout.in_use().filter(|b| device.layout.state_of(b) == State::Live) {
        split.add(studied.program.category(&block.tensor), block.tensor.requested);
    }
    split.add(Category::Other, ledger.live.saturating_sub(split.total()));
    split
}

/// A span must hold several steps, and nothing of the job's setup.
fn spans_to_judge(studied: &Studied, now_ns: u64) -> RangeInclusive<u64> {
    let ends: Vec<u64> =
        studied.steps.iter().rev().take(STEPS_TO_JUDGE + 1).map(|step| step.end_ns).collect();
    let longest = ends.windows(2).map(|pair| pair[0].saturating_sub(pair[1])).max();
    match longest.zip(studied.looping_since_ns) {
        Some((step_ns, since_ns)) => {
            step_ns.saturating_mul(STEPS_TO_JUDGE as u64)..=now_ns.saturating_sub(since_ns)
        }
        None => TIME_TO_JUDGE_NS..=u64::MAX,
    }
}

/// The fastest first.
fn growing(timeline: &Timeline, growth: Growth) -> Vec<Growing> {
    // Merging by line adds up both figures of a share, so its count can carry the rate.
    let share =
        |((stack, library), bytes, rate)| Share { stack, library, bytes, count: rate as u64 };
    let lines = by_line(timeline, Role::Live, growth.origins.into_iter().map(share), usize::MAX);
    let line = |site: Culprit| Growing { bytes_per_second: site.count, site };
    let mut lines: Vec<_> = lines.into_iter().map(line).collect();
    lines.sort_by_key(|line| std::cmp::Reverse(line.bytes_per_second));
    lines.truncate(LISTED_LINES);
    lines
}

fn time_left_ns(history: &History, ledger: &Ledger, studied: &Studied, rate: f64) -> Option<u64> {
    let capacity = (ledger.reserved() + ledger.free?).min(history.cap_bytes().unwrap_or(u64::MAX));
    let recent = studied.steps.iter().rev().take(STEPS_TO_JUDGE).map(|step| step.bytes);
    let peak = recent.fold(ledger.live + ledger.rounding, u64::max);
    Some((capacity.saturating_sub(peak) as f64 / rate * SECOND as f64) as u64)
}
