//! Follows how full a simulated allocator gets.

use super::curve::Curve;
use super::trend::Trend;

/// An allocator just after one allocation. All are in bytes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Reading {
    pub size: u64,
    pub allocated: u64,
    pub reserved: u64,
    /// Reserved, less what could be given back.
    pub needed: u64,
    /// How much more could be needed before a request fails.
    pub left: i64,
}

#[derive(Debug, Clone)]
pub(super) struct Gauge {
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    pub peak_needed: u64,
    /// The least that was ever left.
    pub headroom: i64,
    /// Of what is left, negated so that trouble is upwards.
    pub fullness: Trend,
    /// Of what is idle and cannot be given back.
    pub stranded: Trend,
    pub curve: Curve,
}

impl Gauge {
    pub fn new(allocations: u64) -> Self {
        Self {
            peak_allocated: 0,
            peak_reserved: 0,
            peak_needed: 0,
            headroom: i64::MAX,
            fullness: Trend::default(),
            stranded: Trend::default(),
            curve: Curve::new(allocations),
        }
    }

    #[inline]
    pub fn add(&mut self, reading: &Reading) {
        let &Reading { size, allocated, reserved, needed, left } = reading;
        self.peak_allocated = self.peak_allocated.max(allocated);
        self.peak_reserved = self.peak_reserved.max(reserved);
        self.peak_needed = self.peak_needed.max(needed);
        self.stranded.add(size, needed.saturating_sub(allocated) as i64);
        self.curve.add(1, allocated, reserved);
        self.add_left(size, left);
    }

    /// Takes what is left after anyone took `size` bytes.
    #[inline]
    pub fn add_left(&mut self, size: u64, left: i64) {
        self.headroom = self.headroom.min(left);
        self.fullness.add(size, -left);
    }
}
