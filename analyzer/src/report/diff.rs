//! Two runs of one job, side by side.

use super::allocator::{AllocatorReport, LedgerReport, live_sites, rows};
use super::explain::{Report, Status, without_replay};
use super::{Analysis, SCHEMA_VERSION};
use crate::findings::{Culprit, Kind, Severity};
use crate::timeline::{Mark, resident};
use crate::units::count;
use anyhow::{Context, Result};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Debug, Serialize)]
pub(crate) struct Diff {
    pub schema_version: u32,
    pub verdict: String,
    pub before: Side,
    pub after: Side,
    /// Kinds above `low`.
    pub resolved: Vec<Kind>,
    pub remaining: Vec<Kind>,
    pub new: Vec<Kind>,
    pub ledger: Vec<Change>,
    /// Live bytes by call site, largest change first.
    pub sites: Vec<Change>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Side {
    pub label: String,
    pub status: Status,
    /// When the ledger was taken: `oom`, `peak`, or after the `same request` that the first died on.
    pub at: &'static str,
    pub allocations: u64,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_reserved_bytes: u64,
    pub ooms: u64,
    pub retries: u64,
}

#[derive(Debug, Serialize)]
pub(crate) struct Change {
    pub what: String,
    pub before_bytes: Option<u64>,
    pub after_bytes: Option<u64>,
}

/// Compares the allocator that each report is about. A rank that failed is held against itself.
pub(crate) fn diff(before: &Report, second: &Analysis) -> Result<Diff> {
    let after = &without_replay(second);
    let old = &before.allocators
        [before.subject.context("the first capture shows no use of GPU memory")?];
    let subject = after.subject.context("the second capture shows no use of GPU memory")?;
    let same_rank = |other: &AllocatorReport| {
        old.who.rank.is_some()
            && (other.who.rank, other.who.device) == (old.who.rank, old.who.device)
    };
    let survived = after.allocators[subject].failed_request.is_none();
    let index = after.allocators.iter().position(same_rank).filter(|_| survived).unwrap_or(subject);
    let new = &at_same_request(old, second, index, &after.allocators[index]);

    let (had, has) = (kinds(before), kinds(after));
    // Without its tensors, a run cannot show that a cause is gone, or how far it got.
    let sees_tensors = |side: &AllocatorReport| side.peak_allocated_bytes.is_some();
    let comparable = sees_tensors(old) == sees_tensors(new);
    let cut_short = before.verdict.status == Status::Oom && new.allocations < old.allocations;
    let verdict = match (before.verdict.status == Status::Oom, after.verdict.status == Status::Oom)
    {
        (true, false) if !comparable => {
            "The second run had no OOM, but only one capture holds tensors, so it is unknown whether it got as far.".into()
        }
        (true, false) if cut_short => format!(
            "The second run had no OOM, but it stopped sooner: {} allocations, where the first failed after {}.",
            count(new.allocations),
            count(old.allocations)
        ),
        (true, false) if has.iter().any(|kind| had.contains(kind)) => {
            "The second run had no OOM, but a cause remains.".into()
        }
        (true, false) => {
            "The OOM is gone: the second run got past the point where the first one failed.".into()
        }
        (true, true) if !comparable => "Both runs ran out of memory.".into(),
        (true, true) => format!(
            "Both runs ran out of memory, after {} and {} allocations.",
            count(old.allocations),
            count(new.allocations)
        ),
        (false, true) => "The second run ran out of memory, and the first did not.".into(),
        (false, false) => "Neither run ran out of memory.".to_owned(),
    };

    let mut ledger: Vec<Change> = Vec::new();
    for row in old.ledger.rows.iter().chain(&new.ledger.rows) {
        if !ledger.iter().any(|change| change.what == row.label) {
            let of = |side: &AllocatorReport| {
                side.ledger.rows.iter().find(|r| r.label == row.label).map_or(Some(0), |r| r.bytes)
            };
            ledger.push(Change {
                what: row.label.into(),
                before_bytes: of(old),
                after_bytes: of(new),
            });
        }
    }
    Ok(Diff {
        schema_version: SCHEMA_VERSION,
        verdict,
        before: side(before, old),
        after: side(after, new),
        resolved: had
            .iter()
            .copied()
            .filter(|kind| comparable && !cut_short && !has.contains(kind))
            .collect(),
        remaining: had.iter().copied().filter(|kind| has.contains(kind)).collect(),
        new: has.iter().copied().filter(|kind| !had.contains(kind)).collect(),
        ledger,
        sites: if comparable { sites(&old.live_sites, &new.live_sites) } else { Vec::new() },
    })
}

/// Where the second run makes the request that the first died on, as its next allocation and of
/// the same size, that is the moment to compare. Otherwise its own OOM or peak is.
fn at_same_request(
    old: &AllocatorReport,
    second: &Analysis,
    index: usize,
    new: &AllocatorReport,
) -> AllocatorReport {
    let moved = || {
        let failed =
            old.failed_request.as_ref().filter(|_| new.failed_request.is_none())?.site.bytes;
        let all = second.parts.iter().flat_map(|(recording, timeline)| {
            timeline.allocators.iter().map(move |a| (*recording, timeline, a))
        });
        let (recording, timeline, allocator) = { all }.nth(index)?;
        let (at, _) = allocator
            .find_allocation(recording, old.allocations)
            .filter(|(_, size)| size.abs_diff(failed) < 512)?;
        let moment = timeline.moments(recording, &[(allocator, at)]).pop()?;
        let direct = moment.direct.iter().map(resident).sum();
        let rows = rows(&allocator.ledger(&Mark { at, counters: moment.counters, direct }), true);
        let ledger = LedgerReport { at: "same request", rows, ..new.ledger.clone() };
        Some(AllocatorReport { ledger, live_sites: live_sites(timeline, &moment), ..new.clone() })
    };
    moved().unwrap_or_else(|| new.clone())
}

fn kinds(report: &Report) -> Vec<Kind> {
    let serious = report
        .findings
        .iter()
        .map(|reported| &reported.finding)
        .filter(|finding| finding.severity > Severity::Low);
    serious
        .map(|finding| finding.kind)
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .collect()
}

fn side(report: &Report, allocator: &AllocatorReport) -> Side {
    Side {
        label: allocator.who.label.clone(),
        status: report.verdict.status,
        at: allocator.ledger.at,
        allocations: allocator.allocations,
        peak_allocated_bytes: allocator.peak_allocated_bytes,
        peak_reserved_bytes: allocator.peak_reserved_bytes,
        ooms: allocator.ooms,
        retries: allocator.retries,
    }
}

/// A fix moves line numbers, so two sites in the same functions with equal bytes count as one.
fn sites(old: &[Culprit], new: &[Culprit]) -> Vec<Change> {
    let mut groups: BTreeMap<Vec<&str>, BTreeMap<String, [u64; 2]>> = BTreeMap::new();
    for (side, site) in old.iter().map(|site| (0, site)).chain(new.iter().map(|site| (1, site))) {
        let functions = site.lines().take(2).map(|place| place.function.as_str()).collect();
        let total =
            &mut groups.entry(functions).or_default().entry(site.location()).or_default()[side];
        *total = total.saturating_add(site.bytes);
    }
    let mut changes = Vec::new();
    for group in groups.into_values() {
        let mut changed: Vec<(String, [u64; 2])> = Vec::new();
        for (what, [before, after]) in
            group.into_iter().filter(|(_, [before, after])| before != after)
        {
            match changed
                .iter()
                .position(|(_, other)| *other == [after, before] && before.min(after) == 0)
            {
                Some(moved) => drop(changed.remove(moved)),
                None => changed.push((what, [before, after])),
            }
        }
        changes.extend(changed);
    }
    changes.sort_by_key(|(_, [before, after])| std::cmp::Reverse(before.abs_diff(*after)));
    let change = |(what, [before, after]): (String, [u64; 2])| Change {
        what,
        before_bytes: Some(before),
        after_bytes: Some(after),
    };
    changes.into_iter().take(10).map(change).collect()
}
