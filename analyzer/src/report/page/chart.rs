//! The ledger over time, and the incidents marked on it.

use super::Chosen;
use crate::report::allocator::rows;
use crate::timeline::{Failure, Ledger, Position};
use serde::Serialize;

/// A pause shorter than this share of the run cannot be seen, and gets no point of its own.
const VISIBLE_PAUSE: u64 = 500;

#[derive(Serialize)]
pub(super) struct Chart {
    /// The ledger's rows, by name and label.
    bands: Vec<(&'static str, &'static str)>,
    /// Time, events so far, and each band's bytes. A point holds until the next.
    points: Vec<(u64, u64, Vec<Option<u64>>)>,
    markers: Vec<Marker>,
    /// Stretches of time whose events were lost.
    gaps: Vec<(u64, u64)>,
    total: Option<u64>,
    cap: Option<u64>,
}

#[derive(Serialize)]
struct Marker {
    /// `fatal`, `caught`, `retry` or `onset`.
    kind: &'static str,
    time_ns: u64,
    events: u64,
    bytes: Option<u64>,
}

type Point = (Position, Ledger);

pub(super) fn chart(chosen: &Chosen) -> Chart {
    let Chosen { allocator, timeline, detail, .. } = *chosen;
    let mut points = thin(history(chosen), detail.points);
    let exact = [&allocator.peak_allocated, &allocator.peak_reserved, allocator.fatal_or_peak()];
    // A peak that was never raised lies at no position.
    let exact = exact.into_iter().filter(|mark| mark.at >= allocator.start.at);
    points.extend(exact.map(|mark| (mark.at, allocator.ledger(mark))));
    points.sort_by_key(|(at, _)| (at.events, at.time_ns));

    let tensors_known = allocator.has_tensors || allocator.own_calls == 0;
    let points: Vec<_> =
        points.iter().map(|(at, ledger)| (at, rows(ledger, tensors_known))).collect();
    // Some rows appear only at some times. Each goes in after the row that it followed there.
    let mut bands: Vec<(&str, &str)> = Vec::new();
    for (_, rows) in &points {
        let mut next = 0;
        for row in rows {
            next = 1 + bands.iter().position(|band| band.0 == row.name).unwrap_or_else(|| {
                bands.insert(next, (row.name, row.label));
                next
            });
        }
    }
    let points = points.iter().map(|(at, rows)| {
        let bytes = |name| rows.iter().find(|row| row.name == name).map_or(Some(0), |r| r.bytes);
        (at.time_ns, at.events, bands.iter().map(|band| bytes(band.0)).collect())
    });
    let gaps = timeline.gaps.iter().take(detail.markers);
    Chart {
        points: points.collect(),
        bands,
        markers: markers(chosen),
        gaps: gaps.map(|gap| (gap.time_ns.start, gap.time_ns.end)).collect(),
        total: allocator.total,
        cap: allocator.cap_bytes(),
    }
}

/// Each stretch at its busiest, and as it ended where a pause follows.
fn history(chosen: &Chosen) -> Vec<Point> {
    let allocator = chosen.allocator;
    let (start, end) = (allocator.start.at, allocator.end.at);
    let pause = end.time_ns.saturating_sub(start.time_ns) / VISIBLE_PAUSE;
    let mut points = Vec::new();
    for (index, sample) in allocator.series.iter().enumerate() {
        points.push((sample.start, allocator.ledger_of(sample)));
        let next = allocator.series.get(index + 1).map(|next| next.start);
        if next.is_none_or(|next| next.time_ns.saturating_sub(sample.end_ns) > pause) {
            let at = Position { time_ns: sample.end_ns, ..next.unwrap_or(end) };
            points.push((at, allocator.ledger_after(sample)));
        }
    }
    points.extend(points.last().map(|(_, ledger)| (end, ledger.clone())));
    points
}

/// Of each group of neighbours, keeps the most in use, the most held, and the last.
fn thin(points: Vec<Point>, most: usize) -> Vec<Point> {
    if points.len() <= most {
        return points;
    }
    let in_use = |ledger: &Ledger| ledger.live + ledger.rounding + ledger.pending;
    let held = |ledger: &Ledger| ledger.reserved() + ledger.direct;
    let mut kept = vec![points[0].clone()];
    for group in points[1..].chunks(points.len().div_ceil((most / 3).max(1))) {
        let highest = |measure: &dyn Fn(&Ledger) -> u64| {
            (0..group.len()).rev().max_by_key(|&index| measure(&group[index].1))
        };
        let wanted = [highest(&in_use), highest(&held), Some(group.len() - 1)];
        let indexes = (0..group.len()).filter(|index| wanted.contains(&Some(*index)));
        kept.extend(indexes.map(|index| group[index].clone()));
    }
    kept
}

fn markers(chosen: &Chosen) -> Vec<Marker> {
    let Chosen { allocator, detail, .. } = *chosen;
    let marker = |kind, failure: &Failure| Marker {
        kind,
        time_ns: failure.mark.at.time_ns,
        events: failure.mark.at.events,
        bytes: (kind != "retry").then_some(failure.event.size),
    };
    let spread = |kind, all: Vec<&Failure>| {
        let step = all.len().div_ceil(detail.markers.max(1)).max(1);
        all.into_iter().step_by(step).map(|failure| marker(kind, failure)).collect::<Vec<_>>()
    };
    let mut markers = spread("retry", allocator.retries.kept.iter().collect());
    markers.extend(spread("caught", allocator.failures().filter(|f| f.survived).collect()));
    markers.extend(chosen.onset().map(|at| Marker {
        kind: "onset",
        time_ns: chosen.onset_ns.unwrap_or(at.time_ns),
        events: at.events,
        bytes: None,
    }));
    markers.extend(allocator.fatal().map(|failure| marker("fatal", failure)));
    markers
}

impl Chosen<'_> {
    /// The start of the stretch in which the trouble began.
    pub(super) fn onset(&self) -> Option<Position> {
        let onset_ns = self.onset_ns?;
        let sample = self.allocator.series.iter().find(|sample| sample.end_ns >= onset_ns);
        sample.map(|sample| sample.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_brief_peaks_of_use_and_of_reserve() {
        let point = |events| {
            let (live, releasable) = match events {
                1234 => (900, 0),
                1235 => (1, 2000),
                _ => (10, 10),
            };
            (
                Position { events, ..Position::default() },
                Ledger { live, releasable, ..Ledger::default() },
            )
        };
        let kept = thin((0..5000).map(point).collect(), 30);
        assert!(kept.len() <= 31);
        for events in [0, 1234, 1235, 4999] {
            assert!(kept.iter().any(|(at, _)| at.events == events), "{events}");
        }
    }
}
