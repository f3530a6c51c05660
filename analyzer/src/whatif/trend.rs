//! Whether the need for memory was still rising when a recording ended.
//!
//! The clock is bytes allocated. Unlike time or a count of requests, it gives a pause or a swarm
//! of tiny tensors no weight.

/// Between this many and twice as many stretches are kept.
const STRETCHES: usize = 128;
/// The second half of the run is cut into this many windows for the fit.
const WINDOWS: usize = 8;
/// A rise counts only as far as it stands this many standard errors clear of the noise.
const CONFIDENCE: f64 = 3.0;

/// A level during one or more allocations.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Stretch {
    bytes: f64,
    /// The level, integrated over `bytes`.
    area: f64,
    pub highest: i64,
    last: i64,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Trend {
    stretches: Vec<Stretch>,
    /// The bytes after which a stretch is full.
    width: f64,
}

impl Trend {
    pub fn add(&mut self, next: &Stretch) {
        match self.stretches.last_mut() {
            Some(open) if open.bytes <= self.width => open.absorb(next),
            _ => self.push(*next),
        }
    }

    #[cold]
    fn push(&mut self, next: Stretch) {
        while self.stretches.len() >= 2 * STRETCHES {
            self.width = (2.0 * self.width).max(self.total() / (2 * STRETCHES) as f64);
            let width = self.width;
            self.stretches.dedup_by(|later, earlier| {
                let joins = earlier.bytes <= width;
                if joins {
                    earlier.absorb(later);
                }
                joins
            });
        }
        self.stretches.push(next);
    }

    /// How far the last level is above anything in the first half of the run.
    pub fn overshoot(&self) -> u64 {
        self.stretches.last().map_or(0, |stretch| self.above_first_half(stretch.last))
    }

    /// The highest level, and how far that is above anything in the first half of the run.
    pub fn high(&self) -> (i64, u64) {
        let highest = self.stretches.iter().map(|stretch| stretch.highest).max().unwrap_or(0);
        (highest, self.above_first_half(highest))
    }

    fn above_first_half(&self, level: i64) -> u64 {
        let half = self.total() / 2.0;
        let early =
            self.spans().take_while(|(start, _)| *start < half).map(|(_, stretch)| stretch.highest);
        early.max().map_or(0, |highest| level.saturating_sub(highest).max(0) as u64)
    }

    /// The steady rise over the second half of the run, by a least-squares fit.
    pub fn rise(&self) -> u64 {
        let half = self.total() / 2.0;
        let width = half / WINDOWS as f64;
        let levels: [f64; WINDOWS] = std::array::from_fn(|index| {
            let from = half + index as f64 * width;
            let shares = self.spans().map(|(start, stretch)| {
                let overlap = (start + stretch.bytes).min(from + width) - start.max(from);
                if overlap > 0.0 { stretch.area * overlap / stretch.bytes } else { 0.0 }
            });
            shares.sum::<f64>() / width
        });
        let mean = levels.iter().sum::<f64>() / WINDOWS as f64;
        let points = || {
            (0..).zip(levels).map(|(x, y)| (f64::from(x) - (WINDOWS - 1) as f64 / 2.0, y - mean))
        };
        let spread: f64 = points().map(|(x, _)| x * x).sum();
        let slope = points().map(|(x, y)| x * y).sum::<f64>() / spread;
        let residue: f64 = points().map(|(x, y)| (y - slope * x).powi(2)).sum();
        let error = (residue / (WINDOWS - 2) as f64 / spread).sqrt();
        // The cast turns a fall, and the NaN of an empty run, into zero.
        ((slope - CONFIDENCE * error) * WINDOWS as f64) as u64
    }

    fn total(&self) -> f64 {
        self.stretches.iter().map(|stretch| stretch.bytes).sum()
    }

    fn spans(&self) -> impl Iterator<Item = (f64, &Stretch)> {
        self.stretches.iter().scan(0.0, |start, stretch| {
            Some((std::mem::replace(start, *start + stretch.bytes), stretch))
        })
    }
}

impl Stretch {
    /// The level after an allocation of `size` bytes.
    #[inline]
    pub fn new(size: u64, level: i64) -> Self {
        Self { bytes: size as f64, area: size as f64 * level as f64, highest: level, last: level }
    }

    #[inline]
    pub fn absorb(&mut self, later: &Stretch) {
        self.last = later.last;
        self.bytes += later.bytes;
        self.area += later.area;
        self.highest = self.highest.max(later.highest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trend(level: impl FnMut(i64) -> i64) -> Trend {
        let mut trend = Trend::default();
        (0..10_000).map(level).for_each(|level| trend.add(&Stretch::new(1000, level)));
        assert!(trend.stretches.len() <= 2 * STRETCHES);
        trend
    }

    #[test]
    fn a_leak_under_a_sawtooth_rises_by_its_slope() {
        // 10 a step over 5,000 steps.
        let rise = trend(|step| 10 * step + 100 * (step % 50)).rise();
        assert!((49_000..=50_500).contains(&rise), "{rise}");
    }

    #[test]
    fn noise_and_an_early_ramp_do_not_rise() {
        let mut rng = fastrand::Rng::with_seed(1);
        assert_eq!(trend(|step| 100 * step.min(2000) + rng.i64(0..50_000)).rise(), 0);
        assert_eq!(Trend::default().rise(), 0);
    }

    #[test]
    fn a_late_burst_overshoots() {
        assert_eq!(trend(|step| if step == 9999 { 700 } else { step % 201 }).overshoot(), 500);
    }
}
