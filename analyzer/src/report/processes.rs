//! The CUDA calls of each process: counts, latency, and their trend.

use super::Analysis;
use crate::timeline::{CallStats, History, Load, Timeline, is_allocator};
use crate::units::ratio;
use ingcap::{Effect, Op};
use serde::Serialize;
use std::collections::BTreeMap;

/// A p99 this many times the p50 is worth a warning, given enough calls for a p99.
const SLOW_TAIL: f64 = 10.0;
const MIN_CALLS: u64 = 100;
/// This many of the timeline's windows make one of a trend, which then fits on a screen.
const FINE_WINDOWS: u64 = 10;
/// The mean of fewer calls than this is noise.
const MIN_WINDOW_CALLS: u64 = 10;
/// Latency or size has grown when it has doubled: less happens by chance on a busy node.
const GROWN: f64 = 2.0;
/// A smaller rise in the share of pinned cache comes and goes with each step.
const FRAGMENTATION_ROSE: f64 = 0.1;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Warning {
    Unfreed {
        allocations: u64,
        bytes: u64,
    },
    SlowTail {
        op: Op,
        p50_ns: u64,
        p99_ns: u64,
        calls: u64,
    },
    /// The mean latency of the first busy window, and of the last.
    Slowdown {
        op: Op,
        from_ns: u64,
        to_ns: u64,
        beside: Beside,
    },
}

/// What else changed while calls got slower. Fragmentation is a share of reserved memory.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Beside {
    LargerRequests { times: f64 },
    MoreFragmentation { from: f64, to: f64, mostly_pytorchs: bool },
    SameFragmentation { from: f64, to: f64 },
    NoLayout,
}

#[derive(Debug, Serialize)]
pub(crate) struct ProcessReport {
    pub pid: u32,
    pub name: String,
    pub rank: Option<u32>,
    pub calls: Vec<CallRow>,
    /// Live at the end, leaving out PyTorch's cache.
    pub unfreed_allocations: u64,
    pub unfreed_bytes: u64,
    pub warnings: Vec<Warning>,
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
                let (allocations, bytes) = (report.unfreed_allocations, report.unfreed_bytes);
                report.warnings.push(Warning::Unfreed { allocations, bytes });
            }
            report.warnings.extend(main.and_then(|(op, stats)| slow_tail(*op, stats)));
            report.warnings.extend(
                main.zip(report.trend.as_ref()).and_then(|((op, stats), trend)| {
                    slowdown(timeline, busiest, *op, stats, trend)
                }),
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

fn trend(op: Op, stats: &CallStats, fine_ns: u64) -> Trend {
    let mut coarse: BTreeMap<u64, Load> = BTreeMap::new();
    stats
        .windows
        .iter()
        .for_each(|(window, load)| coarse.entry(window / FINE_WINDOWS).or_default().add(load));
    let window_ns = fine_ns.saturating_mul(FINE_WINDOWS);
    let window = |(number, load): (u64, Load)| Window {
        start_ns: number.saturating_mul(window_ns),
        calls: load.calls,
        mean_ns: load.mean_ns(),
        max_ns: load.max_ns,
        bytes: load.bytes,
    };
    Trend { op: op.name(), window_ns, windows: coarse.into_iter().map(window).collect() }
}

fn slow_tail(op: Op, stats: &CallStats) -> Option<Warning> {
    let (p50_ns, p99_ns, calls) =
        (stats.quantile_ns(0.5), stats.quantile_ns(0.99), stats.all.calls);
    (calls >= MIN_CALLS && ratio(p99_ns, p50_ns) >= SLOW_TAIL).then_some(Warning::SlowTail {
        op,
        p50_ns,
        p99_ns,
        calls,
    })
}

/// Larger requests take longer anyway, so only the layout can tie a slowdown to fragmentation.
fn slowdown(
    timeline: &Timeline,
    allocator: Option<&History>,
    op: Op,
    stats: &CallStats,
    trend: &Trend,
) -> Option<Warning> {
    let mut busy = trend.windows.iter().filter(|window| window.calls >= MIN_WINDOW_CALLS);
    let (early, late) = (busy.next()?, busy.next_back()?);
    if ratio(late.mean_ns, early.mean_ns) < GROWN {
        return None;
    }
    let share = |window: &Window| {
        let allocator = allocator.filter(|allocator| allocator.has_tensors)?;
        let sample = allocator.series.iter().rfind(|sample| {
            sample.start.time_ns < window.start_ns.saturating_add(trend.window_ns)
        })?;
        (!sample.peak.partial).then(|| sample.peak.fragmentation())
    };
    let times = ratio(late.bytes / late.calls, early.bytes / early.calls);
    let beside = match share(early).zip(share(late)) {
        _ if times >= GROWN => Beside::LargerRequests { times },
        Some((from, to)) if to >= from + FRAGMENTATION_ROSE => {
            let own = stats
                .sites
                .iter()
                .filter(|(site, _)| is_allocator(&timeline.symbols, site.library));
            let own_calls: u64 = own.map(|(_, load)| load.calls).sum();
            Beside::MoreFragmentation {
                from,
                to,
                mostly_pytorchs: own_calls * 2 >= stats.all.calls,
            }
        }
        Some((from, to)) => Beside::SameFragmentation { from, to },
        None => Beside::NoLayout,
    };
    Some(Warning::Slowdown { op, from_ns: early.mean_ns, to_ns: late.mean_ns, beside })
}
