//! Follows how full a simulated allocator gets.

use super::curve::Curve;
use super::trend::{Stretch, Trend};

/// A run is summed up in about this many readings: several for each point of its curve.
const READINGS: u64 = 4096;

/// An allocator's highest levels, in bytes, just after each of a few allocations.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Reading {
    allocations: u64,
    allocated: u64,
    reserved: u64,
    /// Reserved, less what could be given back.
    needed: u64,
    fullness: Stretch,
    stranded: Stretch,
}

impl Reading {
    /// After an allocation of `size` bytes, beyond which `left` more could be needed.
    #[inline]
    pub fn new(size: u64, allocated: u64, reserved: u64, needed: u64, left: i64) -> Self {
        let stranded = Stretch::new(size, needed.saturating_sub(allocated) as i64);
        let fullness = Stretch::new(size, -left);
        Self { allocations: 1, allocated, reserved, needed, fullness, stranded }
    }

    /// After another library took `size` bytes.
    pub fn outside(size: u64, left: i64) -> Self {
        Self { allocations: 0, ..Self::new(size, 0, 0, 0, left) }
    }

    #[inline]
    fn absorb(&mut self, later: &Reading) {
        self.allocations += later.allocations;
        self.allocated = self.allocated.max(later.allocated);
        self.reserved = self.reserved.max(later.reserved);
        self.needed = self.needed.max(later.needed);
        self.fullness.absorb(&later.fullness);
        self.stranded.absorb(&later.stranded);
    }
}

/// Joins the readings of consecutive allocations, so that counting them again is cheap.
pub(super) struct Readings {
    allocations_each: u64,
    list: Vec<Reading>,
}

impl Readings {
    pub fn new(allocations: u64) -> Self {
        Self { allocations_each: (allocations / READINGS).max(1), list: Vec::new() }
    }

    #[inline]
    pub fn add(&mut self, reading: Reading) {
        match self.list.last_mut() {
            Some(open) if open.allocations < self.allocations_each => open.absorb(&reading),
            _ => self.list.push(reading),
        }
    }

    pub fn take(&mut self) -> Vec<Reading> {
        std::mem::take(&mut self.list)
    }
}

#[derive(Debug, Clone, PartialEq)]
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

    pub fn add(&mut self, reading: &Reading) {
        self.headroom = self.headroom.min(-reading.fullness.highest);
        self.fullness.add(&reading.fullness);
        if reading.allocations > 0 {
            self.peak_allocated = self.peak_allocated.max(reading.allocated);
            self.peak_reserved = self.peak_reserved.max(reading.reserved);
            self.peak_needed = self.peak_needed.max(reading.needed);
            self.stranded.add(&reading.stranded);
            self.curve.add(reading.allocations, reading.allocated, reading.reserved);
        }
    }
}
