//! Changes to a job's code, each as a function from what it needs to what it would then need.

use super::workload::{Growth, NEVER, PassSpan, Source, StepSpan, Tick, Use, Workload, scale};
use crate::program::{Category, Phase, Program, StepKind};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A layer's output is among its last tensors, and no statistic: at least this part of its largest.
const LEAST_OUTPUT: u64 = 64;
/// Adafactor works on one weight at a time in single precision, with a few tensors of its size.
const ADAFACTOR_SCRATCH: u64 = 6;
/// LoRA at the usual ranks trains about one weight in this many.
const ADAPTER_SHARE: f64 = 50.0;
/// FSDP gathers the layer that runs and the next, and holds their gradients: so many layers' weights.
const GATHERED_LAYERS: u64 = 4;

impl Workload {
    /// Runs each step as `parts` smaller ones. Gradients then wait through the later parts.
    pub fn split_batch(&mut self, parts: u32) {
        self.resize(1.0 / f64::from(parts), |tensor| tensor.growth == Growth::Scales);
        let accumulates = |step: &&StepSpan| step.in_phase(Phase::Backward).count() > 1;
        let Some(step) = self.steps.iter().rfind(|step| step.kind == StepKind::Training) else {
            return;
        };
        if accumulates(&step) {
            return;
        }
        let mut waiting = Vec::new();
        for tensor in self.uses.iter_mut().filter(|tensor| tensor.category == Category::Gradients) {
            if step.span.contains(&tensor.born) {
                waiting.push(Use { born: step.span.start - 0.25, ..*tensor });
                (tensor.category, tensor.freed) = (Category::Temporaries, tensor.born + 1.25);
            } else if tensor.born < step.span.start {
                tensor.freed = tensor.freed.min(step.span.start - 0.5);
            }
        }
        self.uses.extend(waiting);
    }

    /// Keeps only each layer's output, and runs the layer again just before its backward pass.
    /// Says whether any layer kept anything.
    pub fn checkpoint(&mut self) -> bool {
        self.uses.sort_by(|a, b| a.born.total_cmp(&b.born));
        let mut again = Vec::new();
        let steps = self.steps.iter().filter(|step| step.kind == StepKind::Training);
        for pass in steps.flat_map(|step| step.in_phase(Phase::Forward)) {
            let mut next_done = pass.span.end;
            for layer in pass.layers.iter().rev() {
                let own = within(&mut self.uses, layer);
                let output = output_of(own, layer);
                let is_kept = |(index, tensor): &(usize, &Use)| {
                    tensor.category == Category::Activations && Some(*index) != output
                };
                let kept =
                    || own.iter().enumerate().filter(is_kept).map(|(_, tensor)| tensor.freed);
                let Some(needed) = kept().filter(|&freed| freed != NEVER).min_by(Tick::total_cmp)
                else {
                    continue;
                };
                // All of it happens just before the first allocation of the layer's backward pass.
                let rerun = (needed - 1.0).max(pass.span.end);
                let place =
                    |tick: Tick| rerun + 0.2 * (tick - layer.start) / (layer.end - layer.start);
                let done = kept().fold(next_done, Tick::max);
                for (index, tensor) in own.iter_mut().enumerate() {
                    if !tensor.category.comes_with_step() {
                        continue;
                    }
                    let keeps = tensor.category == Category::Activations && Some(index) != output;
                    let freed =
                        if keeps { tensor.freed } else { place(tensor.freed.min(layer.end)) };
                    let source = tensor.source.max(Source::Copied);
                    again.push(Use { born: place(tensor.born), freed, source, ..*tensor });
                    if Some(index) == output {
                        tensor.freed = tensor.freed.max(next_done);
                        tensor.category = Category::Activations;
                    } else if keeps {
                        // Autocast keeps its casts of the weights until the forward pass ends.
                        let until = if tensor.growth == Growth::Fixed { &pass.span } else { layer };
                        (tensor.freed, tensor.category) = (until.end - 0.25, Category::Temporaries);
                    }
                }
                next_done = done;
            }
        }
        self.uses.extend(&again);
        !again.is_empty()
    }

    /// Drops what passes with no backward pass keep for one. When each tensor was last needed does
    /// not show, so it goes when its layer ends, or the next one if it is the output.
    pub fn keep_no_graph(&mut self, program: &Program) -> bool {
        // The steps that are not replayed would then leave nothing behind.
        let is_left_by_such = |tensor: &Use| {
            let step = tensor.life.and_then(|life| program.step_of(life));
            tensor.category == Category::Retained
                && step.is_some_and(|step| step.kind != StepKind::Training)
                && !self.steps.iter().any(|step| step.span.contains(&tensor.born))
        };
        self.uses.retain(|tensor| !is_left_by_such(tensor));
        self.uses.sort_by(|a, b| a.born.total_cmp(&b.born));
        let steps = self.steps.iter().filter(|step| step.kind != StepKind::Training);
        let mut dropped = false;
        for PassSpan { span, layers, .. } in steps.flat_map(|step| &step.passes) {
            let drop = |tensor: &mut Use, at: Tick| {
                if matches!(tensor.category, Category::Activations | Category::Retained) {
                    (tensor.freed, tensor.category) =
                        (tensor.freed.min(at - 0.25), Category::Temporaries);
                }
            };
            for (index, layer) in layers.iter().enumerate() {
                let own = within(&mut self.uses, layer);
                let (output, next) = (output_of(own, layer), layers.get(index + 1).unwrap_or(span));
                let stays = |t: &&Use| t.freed >= span.end - 1.0 && t.category != Category::KvCache;
                dropped |= index + 2 < layers.len() && own.iter().filter(stays).count() > 1;
                for (index, tensor) in own.iter_mut().enumerate() {
                    drop(tensor, if Some(index) == output { next.end } else { layer.end });
                }
            }
            within(&mut self.uses, span).iter_mut().for_each(|tensor| drop(tensor, span.end));
        }
        dropped
    }

    /// The size of the tensors that make the peak, if a few huge ones do. Says too whether they
    /// come after a model's last layer, as the logits do. They must hold one part in `one_in` of it.
    pub fn huge_operation(&self, one_in: u64) -> Option<(u64, bool)> {
        const MOST_TENSORS: usize = 6;
        let (tick, split) = self.peak();
        let live =
            || self.uses.iter().filter(|t| t.is_live_at(tick) && t.category.comes_with_step());
        let largest = live().max_by_key(|tensor| tensor.size)?;
        let huge: Vec<u64> =
            live().map(|t| t.size).filter(|&size| size >= largest.size / 2).collect();
        let step = self.steps.iter().find(|step| step.span.contains(&largest.born));
        let layers =
            || step.into_iter().flat_map(|step| &step.passes).flat_map(|pass| &pass.layers);
        let in_head = layers().any(|layer| layer.end <= largest.born)
            && !layers().any(|layer| layer.contains(&largest.born));
        (huge.len() <= MOST_TENSORS && huge.iter().sum::<u64>() >= split.total() / one_in)
            .then_some((largest.size, in_head))
    }

    /// Does the operation whose largest tensor has this size in pieces.
    pub fn chunk(&mut self, size: u64, pieces: u32) {
        let is_huge = |tensor: &Use| tensor.category.comes_with_step() && tensor.size >= size / 2;
        self.resize(1.0 / f64::from(pieces), is_huge);
    }

    /// Lets go of what outlives its step when that step ends. A tensor that is regrown keeps its
    /// smallest size, which is one step's share.
    pub fn release(&mut self, program: &Program) -> bool {
        let is_retained = |tensor: &&mut Use| tensor.category == Category::Retained;
        let stack = |tensor: &Use| tensor.life.map(|life| program.lives()[life].stack);
        let mut shares = FxHashMap::default();
        for life in program.lives() {
            if life.category == Category::Retained && program.is_regrown(life) {
                shares.entry(Some(life.stack)).or_insert(life.size);
            }
        }
        let (starts, end): (Vec<Tick>, _) =
            (program.steps().iter().map(|step| step.lives.start as Tick).collect(), self.end());
        let mut released = false;
        for tensor in self.uses.iter_mut().filter(is_retained) {
            let next = starts.get(starts.partition_point(|&start| start <= tensor.born));
            let in_setup = starts.first().is_none_or(|&first| tensor.born < first);
            let until = if in_setup { tensor.born + 0.25 } else { next.unwrap_or(&end) - 0.25 };
            tensor.size =
                shares.get(&stack(tensor)).map_or(tensor.size, |&share| share.min(tensor.size));
            (tensor.freed, tensor.category) = (tensor.freed.min(until), Category::Temporaries);
            released = true;
        }
        released
    }

    /// An optimizer whose state is a row and a column for each matrix.
    pub fn factor_optimizer(&mut self) {
        let weights = self.uses.iter().filter(|tensor| tensor.category == Category::Gradients);
        let scratch = weights.map(|tensor| tensor.size).max().unwrap_or(0) * ADAFACTOR_SCRATCH;
        let updates: Vec<Range<Tick>> = self.updates();
        let is_update = |tensor: &Use| updates.iter().any(|span| span.contains(&tensor.born));
        self.uses.retain(|t| {
            t.category != Category::Optimizer
                && !(t.category == Category::Temporaries && is_update(t))
        });
        for span in updates {
            let tensor =
                Use::guessed(scratch, Category::Temporaries, span.start..span.start + 0.25);
            self.uses.push(Use { growth: Growth::Fixed, ..tensor });
        }
    }

    /// Trains small adapters, and leaves the weights as they are.
    pub fn freeze(&mut self) {
        self.divide_trained_state(ADAPTER_SHARE);
    }

    pub fn shard(&mut self, cards: u32) {
        let weights =
            self.uses.iter().filter(|t| t.category == Category::Parameters && t.freed == NEVER);
        let (total, largest) =
            weights.fold((0, 0), |(sum, most), t| (sum + t.size, t.size.max(most)));
        let layers = self.steps.iter().flat_map(|step| &step.passes).map(|pass| pass.layers.len());
        let gathered =
            GATHERED_LAYERS * (total / layers.max().unwrap_or(0).max(1) as u64 + largest);
        self.divide_trained_state(cards.into());
        self.resize(1.0 / f64::from(cards), |tensor| tensor.category == Category::Parameters);
        self.uses.push(Use::guessed(
            gathered.min(2 * total).max(1),
            Category::Communication,
            -1.0..NEVER,
        ));
    }

    /// Holds the weights in half the bytes.
    pub fn quantise(&mut self) {
        self.resize(0.5, |tensor| tensor.category == Category::Parameters);
    }

    fn divide_trained_state(&mut self, by: f64) {
        let updates = self.updates();
        for tensor in &mut self.uses {
            let is_scratch = tensor.category == Category::Temporaries
                && updates.iter().any(|span| span.contains(&tensor.born));
            if is_scratch || matches!(tensor.category, Category::Gradients | Category::Optimizer) {
                tensor.size = scale(tensor.size, 1.0 / by);
            }
        }
    }

    fn updates(&self) -> Vec<Range<Tick>> {
        let passes = self.steps.iter().flat_map(|step| step.in_phase(Phase::Optimizer));
        passes.map(|pass| pass.span.clone()).collect()
    }
}

/// `uses` is in order of birth.
fn within<'a>(uses: &'a mut [Use], span: &Range<Tick>) -> &'a mut [Use] {
    let start = uses.partition_point(|tensor| tensor.born < span.start);
    let end = uses.partition_point(|tensor| tensor.born < span.end);
    &mut uses[start..end.max(start)]
}

/// The last tensor of any size that a layer makes and does not free.
fn output_of(own: &[Use], layer: &Range<Tick>) -> Option<usize> {
    let scaling = || own.iter().filter(|tensor| tensor.growth != Growth::Fixed);
    let least = scaling().map(|tensor| tensor.size).max()? / LEAST_OUTPUT;
    own.iter().rposition(|tensor| {
        tensor.freed > layer.end && tensor.size >= least && tensor.growth != Growth::Fixed
    })
}
