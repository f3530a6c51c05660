//! Relates the window that was read in full to the rest of a long recording.

use super::window::Window;
use super::{Program, Step, StepKind, steps};
use crate::input::recording::Recording;
use crate::state::Position;
use crate::timeline::{History, Timeline};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// How many allocations are held at once while all the steps of a recording are listed.
const ALLOCATIONS_AT_ONCE: usize = 1 << 19;

/// A stretch with about `reach` allocations before a position, and half as many after it. A
/// recording that is not much longer is taken whole.
pub(super) fn around(history: &History, at: Position, reach: u64) -> Range<Position> {
    let (series, end) = (&history.series, history.fatal_or_end().at);
    if history.allocations <= 3 * reach {
        return history.start.at..end;
    }
    let here = series.partition_point(|sample| sample.start <= at).saturating_sub(1);
    let uses_up = |mut left: u64| {
        move |index: &usize| {
            left = left.saturating_sub(series[*index].allocations);
            left == 0
        }
    };
    let first = (1..here).rfind(uses_up(reach)).map_or(history.start.at, |i| series[i].start);
    let last = (here + 1..series.len()).find(uses_up(reach / 2)).and_then(|i| series.get(i + 1));
    first..last.map_or(end, |sample| sample.start.min(end))
}

/// When the loop began: what was made before then is the job's setup.
pub(super) fn first_step_ns(
    window: &Window,
    steps: &[Step],
    history: &History,
    has_start: bool,
) -> u64 {
    let Some(step) = steps.get(1).or(steps.first()) else { return u64::MAX };
    if has_start && window.inherited == 0 {
        return u64::MAX;
    }
    let stacks: rustc_hash::FxHashSet<_> = (window.lives[step.lives.clone()].iter())
        .map(|life| life.stack)
        .filter(|&stack| stack != ingcap::StackId::NONE)
        .collect();
    let inherited = window.lives[..window.inherited].iter().filter(|l| stacks.contains(&l.stack));
    let seen = stacks.iter().filter_map(|stack| Some(history.sites.get(stack)?.first_ns));
    seen.chain(inherited.map(|life| life.born.time_ns)).min().unwrap_or(u64::MAX)
}

fn counted_kind(steps: &[Step]) -> Option<StepKind> {
    let trains = steps.iter().any(|step| step.kind == StepKind::Training);
    steps.last().map(|last| if trains { StepKind::Training } else { last.kind })
}

fn number_from(steps: &mut [Step], counts: &mut FxHashMap<StepKind, u64>) {
    for step in steps {
        let count = counts.entry(step.kind).or_default();
        *count += 1;
        step.number = Some(*count);
    }
}

/// Numbers the steps where that can be done, and gives the count of the whole recording's.
pub(super) fn number(
    window: &Window,
    steps: &mut [Step],
    history: &History,
    has_start: bool,
    has_end: bool,
) -> Option<u64> {
    let kind = counted_kind(steps)?;
    if has_start {
        let mut counts = FxHashMap::default();
        number_from(steps, &mut counts);
        if has_end {
            return Some(counts[&kind]);
        }
    }
    let count = count_by_opening_line(window, steps, kind, history)?;
    if has_end {
        let counted = steps.iter_mut().rev().filter(|step| step.kind == kind);
        counted.zip((1..=count).rev()).for_each(|(step, number)| step.number = Some(number));
    }
    Some(count)
}

/// The timeline has counted each stack's allocations. If the one that opens a step runs equally
/// often in all the steps that were read, its count gives theirs.
fn count_by_opening_line(
    window: &Window,
    steps: &[Step],
    kind: StepKind,
    history: &History,
) -> Option<u64> {
    let mut whole = steps.get(1..steps.len() - 1)?.iter().filter(|step| step.kind == kind);
    let first = whole.next()?;
    let opener = window.lives[first.lives.start].stack;
    let runs = |step: &Step| {
        window.lives[step.lives.clone()].iter().filter(|life| life.stack == opener).count() as u64
    };
    let (each, calls) = (runs(first), history.sites.get(&opener)?.calls);
    whole.all(|step| runs(step) == each).then(|| calls.div_ceil(each))
}

impl Program {
    /// Every step of the recording, which costs a pass over a long one. They then index no lives,
    /// and have no layers.
    pub fn all_steps(
        &self,
        recording: &Recording,
        timeline: &Timeline,
        history: &History,
    ) -> Vec<Step> {
        if self.is_whole || self.steps.is_empty() {
            return self.steps.clone();
        }
        let (mut from, end) = (history.start.at, history.fatal_or_end().at);
        let (mut all, mut is_unfinished) = (Vec::<Step>::new(), false);
        loop {
            let window = Window::read(recording, timeline, history, from..end, ALLOCATIONS_AT_ONCE);
            let mut found = steps::find(&window);
            let goes_on = window.lives.len() - window.inherited >= ALLOCATIONS_AT_ONCE;
            // The last step is cut short, so the next window begins with it.
            let cut = found.pop_if(|last| goes_on && last.lives.start > window.inherited);
            // A step longer than a window is still one step.
            if let Some(long) = all.last_mut().filter(|_| is_unfinished && !found.is_empty()) {
                let rest = found.remove(0);
                (long.end, long.peak) = (rest.end, long.peak.max(rest.peak));
                long.floor = long.floor.min(rest.floor);
            }
            is_unfinished = cut.is_none();
            let done = cut.map_or(window.lives.len(), |step| step.lives.start);
            for step in &mut found {
                step.lives = 0..0;
                step.passes
                    .iter_mut()
                    .for_each(|pass| (pass.lives, pass.layers) = Default::default());
            }
            all.extend(found);
            if !goes_on {
                break;
            }
            from = window.lives[done - 1].born;
        }
        number_from(&mut all, &mut FxHashMap::default());
        all
    }
}
