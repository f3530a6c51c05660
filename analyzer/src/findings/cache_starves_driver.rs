//! Another library's CUDA call failed while PyTorch sat on idle cache.

use super::case::Case;
use super::culprits::{Culprit, Share, first_location, rank};
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::timeline::Failure;
use crate::units::{bytes, counted};
use crate::whatif::Change;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    let allocator = case.allocator;
    let starved = |failure: &&Failure| {
        let ledger = allocator.ledger(&failure.mark);
        let idle = ledger.releasable + ledger.pinned + ledger.unknown;
        case.is_material(idle) && idle + ledger.free.unwrap_or(0) >= failure.event.size
    };
    let failure = allocator.refusals.kept.iter().rfind(starved)?;
    let ledger = allocator.ledger(&failure.mark);
    let (idle, call) = (ledger.releasable + ledger.pinned, &failure.event);
    let fatal = allocator.fatal().is_some_and(|fatal| fatal.mark.at == failure.mark.at);
    let (amount, held) = match ledger.unknown > idle {
        true => (ledger.unknown + idle, "that may have been idle"),
        false => (idle, "of idle cache"),
    };
    let title = format!("{} failed while PyTorch held {} {held}", call.op.name(), bytes(amount));
    let severity = if fatal { Severity::High } else { Severity::Medium };
    let mut finding = Finding::new(Kind::CacheStarvesDriver, severity, amount, title);
    finding.culprits = vec![Culprit::new(case.timeline, "refused", Share::from(call))];
    if fatal {
        let idle =
            case.at_fatal_or_peak.segments.iter().map(|view| {
                Share::one(view.segment.stack, view.holes().map(|hole| hole.size).sum())
            });
        finding.related =
            rank(case.timeline, "idle in segments created", idle.filter(|share| share.bytes > 0));
    }
    let line = first_location(&finding.culprits);
    finding.root = format!(
        "{line} asked CUDA for {} directly. PyTorch releases its cache only when a request of its own fails, so it never knew.",
        bytes(call.size)
    );
    finding.effect = format!(
        "{} refused in all, with no message from PyTorch. At this one, {} of the cache could have been released.",
        counted(allocator.refusals.count, "call"),
        if ledger.unknown > idle { "an unknown part".into() } else { bytes(ledger.releasable) },
    );
    let enough = ledger.releasable + ledger.free.unwrap_or(0) >= call.size;
    finding.fixes.push(match enough || ledger.unknown > idle {
        true if fatal => Fix::change(format!("Call torch.cuda.empty_cache() before {line}."), Change::EmptyCacheFirst),
        true => Fix::advice(format!("Call torch.cuda.empty_cache() before {line}.")),
        false => Fix::advice(format!("Make the call at {line} earlier, before the cache grows. Too much of it is pinned for empty_cache() to be enough.")),
    });
    finding.fixes.push(Fix::advice(
        "Leave room for that library with torch.cuda.set_per_process_memory_fraction().",
    ));
    Some(finding)
}
