//! The points of the timeline. Each is a state that the allocator really was in.

use crate::program::Split;
use crate::state::Position;
use crate::timeline::Mark;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Point {
    pub mark: Mark,
    /// The requested bytes of the tensors that were seen.
    pub split: Split,
}

impl Point {
    fn in_use(&self) -> u64 {
        self.mark.counters.active() + self.mark.direct
    }
}

/// What is remembered of a stretch that will be summarised.
struct Cut {
    ends: Position,
    busiest: Point,
    last: Point,
}

pub(super) struct Points {
    kept: Vec<Point>,
    /// How many were kept in full detail.
    pub changes: usize,
    /// The length of a cut, in events and in time. It ends with whichever comes first.
    length: (u64, u64),
    cut: Option<Cut>,
    /// Events that get a point of their own, the next one last.
    marked: Vec<u64>,
}

impl Points {
    pub fn new(start: Position, end: Position, cuts: u64, mut marked: Vec<u64>) -> Self {
        marked.sort_unstable_by(|a, b| b.cmp(a));
        let each = |from: u64, to: u64| to.saturating_sub(from) / cuts.max(1) + 1;
        let length = (each(start.events, end.events), each(start.time_ns, end.time_ns));
        Self { kept: Vec::new(), changes: 0, length, cut: None, marked }
    }

    /// Keeps a point unless it is the same as the one before.
    pub fn keep_change(&mut self, point: &Point) {
        let follows_cut = self.cut.is_some();
        self.end_cut(true);
        let figures = |point: &Point| (point.mark.counters, point.mark.direct);
        let is_same = self.kept.last().is_some_and(|last| figures(last) == figures(point));
        if self.is_marked(point) || follows_cut || !is_same {
            self.changes += 1;
            self.keep(*point);
        }
    }

    #[inline]
    pub fn summarise(&mut self, point: &Point) {
        let at = point.mark.at;
        if let Some(Cut { ends, last, .. }) = &self.cut
            && (at.events >= ends.events || at.time_ns >= ends.time_ns)
        {
            // What stood throughout a pause is worth as much as any peak.
            self.end_cut(at.time_ns.saturating_sub(last.mark.at.time_ns) >= self.length.1);
        }
        if self.is_marked(point) || self.kept.is_empty() {
            self.end_cut(false);
            return self.keep(*point);
        }
        match &mut self.cut {
            Some(cut) if point.in_use() > cut.busiest.in_use() => {
                (cut.busiest, cut.last) = (*point, *point);
            }
            Some(cut) => cut.last = *point,
            None => {
                let events = at.events.saturating_add(self.length.0);
                let ends =
                    Position { events, time_ns: at.time_ns.saturating_add(self.length.1), ..at };
                self.cut = Some(Cut { ends, busiest: *point, last: *point });
            }
        }
    }

    /// Never empty: a run without events has the point at its `start`.
    pub fn finish(mut self, start: Mark) -> Vec<Point> {
        self.end_cut(true);
        if self.kept.first().is_none_or(|first| first.mark.at.events > start.at.events) {
            self.kept.insert(0, Point { mark: start, split: Split::default() });
        }
        self.kept
    }

    #[inline]
    fn is_marked(&mut self, point: &Point) -> bool {
        let before = self.marked.len();
        while self.marked.pop_if(|event| *event <= point.mark.at.events).is_some() {}
        self.marked.len() < before
    }

    fn end_cut(&mut self, with_last: bool) {
        if let Some(cut) = self.cut.take() {
            self.keep(cut.busiest);
            if with_last {
                self.keep(cut.last);
            }
        }
    }

    fn keep(&mut self, point: Point) {
        if self.kept.last().is_none_or(|last| last.mark.at.events < point.mark.at.events) {
            self.kept.push(point);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_keeps_a_brief_peak_a_marked_event_and_what_stood_through_a_pause() {
        let at = |events| {
            let time_ns = if events > 3_000 { events + 1_000_000 } else { events };
            Position { events, span: 0, time_ns }
        };
        let mut points = Points::new(at(0), at(4_999), 10, vec![777]);
        for events in 0..5_000 {
            let mut point = Point::default();
            point.mark.at = at(events);
            point.mark.counters.allocated = if events == 1_234 { 900 } else { 10 };
            points.summarise(&point);
        }
        let kept = points.finish(Mark::default());
        assert!(kept.len() <= 2 * 10, "{}", kept.len());
        for events in [0, 777, 1_234, 3_000, 4_999] {
            assert!(kept.iter().any(|point| point.mark.at.events == events), "{events}");
        }
    }
}
