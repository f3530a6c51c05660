//! The job needs more memory than there is, or nearly so.

use super::case::{Case, Crisis, Outcome};
use super::culprits::{Culprit, Share, first_location, rank};
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::timeline::Moment;
use crate::units::{bytes, counted, percent, ratio};

const SMALLER: &str = "Use a smaller batch with gradient accumulation, activation checkpointing or lower precision, or spread the model over more GPUs.";

/// Speaks only where none of `others` explains the trouble.
pub(super) fn detect(case: &Case, others: &[Finding]) -> Option<Finding> {
    let explained = |severity| {
        others.iter().any(|f| {
            f.severity >= severity && !matches!(f.kind, Kind::Churn | Kind::HostContention)
        })
    };
    match &case.crisis {
        Some(crisis) if crisis.outcome == Outcome::Fatal => {
            (!explained(Severity::High)).then(|| shortage(case, crisis, Severity::High))
        }
        _ if explained(Severity::Medium) => None,
        Some(crisis) if crisis.outcome == Outcome::Caught => {
            Some(shortage(case, crisis, Severity::Medium))
        }
        _ => near_miss(case, explained(Severity::Low)),
    }
}

fn shortage(case: &Case, crisis: &Crisis, severity: Severity) -> Finding {
    let (size, ledger) = (crisis.request.size, &crisis.ledger);
    let request = Culprit::new(case.timeline, "asked for", Share::from(crisis.request));
    let room = ledger.free.map(|free| free + ledger.reserved() + own_direct(case, ledger.direct));
    if let Some(all) = ledger.total.or(room).filter(|&all| size > all) {
        let whole = if ledger.total.is_some() {
            "the whole GPU"
        } else {
            "all the memory that PyTorch could get"
        };
        let title = format!("One request was larger than {whole} ({})", bytes(all));
        let mut finding = Finding::new(Kind::Capacity, severity, size, title);
        finding.culprits = vec![request];
        let line = first_location(&finding.culprits);
        finding.root = format!("{line} asked for {} in one piece.", bytes(size));
        finding.effect = case.consequence();
        let advice = format!(
            "Check the shapes at {line}: a size like this often comes from unintended broadcasting or a wrong length. If it is right, work in chunks."
        );
        finding.fixes.push(Fix::advice(advice));
        return finding;
    }
    if !case.allocator.has_tensors && case.allocator.own_calls > 0 {
        let title = format!(
            "PyTorch had reserved {}, and the GPU had no more to give",
            bytes(ledger.reserved())
        );
        let mut finding = Finding::new(Kind::Capacity, severity, ledger.reserved(), title);
        finding.culprits = vec![request];
        finding.root = "Tensors were not recorded, so the capture cannot tell how much of that was in use: it may also be fragmentation or a leak.".into();
        finding.effect = case.consequence();
        finding.fixes.push(Fix::advice(match case.process.uses_driver_pool() {
            true => "Record once with PyTorch's native allocator, to see what holds the memory.",
            false => {
                "Record at the tensor level, or take a PyTorch snapshot, to see inside the cache."
            }
        }));
        return finding;
    }
    let in_use = ledger.live + ledger.rounding + own_direct(case, ledger.direct);
    let of_room = room.map_or(String::new(), |room| format!(" of the {} available", bytes(room)));
    let title = format!("The job does not fit: {}{of_room} was in use", bytes(in_use));
    let mut finding = Finding::new(Kind::Capacity, severity, in_use, title);
    finding.culprits = holders(case, &crisis.moment);
    finding.root =
        format!("The memory was in use, most of all by {}.", first_location(&finding.culprits));
    if size > in_use {
        let line = request.location();
        finding.root = format!(
            "{line} asked for {} in one piece, more than all that was in use.",
            bytes(size)
        );
        finding.culprits.insert(0, request);
    }
    let idle = ledger.pinned + ledger.releasable;
    finding.effect = match ledger.unknown {
        0 => format!("{} PyTorch's cache held {} idle.", case.consequence(), bytes(idle)),
        unknown => format!(
            "{} The layout of {} of cache is unknown, so fragmentation is not ruled out.",
            case.consequence(),
            bytes(unknown)
        ),
    };
    finding.fixes = vec![Fix::advice(SMALLER), Fix::settings()];
    finding
}

/// In a program without PyTorch, the CUDA allocations are the job's own memory.
fn own_direct(case: &Case, direct: u64) -> u64 {
    if case.allocator.has_tensors { 0 } else { direct }
}

fn holders(case: &Case, moment: &Moment) -> Vec<Culprit> {
    match case.allocator.has_tensors {
        true => rank(case.timeline, "live", moment.live()),
        false => rank(case.timeline, "live", &moment.direct),
    }
}

fn near_miss(case: &Case, explained: bool) -> Option<Finding> {
    let allocator = case.allocator;
    let peak = allocator.fatal_or_peak();
    let ledger = allocator.ledger(peak);
    let in_use = peak.counters.active() + own_direct(case, peak.direct);
    let room = ledger.free.map(|free| free + ledger.reserved() + own_direct(case, peak.direct));
    let room = room.into_iter().chain(allocator.cap_bytes()).min();
    let tight = room.filter(|&room| ratio(in_use, room) >= 0.9);
    let shrinking = tight.is_some() && peaks_rise(case);

    let (severity, title) = if let Some(room) = tight {
        let trend = if shrinking { ", and peaks are still rising" } else { "" };
        let title = format!(
            "The peak left only {} of {} unused{trend}",
            bytes(room.saturating_sub(in_use)),
            bytes(room)
        );
        (if shrinking { Severity::Medium } else { Severity::Low }, title)
    } else if allocator.ooms.count > 0 {
        (
            Severity::Low,
            format!(
                "A library caught {} and went on with less",
                counted(allocator.ooms.count, "OOM")
            ),
        )
    } else if allocator.retries.count > 0 && !explained {
        (
            Severity::Low,
            format!(
                "The allocator had to release cache {}",
                counted(allocator.retries.count, "time")
            ),
        )
    } else {
        return None;
    };
    let mut finding = Finding::new(Kind::Capacity, severity, 0, title);
    finding.culprits = holders(case, &case.at_fatal_or_peak);
    finding.root = format!(
        "At the peak {} was in use, most of all by {}.",
        bytes(in_use),
        first_location(&finding.culprits)
    );
    finding.effect = match (tight, allocator.ooms.kept.last()) {
        (Some(room), _) => format!(
            "That is {} of what was available: a slightly larger input may fail.",
            percent(in_use, room)
        ),
        (None, Some(oom)) => format!(
            "The last request that failed was for {}. cuDNN tries workspaces like that.",
            bytes(oom.event.size)
        ),
        (None, None) => case.consequence(),
    };
    finding.fixes.extend(tight.map(|_| Fix::advice(SMALLER)));
    Some(finding)
}

/// Whether each quarter of the run peaked at least 1% above the one before.
fn peaks_rise(case: &Case) -> bool {
    let mut peaks = [0; 4];
    for sample in &case.allocator.series {
        let quarter = ((case.progress(sample.end_ns) * 4.0) as usize).min(3);
        peaks[quarter] = sample.peak.active().max(peaks[quarter]);
    }
    // A job that only loads and stops also rises throughout, but it never comes down in between.
    let cycles = case.allocator.sites.values().map(|site| site.calls).sum::<u64>()
        > 2 * case.at_fatal_or_peak.live().count() as u64;
    cycles && peaks.windows(2).all(|pair| pair[1] > pair[0] + pair[0] / 100)
}
