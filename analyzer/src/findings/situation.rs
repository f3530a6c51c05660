//! Where in the program a moment was, and whether its step was an unusual one.

use crate::program::{Layers, Phase, Program, Step, StepKind};
use crate::timeline::Position;
use crate::units::ratio;
use ingcap::StackId;
use rustc_hash::FxHashMap;

/// A larger input swells most of a model's tensors. Fewer than one line in this many is something
/// else that grows.
const SWOLLEN_LINES: usize = 4;
/// Steps within this factor of the median are of ordinary size.
const ORDINARY: f64 = 1.1;
/// A step is held against at most this many before it.
const COMPARED: usize = 200;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Situation {
    pub kind: Option<StepKind>,
    pub step: Option<u64>,
    /// The recording began after the job did, so `step` may not be the job's own count.
    pub began_late: bool,
    pub phase: Option<Phase>,
    /// The micro-batch or the token, from 1.
    pub pass: usize,
    pub layer: Option<usize>,
    pub layers: Option<Layers>,
    pub size: Option<StepSize>,
}

/// How a step's tensors compare with those of the steps before it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct StepSize {
    pub times_median: f64,
    pub times_largest: f64,
    pub compared: usize,
}

impl StepSize {
    pub fn is_unusual(self) -> bool {
        self.times_median > ORDINARY
    }
}

impl Situation {
    pub fn at(program: &Program, at: Position) -> Self {
        let place = program.locate(at);
        Self {
            kind: place.step.map(|step| step.kind),
            step: place.step.and_then(|step| step.number),
            began_late: false,
            phase: place.phase,
            pass: place.pass,
            layer: place.layer,
            layers: program.layers(at),
            size: None,
        }
    }

    /// With the step's size too, which costs a look at the steps before it.
    pub fn compared(program: &Program, at: Position) -> Self {
        let size = program.locate(at).step.and_then(|step| size(program, step));
        Self { size, ..Self::at(program, at) }
    }
}

fn size(program: &Program, step: &Step) -> Option<StepSize> {
    let own = shapes(program, step);
    let earlier = (program.steps().iter())
        .filter(|other| other.kind == step.kind && other.lives.end <= step.lives.start);
    let mut factors: Vec<f64> = (earlier.rev().take(COMPARED))
        .filter_map(|other| factor(&own, &shapes(program, other)))
        .collect();
    factors.sort_by(f64::total_cmp);
    let (times_largest, times_median) = (*factors.first()?, factors[factors.len() / 2]);
    Some(StepSize { times_median, times_largest, compared: factors.len() })
}

/// The largest tensor from each line of a step's calls of the model.
pub(super) type Shapes = FxHashMap<StackId, u64>;

pub(super) fn shapes(program: &Program, step: &Step) -> Shapes {
    let calls = step.passes.iter().filter(|p| matches!(p.phase, Phase::Forward | Phase::Inference));
    let mut shapes = Shapes::default();
    for life in calls.flat_map(|pass| &program.lives()[pass.lives.clone()]) {
        let largest = shapes.entry(life.stack).or_default();
        *largest = life.size.max(*largest);
    }
    shapes
}

/// How many times larger one step's input was than another's. Copies of weights do not change with
/// it, and attention grows faster, so it is the median of the lines that changed.
pub(super) fn factor(step: &Shapes, other: &Shapes) -> Option<f64> {
    let pairs = || step.iter().filter_map(|(stack, size)| Some((*size, *other.get(stack)?)));
    let mut changed: Vec<f64> = pairs().filter(|(a, b)| a != b).map(|(a, b)| ratio(a, b)).collect();
    changed.sort_by(f64::total_cmp);
    match pairs().count() {
        0 => None,
        lines if changed.len() * SWOLLEN_LINES < lines => Some(1.0),
        _ => Some(changed[changed.len() / 2]),
    }
}
