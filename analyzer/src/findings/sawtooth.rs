//! Tensors caught in reference cycles pile up until Python's collector runs.

use super::culprits::{Role, Share, rank};
use super::evidence::WORTH_KNOWING;
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::{Batches, Site, sites};
use crate::units::ratio;
use ingcap::{Source, StackId};
use rustc_hash::FxHashMap;

/// Piles under this share of the peak are within what one step allocates anyway.
const NEGLIGIBLE: f64 = 0.1;
/// Without the collector's word, it takes this many teeth to make a saw,
const TEETH: u64 = 3;
/// and this many innermost frames of the user's own, since frameworks free in batches too.
const OWN_FRAMES: usize = 3;

#[derive(Debug, Clone)]
pub(crate) struct Sawtooth {
    /// The collector was seen to free them. A snapshot shows only the shape, which a cleared list has too.
    pub proven: bool,
    pub rounds: u64,
    pub peak: u64,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    let peak = history.peak_allocated.counters.allocated;
    let collected = |site: &Site| Some(site.collected).filter(makes_piles);
    let same_shape = |stack, site: &Site| {
        let frames = evidence.timeline.frames(stack);
        let own = !frames.is_empty()
            && frames.iter().take(OWN_FRAMES).all(|frame| !sites::is_library(frame.file));
        Some(site.dropped).filter(|b| {
            own && b.count >= TEETH && b.blocks * 2 > site.calls && b.bytes / b.count > peak / 2
        })
    };
    let proven = evidence.timeline.source() != Source::Snapshot;
    let piles: FxHashMap<StackId, Batches> = (history.sites.iter())
        .filter_map(|(&stack, site)| {
            Some((stack, if proven { collected(site) } else { same_shape(stack, site) }?))
        })
        .collect();
    let height = piles.values().map(|b| b.max_bytes).fold(0, u64::saturating_add).min(peak);
    let waiting: u64 = (evidence.at_last_request.live())
        .filter(|block| piles.contains_key(&block.tensor.stack))
        .map(|block| block.size)
        .sum();
    let severity = match evidence.severity_of(waiting).filter(|_| evidence.fatal().is_some()) {
        Some(severity) if proven => severity,
        _ if ratio(height, peak) < NEGLIGIBLE => return None,
        _ if proven && ratio(height, peak) >= WORTH_KNOWING => Severity::Medium,
        _ => Severity::Low,
    };

    let rounds = piles.values().map(|batches| batches.count).max().unwrap_or(0);
    let mut finding =
        Finding::new(evidence, Sawtooth { proven, rounds, peak }, severity, height.max(waiting));
    let shares = piles
        .iter()
        .map(|(stack, b)| Share { count: b.blocks / b.count, ..Share::one(*stack, b.max_bytes) });
    finding.culprits = rank(evidence.timeline, Role::FreedAtOnce, shares);
    finding.since_ns = piles.keys().map(|stack| history.sites[stack].first_ns).min();
    finding.fixes =
        vec![Fix::advice(Action::BreakCycle).at(finding.line()), Fix::advice(Action::Collect)];
    Some(finding)
}

/// Whether the collector frees a line's tensors in the end, which makes them no leak.
pub(super) fn is_collected(evidence: &Evidence, stack: StackId) -> bool {
    evidence.history.sites.get(&stack).is_some_and(|site| makes_piles(&site.collected))
}

/// One collection may just be the interpreter shutting down, and one tensor each time is no pile.
fn makes_piles(collected: &Batches) -> bool {
    collected.count > 1 && collected.blocks >= 2 * collected.count
}
