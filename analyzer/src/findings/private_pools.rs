//! CUDA graphs and `MemPool`s keep their cache to themselves.

use super::culprits::{Role, Share, rank};
use super::evidence::WORTH_KNOWING;
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::SegmentView;
use crate::units::ratio;
use crate::whatif::Change;
use std::collections::BTreeSet;

#[derive(Debug, Clone)]
pub(crate) struct PrivatePools {
    pub pools: u64,
    /// The request was made inside a pool, where PyTorch releases no cache to serve it.
    pub asked_within: bool,
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    let moment = evidence.at_shortfall_or_last_request();
    let asking = evidence.shortfall.as_ref().map_or(0, |shortfall| shortfall.request.pool);
    // The asking pool's own cache counts where no tensor pins it, and so does the ordinary cache.
    let locked = |view: &SegmentView| match view.kind.private && view.segment.pool != asking {
        true => view.pinned,
        false if asking != 0 && view.used().next().is_none() => view.segment.size,
        false => 0,
    };
    let segments = || moment.segments.iter().filter(|view| locked(view) > 0);
    let idle: u64 = segments().map(locked).sum();
    let pools = segments().map(|view| view.segment.pool).chain([asking]).filter(|&pool| pool != 0);
    let pools = pools.collect::<BTreeSet<_>>().len() as u64;
    let hoards = pools > 1
        && evidence.is_material(idle)
        && ratio(idle, moment.counters.reserved) >= WORTH_KNOWING;
    let severity = evidence.severity_of(idle).or(hoards.then_some(Severity::Low))?;

    let mut finding =
        Finding::new(evidence, PrivatePools { pools, asked_within: asking != 0 }, severity, idle);
    let shares = segments().map(|view| Share::one(view.segment.stack, locked(view)));
    finding.culprits = rank(evidence.timeline, Role::IdleInSegments, shares);
    finding.since_ns = segments().map(|view| view.segment.time_ns).min();
    if pools > 1 {
        finding.fixes.push(Fix::change(Action::SharePool, Change::SharedPool));
        finding.fixes.push(Fix::advice(Action::CaptureLargestFirst));
    }
    finding.fixes.push(Fix::advice(Action::DeletePools));
    Some(finding)
}
