//! One pass over an allocator's run. It keeps every change and every life in the stretches that are
//! wanted in full, and the busiest points of the rest.

mod lives;
mod points;
mod segments;

pub(super) use {
    lives::{Holder, Life},
    points::Point,
    segments::SegmentLife,
};

use super::Chosen;
use crate::state::{DeviceState, Fact, Seen, follow};
use crate::timeline::Mark;
use lives::Lives;
use points::Points;
use segments::Segments;
use std::ops::{ControlFlow, RangeInclusive};

/// A tensor is allocated, freed, and perhaps released later by its stream.
const POINTS_PER_LIFE: usize = 3;

pub(super) struct Trace {
    pub points: Vec<Point>,
    /// The first and last events of each stretch that is kept in full.
    pub exact: Vec<(u64, u64)>,
    pub lives: Vec<Life>,
    pub segments: Vec<SegmentLife>,
}

struct Tracer<'a> {
    allowance: usize,
    first_event: u64,
    /// The stretches still to come, the next one last.
    wanted: Vec<RangeInclusive<u64>>,
    exact: Vec<(u64, u64)>,
    is_exact: bool,
    /// One event may have several facts, so its point is known only once the next begins.
    open: Option<Point>,
    points: Points,
    lives: Lives<'a>,
    segments: Segments,
}

/// `marked` are the events that must have a point of their own.
pub(super) fn trace(chosen: &Chosen, wanted: Vec<RangeInclusive<u64>>, marked: Vec<u64>) -> Trace {
    let history = chosen.history;
    let mut tracer = Tracer {
        allowance: chosen.detail.lives,
        first_event: history.start.at.events,
        wanted: wanted.into_iter().rev().collect(),
        exact: Vec::new(),
        is_exact: false,
        open: None,
        points: Points::new(history.start.at, history.end.at, chosen.detail.cuts, marked),
        lives: Lives::new(chosen.program, history.start.at),
        segments: Segments::default(),
    };
    // The timeline was read within the same limits, so this cannot fail.
    let _ = follow(chosen.recording, history.scope(), |seen| {
        tracer.see(seen);
        ControlFlow::<()>::Continue(())
    });
    tracer.close_point();
    Trace {
        points: tracer.points.finish(history.start),
        exact: tracer.exact,
        lives: tracer.lives.kept,
        segments: tracer.segments.kept,
    }
}

impl Tracer<'_> {
    #[inline]
    fn see(&mut self, seen: &Seen) {
        if matches!(seen.fact, Fact::Restart) {
            self.segments.end_all(seen.at.events);
            self.lives.end_calls(seen.at);
        }
        let Some(device) = seen.device() else { return };
        let event = seen.at.events;
        if self.open.as_ref().is_some_and(|point| point.mark.at.events != event) {
            self.close_point();
        }
        if self.is_exact && self.wanted.last().is_some_and(|range| *range.end() < event) {
            self.leave_stretch();
        }
        self.lives.see(seen, device, self.is_exact);
        let mark = Mark { at: seen.at, counters: device.counters(), direct: device.direct };
        let slept = self.open.as_ref().map_or(0, |point| point.mark.counters.asleep);
        if mark.counters.asleep != slept {
            self.follow_sleep(seen, device);
        }
        if self.is_exact {
            self.segments.see(seen, device);
        } else if self.wanted.last().is_some_and(|range| *range.start() <= event) {
            let needed = device.layout.in_use().count() + device.layout.heap.segments.count();
            if needed + self.lives.calls() <= self.room() {
                self.is_exact = true;
                // Before the first fact, nothing was live.
                self.exact
                    .push((if self.open.is_some() { event } else { self.first_event }, event));
                self.lives.keep_all();
                self.segments.refresh(device, 0..u64::MAX, event);
            } else {
                self.wanted.pop();
            }
        }
        self.open = Some(Point { mark, split: self.lives.split });
    }

    fn follow_sleep(&mut self, seen: &Seen, device: &DeviceState) {
        self.lives.follow_sleep(device, seen.at, self.is_exact);
        if self.is_exact {
            self.segments.refresh(device, 0..u64::MAX, seen.at.events);
        }
    }

    #[inline]
    fn close_point(&mut self) {
        let Some(point) = &self.open else { return };
        let Some((_, last)) = self.exact.last_mut().filter(|_| self.is_exact) else {
            return self.points.summarise(point);
        };
        *last = point.mark.at.events;
        self.points.keep_change(point);
        if self.room() == 0 {
            self.leave_stretch();
        }
    }

    fn leave_stretch(&mut self) {
        self.is_exact = false;
        self.wanted.pop();
        if let Some((_, last)) = self.exact.last() {
            self.segments.end_all(last + 1);
        }
    }

    /// How many more lives this stretch may keep. Each that is still to come is left a share.
    fn room(&self) -> usize {
        let lives = self.lives.kept.len() + self.segments.kept.len();
        let spent = lives.max(self.points.changes / POINTS_PER_LIFE);
        let promised = self.wanted.len().saturating_sub(1) * self.allowance / 4;
        self.allowance.saturating_sub(spent + promised)
    }
}
