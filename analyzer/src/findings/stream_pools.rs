//! The idle cache belonged to streams other than the one that asked.

use super::fixes::{Action, Fix};
use super::fragmentation::{creators, pinning, stranded};
use super::{Evidence, Finding};
use crate::timeline::SegmentView;
use crate::whatif::Change;
use std::collections::BTreeSet;

#[derive(Debug, Clone)]
pub(crate) struct StreamPools {
    pub other_streams: u64,
    /// In the stream that asked.
    pub own_idle: u64,
    /// Whether live tensors keep the other streams' cache from being released.
    pub pinned: bool,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let shortfall = evidence.shortfall.as_ref().filter(|shortfall| shortfall.is_tensor())?;
    let request = &shortfall.request;
    let (own, foreign): (Vec<&SegmentView>, Vec<_>) = (shortfall.moment.segments.iter())
        .filter(|view| view.segment.pool == request.pool && stranded(shortfall, view) > 0)
        .partition(|view| view.segment.stream == request.stream);
    let total =
        |views: &[&SegmentView]| views.iter().map(|view| stranded(shortfall, view)).sum::<u64>();
    let idle = Some(total(&foreign)).filter(|&idle| idle > total(&own))?;
    let severity = evidence.severity_of(idle)?;
    let streams: BTreeSet<_> = foreign.iter().map(|view| view.segment.stream).collect();
    let pins = pinning(evidence, foreign.iter().copied());
    let creators = creators(evidence, shortfall, foreign.iter().copied());

    let pinned = !pins.is_empty();
    let cause = StreamPools { other_streams: streams.len() as u64, own_idle: total(&own), pinned };
    let mut finding = Finding::new(evidence, cause, severity, idle);
    (finding.culprits, finding.related) = if pinned { (pins, creators) } else { (creators, pins) };
    finding.since_ns = foreign.iter().map(|view| view.segment.time_ns).min();
    finding.fixes = vec![Fix::settings(), Fix::change(Action::OneStream, Change::OneStream)];
    Some(finding)
}
