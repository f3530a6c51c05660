//! The words of `watch`.

use crate::units::{SECOND, bytes, counted, duration};
use crate::watch::view::{Growing, Status, View, Watched};

/// The recorder writes twice a second while anything happens.
const SILENT_FROM_NS: u64 = 5 * SECOND;

/// What is to be said of the recordings as a whole, if anything.
pub(crate) fn remark(view: &View) -> Option<String> {
    let state = match view.silence_ns {
        None => Some("Waiting for a capture.".into()),
        _ if view.finished && view.allocators.is_empty() => {
            Some("The recording has ended, and shows no use of GPU memory.".into())
        }
        _ if view.finished => {
            Some("The recording has ended; `explain` gives the full report.".into())
        }
        _ if view.allocators.is_empty() => Some("Waiting for a process to use GPU memory.".into()),
        Some(ns @ SILENT_FROM_NS..) => {
            Some(format!("Nothing has been written for {}.", roughly(ns)))
        }
        Some(_) => None,
    };
    let lost = view.incomplete.then(|| "Events were lost, so totals may be off.".to_owned());
    state.into_iter().chain(lost).reduce(|state, lost| format!("{state} {lost}"))
}

pub(crate) fn outlook(watched: &Watched) -> String {
    let state = match (watched.status, watched.time_left_ns, watched.growing.as_deref()) {
        (Status::Oom, ..) => return "ran out of memory".into(),
        (Status::Failed, ..) => "ended with an error".into(),
        (Status::Exited, ..) => "exited".into(),
        (Status::Unrecorded, ..) => "no longer recorded".into(),
        (_, Some(left), _) => format!("full in about {}", roughly(left)),
        (_, _, Some([])) => "steady".into(),
        (_, _, Some(_)) => "growing".into(),
        (_, _, None) => "running".to_owned(),
    };
    if watched.ooms == 0 { state } else { format!("{state}, {}", counted(watched.ooms, "OOM")) }
}

pub(crate) fn moment(watched: &Watched) -> &'static str {
    match watched.status {
        Status::Running => "now",
        Status::Oom => "at the OOM",
        _ => "at its recent peak",
    }
}

pub(crate) fn last_oom(watched: &Watched) -> Option<String> {
    let oom = watched.last_oom.as_ref()?;
    let (size, time) = (bytes(oom.site.bytes), duration(oom.time_ns));
    Some(format!("A request for {size} failed at {}, {time} in.", oom.site.location()))
}

/// Stands where the growing lines would.
pub(crate) fn no_growth(watched: &Watched) -> &'static str {
    match (watched.status, &watched.growing) {
        (Status::Running, None) => "It is too early to tell.",
        (Status::Running, _) => "No line's memory is growing.",
        _ => "The job is no longer followed. `explain` names any leak.",
    }
}

pub(crate) fn rate(line: &Growing) -> String {
    format!("+{}/s", bytes(line.bytes_per_second))
}

/// All of one allocator in a line, for a log or a pipe.
pub(crate) fn line(watched: &Watched) -> String {
    let live = watched.allocated_bytes.map_or("unknown".into(), bytes);
    let mut parts =
        vec![format!("live {live}"), format!("reserved {}", bytes(watched.reserved_bytes))];
    parts.extend(watched.total_bytes.map(|total| format!("GPU {}", bytes(total))));
    parts.extend(watched.step_peaks_bytes.last().map(|&peak| format!("step peak {}", bytes(peak))));
    let at = if watched.status == Status::Running {
        String::new()
    } else {
        format!(" {}", moment(watched))
    };
    let (time, label) = (duration(watched.time_ns), &watched.who.label);
    let mut text = format!("{time}  {label}{at}: {}; {}", parts.join(", "), outlook(watched));
    if let Some(fastest) = watched.growing.iter().flatten().next() {
        text += &format!("; {} at {}", rate(fastest), fastest.site.location());
    }
    if let Some(oom) = watched.last_oom.as_ref().filter(|_| watched.status == Status::Oom) {
        text += &format!(" at {}", oom.site.location());
    }
    text
}

/// An extrapolation is good for one or two digits.
fn roughly(ns: u64) -> String {
    match ns / SECOND {
        seconds @ ..120 => format!("{} s", seconds.max(1)),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => counted(seconds / 86_400, "day"),
    }
}
