//! Tensors caught in reference cycles pile up until Python's collector runs.

use super::case::Case;
use super::culprits::{Share, first_location, rank};
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::timeline::{Batches, Site, sites};
use crate::units::{bytes, counted, percent, ratio};
use ingcap::{Source, StackId};

pub(super) fn detect(case: &Case) -> Option<Finding> {
    let peak = case.allocator.peak_allocated.counters.allocated;
    let collected = |_, site: &Site| Some(site.collected).filter(makes_piles);
    // A snapshot cannot see the collector. It shows only the shape, which a cleared list has too.
    let same_shape = |stack, site: &Site| {
        let frames = case.timeline.frames(stack);
        let own =
            !frames.is_empty() && frames.iter().take(3).all(|frame| !sites::is_library(frame.file));
        Some(site.dropped).filter(|b| {
            own && b.count >= 3 && b.blocks * 2 > site.calls && b.bytes / b.count > peak / 2
        })
    };
    let proven = case.timeline.source() != Source::Snapshot;
    let piles: Vec<(StackId, Batches)> = (case.allocator.sites.iter())
        .filter_map(|(&stack, site)| {
            Some((stack, if proven { collected(stack, site) } else { same_shape(stack, site) }?))
        })
        .collect();
    let height =
        piles.iter().map(|(_, batches)| batches.max_bytes).fold(0, u64::saturating_add).min(peak);
    let waiting: u64 = (case.at_last_request.live())
        .filter(|block| piles.iter().any(|(stack, _)| *stack == block.tensor.stack))
        .map(|block| block.size)
        .sum();
    let severity = match case.blame(waiting).filter(|_| case.fatal().is_some()) {
        Some(severity) if proven => severity,
        _ if ratio(height, peak) < 0.1 => return None,
        _ if proven && ratio(height, peak) >= 0.25 => Severity::Medium,
        _ => Severity::Low,
    };

    let height = height.max(waiting);
    let title = match proven {
        true => format!("Up to {} of tensors waited for Python's garbage collector", bytes(height)),
        false => format!(
            "Up to {} of tensors piled up and were freed together, again and again",
            bytes(height)
        ),
    };
    let mut finding = Finding::new(Kind::Sawtooth, severity, height, title);
    let shares = piles
        .iter()
        .map(|(stack, b)| Share { count: b.blocks / b.count, ..Share::one(*stack, b.max_bytes) });
    finding.culprits = rank(case.timeline, "freed at once", shares);
    finding.since_ns = piles.iter().map(|(stack, _)| case.allocator.sites[stack].first_ns).min();
    let (line, since) = (first_location(&finding.culprits), case.since(finding.since_ns));
    finding.root = match proven {
        true => format!(
            "Tensors from {line} have been caught in reference cycles{since}: only the cycle collector frees them."
        ),
        false => format!(
            "Tensors from {line} have been freed in batches{since}. Reference cycles do that, and so does clearing a list; a snapshot does not show which."
        ),
    };
    let rounds = piles.iter().map(|(_, batches)| batches.count).max().unwrap_or(0);
    finding.effect = format!(
        "Memory climbed and fell {}, and a pile reached {} of the peak. {}",
        counted(rounds, "time"),
        percent(height, peak),
        case.consequence()
    );
    finding.fixes = vec![
        Fix::advice(format!(
            "Break the cycle that holds the result of {line}. torch.utils.viz._cycles.warn_tensor_cycles() shows it."
        )),
        Fix::advice("Until then, call gc.collect() every step."),
    ];
    Some(finding)
}

/// One collection may just be the interpreter shutting down, and one tensor each time is no pile.
pub(super) fn makes_piles(collected: &Batches) -> bool {
    collected.count > 1 && collected.blocks >= 2 * collected.count
}
