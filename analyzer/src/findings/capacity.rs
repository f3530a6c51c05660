//! The job needs more memory than there is, or nearly so.

use super::culprits::{Culprit, Role, Share, rank};
use super::evidence::{Aftermath, Shortfall};
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::Moment;
use crate::units::ratio;

/// From this share of the room, the ordinary variation between inputs can exceed the rest.
const TIGHT: f64 = 0.9;
/// Peaks rise if each of this many stretches of the run tops the one before
const STRETCHES: usize = 4;
/// by more than one part in this many, which rounding alone does not.
const RISE: u64 = 100;

#[derive(Debug, Clone)]
pub(crate) enum Capacity {
    /// One request exceeds `limit`, which is the whole GPU or else all that PyTorch could get.
    Oversized {
        limit: u64,
        whole_gpu: bool,
    },
    /// Only PyTorch's segments were recorded.
    TensorsUnseen,
    Full {
        room: Option<u64>,
        /// The request's size, where it is more than all that was in use.
        dominant_request: Option<u64>,
        idle: u64,
        layout_unknown: u64,
    },
    Tight {
        in_use: u64,
        room: u64,
        peaks_rise: bool,
    },
    /// A library asked for workspaces that it could do without.
    Probes {
        in_use: u64,
        ooms: u64,
        last_size: u64,
    },
    Retries {
        in_use: u64,
        times: u64,
    },
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    match evidence.shortfall.as_ref().map(|shortfall| (shortfall, shortfall.aftermath)) {
        Some((shortfall, Aftermath::Fatal)) => Some(shortage(evidence, shortfall, Severity::High)),
        Some((shortfall, Aftermath::Caught)) => {
            Some(shortage(evidence, shortfall, Severity::Medium))
        }
        _ => near_miss(evidence),
    }
}

fn shortage(evidence: &Evidence, shortfall: &Shortfall, severity: Severity) -> Finding {
    let (size, ledger) = (shortfall.request.size, &shortfall.ledger);
    let request = Culprit::new(evidence.timeline, Role::AskedFor, Share::from(shortfall.request));
    let direct = own_direct(evidence, ledger.direct);
    let room = ledger.free.map(|free| free + ledger.reserved() + direct);
    if let Some(limit) = ledger.total.or(room).filter(|&limit| size > limit) {
        let cause = Capacity::Oversized { limit, whole_gpu: ledger.total.is_some() };
        let mut finding = Finding::new(evidence, cause, severity, size);
        finding.culprits = vec![request];
        finding.fixes.push(Fix::advice(Action::CheckShapes).at(finding.line()));
        return finding;
    }
    if !evidence.history.has_tensors && evidence.history.own_calls > 0 {
        let mut finding =
            Finding::new(evidence, Capacity::TensorsUnseen, severity, ledger.reserved());
        finding.culprits = vec![request];
        finding.fixes.push(Fix::advice(match evidence.process.uses_driver_pool() {
            true => Action::RecordNativeAllocator,
            false => Action::RecordTensors,
        }));
        return finding;
    }
    let in_use = ledger.live + ledger.rounding + direct;
    let cause = Capacity::Full {
        room,
        dominant_request: (size > in_use).then_some(size),
        idle: ledger.pinned + ledger.releasable,
        layout_unknown: ledger.unknown,
    };
    let mut finding = Finding::new(evidence, cause, severity, in_use);
    finding.culprits = holders(evidence, &shortfall.moment);
    if size > in_use {
        finding.culprits.insert(0, request);
    }
    finding.fixes = vec![Fix::advice(Action::UseLess), Fix::settings()];
    finding
}

/// In a program without PyTorch, the CUDA allocations are the job's own memory.
fn own_direct(evidence: &Evidence, direct: u64) -> u64 {
    if evidence.history.has_tensors { 0 } else { direct }
}

fn holders(evidence: &Evidence, moment: &Moment) -> Vec<Culprit> {
    match evidence.history.has_tensors {
        true => rank(evidence.timeline, Role::Live, moment.live()),
        false => rank(evidence.timeline, Role::Live, &moment.direct),
    }
}

fn near_miss(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    let peak = history.fatal_or_peak();
    let (ledger, direct) = (history.ledger(peak), own_direct(evidence, peak.direct));
    let in_use = peak.counters.active() + direct;
    let room = ledger.free.map(|free| free + ledger.reserved() + direct);
    let room = room.into_iter().chain(history.cap_bytes()).min();
    let tight = room.filter(|&room| ratio(in_use, room) >= TIGHT);
    let peaks_rise = tight.is_some() && peaks_rise(evidence);

    let cause = match (tight, history.ooms.kept.last(), history.retries.count) {
        (Some(room), ..) => Capacity::Tight { in_use, room, peaks_rise },
        (_, Some(last), _) => {
            Capacity::Probes { in_use, ooms: history.ooms.count, last_size: last.event.size }
        }
        (.., 0) => return None,
        (.., times) => Capacity::Retries { in_use, times },
    };
    let severity = if peaks_rise { Severity::Medium } else { Severity::Low };
    let mut finding = Finding::new(evidence, cause, severity, 0);
    finding.culprits = holders(evidence, &evidence.at_fatal_or_peak);
    finding.fixes.extend(tight.map(|_| Fix::advice(Action::UseLess)));
    Some(finding)
}

fn peaks_rise(evidence: &Evidence) -> bool {
    let mut peaks = [0; STRETCHES];
    for sample in &evidence.history.series {
        let along = evidence.progress(sample.end_ns) * STRETCHES as f64;
        let peak = &mut peaks[(along as usize).min(STRETCHES - 1)];
        *peak = sample.peak.active().max(*peak);
    }
    // A job that only loads and stops also rises throughout, but it never comes down in between.
    let cycles = evidence.history.sites.values().map(|site| site.calls).sum::<u64>()
        > 2 * evidence.at_fatal_or_peak.live().count() as u64;
    cycles && peaks.windows(2).all(|pair| pair[1] > pair[0] + pair[0] / RISE)
}
