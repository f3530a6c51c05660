//! What is remembered of one process's CUDA calls.

use crate::state::{Call, Seen};
use crate::units::SECOND;
use hdrhistogram::Histogram;
use ingcap::{Effect, Op, StackId, StringId};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// The trend has at most about this many windows.
const WINDOWS: u64 = 120;
/// A longer call is damage, and would only make the histogram huge.
const LONGEST_CALL_NS: u64 = 3600 * SECOND;

/// Keyed by device and call.
pub(crate) type Calls = BTreeMap<(u8, Op), CallStats>;

#[derive(Debug, Clone)]
pub(crate) struct CallStats {
    pub all: Load,
    pub failures: u64,
    /// Driver calls made inside runtime calls, whose memory is counted there.
    pub nested: u64,
    pub freed_bytes: u64,
    latency: Histogram<u64>,
    /// By the window's number since the capture began.
    pub windows: BTreeMap<u64, Load>,
    pub sites: FxHashMap<CallSite, Load>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct CallSite {
    pub stack: StackId,
    pub library: StringId,
    pub nested: bool,
    pub in_empty_cache: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Load {
    pub calls: u64,
    pub total_ns: u64,
    pub max_ns: u64,
    /// Allocated by calls that succeeded.
    pub bytes: u64,
}

impl Load {
    pub fn add(&mut self, other: &Load) {
        self.calls += other.calls;
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
        self.max_ns = self.max_ns.max(other.max_ns);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }

    pub fn mean_ns(&self) -> u64 {
        self.total_ns.checked_div(self.calls).unwrap_or(0)
    }
}

impl Default for CallStats {
    fn default() -> Self {
        Self {
            all: Load::default(),
            failures: 0,
            nested: 0,
            freed_bytes: 0,
            latency: Histogram::new(2).expect("two digits are within the histogram's range"),
            windows: BTreeMap::new(),
            sites: FxHashMap::default(),
        }
    }
}

impl CallStats {
    pub(super) fn call(&mut self, call: &Call, seen: &Seen, window_ns: u64) {
        let allocated = call.op.effect() == Effect::Allocates && call.succeeded;
        let ns = call.duration_ns.min(LONGEST_CALL_NS);
        let load = Load {
            calls: 1,
            total_ns: ns,
            max_ns: ns,
            bytes: if allocated { call.size } else { 0 },
        };
        let site = CallSite {
            stack: seen.stack(),
            library: call.library,
            nested: call.nested,
            in_empty_cache: seen.in_empty_cache(),
        };
        self.all.add(&load);
        self.failures += u64::from(!call.succeeded);
        self.nested += u64::from(site.nested);
        if let (Some(size), false) = (call.freed, allocated) {
            self.freed_bytes = self.freed_bytes.saturating_add(size);
        }
        // The histogram grows to fit, so this cannot fail.
        let _ = self.latency.record(ns);
        self.windows.entry(seen.time_ns() / window_ns).or_default().add(&load);
        self.sites.entry(site).or_default().add(&load);
    }

    pub fn add(&mut self, other: &CallStats) {
        self.all.add(&other.all);
        self.failures += other.failures;
        self.nested += other.nested;
        self.freed_bytes = self.freed_bytes.saturating_add(other.freed_bytes);
        let _ = self.latency.add(&other.latency);
        other
            .windows
            .iter()
            .for_each(|(window, load)| self.windows.entry(*window).or_default().add(load));
        other.sites.iter().for_each(|(site, load)| self.sites.entry(*site).or_default().add(load));
    }

    /// To within 1%.
    pub fn quantile_ns(&self, quantile: f64) -> u64 {
        self.latency.value_at_quantile(quantile).min(self.all.max_ns)
    }
}

/// A round length that cuts `duration_ns` into a bounded number of windows. Ten of them are round too.
pub(super) fn window_ns(duration_ns: u64) -> u64 {
    let lengths = (3..18).flat_map(|power| [1, 3, 6].map(|digit| digit * 10_u64.pow(power)));
    lengths.into_iter().find(|length| duration_ns / length < WINDOWS).unwrap_or(u64::MAX / WINDOWS)
}
