//! How long CUDA's memory calls took, over time.

use super::Chosen;
use crate::timeline::Load;
use ingcap::Effect;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Those that allocate come first, then those that free, and of each the slowest in all.
const MOST_CALLS: usize = 6;

#[derive(Serialize)]
pub(super) struct Latency {
    call: &'static str,
    calls: u64,
    failures: u64,
    median_ns: u64,
    p99_ns: u64,
    max_ns: u64,
    window_ns: u64,
    /// The window's number, its calls, their mean and the slowest.
    windows: Vec<(u64, u64, u64, u64)>,
}

pub(super) fn latency(chosen: &Chosen) -> Vec<Latency> {
    let Chosen { timeline, history, detail, .. } = *chosen;
    let calls = timeline.processes[history.process].calls.iter();
    let mut calls: Vec<_> = calls.filter(|((device, _), _)| *device == history.device).collect();
    calls.sort_by_key(|((_, op), stats)| {
        // A call that only ever ran inside another repeats what that one shows.
        let repeats = stats.nested == stats.all.calls;
        let kind = (op.effect() != Effect::Allocates, op.effect() != Effect::Frees);
        (repeats, kind, Reverse(stats.all.total_ns))
    });
    calls.truncate(MOST_CALLS);
    let each = calls.into_iter().map(|((_, op), stats)| {
        let numbers = || stats.windows.keys().copied();
        let span = numbers().next_back().unwrap_or(0) - numbers().next().unwrap_or(0);
        let joined = span / detail.windows.max(1) as u64 + 1;
        let mut windows: BTreeMap<u64, Load> = BTreeMap::new();
        for (number, load) in &stats.windows {
            windows.entry(number / joined).or_default().add(load);
        }
        Latency {
            call: op.name(),
            calls: stats.all.calls,
            failures: stats.failures,
            median_ns: stats.quantile_ns(0.5),
            p99_ns: stats.quantile_ns(0.99),
            max_ns: stats.all.max_ns,
            window_ns: timeline.call_window_ns.saturating_mul(joined),
            windows: windows.iter().map(|(n, w)| (*n, w.calls, w.mean_ns(), w.max_ns)).collect(),
        }
    });
    each.collect()
}
