//! Enough memory was idle, but in pieces that were each too small.

use super::culprits::{Culprit, Role, Share, rank};
use super::fixes::{Action, Fix};
use super::shortfall::{Aftermath, Shortfall};
use super::{Evidence, Finding, stream_pools};
use crate::program::Category;
use crate::timeline::{BlockView, History, Mark, SegmentView, State};
use ingcap::Op;

/// Healthy jobs keep a few percent of their cache pinned, so a smaller share explains nothing.
const ORDINARY_SHARE: f64 = 0.05;
/// It began when pinned memory first stayed above one part in this many of its final size.
const ONSET: u64 = 10;

#[derive(Debug, Clone)]
pub(crate) enum Fragmentation {
    /// In segments that were made before the capture began.
    Unseen,
    Seen {
        source: Source,
        idle: u64,
        widest_hole: u64,
        largest_usable: u64,
        /// A block was large enough, and the allocator's settings kept it from being used.
        withheld: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Rounding(u64),
    /// Live tensors pin the segments.
    Pins,
    /// Segments made for earlier requests do not fit later ones.
    Shapes,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let shortfall = evidence.shortfall.as_ref().filter(|shortfall| shortfall.is_tensor())?;
    if stream_pools::detect(evidence).is_some() {
        return None;
    }
    let both = [in_older_segments(evidence, shortfall), in_known_segments(evidence, shortfall)];
    both.into_iter().flatten().max_by_key(|finding| finding.bytes)
}

/// PyTorch gives back all that it can before an OOM, so what its totals show as idle was pinned.
fn in_older_segments(evidence: &Evidence, shortfall: &Shortfall) -> Option<Finding> {
    let ledger = &shortfall.ledger;
    if shortfall.aftermath == Aftermath::Retried || ledger.unknown == 0 {
        return None;
    }
    let severity = evidence.severity_of(ledger.unknown)?;
    let mut finding =
        Finding::new(evidence, Fragmentation::Unseen, severity, ledger.unknown + ledger.pinned);
    finding.fixes = vec![Fix::settings(), Fix::advice(Action::RecordLayout)];
    Some(finding)
}

fn in_known_segments(evidence: &Evidence, shortfall: &Shortfall) -> Option<Finding> {
    let Shortfall { request, moment, .. } = shortfall;
    let segments = || fragmented(shortfall);
    let idle: u64 = segments().map(|view| stranded(shortfall, view)).sum();
    let largest_usable = moment.largest_usable(request);
    let withheld = largest_usable >= request.size;
    // Moving idle pages is how an expandable segment avoids fragmentation.
    let remapped = request.op == Op::SegmentMap;
    if shortfall.aftermath == Aftermath::Retried && (remapped || withheld) {
        return None;
    }
    // Rounding is the other way in which the allocator wastes memory, and settings can swell it.
    let rounding =
        Some(shortfall.ledger.rounding).filter(|&lost| evidence.is_material(lost)).unwrap_or(0);
    let severity = evidence.severity_of(idle + rounding)?;
    if shortfall.aftermath == Aftermath::Fatal
        && ((idle + rounding) as f64) < shortfall.step_bytes() as f64 * ORDINARY_SHARE
    {
        return None;
    }
    let widest_hole = moment.largest_hole(|view| view.segment.pool == request.pool);
    let mostly_pinned = segments().map(|view| view.pinned).sum::<u64>() * 2 >= idle;
    // Activations go with their step, so where they are the pins, the fault lies with the shapes.
    let is_activation =
        |pin: &BlockView| evidence.program.category(&pin.tensor) == Category::Activations;
    let passing: u64 = pins(segments()).filter(|(pin, _)| is_activation(pin)).map(|it| it.1).sum();
    let source = match (rounding > idle, mostly_pinned && passing * 2 < idle) {
        (true, _) => Source::Rounding(rounding),
        (false, true) => Source::Pins,
        (false, false) => Source::Shapes,
    };

    let cause = Fragmentation::Seen { source, idle, widest_hole, largest_usable, withheld };
    let mut finding = Finding::new(evidence, cause, severity, idle + rounding);
    finding.since_ns =
        onset_ns(evidence.history, &Mark { at: moment.at, counters: moment.counters, direct: 0 });
    finding.fixes.push(Fix::settings());
    let (pins, creators) =
        (pinning(evidence, segments()), creators(evidence, shortfall, segments()));
    match source {
        Source::Rounding(_) => {
            let padded =
                moment.live().map(|b| Share::one(b.tensor.stack, b.size - b.tensor.requested));
            finding.culprits = rank(evidence.timeline, Role::Rounding, padded);
        }
        Source::Pins => {
            (finding.culprits, finding.related) = (pins, creators);
            finding.fixes.push(Fix::advice(Action::AllocateFirst).at(finding.line()));
        }
        Source::Shapes => {
            (finding.culprits, finding.related) = (creators, pins);
            finding.fixes.push(Fix::advice(Action::PadInputs));
        }
    }
    Some(finding)
}

/// The segments of the request's pool, but for those that are held by their private pool alone or
/// only by pending frees, which are causes of their own.
fn fragmented(shortfall: &Shortfall) -> impl Iterator<Item = &SegmentView> {
    shortfall.moment.segments.iter().filter(|view| {
        let has = |state| view.used().any(|block| block.state == state);
        view.segment.pool == shortfall.request.pool
            && (has(State::Live) || !(view.kind.private || has(State::Pending)))
    })
}

impl Evidence<'_> {
    /// The pins behind a finding of fragmentation, each with the bytes that it strands.
    pub fn pins(&self) -> impl Iterator<Item = (&BlockView, u64)> {
        pins(self.shortfall.iter().flat_map(fragmented))
    }
}

/// A segment's idle bytes that did not help. Before a retry, even releasable ones did not.
pub(super) fn stranded(shortfall: &Shortfall, view: &SegmentView) -> u64 {
    match shortfall.aftermath {
        Aftermath::Retried => view.holes().map(|hole| hole.size).sum(),
        Aftermath::Fatal | Aftermath::Caught => view.pinned,
    }
}

/// The tensors that pin segments, each with an equal share of its segment's idle bytes.
pub(crate) fn pins<'a>(
    segments: impl Iterator<Item = &'a SegmentView>,
) -> impl Iterator<Item = (&'a BlockView, u64)> {
    segments.filter(|view| view.pinned > 0).flat_map(|view| {
        let each = view.pinned / view.pins().count().max(1) as u64;
        view.pins().map(move |block| (block, each))
    })
}

pub(super) fn pinning<'a>(
    evidence: &Evidence,
    segments: impl Iterator<Item = &'a SegmentView>,
) -> Vec<Culprit> {
    let shares = pins(segments).map(|(block, stranded)| Share::one(block.tensor.stack, stranded));
    rank(evidence.timeline, Role::Stranded, shares)
}

pub(super) fn creators<'a>(
    evidence: &Evidence,
    shortfall: &Shortfall,
    segments: impl Iterator<Item = &'a SegmentView>,
) -> Vec<Culprit> {
    let shares = segments.map(|view| Share::one(view.segment.stack, stranded(shortfall, view)));
    rank(evidence.timeline, Role::IdleInSegments, shares.filter(|share| share.bytes > 0))
}

/// When the memory that is pinned at `mark` began to rise, if there is enough to be worth noting.
pub(crate) fn onset_ns(history: &History, mark: &Mark) -> Option<u64> {
    if mark.counters.fragmentation() < ORDINARY_SHARE {
        return None;
    }
    let low = mark.counters.pinned / ONSET;
    let before = history.series.iter().rev().skip_while(|sample| sample.start > mark.at);
    let mut later_start = mark.at.time_ns;
    for sample in before {
        if sample.min_pinned <= low {
            return Some(if sample.last.pinned > low { sample.start.time_ns } else { later_start });
        }
        later_start = sample.start.time_ns;
    }
    None
}
