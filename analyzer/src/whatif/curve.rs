//! A replay's memory over time, thinned to a bounded number of points that keep the peaks.

use crate::timeline::Position;

/// About one point for every two pixels of a chart.
const MOST_POINTS: u64 = 512;

/// The highest levels, in bytes, during a stretch of allocations.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CurvePoint {
    /// How many allocations had been asked for when the stretch ended.
    pub allocations: u64,
    /// Where in the recording that was. Made-up requests leave it at its default.
    pub at: Position,
    pub allocated: u64,
    pub reserved: u64,
}

/// How many of a run's `allocations` make one point.
pub(super) fn stretch(allocations: u64) -> u64 {
    allocations.div_ceil(MOST_POINTS).max(1)
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Curve {
    stretch: u64,
    points: Vec<CurvePoint>,
}

impl Curve {
    pub fn new(allocations: u64) -> Self {
        Self { stretch: stretch(allocations), points: Vec::new() }
    }

    /// Takes the highest levels among the next `allocations`.
    #[inline]
    pub fn add(&mut self, allocations: u64, allocated: u64, reserved: u64) {
        let (before, full) = (self.allocations(), self.points.len() as u64 * self.stretch);
        if before >= full {
            self.points.push(CurvePoint::default());
        }
        if let Some(open) = self.points.last_mut() {
            open.allocations = before + allocations;
            open.allocated = open.allocated.max(allocated);
            open.reserved = open.reserved.max(reserved);
        }
    }

    fn allocations(&self) -> u64 {
        self.points.last().map_or(0, |point| point.allocations)
    }

    /// `landmarks` holds the position at which each stretch ends.
    pub fn points(&self, landmarks: &[Position]) -> Vec<CurvePoint> {
        let at = |index: usize| landmarks.get(index).or(landmarks.last()).copied();
        let points = self.points.iter().enumerate();
        points
            .map(|(index, &point)| CurvePoint { at: at(index).unwrap_or_default(), ..point })
            .collect()
    }
}
