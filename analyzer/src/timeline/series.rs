//! An allocator over time, thinned to a bounded number of samples that keep the extremes.

use crate::state::{Counters, Position};

/// The window is cut this many times by events and as many by time, so that both a burst and a
/// long calm stay visible.
const CUTS: u64 = 512;

/// One stretch of an allocator's history.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Sample {
    pub(super) bucket: u64,
    pub start: Position,
    pub end_ns: u64,
    /// When most was in use.
    pub peak: Counters,
    /// At the stretch's end.
    pub last: Counters,
    pub min_allocated: u64,
    pub min_pinned: u64,
    pub max_reserved: u64,
    /// Tensors, and the allocating calls that were not for a recorded tensor.
    pub allocations: u64,
    /// The most held through CUDA calls that PyTorch's allocator did not make.
    pub direct: u64,
    /// Held by other processes, where NVML tells them from this one.
    pub others: Option<u64>,
    /// A reading of the GPU's free bytes, plus all that was accounted for at that time.
    pub(super) accounted: Option<u64>,
    /// What the allocator could hold in all: its reserved bytes plus the GPU's free bytes.
    pub capacity: Option<u64>,
}

impl Sample {
    pub(super) fn new(bucket: u64, start: Position, now: Counters, direct: u64) -> Self {
        Self {
            bucket,
            start,
            end_ns: start.time_ns,
            peak: now,
            last: now,
            min_allocated: now.allocated,
            min_pinned: now.pinned,
            max_reserved: now.reserved,
            direct,
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn observe(&mut self, time_ns: u64, now: &Counters, direct: u64) {
        if now.active() > self.peak.active() {
            self.peak = *now;
        }
        (self.end_ns, self.last) = (time_ns, *now);
        self.min_allocated = self.min_allocated.min(now.allocated);
        self.min_pinned = self.min_pinned.min(now.pinned);
        self.max_reserved = self.max_reserved.max(now.reserved);
        self.direct = self.direct.max(direct);
    }

    fn merge(&mut self, later: &Sample) {
        self.observe(later.end_ns, &later.peak, later.direct);
        self.observe(later.end_ns, &later.last, later.direct);
        self.min_allocated = self.min_allocated.min(later.min_allocated);
        self.min_pinned = self.min_pinned.min(later.min_pinned);
        self.max_reserved = self.max_reserved.max(later.max_reserved);
        self.allocations += later.allocations;
        self.others = later.others.or(self.others);
        self.accounted = later.accounted.or(self.accounted);
    }
}

pub(super) fn append(series: &mut Vec<Sample>, later: Vec<Sample>) {
    for sample in later {
        match series.last_mut() {
            Some(last) if last.bucket >= sample.bucket => last.merge(&sample),
            _ => series.push(sample),
        }
    }
}

/// Gives every sample the nearest earlier reading, or failing that the first one.
pub(super) fn fill_capacity(series: &mut [Sample]) {
    let mut others = series.iter().find_map(|sample| sample.others);
    let mut accounted = series.iter().find_map(|sample| sample.accounted);
    for sample in series {
        (others, accounted) = (sample.others.or(others), sample.accounted.or(accounted));
        (sample.others, sample.accounted) = (others, accounted);
        // The allocator could evidently hold what it did hold.
        sample.capacity = accounted.map(|accounted| {
            accounted
                .saturating_sub(sample.direct.saturating_add(others.unwrap_or(0)))
                .max(sample.max_reserved)
        });
    }
}

/// Numbers the stretches. The number depends on the position alone, so spans agree on it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Buckets {
    first: Position,
    events_each: u64,
    ns_each: u64,
    current: u64,
    ends_at: (u64, u64),
}

impl Buckets {
    pub fn new(first: Position, last: Position) -> Self {
        Self {
            first,
            events_each: last.events.saturating_sub(first.events) / CUTS + 1,
            ns_each: last.time_ns.saturating_sub(first.time_ns) / CUTS + 1,
            current: 0,
            ends_at: (0, 0),
        }
    }

    #[inline]
    pub fn at(&mut self, position: Position) -> u64 {
        if position.events >= self.ends_at.0 || position.time_ns >= self.ends_at.1 {
            let by_events =
                (position.events.saturating_sub(self.first.events) / self.events_each).min(CUTS);
            let by_time =
                (position.time_ns.saturating_sub(self.first.time_ns) / self.ns_each).min(CUTS);
            self.current = by_events + by_time;
            self.ends_at = (
                self.first.events + (by_events + 1) * self.events_each,
                self.first.time_ns + (by_time + 1) * self.ns_each,
            );
        }
        self.current
    }
}
