//! Completes a first forward pass: the layers still to come, and then the head.

use super::Unseen;
use super::workload::{
    LARGEST_TENSOR, MOST_LIVES, NEVER, PassSpan, Source, Tick, Use, Workload, shift,
};
use crate::program::{Category, FEWEST_ALIKE, Framework, Meaning, Pass, Program, Sizes};

/// More than any model has, and a bound on the work.
const MOST_LAYERS: usize = 1024;
/// An embedding has at least this many rows, so a vector as wide as it is that much smaller.
const LEAST_VOCABULARY: u64 = 1000;

/// Gives how much of the model is still unknown afterwards.
pub(super) fn add_layers(workload: &mut Workload, program: &Program, cut: &Pass) -> Unseen {
    let Some(total) = program.layer_count(cut) else { return Unseen::RestOfModel };
    let by_weights = layers_by_weights(program, cut).filter(|&layers| layers > total + 1);
    let wanted = by_weights.unwrap_or(total).min(MOST_LAYERS);
    let in_a_layer = cut.layers.last().is_some_and(|layer| layer.lives.end == cut.lives.end);
    let begun = cut.layers.len();
    if !in_a_layer && by_weights.is_none() {
        return Unseen::Head;
    }
    let Some(pass) = workload.steps.last_mut().and_then(|step| step.passes.last_mut()) else {
        return Unseen::RestOfModel;
    };

    // Only once the next layer has ended is it known when a layer's own output is freed.
    let model = begun.saturating_sub(3);
    let span = pass.layers[model].start..pass.layers[model + 1].start;
    let period = span.end - span.start;
    let copies = wanted.max(begun) - model - 1;
    if copies as Tick * period > MOST_LIVES as Tick {
        return Unseen::RestOfModel;
    }
    pass.layers.truncate(model + 1);
    let shifts = (1..=copies).map(|count| count as Tick * period);
    let layer = pass.layers[model].clone();
    pass.layers.extend(shifts.clone().map(|by| shift(&layer, by)));
    pass.span.end = span.end + copies as Tick * period;

    workload.uses.retain(|tensor| tensor.born < span.end);
    for tensor in &mut workload.uses {
        if tensor.freed == NEVER
            && tensor.category == Category::Temporaries
            && span.contains(&tensor.born)
        {
            tensor.freed = span.end + period - 0.5;
        }
    }
    let pattern: Vec<Use> =
        workload.born_in(&span).filter(|tensor| tensor.recurs()).copied().collect();
    for (layer, by) in (model + 1..).zip(shifts) {
        let source = if layer < total { Source::Copied } else { Source::Guessed };
        workload.uses.extend(pattern.iter().map(|tensor| Use { source, ..tensor.shifted(by) }));
    }
    if by_weights.is_some() { Unseen::OtherLayers } else { Unseen::Head }
}

/// How many layers like those seen it would take to use all the weight matrices. That is more than
/// the count of these layers if others follow, as a decoder's follow an encoder's.
fn layers_by_weights(program: &Program, pass: &Pass) -> Option<usize> {
    let lives = pass.layers.first()?.lives.clone();
    let stack = |index: usize| program.lives()[index].stack;
    let ends_a_product = |&index: &usize| {
        program.role(index).is(Meaning::Multiplies) && stack(index) != stack(index + 1)
    };
    let per_layer = lives.filter(ends_a_product).count();
    (program.parameter_sizes().matrices() as usize).checked_div(per_layer)
}

/// How many numbers a language model's logits hold: tokens times vocabulary. The embedding is the
/// largest weight, and a norm's weight is as long as one of its rows.
pub(super) fn logit_count(program: &Program, pass: &Pass) -> Option<u64> {
    let embedded = pass.lives.clone().filter(|&index| program.role(index).is(Meaning::Embeds));
    let hidden = embedded.map(|index| program.lives()[index].size).max()?;
    let is_base = |&index: &usize| {
        let life = &program.lives()[index];
        let is_adapter = program.role(index).is(Meaning::Of(Framework::Peft));
        life.category == Category::Parameters && life.freed() > pass.lives.start && !is_adapter
    };
    let base = (0..pass.lives.start).filter(is_base);
    let weights: Sizes = base.map(|index| program.lives()[index].size).collect();
    let table =
        weights.iter().filter(|(_, count)| *count < FEWEST_ALIKE).map(|(size, _)| size).max()?;
    let divides =
        |row: u64| row * LEAST_VOCABULARY <= table && table % row == 0 && hidden % row == 0;
    let rows = weights.iter().filter(|(size, _)| *size > 0 && divides(*size));
    let (row, _) = rows.max_by_key(|(size, count)| (*count, std::cmp::Reverse(*size)))?;
    Some((hidden / row).saturating_mul(table / row).min(LARGEST_TENSOR as u64))
}

/// Puts the usual head in the place of what was seen of it: logits in half precision, and for
/// training their copy in single precision and the softmax that the loss keeps.
pub(super) fn add_head(workload: &mut Workload, pass: &mut PassSpan, logits: u64, trains: bool) {
    let head = pass.layers.last().map_or(pass.span.start, |layer| layer.end)..pass.span.end;
    let is_logits = |tensor: &Use| head.contains(&tensor.born) && tensor.size >= 2 * logits;
    let seen = workload.uses.iter().any(is_logits);
    workload.uses.retain(|tensor| !is_logits(tensor));
    let at = pass.span.end;
    let mut tensors = vec![Use::guessed(2 * logits, Category::Temporaries, at..at + 2.5)];
    if trains || seen {
        tensors.push(Use::guessed(4 * logits, Category::Temporaries, at + 1.0..at + 2.5));
        tensors.push(Use::guessed(4 * logits, Category::Activations, at + 2.0..NEVER));
    }
    let source = if seen { Source::Copied } else { Source::Guessed };
    workload.uses.extend(tensors.into_iter().map(|tensor| Use { source, ..tensor }));
    pass.span.end = at + 3.0;
}
