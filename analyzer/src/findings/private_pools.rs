//! CUDA graphs and `MemPool`s keep their cache to themselves.

use super::case::Case;
use super::culprits::{Share, first_location, rank};
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::units::{bytes, counted, ratio};
use crate::whatif::Change;
use std::collections::BTreeSet;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    let moment = case.crisis.as_ref().map_or(&case.at_last_request, |crisis| &crisis.moment);
    let asking = case.crisis.as_ref().map_or(0, |crisis| crisis.request.pool);
    let segments = || {
        moment
            .segments
            .iter()
            .filter(|view| view.kind.private && view.segment.pool != asking && view.pinned > 0)
    };
    let idle: u64 = segments().map(|view| view.pinned).sum();
    let pools = segments().map(|view| view.segment.pool).collect::<BTreeSet<_>>().len() as u64;
    let hoards =
        pools > 1 && case.is_material(idle) && ratio(idle, moment.counters.reserved) >= 0.25;
    let severity = case.blame(idle).or(hoards.then_some(Severity::Low))?;

    let title =
        format!("{} was idle, but locked in {}", bytes(idle), counted(pools, "private pool"));
    let mut finding = Finding::new(Kind::PrivatePools, severity, idle, title);
    let shares = segments().map(|view| Share::one(view.segment.stack, view.pinned));
    finding.culprits = rank(case.timeline, "idle in segments created", shares);
    finding.since_ns = segments().map(|view| view.segment.time_ns).min();
    finding.root = format!(
        "A CUDA graph or MemPool keeps its peak for as long as it lives. The pools have grown{}, most of all at {}.",
        case.since(finding.since_ns),
        first_location(&finding.culprits),
    );
    finding.effect = format!(
        "{} Neither other code nor empty_cache() can take that memory.",
        case.consequence()
    );
    if pools > 1 {
        let share = "Capture all graphs into one pool (pool=torch.cuda.graph_pool_handle()).";
        finding.fixes.push(Fix::change(share, Change::SharedPool));
        finding.fixes.push(Fix::advice("Share one pool and capture the largest graph first, so that the others fit inside its segments."));
    }
    finding.fixes.push(Fix::advice(
        "Delete graphs and pools that are no longer needed, with their outputs.",
    ));
    Some(finding)
}
