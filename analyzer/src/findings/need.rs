//! How much more a step that was cut short would have asked for. A cause explains an OOM only if its
//! memory would have covered that, and not just the one request that failed.

use super::situation::Situation;
use crate::program::{Category, Phase, Program, Split, Step, StepKind};
use crate::timeline::Position;
use ingcap::StackId;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A step that no earlier one foretells is taken to need one part in this many on top of what it
/// holds, since it is unlikely to have failed at its very peak.
const UNFORETOLD: u64 = 10;
/// A line with less than one part in this many of the optimizer's state makes its step counters.
const COUNTERS: u64 = 10;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Need {
    /// On top of what was live, the failed request included.
    pub more: u64,
    /// The same, from what was seen of the model or of an earlier step alone.
    pub foreseen: Option<u64>,
    /// The optimizer's whole state, where the job died while making it.
    pub optimizer: Option<u64>,
}

impl Need {
    pub(super) fn estimate(
        program: &Program,
        at: Position,
        situation: &Situation,
        split: &Split,
        request: u64,
    ) -> Self {
        let Some(step) = program.locate(at).step.filter(|step| step.kind != StepKind::Loop) else {
            return Self { more: request, ..Self::default() };
        };
        let held = split.sum(Category::comes_with_step);
        let optimizer = (situation.phase == Some(Phase::Optimizer) && situation.size.is_none())
            .then(|| whole_state(program, step, split))
            .flatten();
        let layers = situation.layers.filter(|_| situation.layer.is_some());
        let to_come = [
            optimizer.map(|whole| whole.saturating_sub(split.of(Category::Optimizer))),
            layers.and_then(|layers| {
                let left = layers.total?.saturating_sub(layers.begun) as u64;
                Some(left.saturating_mul(layers.kept_each).saturating_add(request))
            }),
            situation.size.filter(|_| step.kind == StepKind::Training).map(|size| {
                let peak = peak(program, &program.steps()[size.largest], size.times_largest);
                peak.saturating_sub(held + split.of(Category::Gradients))
            }),
        ];
        let foreseen = to_come.into_iter().flatten().max().filter(|&more| more > request);
        let unseen = if situation.size.is_none() { held / UNFORETOLD } else { 0 };
        let more = foreseen.unwrap_or(0).max(request.saturating_add(unseen));
        Self { more, foreseen, optimizer }
    }
}

/// The most that a step's own tensors would hold at once, with an input `factor` times as large.
fn peak(program: &Program, step: &Step, factor: f64) -> u64 {
    let mut live: BinaryHeap<Reverse<(usize, u64)>> = BinaryHeap::new();
    let (mut held, mut peak) = (0_u64, 0);
    let scaled_until = (step.passes.iter().find(|pass| pass.phase == Phase::Optimizer))
        .map_or(step.lives.end, |pass| pass.lives.start);
    for (index, life) in step.lives.clone().zip(&program.lives()[step.lives.clone()]) {
        while let Some(&Reverse((_, size))) = live.peek().filter(|next| next.0.0 <= index) {
            held = held.saturating_sub(size);
            live.pop();
        }
        let size = match life.category {
            category if category.comes_with_step() && index < scaled_until => {
                (life.size as f64 * factor) as u64
            }
            Category::Gradients | Category::Temporaries => life.size,
            _ => continue,
        };
        live.push(Reverse((life.freed(), size)));
        held = held.saturating_add(size);
        peak = held.max(peak);
    }
    peak
}

/// Each line that makes state makes one tensor for each gradient, of the gradient's size.
fn whole_state(program: &Program, step: &Step, split: &Split) -> Option<u64> {
    let of = |category| {
        program.lives()[step.lives.clone()].iter().filter(move |life| life.category == category)
    };
    let mut lines: FxHashMap<StackId, (u64, u64)> = FxHashMap::default();
    for life in of(Category::Optimizer) {
        let (bytes, largest) = lines.entry(life.stack).or_default();
        (*bytes, *largest) = (bytes.saturating_add(life.size), life.size.max(*largest));
    }
    lines.retain(|_, (bytes, _)| *bytes > split.of(Category::Optimizer) / COUNTERS);
    // State that is quantised, factored or of another precision cannot be counted like this.
    let alike = |largest| of(Category::Gradients).any(|gradient| gradient.size == largest);
    let countable = !lines.is_empty() && lines.values().all(|&(_, largest)| alike(largest));
    let whole = split.of(Category::Gradients).saturating_mul(lines.len() as u64);
    countable.then_some(whole.max(split.of(Category::Optimizer)))
}
