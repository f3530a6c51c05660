//! Completes a first training step from the weights: its backward pass, the optimizer's state, and
//! a second step, which is the first to run beside that state.

use super::workload::{Growth, NEVER, PassSpan, Source, StepSpan, Tick, Use, Workload, shift};
use crate::program::{Category, Framework, Meaning, Phase, Program, Sizes, StepKind};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// A layer's backward pass holds the gradient that comes in, the one that goes out, and one more.
const GRADIENTS_IN_FLIGHT: usize = 3;
/// Adam, the usual optimizer, keeps two moments for each weight.
const MOMENTS: usize = 2;
/// A fused optimizer keeps its step counts on the GPU, as single numbers.
const STEP_COUNT_BYTES: u64 = 4;

/// The sizes of the weights that get gradients: the adapters, if there are any.
fn trainable(workload: &Workload, program: &Program, at: Tick) -> Vec<u64> {
    let weights = || {
        let live = workload.uses.iter().filter(move |tensor| tensor.is_live_at(at));
        live.filter(|tensor| tensor.category == Category::Parameters)
    };
    let is_adapter = |tensor: &&Use| {
        tensor.life.is_some_and(|life| program.role(life).is(Meaning::Of(Framework::Peft)))
    };
    let adapters: Vec<u64> = weights().filter(is_adapter).map(|tensor| tensor.size).collect();
    if adapters.is_empty() { weights().map(|tensor| tensor.size).collect() } else { adapters }
}

/// `sizes`, less one for each tensor of a category that is live.
fn missing(workload: &Workload, mut sizes: Vec<u64>, category: Category, at: Tick) -> Vec<u64> {
    let live = workload.uses.iter().filter(|t| t.category == category && t.is_live_at(at));
    let mut made: Sizes = live.map(|tensor| tensor.size).collect();
    sizes.retain(|&size| !made.take(size));
    sizes
}

/// Frees activations from the last to the first, while gradients appear at the same pace.
pub(super) fn finish_backward(workload: &mut Workload, program: &Program, step: &mut StepSpan) {
    let Some(last) = step.passes.last() else { return };
    let (start, was_begun) = (last.span.end, last.phase == Phase::Backward);
    let body_end = step.passes.iter().rev().find_map(|pass| Some(pass.layers.last()?.end));
    let mut gradients = trainable(workload, program, start);
    gradients.reverse();
    let gradients = missing(workload, gradients, Category::Gradients, start);

    let is_open = |tensor: &Use| {
        tensor.freed == NEVER && tensor.born >= step.span.start && tensor.category.comes_with_step()
    };
    let mut open: Vec<usize> =
        (0..workload.uses.len()).filter(|&i| is_open(&workload.uses[i])).collect();
    open.sort_by(|&a, &b| workload.uses[b].born.total_cmp(&workload.uses[a].born));
    let in_head = |index: &usize| body_end.is_some_and(|end| workload.uses[*index].born >= end);
    let (head, body): (Vec<usize>, Vec<usize>) = open.into_iter().partition(in_head);
    let largest = |indexes: &[usize]| {
        let scaling =
            indexes.iter().map(|&i| workload.uses[i]).filter(|t| t.growth != Growth::Fixed);
        scaling.max_by_key(|tensor| tensor.size)
    };

    // The loss's backward pass holds two tensors as large as what its forward pass kept.
    let mut added = Vec::new();
    if let Some(widest) = largest(&head) {
        let is_one = |i: &&usize| {
            workload.uses[**i].size == widest.size && workload.uses[**i].born >= last.span.start
        };
        let seen = if was_begun { head.iter().filter(is_one).count() } else { 0 };
        let one = Use::guessed(widest.size, Category::Temporaries, start..start + 0.5);
        added.extend(std::iter::repeat_n(one, 2usize.saturating_sub(seen)));
    }
    let body_span = start + 1.0..start + 2.0 + (body.len() + gradients.len()) as Tick;
    if let Some(widest) = largest(&body) {
        let one =
            Use::guessed(widest.size, Category::Temporaries, body_span.start..body_span.end - 0.5);
        added.extend(std::iter::repeat_n(one, GRADIENTS_IN_FLIGHT));
    }
    head.iter().for_each(|&index| workload.uses[index].freed = start + 0.5);
    let sizes: Vec<u64> = body.iter().map(|&index| workload.uses[index].size).collect();
    for (index, tick) in body.into_iter().zip(spread(&sizes, &body_span)) {
        workload.uses[index].freed = tick + 0.25;
    }
    for (&size, tick) in gradients.iter().zip(spread(&gradients, &body_span)) {
        added.push(Use::guessed(size, Category::Gradients, tick..NEVER));
    }
    workload.uses.extend(added);
    extend(step, Phase::Backward, start..body_span.end);
}

/// A tick for each size, so that bytes pass at an even pace.
fn spread(sizes: &[u64], span: &Range<Tick>) -> Vec<Tick> {
    let (total, mut passed) = (sizes.iter().sum::<u64>().max(1) as f64, 0.0);
    let tick = |size: &u64| {
        passed += *size as f64;
        span.start + (span.end - span.start - 1.0) * passed / total
    };
    sizes.iter().map(tick).collect()
}

pub(super) fn finish_optimizer(workload: &mut Workload, program: &Program, step: &mut StepSpan) {
    let Some(start) = step.passes.last().map(|pass| pass.span.end) else { return };
    let live = |category| {
        workload.uses.iter().filter(move |t| t.category == category && t.is_live_at(start))
    };
    let gradients: Vec<u64> = live(Category::Gradients).map(|tensor| tensor.size).collect();
    let (counts, state): (Vec<&Use>, Vec<&Use>) =
        live(Category::Optimizer).partition(|tensor| tensor.size <= STEP_COUNT_BYTES);
    let lines: FxHashSet<_> =
        state.iter().filter_map(|t| Some(program.lives()[t.life?].stack)).collect();
    let (moments, source) = match lines.len() {
        0 => (MOMENTS, Source::Guessed),
        seen => (seen.min(MOMENTS + 1), Source::Copied),
    };
    let is_fused = !counts.is_empty();
    let wanted = gradients.iter().flat_map(|&size| std::iter::repeat_n(size, moments)).collect();
    let state = missing(workload, wanted, Category::Optimizer, start);
    // Unless it is fused, an optimizer works on one more copy of all the weights at once.
    let scratch = if is_fused { Vec::new() } else { gradients };
    let scratch = missing(workload, scratch, Category::Temporaries, start);

    let end = start + 2.0;
    for tensor in workload.uses.iter_mut().filter(|t| t.freed == NEVER && t.born >= step.span.start)
    {
        if tensor.category.comes_with_step() || tensor.category == Category::Gradients {
            tensor.freed = end - 0.5;
        }
    }
    let state = state.into_iter().map(|size| Use::guessed(size, Category::Optimizer, start..NEVER));
    workload.uses.extend(state.map(|tensor| Use { source, ..tensor }));
    let scratch = scratch
        .into_iter()
        .map(|size| Use::guessed(size, Category::Temporaries, start + 1.0..end - 0.5));
    workload.uses.extend(scratch.map(|tensor| Use { growth: Growth::Fixed, ..tensor }));
    extend(step, Phase::Optimizer, start..end);
    step.kind = StepKind::Training;
}

fn extend(step: &mut StepSpan, phase: Phase, span: Range<Tick>) {
    step.span.end = span.end;
    match step.passes.last_mut() {
        Some(last) if last.phase == phase => last.span.end = span.end,
        _ => step.passes.push(PassSpan { phase, span, layers: Vec::new() }),
    }
}

pub(super) fn repeat_last_step(workload: &mut Workload) {
    let Some(step) = workload.steps.last().cloned() else { return };
    let by = step.span.end - step.span.start;
    let brief = |tensor: &&Use| tensor.recurs() && tensor.freed != NEVER;
    let copies: Vec<Use> =
        workload.born_in(&step.span).filter(brief).map(|t| t.shifted(by)).collect();
    workload.uses.extend(copies);
    let passes = step.passes.iter().map(|pass| pass.shifted(by)).collect();
    workload.steps.push(StepSpan { kind: step.kind, span: shift(&step.span, by), passes });
}
