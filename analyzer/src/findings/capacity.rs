//! The job needs more memory than there is, or nearly so.

use super::culprits::{Culprit, Role, Share, rank};
use super::fixes::{Action, Fix};
use super::shortfall::{Aftermath, Shortfall};
use super::situation::Situation;
use super::{Evidence, Finding, Severity};
use crate::program::{Category, Split};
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
    Full(Box<Full>),
    /// No request was seen to fail, but the job ended with an error on a full GPU.
    EndedFull {
        free: u64,
    },
    Tight {
        in_use: u64,
        room: u64,
        peaks_rise: bool,
    },
    /// The job tried batch sizes until one fitted.
    Search {
        ooms: u64,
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

#[derive(Debug, Clone)]
pub(crate) struct Full {
    pub room: Option<u64>,
    pub split: Split,
    pub situation: Situation,
    /// Parameters, gradients and optimizer state, with what was seen to be on its way.
    pub state: u64,
    /// The category that the first culprit holds most of, and how much.
    pub held: Option<(Category, u64)>,
    /// The request's size, where it is more than all that was in use.
    pub dominant_request: Option<u64>,
    pub idle: u64,
    pub layout_unknown: u64,
}

impl Full {
    /// Whether no batch size can fit.
    pub fn state_exceeds_room(&self) -> bool {
        self.room.is_some_and(|room| self.state > room)
    }
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    match evidence.shortfall.as_ref().map(|shortfall| (shortfall, shortfall.aftermath)) {
        Some((shortfall, Aftermath::Fatal)) => Some(shortage(evidence, shortfall, Severity::High)),
        Some((shortfall, Aftermath::Caught)) => {
            Some(shortage(evidence, shortfall, Severity::Medium))
        }
        _ => ended_full(evidence).or_else(|| near_miss(evidence)),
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
        finding.fixes.push(Fix::advice(Action::RecordTensors));
        return finding;
    }
    let in_use = ledger.live + ledger.rounding + direct;
    let mut culprits = holders(evidence, &shortfall.moment);
    let full = Full {
        room,
        split: shortfall.split,
        situation: shortfall.situation,
        state: shortfall.need.map_or(shortfall.split.sum(Category::is_state), |need| need.state),
        held: culprits.first().and_then(|first| main_category(evidence, &shortfall.moment, first)),
        dominant_request: (size > in_use).then_some(size),
        idle: ledger.pinned + ledger.releasable,
        layout_unknown: ledger.unknown,
    };
    if size > in_use {
        culprits.insert(0, request);
    }
    let mut finding = Finding::new(evidence, Capacity::Full(full.into()), severity, in_use);
    finding.culprits = culprits;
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

fn main_category(evidence: &Evidence, moment: &Moment, of: &Culprit) -> Option<(Category, u64)> {
    let mut split = Split::default();
    for block in moment.live().filter(|block| of.stacks.contains(&block.tensor.stack)) {
        split.add(evidence.program.category(&block.tensor), block.tensor.requested);
    }
    split.iter().max_by_key(|&(_, bytes)| bytes)
}

fn ended_full(evidence: &Evidence) -> Option<Finding> {
    let ending = evidence.crash()?;
    let (cause, ledger) = (Capacity::EndedFull { free: ending.scarce()? }, &ending.ledger);
    let in_use = ledger.live + ledger.rounding + own_direct(evidence, ledger.direct);
    let mut finding = Finding::suspect(evidence, cause, in_use);
    finding.culprits = holders(evidence, &evidence.at_last_request);
    finding.fixes.push(Fix::advice(Action::LeaveRoom));
    Some(finding)
}

fn near_miss(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    if evidence.searched {
        let cause = Capacity::Search { ooms: history.ooms.count };
        let mut finding = Finding::new(evidence, cause, Severity::Low, 0);
        let requests = history.ooms.kept.iter().map(|oom| oom.request());
        finding.culprits = rank(evidence.timeline, Role::AskedFor, requests);
        return Some(finding);
    }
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
            Capacity::Probes { in_use, ooms: history.ooms.count, last_size: last.request().size }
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
