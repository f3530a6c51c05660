//! Enough memory was idle, but in pieces that were each too small.

use super::case::{Case, Crisis, Outcome};
use super::culprits::{Culprit, Share, first_location, rank};
use super::fixes::Fix;
use super::{Finding, Kind, stream_pools};
use crate::timeline::{History, Mark, SegmentView};
use crate::units::bytes;
use ingcap::Op;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    let crisis = case.crisis.as_ref().filter(|crisis| crisis.is_tensor())?;
    if stream_pools::detect(case).is_some() {
        return None;
    }
    let both = [in_older_segments(case, crisis), in_known_segments(case, crisis)];
    both.into_iter().flatten().max_by_key(|finding| finding.bytes)
}

/// PyTorch gives back all that it can before an OOM, so what its totals show as idle was pinned.
fn in_older_segments(case: &Case, crisis: &Crisis) -> Option<Finding> {
    let ledger = &crisis.ledger;
    if crisis.outcome == Outcome::Retried || ledger.unknown == 0 {
        return None;
    }
    let idle = ledger.unknown + ledger.pinned;
    let title =
        format!("{} was idle, but PyTorch could neither use it nor give it back", bytes(idle));
    let mut finding = Finding::new(Kind::Fragmentation, case.blame(ledger.unknown)?, idle, title);
    finding.root = "The capture never saw those segments being made, so it does not show what pins them. They may also belong to other streams or to private pools.".into();
    finding.effect = case.consequence();
    finding.fixes = vec![
        Fix::settings(),
        Fix::advice("Record the job from its start, to see the layout and test a setting."),
    ];
    Some(finding)
}

fn in_known_segments(case: &Case, crisis: &Crisis) -> Option<Finding> {
    let segments =
        || crisis.moment.segments.iter().filter(|view| view.segment.pool == crisis.request.pool);
    let idle: u64 = segments().map(|view| stranded(crisis, view)).sum();
    let largest = crisis.moment.largest_usable(crisis.request);
    // Moving idle pages is how an expandable segment avoids fragmentation.
    let remapped = crisis.request.op == Op::SegmentMap;
    if crisis.outcome == Outcome::Retried && (remapped || largest >= crisis.request.size) {
        return None;
    }
    // Rounding is the other way in which the allocator wastes memory, and settings can swell it.
    let rounding =
        Some(crisis.ledger.rounding).filter(|&amount| case.is_material(amount)).unwrap_or(0);
    let severity = case.blame(idle + rounding)?;
    let widest = segments().flat_map(SegmentView::holes).map(|hole| hole.size).max().unwrap_or(0);

    let (idle_text, widest) = (bytes(idle), bytes(widest));
    let title = match (rounding > idle, crisis.outcome) {
        (true, _) => format!("{} was lost to rounding of tensor sizes", bytes(rounding)),
        (false, Outcome::Retried) => {
            format!("Cached blocks were too small for new requests, with {idle_text} idle")
        }
        (false, _) => {
            format!("{idle_text} was idle, but live tensors cut it into pieces of {widest} at most")
        }
    };
    let mut finding = Finding::new(Kind::Fragmentation, severity, idle + rounding, title);
    let pins = pinning(case, segments());
    let creators = creators(case, crisis, segments());
    let pinned: u64 = segments().map(|view| view.pinned).sum();
    finding.since_ns = onset_ns(
        case.allocator,
        &Mark { at: crisis.moment.at, counters: crisis.moment.counters, direct: 0 },
    );
    finding.fixes.push(Fix::settings());
    if rounding > idle {
        let padded =
            crisis.moment.live().map(|b| Share::one(b.tensor.stack, b.size - b.tensor.requested));
        finding.culprits = rank(case.timeline, "of rounding", padded);
        finding.root = format!(
            "Tensors from {} take larger blocks than they ask for.",
            first_location(&finding.culprits)
        );
    } else if pinned * 2 >= idle {
        finding.root = format!(
            "Tensors from {} have been pinning large segments{}. Those were created for {}, and can only go back to the driver whole.",
            first_location(&pins),
            case.since(finding.since_ns),
            first_location(&creators),
        );
        finding.fixes.push(Fix::advice(format!(
            "Allocate the long-lived tensors of {} before the large short-lived ones, or move them to the CPU.",
            first_location(&pins)
        )));
        (finding.culprits, finding.related) = (pins, creators);
    } else {
        finding.root = format!(
            "Segments made for earlier requests from {} do not fit later ones.",
            first_location(&creators)
        );
        finding
            .fixes
            .push(Fix::advice("Pad inputs to a few fixed sizes, or run the largest first."));
        (finding.culprits, finding.related) = (creators, pins);
    }
    let blocked = match largest >= crisis.request.size {
        true => "but the allocator's settings kept it from being used",
        false => "too small for the request",
    };
    finding.effect = format!(
        "{} The largest usable free block was {}, {blocked}.",
        case.consequence(),
        bytes(largest)
    );
    Some(finding)
}

/// A segment's idle bytes that did not help. Before a retry, even releasable ones did not.
pub(super) fn stranded(crisis: &Crisis, view: &SegmentView) -> u64 {
    match crisis.outcome {
        Outcome::Retried => view.holes().map(|hole| hole.size).sum(),
        Outcome::Fatal | Outcome::Caught => view.pinned,
    }
}

/// The tensors that pin segments. Those that pin one segment share its idle bytes equally.
pub(super) fn pinning<'a>(
    case: &Case,
    segments: impl Iterator<Item = &'a SegmentView>,
) -> Vec<Culprit> {
    let shares = segments.filter(|view| view.pinned > 0).flat_map(|view| {
        let each = view.pinned / view.pins().count().max(1) as u64;
        view.pins().map(move |block| Share::one(block.tensor.stack, each))
    });
    rank(case.timeline, "stranded", shares)
}

pub(super) fn creators<'a>(
    case: &Case,
    crisis: &Crisis,
    segments: impl Iterator<Item = &'a SegmentView>,
) -> Vec<Culprit> {
    let shares = segments.map(|view| Share::one(view.segment.stack, stranded(crisis, view)));
    rank(case.timeline, "idle in segments created", shares.filter(|share| share.bytes > 0))
}

/// When pinned memory last stood under a tenth of its size at `mark`, if that size is worth noting.
pub(crate) fn onset_ns(allocator: &History, mark: &Mark) -> Option<u64> {
    if mark.counters.fragmentation() < 0.05 {
        return None;
    }
    let before = allocator.series.iter().rev().skip_while(|sample| sample.start > mark.at);
    let mut later_start = mark.at.time_ns;
    for sample in before {
        if sample.min_pinned <= mark.counters.pinned / 10 {
            let rose_within = sample.last.pinned > mark.counters.pinned / 10;
            return Some(if rose_within { sample.start.time_ns } else { later_start });
        }
        later_start = sample.start.time_ns;
    }
    None
}
