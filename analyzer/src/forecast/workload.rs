//! A job as the tensors that it needs and when, in a form that can be edited and then replayed.

use crate::program::{Category, Phase, Program, Split, Step, StepKind};
use crate::simulator::Key;
use crate::whatif::Request;
use std::ops::Range;

/// An order and no clock. The allocation with index `n` in the program happens at `n`, which leaves
/// room between any two for what a change inserts.
pub(super) type Tick = f64;
pub(super) const NEVER: Tick = Tick::INFINITY;

/// A terabyte is beyond any card, and a workload of such sizes still adds up without overflow.
pub(super) const LARGEST_TENSOR: f64 = (1u64 << 40) as f64;
/// A workload is copied for each change that is tried, so this bounds time and memory.
pub(super) const MOST_LIVES: usize = 1 << 19;

/// The first steps lay out the optimizer's state, and the last are the ones that matter. Of those
/// between, the largest is replayed.
const STEPS_AT_EACH_END: usize = 2;
/// So are those this near to an end that differ from the one before, as each token's does: what
/// they strand adds up.
const LIVES_AT_EACH_END: usize = 1 << 13;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Seen,
    /// A copy of something seen, such as an earlier step or layer.
    Copied,
    /// Nothing like it was seen. It is what such jobs usually need.
    Guessed,
}

/// What a larger batch does to a tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Fixed,
    /// It has the size of a weight, which may be chance.
    Unsure,
    Scales,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Use {
    pub size: u64,
    pub category: Category,
    pub born: Tick,
    pub freed: Tick,
    pub growth: Growth,
    pub source: Source,
    /// The life that it is, or is a copy of.
    pub life: Option<usize>,
    pub stream: u64,
    pub pool: u64,
}

#[derive(Debug, Clone)]
pub(super) struct PassSpan {
    pub phase: Phase,
    pub span: Range<Tick>,
    pub layers: Vec<Range<Tick>>,
}

#[derive(Debug, Clone)]
pub(super) struct StepSpan {
    pub kind: StepKind,
    pub span: Range<Tick>,
    pub passes: Vec<PassSpan>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Workload {
    /// In no order.
    pub uses: Vec<Use>,
    pub steps: Vec<StepSpan>,
}

impl Use {
    pub fn guessed(size: u64, category: Category, life: Range<Tick>) -> Self {
        let growth = if category.comes_with_step() { Growth::Scales } else { Growth::Fixed };
        let (born, freed, source) = (life.start, life.end, Source::Guessed);
        Self { size, category, born, freed, growth, source, life: None, stream: 0, pool: 0 }
    }

    pub fn shifted(&self, by: Tick) -> Self {
        let source = self.source.max(Source::Copied);
        Self { born: self.born + by, freed: self.freed + by, source, ..*self }
    }

    pub fn is_live_at(&self, tick: Tick) -> bool {
        self.born <= tick && tick < self.freed
    }

    /// Whether every step makes one anew.
    pub fn recurs(&self) -> bool {
        let brief = self.category == Category::Communication && self.freed != NEVER;
        brief
            || self.category.comes_with_step()
            || matches!(self.category, Category::Gradients | Category::Retained)
    }
}

pub(super) fn ticks(lives: &Range<usize>) -> Range<Tick> {
    lives.start as Tick..lives.end as Tick
}

pub(super) fn shift(span: &Range<Tick>, by: Tick) -> Range<Tick> {
    span.start + by..span.end + by
}

pub(super) fn scale(size: u64, factor: f64) -> u64 {
    (size as f64 * factor).ceil().clamp(1.0, LARGEST_TENSOR) as u64
}

impl PassSpan {
    pub fn shifted(&self, by: Tick) -> Self {
        let layers = self.layers.iter().map(|layer| shift(layer, by)).collect();
        Self { phase: self.phase, span: shift(&self.span, by), layers }
    }
}

impl StepSpan {
    pub fn of(step: &Step) -> Self {
        let passes = step.passes.iter().map(|pass| PassSpan {
            phase: pass.phase,
            span: ticks(&pass.lives),
            layers: pass.layers.iter().map(|layer| ticks(&layer.lives)).collect(),
        });
        Self { kind: step.kind, span: ticks(&step.lives), passes: passes.collect() }
    }

    pub fn in_phase(&self, phase: Phase) -> impl Iterator<Item = &PassSpan> {
        self.passes.iter().filter(move |pass| pass.phase == phase)
    }
}

/// The steps that stand for all of a program's.
pub(super) fn telling_steps(program: &Program) -> Vec<&Step> {
    let steps = program.steps();
    let largest = (0..steps.len()).rev().max_by_key(|&index| steps[index].peak);
    let (first, end) = (steps.first().map_or(0, |step| step.lives.start), program.lives().len());
    let tells = |index: usize| {
        let Step { lives, peak, .. } = &steps[index];
        let is_near_an_end = (lives.end - first).min(end - lives.start) <= LIVES_AT_EACH_END;
        index < STEPS_AT_EACH_END
            || index + STEPS_AT_EACH_END >= steps.len()
            || Some(index) == largest
            || (is_near_an_end && *peak != steps[index - 1].peak)
    };
    (0..steps.len()).filter(|&index| tells(index)).map(|index| &steps[index]).collect()
}

impl Workload {
    /// `growth` has an entry for each of the program's lives.
    pub fn of(program: &Program, growth: &[Growth]) -> Self {
        let (lives, steps) = (program.lives(), telling_steps(program));
        let matters = |index: usize| {
            let next = steps.partition_point(|step| step.lives.end <= index);
            next == 0 || steps.get(next).is_some_and(|step| lives[index].freed() > step.lives.start)
        };
        let mut uses: Vec<Use> = (0..lives.len())
            .filter(|&index| matters(index))
            .map(|index| Use::of(program, index, growth[index]))
            .collect();
        if program.unseen_bytes() > 0 {
            let unseen = Use::guessed(program.unseen_bytes(), Category::Other, -1.0..NEVER);
            uses.push(Use { source: Source::Seen, ..unseen });
        }
        Self { uses, steps: steps.into_iter().map(StepSpan::of).collect() }
    }

    pub fn end(&self) -> Tick {
        let last = self.uses.iter().map(|tensor| tensor.born + 1.0).fold(0.0, Tick::max);
        self.steps.last().map_or(last, |step| step.span.end.max(last))
    }

    pub fn born_in(&self, span: &Range<Tick>) -> impl Iterator<Item = &Use> {
        let span = span.clone();
        self.uses.iter().filter(move |tensor| span.contains(&tensor.born))
    }

    pub fn resize(&mut self, factor: f64, wanted: impl Fn(&Use) -> bool) {
        for tensor in self.uses.iter_mut().filter(|tensor| wanted(tensor)) {
            tensor.size = scale(tensor.size, factor);
        }
    }

    /// Each allocation and free in order, as the index of its tensor and whether it begins.
    fn moves(&self) -> Vec<(usize, bool)> {
        let mut moves: Vec<(Tick, bool, usize)> = Vec::with_capacity(2 * self.uses.len());
        for (index, tensor) in self.uses.iter().enumerate() {
            moves.push((tensor.born, true, index));
            if tensor.freed != NEVER {
                moves.push((tensor.freed.max(tensor.born.next_up()), false, index));
            }
        }
        moves.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        moves.into_iter().map(|(_, begins, index)| (index, begins)).collect()
    }

    pub fn requests(&self) -> Vec<Request> {
        let request = |(index, begins): (usize, bool)| {
            let Use { size, stream, pool, .. } = self.uses[index];
            match begins {
                true => Request::alloc_on(index as Key, size, stream, pool),
                false => Request::Free(index as Key),
            }
        };
        self.moves().into_iter().map(request).collect()
    }

    /// Each tensor in order of birth, with all that is allocated once it is.
    pub fn levels(&self) -> Vec<(&Use, u64)> {
        let mut allocated = 0u64;
        let level = |(index, begins): (usize, bool)| {
            let size = self.uses[index].size;
            allocated = if begins {
                allocated.saturating_add(size)
            } else {
                allocated.saturating_sub(size)
            };
            begins.then_some((&self.uses[index], allocated))
        };
        self.moves().into_iter().filter_map(level).collect()
    }

    /// When most is allocated, and what it is for.
    pub fn peak(&self) -> (Tick, Split) {
        let highest = self.levels().into_iter().max_by_key(|(_, allocated)| *allocated);
        let tick = highest.map_or(0.0, |(tensor, _)| tensor.born);
        let mut split = Split::default();
        let live = self.uses.iter().filter(|tensor| tensor.is_live_at(tick));
        live.for_each(|tensor| split.add(tensor.category, tensor.size));
        (tick, split)
    }
}

impl Use {
    pub fn of(program: &Program, index: usize, growth: Growth) -> Self {
        let life = &program.lives()[index];
        let seen_freed = life.freed() <= program.lives().len();
        Self {
            size: life.size,
            category: life.category,
            born: index as Tick,
            freed: if seen_freed { life.freed() as Tick - 0.5 } else { NEVER },
            growth,
            source: Source::Seen,
            life: Some(index),
            stream: life.stream,
            pool: life.pool,
        }
    }
}
