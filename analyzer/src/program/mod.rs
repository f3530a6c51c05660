//! What the job was doing: its steps, their phases and layers, and what each tensor is for.
//!
//! Stacks and lifetimes are the only evidence. They are read in full for a bounded window around
//! the moment that a report is about, which is the whole of most recordings. Outside it, a tensor
//! is taken for what others from its stack were.

mod categories;
pub(crate) mod frameworks;
mod layers;
mod loops;
mod roles;
mod runs;
mod setup;
mod steps;
mod survivors;
mod usual;
mod vocabulary;
mod weights;
mod whole_run;
mod window;

pub(crate) use {
    frameworks::{Framework, Meaning},
    steps::{Pass, Step, StepKind},
    vocabulary::{Category, Phase, Split},
    weights::{FEWEST_ALIKE, Sizes},
    window::Life,
};

use crate::input::recording::Recording;
use crate::state::{Position, Tensor};
use crate::timeline::{History, Moment, Timeline};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use usual::Usual;
use window::Window;

/// The allocations read before the moment of interest. Half as many are read after it. The first
/// holds several steps of most jobs, and the second is for those with very long steps.
const REACHES: [u64; 2] = [1 << 15, 1 << 19];
/// A window should hold a cut step at each end, and whole ones between.
const FEWEST_STEPS: usize = 5;

#[derive(Debug, Default)]
pub(crate) struct Program {
    window: Window,
    steps: Vec<Step>,
    usual: Usual,
    step_count: Option<u64>,
    is_whole: bool,
    /// Whether the window begins where the recording does.
    has_start: bool,
}

/// Where in the program a position is.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Place<'a> {
    pub step: Option<&'a Step>,
    /// Unknown in a loop that calls no model.
    pub phase: Option<Phase>,
    /// Among the step's passes of that phase, from 1: the micro-batch, or the token.
    pub pass: usize,
    /// From 1, within a forward pass.
    pub layer: Option<usize>,
}

/// The repeated layers of one forward pass.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Layers {
    /// How many the pass had begun.
    pub begun: usize,
    /// How many the model has, from another pass or from its weights.
    pub total: Option<usize>,
    /// What the median layer leaves behind for the backward pass or in the cache.
    pub kept_each: u64,
}

/// A stretch ends at a sample of the timeline, which may lie far beyond its reach.
fn most(reach: u64) -> usize {
    4 * reach as usize
}

impl Program {
    /// Reads the stretch around the fatal failure, or else the peak.
    pub fn read(recording: &Recording, timeline: &Timeline, history: &History) -> Self {
        Self::read_on(recording, timeline, history, None)
    }

    /// As [`Program::read`] for each of a timeline's allocators. Those whose stretch begins at their
    /// start share one pass, or a recording of many ranks would be read once for each.
    pub fn read_all(recording: &Recording, timeline: &Timeline) -> Vec<Self> {
        let all = &timeline.allocators;
        let mut holders: FxHashMap<(u32, u8), usize> = FxHashMap::default();
        all.iter().for_each(|it| *holders.entry((it.pid, it.device)).or_default() += 1);
        let shared_end = |history: &History| {
            let stretch = whole_run::around(history, history.fatal_or_peak().at, REACHES[0]);
            let shares = all.len() > 1 && holders[&(history.pid, history.device)] == 1;
            (shares && stretch.start == history.start.at).then_some(stretch.end)
        };
        let wanted: Vec<_> = all.iter().filter_map(|it| Some((it, shared_end(it)?))).collect();
        let mut windows =
            Window::read_together(recording, timeline, &wanted, most(REACHES[0])).into_iter();
        let begun: Vec<_> =
            all.iter().map(|it| (it, shared_end(it).and_then(|_| windows.next()))).collect();
        let read = |(history, window)| Self::read_on(recording, timeline, history, window);
        begun.into_par_iter().map(read).collect()
    }

    /// `first` is the window of the first reach, if that has been read.
    fn read_on(
        recording: &Recording,
        timeline: &Timeline,
        history: &History,
        mut first: Option<Window>,
    ) -> Self {
        let mut program = Self::default();
        for reach in REACHES.into_iter().filter(|_| history.allocations + history.ooms.count > 0) {
            let stretch = whole_run::around(history, history.fatal_or_peak().at, reach);
            let has_start = stretch.start == history.start.at;
            let has_end = stretch.end == history.fatal_or_end().at;
            let mut window = first.take().unwrap_or_else(|| {
                Window::read(recording, timeline, history, stretch, most(reach))
            });
            let mut steps = steps::find(&window);
            let is_whole = has_start && has_end;
            if is_whole || steps.len() >= FEWEST_STEPS || reach == REACHES[1] {
                let began_ns = whole_run::first_step_ns(&window, &steps, history, has_start);
                let usual = categories::label(&mut window, &steps, began_ns);
                let step_count =
                    whole_run::number(&window, &mut steps, history, has_start, has_end);
                // Steps before the part that was asked for are not counted.
                if timeline.start_ns > recording.time_ns().0 {
                    steps.iter_mut().for_each(|step| step.number = None);
                }
                program = Self { window, steps, usual, step_count, is_whole, has_start };
                break;
            }
        }
        program
    }

    /// The steps that were read in full. See [`Program::all_steps`].
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// How many began in the whole recording. A job that trains has its training steps counted.
    pub fn step_count(&self) -> Option<u64> {
        self.step_count
    }

    /// The tensors that were read in full, in order of birth. Steps and passes index them.
    pub fn lives(&self) -> &[Life] {
        &self.window.lives
    }

    pub fn step_of(&self, life: usize) -> Option<&Step> {
        self.place_of(life).step
    }

    /// What the stack of a life says of it.
    pub fn role(&self, life: usize) -> &roles::Role {
        self.window.role(life)
    }

    /// Whether any stack had a frame with this meaning.
    pub fn any(&self, meaning: Meaning) -> bool {
        self.window.roles().iter().any(|role| role.is(meaning))
    }

    /// Whether the last life is a request that the job did not get past.
    pub fn died(&self) -> bool {
        self.window.died
    }

    /// Whether the job dropped its work after a failed request, just before a life began.
    pub fn gave_up_before(&self, life: usize) -> bool {
        self.window.gave_up_before(life)
    }

    pub fn is_regrown(&self, life: &Life) -> bool {
        self.window.is_regrown(life)
    }

    /// Otherwise the lives begin in mid-run.
    pub fn begins_with_setup(&self) -> bool {
        self.has_start && self.window.inherited == 0 && self.window.unseen_bytes == 0
    }

    /// What is allocated besides the lives, in blocks from before the recording.
    pub fn unseen_bytes(&self) -> u64 {
        self.window.unseen_bytes
    }

    pub fn category(&self, tensor: &Tensor) -> Category {
        let own = self.index_of(tensor).map(|index| self.window.lives[index].category);
        own.or_else(|| self.usual.of(tensor.stack, tensor.requested)).unwrap_or(Category::Other)
    }

    /// The layer that made a tensor in a forward pass, from 1. Known only in the steps that were read.
    pub fn layer(&self, tensor: &Tensor) -> Option<usize> {
        self.place_of(self.index_of(tensor)?).layer
    }

    /// The live tensors by category. It adds up to the moment's requested bytes.
    pub fn split(&self, moment: &Moment) -> Split {
        let mut split = Split::default();
        moment
            .live()
            .for_each(|block| split.add(self.category(&block.tensor), block.tensor.requested));
        let live = moment.counters.requested.min(moment.counters.allocated);
        split.add(Category::Other, live.saturating_sub(split.total()));
        split
    }

    /// The place of the last request at or before a position, if that was read in full.
    pub fn locate(&self, at: Position) -> Place<'_> {
        let own = &self.window.lives[self.window.inherited..];
        let before = own.partition_point(|life| life.born.events <= at.events);
        match before {
            0 => Place::default(),
            _ if before == own.len() && !self.is_whole && own[before - 1].born != at => {
                Place::default()
            }
            _ => self.place_of(self.window.inherited + before - 1),
        }
    }

    /// The layers of the forward pass at a position, or of the one before it in its step.
    pub fn layers(&self, at: Position) -> Option<Layers> {
        let passes = self.locate(at).step?.passes.iter();
        let pass = passes.rev().find(|pass| pass.start <= at && !pass.layers.is_empty())?;
        let begun = |layer: &&layers::Layer| self.window.lives[layer.lives.start].born <= at;
        let mut kept = self.kept_by_layers(pass);
        kept.sort_unstable();
        Some(Layers {
            begun: pass.layers.iter().filter(begun).count(),
            total: self.layer_count(pass),
            kept_each: kept[kept.len() / 2],
        })
    }

    /// The frameworks that were on any stack, in the order of [`Framework`].
    pub fn frameworks(&self) -> Vec<Framework> {
        let all = self.window.roles().iter().flat_map(|role| role.frameworks());
        all.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    fn kept_by_layers(&self, pass: &Pass) -> Vec<u64> {
        let kept = |layer: &layers::Layer| {
            let lives = self.window.lives[layer.lives.clone()].iter();
            let kept = lives
                .filter(|life| matches!(life.category, Category::Activations | Category::KvCache));
            kept.map(|life| life.size).sum()
        };
        pass.layers.iter().map(kept).collect()
    }

    /// How many layers a pass has when it runs to its end.
    pub fn layer_count(&self, pass: &Pass) -> Option<usize> {
        let last = pass.layers.last()?;
        if last.lives.end < self.window.lives.len() && !self.window.gave_up_before(last.lives.end) {
            return Some(pass.layers.len());
        }
        let opener = |pass: &Pass| Some(self.window.lives[pass.layers.first()?.lives.start].stack);
        let passes = self.steps.iter().flat_map(|step| &step.passes);
        let earlier = passes.filter(|other| {
            other.lives.end < pass.lives.end
                && opener(other) == opener(pass)
                && !self.window.gave_up_before(other.lives.end)
        });
        let seen = earlier.map(|other| other.layers.len()).max();
        seen.filter(|&seen| seen >= pass.layers.len()).or_else(|| {
            // Stages that differ, as a ResNet's do, cannot be counted from their weights.
            let whole = &pass.layers[..pass.layers.len() - 1];
            let largest = |layer: &layers::Layer| {
                self.window.lives[layer.lives.clone()].iter().map(|life| life.size).max()
            };
            let alike = whole.iter().skip(1).all(|layer| largest(layer) == largest(&whole[1]));
            let count = self.parameter_sizes().layer_count(pass.layers.len() as u64);
            count.filter(|_| alike).map(|count| count as usize)
        })
    }

    pub fn parameter_sizes(&self) -> Sizes {
        let end = self.steps.last().map_or(0, |step| step.lives.start);
        let kept = self.window.lives[..end].iter().filter(|life| life.freed() > end);
        kept.filter(|life| life.category == Category::Parameters).map(|l| l.size).collect()
    }

    fn index_of(&self, tensor: &Tensor) -> Option<usize> {
        let lives = &self.window.lives;
        let first = lives.partition_point(|life| life.born.time_ns < tensor.time_ns);
        // A capture without a clock may give one time to any number of tensors.
        let coevals =
            lives[first..].iter().take(64).take_while(|l| l.born.time_ns == tensor.time_ns);
        let mut candidates = coevals.map(|life| (life.stack, life.size));
        Some(first + candidates.position(|life| life == (tensor.stack, tensor.requested))?)
    }

    fn place_of(&self, index: usize) -> Place<'_> {
        let step = self.steps.get(self.steps.partition_point(|step| step.lives.end <= index));
        let Some(step) = step.filter(|step| step.lives.start <= index) else {
            let builds = self.window.role(index).activity == roles::Activity::Building;
            let before_loop = self.has_start && index >= self.window.inherited && step.is_some();
            return Place {
                phase: (builds || before_loop).then_some(Phase::Setup),
                ..Place::default()
            };
        };
        let begun = &step.passes[..step.passes.partition_point(|pass| pass.lives.start <= index)];
        let Some(pass) = begun.last() else {
            return Place { step: Some(step), ..Place::default() };
        };
        Place {
            step: Some(step),
            phase: Some(pass.phase),
            pass: begun.iter().filter(|other| other.phase == pass.phase).count(),
            layer: pass.layer_of(index).map(|layer| layer + 1),
        }
    }
}
