//! The idle cache belonged to streams other than the one that asked.

use super::case::Case;
use super::culprits::first_location;
use super::fixes::Fix;
use super::fragmentation::{creators, pinning, stranded};
use super::{Finding, Kind};
use crate::timeline::SegmentView;
use crate::units::{bytes, counted};
use crate::whatif::Change;
use std::collections::BTreeSet;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    let crisis = case.crisis.as_ref().filter(|crisis| crisis.is_tensor())?;
    let request = crisis.request;
    let (own, foreign): (Vec<&SegmentView>, Vec<_>) = (crisis.moment.segments.iter())
        .filter(|view| view.segment.pool == request.pool && stranded(crisis, view) > 0)
        .partition(|view| view.segment.stream == request.stream);
    let total =
        |views: &[&SegmentView]| views.iter().map(|view| stranded(crisis, view)).sum::<u64>();
    let idle = Some(total(&foreign)).filter(|&idle| idle > total(&own))?;
    let streams = foreign.iter().map(|view| view.segment.stream).collect::<BTreeSet<_>>().len();
    let streams = counted(streams as u64, "other stream");

    let title = format!("{} was idle, but cached for {streams}", bytes(idle));
    let mut finding = Finding::new(Kind::StreamPools, case.blame(idle)?, idle, title);
    finding.culprits = pinning(case, foreign.iter().copied());
    finding.related = creators(case, crisis, foreign.iter().copied());
    finding.since_ns = foreign.iter().map(|view| view.segment.time_ns).min();
    let kept = if finding.culprits.is_empty() {
        std::mem::swap(&mut finding.culprits, &mut finding.related);
        format!("Most of it was reserved by {}.", first_location(&finding.culprits))
    } else {
        format!(
            "Tensors from {} keep it from going back to the driver.",
            first_location(&finding.culprits)
        )
    };
    finding.root = format!(
        "A cached block serves only the stream that it was made on, and {streams} built up a cache{}. {kept}",
        case.since(finding.since_ns)
    );
    finding.effect =
        format!("{} The asking stream had {} idle.", case.consequence(), bytes(total(&own)));
    finding.fixes = vec![
        Fix::settings(),
        Fix::change("Reuse one stream instead of making new ones.", Change::OneStream),
    ];
    Some(finding)
}
