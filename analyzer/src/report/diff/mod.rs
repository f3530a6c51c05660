//! Two runs of one job, side by side.

mod lines;

use super::allocator::{AllocatorReport, Row, live_sites, rows};
use super::budget::{Budget, Increase};
use super::explain::{Report, Status, without_replay};
use super::{Analysis, SCHEMA_VERSION};
use crate::findings::situation::Situation;
use crate::findings::{Culprit, Kind, Severity};
use crate::program::{Category, Phase, Program, Split};
use crate::timeline::{Mark, resident};
use crate::units::ratio;
use anyhow::{Context, Result};
use serde::Serialize;
use std::collections::BTreeMap;

/// PyTorch rounds every request to this, so two that differ by less are the same.
const SAME_SIZE_WITHIN: u64 = 512;
/// Two runs of the same code differ by less than this share of their live tensors.
const WORTH_EXPLAINING: f64 = 0.001;

#[derive(Debug, Serialize)]
pub(crate) struct Diff {
    pub schema_version: u32,
    pub verdict: Verdict,
    pub reason: Option<Reason>,
    pub before: Side,
    pub after: Side,
    /// Kinds above `low`.
    pub resolved: Vec<Kind>,
    pub remaining: Vec<Kind>,
    pub new: Vec<Kind>,
    pub ledger: Vec<Change>,
    /// Live bytes by what they are for, largest change first.
    pub categories: Vec<CategoryChange>,
    /// Live bytes by call site, largest change first.
    pub sites: Vec<Change>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Budget>,
    /// The worst finding of the second run that the first had not, or had less severely.
    #[serde(skip)]
    pub worsened: Option<Severity>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Verdict {
    pub outcome: Outcome,
    /// Allocated bytes before and after, where both captures hold tensors.
    pub peaks: Option<[u64; 2]>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Outcome {
    Neither,
    NewOom,
    Both(Option<Progress>),
    Gone,
    CauseRemains,
    StoppedSooner(Progress),
    /// The second had no OOM, and only one of the captures holds tensors.
    Incomparable,
}

/// How far each run got.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Progress {
    Steps([u64; 2]),
    Allocations([u64; 2]),
}

/// The category and the line that changed most, in the direction of the whole.
#[derive(Debug, Clone)]
pub(crate) struct Reason {
    pub category: CategoryChange,
    pub line: Option<Change>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Side {
    pub label: String,
    pub status: Status,
    /// When the ledger was taken: `oom`, `peak`, or after the `same request` that the first died on.
    pub at: &'static str,
    /// Where in the program that was.
    pub step: Option<u64>,
    pub phase: Option<Phase>,
    pub steps: Option<u64>,
    /// The median of the peaks of the steps around that moment.
    pub step_peak_bytes: Option<u64>,
    pub allocations: u64,
    pub peak_allocated_bytes: Option<u64>,
    pub peak_reserved_bytes: u64,
    pub ooms: u64,
    pub retries: u64,
    /// Its index among the `allocators` of `explain`.
    pub allocator: usize,
    #[serde(skip)]
    pub situation: Situation,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct CategoryChange {
    pub category: Category,
    pub before_bytes: u64,
    pub after_bytes: u64,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Change {
    pub what: String,
    pub before_bytes: Option<u64>,
    pub after_bytes: Option<u64>,
}

/// One run at the moment that is compared.
struct Run {
    side: Side,
    rows: Vec<Row>,
    split: Split,
    sites: Vec<Culprit>,
}

pub(crate) fn diff(first: &Analysis, second: &Analysis, allowed: Option<Increase>) -> Result<Diff> {
    let (before, after) = (&without_replay(first), &without_replay(second));
    let [old_index, new_index] = compared(before, after)?;
    let old = Run::new(first, before, old_index, None)?;
    let new = Run::new(second, after, new_index, Some(&before.allocators[old_index]))?;

    let (had, has) = (kinds(before), kinds(after));
    let peaks = old.side.peak_allocated_bytes.zip(new.side.peak_allocated_bytes).map(Into::into);
    // Without its tensors, a run cannot show that a cause is gone, or how far it got.
    let comparable =
        old.side.peak_allocated_bytes.is_some() == new.side.peak_allocated_bytes.is_some();
    let remaining: Vec<Kind> = had.keys().copied().filter(|kind| has.contains_key(kind)).collect();
    let progress = Progress::of(&old.side, &new.side);
    let outcome = match [&old, &new].map(|run| run.side.status == Status::Oom) {
        [true, false] if !comparable => Outcome::Incomparable,
        [true, false] if progress.fell_short() => Outcome::StoppedSooner(progress),
        [true, false] if !remaining.is_empty() => Outcome::CauseRemains,
        [true, false] => Outcome::Gone,
        [true, true] => Outcome::Both(comparable.then_some(progress)),
        [false, true] => Outcome::NewOom,
        [false, false] => Outcome::Neither,
    };
    let can_resolve = comparable && !matches!(outcome, Outcome::StoppedSooner(_));
    let worse = has.iter().filter(|&(kind, severity)| had.get(kind) < Some(severity));
    let new_oom = matches!(outcome, Outcome::NewOom).then_some(Severity::High);

    let categories = peaks.map_or(Vec::new(), |_| categories(&old.split, &new.split));
    let sites = if comparable { lines::changes(&old.sites, &new.sites) } else { Vec::new() };
    let (live_before, live_after) = (old.split.total(), new.split.total());
    let rose = live_after > live_before;
    // A run that got past an OOM holds more for that very reason.
    let explains = ratio(live_before.abs_diff(live_after), live_before.max(1)) >= WORTH_EXPLAINING
        && !(rose && old.side.status == Status::Oom);
    Ok(Diff {
        schema_version: SCHEMA_VERSION,
        verdict: Verdict { outcome, peaks },
        reason: explains.then(|| Reason::of(&categories, &sites, rose)).flatten(),
        resolved: had.keys().copied().filter(|k| can_resolve && !has.contains_key(k)).collect(),
        remaining,
        new: has.keys().copied().filter(|kind| !had.contains_key(kind)).collect(),
        ledger: ledger(&old.rows, &new.rows),
        categories,
        sites,
        budget: allowed.map(|allowed| Budget::of_increase(before, after, allowed)).transpose()?,
        worsened: worse.map(|(_, &severity)| severity).max().max(new_oom),
        before: old.side,
        after: new.side,
    })
}

/// Each run's allocator that failed first, or else the one with the highest peak. A rank that
/// failed in only one run is held against itself.
fn compared(before: &Report, after: &Report) -> Result<[usize; 2]> {
    let failed = |report: &Report| {
        report.subject.filter(|&index| report.allocators[index].failed_request.is_some())
    };
    let choose = |report: &Report, other: &Report| {
        let peer = failed(other)
            .map(|index| &other.allocators[index].who)
            .filter(|who| who.rank.is_some());
        let is_peer = |each: &AllocatorReport| {
            peer.is_some_and(|who| (who.rank, who.device) == (each.who.rank, each.who.device))
        };
        let all = report.allocators.iter().enumerate().rev();
        let best =
            all.max_by_key(|(_, a)| (is_peer(a), a.peak_allocated_bytes, a.peak_reserved_bytes));
        failed(report).or(best.map(|(index, _)| index))
    };
    Ok([
        choose(before, after).context("the first capture shows no use of GPU memory")?,
        choose(after, before).context("the second capture shows no use of GPU memory")?,
    ])
}

impl Run {
    /// Where a run makes the request that the `earlier` one died on, as its next allocation and of
    /// the same size, that is the moment to compare. Otherwise its own OOM or peak is.
    fn new(
        analysis: &Analysis,
        report: &Report,
        index: usize,
        earlier: Option<&AllocatorReport>,
    ) -> Result<Self> {
        let own = &report.allocators[index];
        let mut all = analysis.parts.iter().flat_map(|(recording, timeline)| {
            timeline.allocators.iter().map(move |history| (*recording, timeline, history))
        });
        let (recording, timeline, history) = all.nth(index).context("no such allocator")?;
        let same_request = earlier.filter(|_| own.failed_request.is_none()).and_then(|earlier| {
            let failed = earlier.failed_request.as_ref()?.site.bytes;
            let (at, size) = history.find_allocation(recording, earlier.allocations)?;
            (size.abs_diff(failed) < SAME_SIZE_WITHIN).then_some(at)
        });
        let at = same_request.unwrap_or(history.fatal_or_peak().at);
        let moment = timeline.moments(recording, &[(history, at)]).remove(0);
        let direct = moment.direct.iter().map(resident).sum();
        let program = Program::read(recording, timeline, history);
        let situation = same_request.map_or(own.situation, |at| Situation::at(&program, at));
        let mut peaks: Vec<u64> = program.steps().iter().map(|step| step.peak).collect();
        peaks.sort_unstable();
        Ok(Self {
            side: Side {
                label: own.who.label.clone(),
                status: report.verdict.status,
                at: same_request.map_or(own.ledger.at, |_| "same request"),
                step: situation.step,
                phase: situation.phase,
                steps: program.step_count(),
                step_peak_bytes: peaks.get(peaks.len() / 2).copied(),
                allocations: own.allocations,
                peak_allocated_bytes: own.peak_allocated_bytes,
                peak_reserved_bytes: own.peak_reserved_bytes,
                ooms: own.ooms,
                retries: own.retries,
                allocator: index,
                situation,
            },
            rows: match same_request {
                Some(at) => {
                    rows(&history.ledger(&Mark { at, counters: moment.counters, direct }), true)
                }
                None => own.ledger.rows.clone(),
            },
            split: program.split(&moment),
            sites: live_sites(timeline, &moment),
        })
    }
}

impl Progress {
    /// A fix changes how many allocations a step makes, so steps are the better measure.
    fn of(before: &Side, after: &Side) -> Self {
        match before.steps.zip(after.steps).filter(|(before, after)| before != after) {
            Some(steps) => Self::Steps(steps.into()),
            None => Self::Allocations([before.allocations, after.allocations]),
        }
    }

    fn fell_short(self) -> bool {
        let (Self::Steps([before, after]) | Self::Allocations([before, after])) = self;
        after < before
    }
}

impl Reason {
    fn of(categories: &[CategoryChange], sites: &[Change], rose: bool) -> Option<Self> {
        let category = *categories.iter().find(|change| {
            change.after_bytes != change.before_bytes
                && (change.after_bytes > change.before_bytes) == rose
        })?;
        let line = sites.iter().find(|change| (change.after_bytes > change.before_bytes) == rose);
        Some(Self { category, line: line.cloned() })
    }
}

/// The highest severity of each kind above `low`.
fn kinds(report: &Report) -> BTreeMap<Kind, Severity> {
    let findings = report.findings.iter().rev().map(|reported| &reported.finding);
    findings.filter(|f| f.severity > Severity::Low).map(|f| (f.kind, f.severity)).collect()
}

fn ledger(old: &[Row], new: &[Row]) -> Vec<Change> {
    let mut changes: Vec<Change> = Vec::new();
    for Row { label, .. } in old.iter().chain(new) {
        let of = |rows: &[Row]| {
            rows.iter().find(|row| row.label == *label).map_or(Some(0), |row| row.bytes)
        };
        if !changes.iter().any(|change| change.what == *label) {
            changes.push(Change {
                what: label.to_string(),
                before_bytes: of(old),
                after_bytes: of(new),
            });
        }
    }
    changes
}

fn categories(old: &Split, new: &Split) -> Vec<CategoryChange> {
    let change = |category| CategoryChange {
        category,
        before_bytes: old.of(category),
        after_bytes: new.of(category),
    };
    let mut changes = Vec::from(Category::ALL.map(change));
    changes.retain(|change| change.before_bytes.max(change.after_bytes) > 0);
    changes
        .sort_by_key(|change| std::cmp::Reverse(change.before_bytes.abs_diff(change.after_bytes)));
    changes
}
