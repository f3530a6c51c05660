//! Finds the lines whose memory is growing, in bounded space.
//!
//! Each stack's live bytes swing with every step, so only its floor in each stretch of time is
//! kept. Steps take milliseconds in one job and minutes in another, so stretches come in scales
//! that double, and the caller says which spans of time suit the job.

use crate::units::{MIB, SECOND};
use ingcap::{StackId, StringId};
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;

/// Each scale keeps its last few stretches. Two make a quarter of its span.
const STRETCHES: usize = 8;
const SHORTEST_NS: u64 = SECOND / 32;
/// The longest span is then about 17 minutes.
const SCALES: usize = 13;
/// A smaller rise is a list of losses, which would take weeks to matter.
const LEAST_RISE: u64 = MIB;

/// A Python stack, and for memory outside PyTorch the library that asked.
pub(super) type Origin = (StackId, StringId);

#[derive(Default)]
struct Pile {
    live: u64,
    /// The least in the present stretch of the shortest scale.
    floor: u64,
    /// For each scale, the floors of its finished stretches, oldest first.
    floors: Box<[[u64; STRETCHES]; SCALES]>,
}

pub(super) struct Trend {
    piles: FxHashMap<Origin, Pile>,
    all: Pile,
    /// How many stretches of the shortest scale have finished.
    finished: u64,
    end_ns: u64,
}

/// What grew over one span of time. Rates are in bytes a second.
#[derive(Default)]
pub(super) struct Growth {
    /// Each origin that grew, with its live bytes and its rate.
    pub origins: Vec<(Origin, u64, f64)>,
    /// None if the floor of all memory did not rise, as when one line grows while another shrinks.
    pub overall: Option<f64>,
}

impl Trend {
    pub fn new(now_ns: u64) -> Self {
        let (piles, all) = Default::default();
        Self { piles, all, finished: 0, end_ns: now_ns.saturating_add(SHORTEST_NS) }
    }

    pub fn add(&mut self, origin: Origin, bytes: u64) {
        for pile in [self.piles.entry(origin).or_default(), &mut self.all] {
            pile.live = pile.live.saturating_add(bytes);
        }
    }

    pub fn remove(&mut self, origin: Origin, bytes: u64) {
        for pile in self.piles.get_mut(&origin).into_iter().chain([&mut self.all]) {
            pile.live = pile.live.saturating_sub(bytes);
            pile.floor = pile.floor.min(pile.live);
        }
    }

    #[inline]
    pub fn advance(&mut self, now_ns: u64) {
        // After a silence as long as the longest span, more stretches would change nothing.
        for _ in 0..STRETCHES << SCALES {
            if now_ns < self.end_ns {
                return;
            }
            self.finish_stretch();
        }
        self.end_ns = now_ns.saturating_add(SHORTEST_NS);
    }

    fn finish_stretch(&mut self) {
        (self.finished, self.end_ns) = (self.finished + 1, self.end_ns.saturating_add(SHORTEST_NS));
        self.piles.retain(|_, pile| pile.live > 0);
        let scales = (self.finished.trailing_zeros() as usize + 1).min(SCALES);
        for pile in self.piles.values_mut().chain([&mut self.all]) {
            let mut floor = std::mem::replace(&mut pile.floor, pile.live);
            for floors in &mut pile.floors[..scales] {
                floors.rotate_left(1);
                floors[STRETCHES - 1] = floor;
                floor = floor.min(floors[STRETCHES - 2]);
            }
        }
    }

    /// The growth over the longest span that shows any, among those of a length within `spans_ns`.
    /// None if no such span has passed yet.
    pub fn growth(&self, spans_ns: RangeInclusive<u64>) -> Option<Growth> {
        let span_ns = |scale: usize| (STRETCHES as u64 * SHORTEST_NS) << scale;
        // A span ends with its last finished stretch, and so reaches back by one more.
        let suits = |&scale: &usize| {
            let reach_ns = span_ns(scale) + (SHORTEST_NS << scale);
            self.finished >> scale >= STRETCHES as u64
                && span_ns(scale) >= *spans_ns.start()
                && reach_ns <= *spans_ns.end()
        };
        let growth = |scale: usize| {
            let rate = |pile: &Pile| rate(&pile.floors[scale], span_ns(scale));
            let each = |(&origin, pile): (&Origin, &Pile)| Some((origin, pile.live, rate(pile)?));
            Growth {
                origins: self.piles.iter().filter_map(each).collect(),
                overall: rate(&self.all),
            }
        };
        let mut all = (0..SCALES).rev().filter(suits).map(growth).peekable();
        all.peek()?;
        Some(all.find(|growth| !growth.origins.is_empty()).unwrap_or_default())
    }
}

/// Growth must show from each quarter of the span to the next.
fn rate(floors: &[u64; STRETCHES], span_ns: u64) -> Option<f64> {
    let quarters: [u64; 4] = std::array::from_fn(|i| floors[2 * i].min(floors[2 * i + 1]));
    // The pile may have begun within the first quarter, so that has no part in the rate.
    let rise = quarters[3].checked_sub(quarters[1]).filter(|&rise| rise >= LEAST_RISE)?;
    let seconds = (span_ns / 2) as f64 / SECOND as f64;
    quarters.is_sorted_by(|earlier, later| earlier < later).then(|| rise as f64 / seconds)
}

#[test]
fn only_a_rising_floor_is_growth() {
    let [weights, activations, leak, warm_up] =
        [1, 2, 3, 4].map(|id| (StackId(id), StringId::NONE));
    for steps in [200, 20_000] {
        let mut trend = Trend::new(0);
        trend.add(weights, 4000 * MIB);
        // Ten steps a second.
        for step in 0..steps {
            trend.advance(step * SECOND / 10);
            trend.add(activations, (500 + step) * MIB);
            trend.add(leak, 2 * MIB);
            trend.add(warm_up, if step < 20 { 100 * MIB } else { 0 });
            trend.advance(step * SECOND / 10 + SECOND / 20);
            trend.remove(activations, (500 + step) * MIB);
        }
        let growth = trend.growth(SECOND..=steps * SECOND / 10).unwrap();
        let [(origin, live, rate)] = growth.origins[..] else { panic!("{steps}") };
        assert_eq!((origin, live), (leak, steps * 2 * MIB));
        assert!((rate / MIB as f64 - 20.0).abs() < 0.5, "{rate}");
        assert!(trend.growth(4000 * SECOND..=u64::MAX).is_none());
    }
}
