//! Memory that is allocated step after step, and kept.

use super::case::Case;
use super::culprits::{first_location, rank};
use super::fixes::Fix;
use super::growth::Growth;
use super::{Finding, Kind, Severity, sawtooth};
use crate::units::{MIB, SECOND, bytes, counted, percent, ratio};

pub(super) fn detect(case: &Case) -> Option<Finding> {
    // In a PyTorch job, growing CUDA allocations are `outside_allocator`.
    let (growth, noun, in_use) = match (case.allocator.has_tensors, case.allocator.own_calls) {
        (true, _) => (Growth::of_tensors(case), "tensor", case.at_last_request.counters.allocated),
        (false, 0) => {
            (Growth::of_calls(case), "CUDA allocation", case.allocator.peak_direct.direct)
        }
        (false, _) => return None,
    };
    let at_crisis = case.crisis.as_ref().filter(|_| growth.ended);
    let in_use = at_crisis.map_or(in_use, |crisis| crisis.moment.counters.allocated);
    let collected = |stack| {
        case.allocator.sites.get(&stack).is_some_and(|site| sawtooth::makes_piles(&site.collected))
    };
    if growth.bytes < MIB || growth.shares.iter().all(|share| collected(share.stack)) {
        return None;
    }
    let title = format!(
        "{} piled up in {}, kept step after step",
        bytes(growth.bytes),
        counted(growth.blocks, noun)
    );
    let mut finding =
        Finding::new(Kind::Leak, severity(case, &growth, in_use)?, growth.bytes, title);
    finding.culprits = rank(case.timeline, "kept", growth.shares.iter().copied());
    finding.since_ns = Some(growth.first_ns);
    let line = first_location(&finding.culprits);
    finding.root = format!(
        "What {line} allocates has stayed alive{}, step after step.",
        case.since(finding.since_ns)
    );
    finding.effect = format!(
        "It came to {} of the memory in use. {} {}",
        percent(growth.bytes, in_use),
        growth.outlook(case),
        case.consequence()
    );
    finding.grows = true;
    if !growth.met_an_oom(case) {
        let dropped = case
            .at_last_request
            .counters
            .allocated
            .saturating_sub(case.at_fatal_or_end.counters.allocated);
        finding.effect += match dropped >= growth.bytes {
            true => {
                " As much was freed after the last allocation, so results that are gathered until the end would look the same."
            }
            false => " A cache or buffer that is still filling looks the same.",
        };
    }
    finding.fixes.push(Fix::advice(match case.allocator.has_tensors {
        true => format!(
            "Drop the reference that keeps the result of {line}: look for a list, a running sum or a stored exception. Keep .item() or .detach().cpu() instead."
        ),
        false => format!("Free what {line} allocates."),
    }));
    Some(finding)
}

/// A small leak matters only where the capture is long enough to trust its rate.
pub(super) fn severity(case: &Case, growth: &Growth, in_use: u64) -> Option<Severity> {
    if growth.met_an_oom(case) {
        return case
            .blame(growth.bytes)
            .max(case.is_material(growth.bytes).then_some(Severity::Medium));
    }
    let watched_ns = case.at_last_request.at.time_ns.saturating_sub(growth.first_ns);
    let imminent = watched_ns >= 60 * SECOND
        && growth.time_left_ns(case).is_some_and(|left| left < 86_400 * SECOND);
    let large = growth.bytes >= 16 * MIB && ratio(growth.bytes, in_use) >= 0.05;
    Some(if large || imminent { Severity::Medium } else { Severity::Low })
}
