//! The places in a run that a reader goes to first, and the stretches around them that are kept in
//! full detail. All are counted in events.

use crate::program::Step;
use crate::timeline::History;
use serde::Serialize;
use std::ops::RangeInclusive;

/// Outside any step, a jump shows this many allocations: each is then several pixels wide.
const SHOWN_ALLOCATIONS: f64 = 150.0;
/// What led to a moment matters more than what followed it.
const SHARE_BEFORE: f64 = 0.8;
/// The stretches are planned for this share of the allowance. The rest is for the tensors that are
/// live when they begin.
const PLANNED_SHARE: f64 = 0.6;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Name {
    Step,
    Peak,
    Retry,
    Oom,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub(super) struct Place {
    pub name: Name,
    /// Where the cursor goes.
    pub event: u64,
    /// What is brought into view.
    from: u64,
    to: u64,
}

/// The most important comes last. `read` are the steps whose layers are known, among `all`.
pub(super) fn places(history: &History, read: &[Step], all: &[Step]) -> Vec<Place> {
    let progress = Progress::of(history);
    let around = |name, event: u64| {
        let step = all.iter().rfind(|step| step.start.events <= event);
        let near = progress.around(event, SHOWN_ALLOCATIONS);
        let (from, to) = step.map_or((*near.start(), *near.end()), |step| {
            (step.start.events, step.end.events.max(event))
        });
        Place { name, event, from, to }
    };
    let step = typical(read).map(|step| {
        let (from, to) = (step.start.events, step.end.events);
        let backward = step.passes.get(1).map(|pass| pass.start.events);
        Place { name: Name::Step, event: backward.unwrap_or(from.midpoint(to)), from, to }
    });
    let fatal = history.fatal().map(|failure| around(Name::Oom, failure.mark.at.events));
    let peak = if fatal.is_some() { &history.peak_allocated } else { history.fatal_or_peak() };
    // A peak that was never raised lies at no position.
    let peak = (peak.at >= history.start.at).then(|| around(Name::Peak, peak.at.events));
    let retries = history.retries.kept.iter().filter(|_| fatal.is_none());
    let retry = retries.max_by_key(|retry| retry.mark.counters.active());
    let retry = retry.map(|retry| around(Name::Retry, retry.mark.at.events));
    [step, retry, peak, fatal].into_iter().flatten().collect()
}

/// The step with the median peak. The first warms up, and the last may be cut short.
fn typical(steps: &[Step]) -> Option<&Step> {
    let whole = steps.get(usize::from(steps.len() > 2)..steps.len().checked_sub(1)?)?;
    let mut whole: Vec<&Step> = whole.iter().collect();
    whole.sort_by_key(|step| step.peak);
    whole.get(whole.len() / 2).copied()
}

/// In order and apart, with about `lives` tensors in all.
pub(super) fn in_full(
    history: &History,
    places: &[Place],
    lives: usize,
) -> Vec<RangeInclusive<u64>> {
    let progress = Progress::of(history);
    if progress.total() <= 0.9 * lives as f64 {
        return vec![0..=u64::MAX];
    }
    let each = PLANNED_SHARE * lives as f64 / places.len().max(1) as f64;
    let mut wanted: Vec<_> = (places.iter())
        .map(|place| {
            let length = progress.at(place.to) - progress.at(place.from);
            let spare = (each - length) / 2.0;
            match spare >= 0.0 {
                true => progress.moved(place.from, -spare)..=progress.moved(place.to, spare),
                false => progress.around(place.event, each),
            }
        })
        .collect();
    wanted.sort_by_key(|range| *range.start());
    wanted.dedup_by(|next, last| {
        let overlaps = next.start() <= last.end();
        if overlaps {
            *last = *last.start()..=*next.end().max(last.end());
        }
        overlaps
    });
    wanted
}

/// Events against the allocations until then, from which either is estimated for the other.
struct Progress(Vec<[f64; 2]>);

impl Progress {
    fn of(history: &History) -> Self {
        let mut made = 0.0;
        let mut knots = Vec::new();
        for sample in &history.series {
            knots.push([sample.start.events as f64, made]);
            made += sample.allocations as f64;
        }
        knots.push([history.end.at.events as f64, made]);
        Self(knots)
    }

    fn total(&self) -> f64 {
        self.0[self.0.len() - 1][1]
    }

    fn at(&self, event: u64) -> f64 {
        self.interpolate(0, event as f64)
    }

    fn moved(&self, event: u64, allocations: f64) -> u64 {
        let reached = self.interpolate(1, self.at(event) + allocations) as u64;
        if allocations < 0.0 { reached.min(event) } else { reached.max(event) }
    }

    fn around(&self, event: u64, allocations: f64) -> RangeInclusive<u64> {
        let before = SHARE_BEFORE * allocations;
        self.moved(event, -before)..=self.moved(event, allocations - before)
    }

    fn interpolate(&self, given: usize, value: f64) -> f64 {
        let next = self.0.partition_point(|knot| knot[given] <= value);
        let (low, high) = (self.0[next.saturating_sub(1)], self.0[next.min(self.0.len() - 1)]);
        let (run, rise) = (high[given] - low[given], high[1 - given] - low[1 - given]);
        low[1 - given] + if run > 0.0 { rise * (value - low[given]) / run } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_is_measured_in_allocations_however_many_events_they_take() {
        // One allocation in ten events, and then one in two.
        let progress = Progress(vec![[0.0, 0.0], [1000.0, 100.0], [2000.0, 600.0]]);
        assert_eq!(progress.around(1000, 100.0), 200..=1040);
        assert_eq!(progress.around(100, 10_000.0), 0..=2000);
    }
}
