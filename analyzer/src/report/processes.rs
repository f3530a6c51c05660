//! The CUDA calls of each process: counts, latency, and their trend.

use super::Analysis;
use crate::timeline::{CallStats, History, Load, Timeline, is_allocator};
use crate::units::{bytes, count, counted, duration, ratio};
use ingcap::{Effect, Op};
use serde::Serialize;
use std::collections::BTreeMap;

/// A p99 this many times the p50 is worth a warning, given enough calls for a p99.
const SLOW_TAIL: f64 = 10.0;
const MIN_CALLS: u64 = 100;

#[derive(Debug, Serialize)]
pub(crate) struct ProcessReport {
    pub pid: u32,
    pub name: String,
    pub rank: Option<u32>,
    pub calls: Vec<CallRow>,
    /// Live at the end, leaving out PyTorch's cache.
    pub unfreed_allocations: u64,
    pub unfreed_bytes: u64,
    pub warnings: Vec<String>,
    /// The most frequent allocating call, over time.
    pub trend: Option<Trend>,
}

#[derive(Debug, Serialize)]
pub(crate) struct CallRow {
    pub op: &'static str,
    pub count: u64,
    /// Of `count`, those made inside a runtime call. Their bytes are counted there.
    pub nested: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub allocated_bytes: u64,
    pub freed_bytes: u64,
    pub failures: u64,
}

#[derive(Debug, Serialize)]
pub(crate) struct Trend {
    pub op: &'static str,
    pub window_ns: u64,
    pub windows: Vec<Window>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Window {
    pub start_ns: u64,
    pub calls: u64,
    pub mean_ns: u64,
    pub max_ns: u64,
    pub bytes: u64,
}

pub(super) fn processes(analysis: &Analysis) -> Vec<ProcessReport> {
    let mut reports = Vec::new();
    for (recording, timeline) in &analysis.parts {
        let ends: Vec<_> =
            timeline.allocators.iter().map(|allocator| (allocator, allocator.end.at)).collect();
        let unfreed = timeline.map_moments(recording, &ends, |moment| {
            (
                moment.direct.len() as u64,
                moment.direct.iter().map(|call| call.size).fold(0, u64::saturating_add),
            )
        });
        for (index, process) in
            timeline.processes.iter().enumerate().filter(|(_, process)| !process.calls.is_empty())
        {
            let mut by_op: BTreeMap<Op, CallStats> = BTreeMap::new();
            process
                .calls
                .iter()
                .for_each(|((_, op), stats)| by_op.entry(*op).or_default().add(stats));
            let own = || {
                timeline
                    .allocators
                    .iter()
                    .zip(&unfreed)
                    .filter(|(allocator, _)| allocator.process == index)
            };
            let busiest =
                own().map(|(allocator, _)| allocator).max_by_key(|allocator| allocator.allocations);
            let main = (by_op.iter().filter(|(op, _)| op.effect() == Effect::Allocates))
                .max_by_key(|(_, stats)| stats.all.calls - stats.nested);
            let mut report = ProcessReport {
                pid: process.info.pid,
                name: process.info.name.clone(),
                rank: process.info.rank(),
                calls: by_op.iter().map(|(op, stats)| row(*op, stats)).collect(),
                unfreed_allocations: own().map(|(_, (calls, _))| calls).sum(),
                unfreed_bytes: own().map(|(_, (_, bytes))| *bytes).fold(0, u64::saturating_add),
                warnings: Vec::new(),
                trend: main.map(|(op, stats)| trend(*op, stats, timeline.call_window_ns)),
            };
            if report.unfreed_allocations > 0 {
                report.warnings.push(format!(
                    "{} ({}) had no matching free by the end. PyTorch's cache is not counted; libraries do keep a few on purpose.",
                    counted(report.unfreed_allocations, "allocation"),
                    bytes(report.unfreed_bytes)
                ));
            }
            report.warnings.extend(main.and_then(|(op, stats)| slow_tail(*op, stats)));
            report.warnings.extend(
                main.zip(report.trend.as_ref())
                    .and_then(|((_, stats), trend)| climb(timeline, busiest, stats, trend)),
            );
            reports.push(report);
        }
    }
    reports
}

fn row(op: Op, stats: &CallStats) -> CallRow {
    let outer = stats.sites.iter().filter(|(site, _)| !site.nested);
    CallRow {
        op: op.name(),
        count: stats.all.calls,
        nested: stats.nested,
        p50_ns: stats.quantile_ns(0.5),
        p99_ns: stats.quantile_ns(0.99),
        allocated_bytes: outer.map(|(_, load)| load.bytes).fold(0, u64::saturating_add),
        freed_bytes: stats.freed_bytes,
        failures: stats.failures,
    }
}

/// Ten of the timeline's windows make one here.
fn trend(op: Op, stats: &CallStats, fine_ns: u64) -> Trend {
    let mut coarse: BTreeMap<u64, Load> = BTreeMap::new();
    stats
        .windows
        .iter()
        .for_each(|(window, load)| coarse.entry(window / 10).or_default().add(load));
    let window_ns = fine_ns.saturating_mul(10);
    let window = |(number, load): (u64, Load)| Window {
        start_ns: number.saturating_mul(window_ns),
        calls: load.calls,
        mean_ns: load.mean_ns(),
        max_ns: load.max_ns,
        bytes: load.bytes,
    };
    Trend { op: op.name(), window_ns, windows: coarse.into_iter().map(window).collect() }
}

fn slow_tail(op: Op, stats: &CallStats) -> Option<String> {
    let (p50, p99) = (stats.quantile_ns(0.5), stats.quantile_ns(0.99));
    (stats.all.calls >= MIN_CALLS && ratio(p99, p50) >= SLOW_TAIL).then(|| {
        format!(
            "{} p99 ({}) is {:.0} times its p50 ({}), over {} calls.",
            op.name(),
            duration(p99),
            ratio(p99, p50),
            duration(p50),
            count(stats.all.calls)
        )
    })
}

/// Larger requests take longer anyway, so only the layout can tie a slowdown to fragmentation.
fn climb(
    timeline: &Timeline,
    allocator: Option<&History>,
    stats: &CallStats,
    trend: &Trend,
) -> Option<String> {
    let mut busy = trend.windows.iter().filter(|window| window.calls >= 10);
    let (early, late) = (busy.next()?, busy.next_back()?);
    if ratio(late.mean_ns, early.mean_ns) < 2.0 {
        return None;
    }
    let share = |window: &Window| {
        let allocator = allocator.filter(|allocator| allocator.has_tensors)?;
        let sample = allocator.series.iter().rfind(|sample| {
            sample.start.time_ns < window.start_ns.saturating_add(trend.window_ns)
        })?;
        (!sample.peak.partial).then(|| 100.0 * sample.peak.fragmentation())
    };
    let size_growth = ratio(late.bytes / late.calls, early.bytes / early.calls);
    let cause = match share(early).zip(share(late)) {
        _ if size_growth >= 2.0 => {
            format!("Requests also grew {size_growth:.1} times larger, which may explain it.")
        }
        Some((before, after)) if after >= before + 10.0 => {
            let own = stats
                .sites
                .iter()
                .filter(|(site, _)| is_allocator(&timeline.symbols, site.library));
            let whose = if own.map(|(_, load)| load.calls).sum::<u64>() * 2 < stats.all.calls {
                " Most of these calls are not PyTorch's."
            } else {
                ""
            };
            format!(
                "Fragmentation rose with it, from {before:.0}% to {after:.0}%, leaving the driver less room.{whose}"
            )
        }
        Some((before, after)) => format!(
            "The layout does not point to fragmentation ({before:.0}% then, {after:.0}% later)."
        ),
        None => "The capture has no layout to tie that to fragmentation.".into(),
    };
    Some(format!(
        "Mean {} latency climbed from {} to {}. {cause}",
        trend.op,
        duration(early.mean_ns),
        duration(late.mean_ns)
    ))
}
