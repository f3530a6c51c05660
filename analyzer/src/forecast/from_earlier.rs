//! Completes the step that the job died in from an earlier step, scaled to what was seen of it.

use super::pairing;
use super::workload::{Growth, NEVER, StepSpan, Tick, Use, Workload, scale};
use crate::program::{Category, Phase, Program, Step, StepKind};
use rustc_hash::FxHashMap;

/// The latest whole step like the last one.
pub(super) fn model_step(program: &Program) -> Option<&Step> {
    let (cut, earlier) = program.steps().split_last()?;
    let opener = |step: &Step| {
        let first = step.passes.first().and_then(|pass| pass.layers.first());
        first.map(|layer| program.role(layer.lives.start).fingerprint)
    };
    // A recording that begins in mid-run begins in mid-step.
    earlier.iter().skip(usize::from(!program.begins_with_setup())).rev().find(|step| {
        step.kind == cut.kind
            && !program.gave_up_before(step.lives.end)
            && (step.kind != StepKind::Training || step.passes.len() >= cut.passes.len())
            && (opener(cut).is_none() || opener(step).is_none() || opener(step) == opener(cut))
    })
}

pub(super) fn complete(
    workload: &mut Workload,
    program: &Program,
    model: &Step,
    growth: &[Growth],
) {
    let (lives, cut) = (program.lives(), &program.steps()[program.steps().len() - 1]);
    let these = pairing::items(program, cut.lives.clone());
    let those = pairing::items(program, model.lives.clone());
    let partners = pairing::pair(&these, &those, true, |a, b| u32::from(a == b));
    let partner = |index: usize| Some(model.lives.start + partners[index - cut.lives.start]?);
    let reached =
        cut.lives.clone().rev().find_map(partner).map_or(model.lives.start, |last| last + 1);
    let (end, by) = (cut.lives.end as Tick, (cut.lives.end - reached) as Tick);

    // Micro-batches differ, so only the last forward pass and what followed it set the scale.
    let forward = cut.passes.iter().rfind(|pass| pass.phase != Phase::Backward);
    let recent = forward.map_or(cut.lives.start, |pass| pass.lives.start)..cut.lives.end;
    let mut grown: FxHashMap<u64, u64> = FxHashMap::default();
    let (mut now, mut then) = (0, 0);
    for (index, earlier) in recent.filter_map(|index| Some((index, partner(index)?))) {
        if growth[earlier] == Growth::Scales && lives[earlier].category != Category::Retained {
            grown.insert(lives[earlier].size, lives[index].size);
            (now, then) = (now + lives[index].size, then + lives[earlier].size);
        }
    }
    let ratio = if then == 0 { 1.0 } else { now as f64 / then as f64 };

    let mut rest = StepSpan::of(model);
    rest.passes = rest.passes.iter().map(|pass| pass.shifted(by)).collect();
    let new_end = rest.span.end + by;
    let next_backward = rest.in_phase(Phase::Backward).find(|pass| pass.span.start >= end);
    for tensor in workload.uses.iter_mut().filter(|tensor| tensor.freed == NEVER) {
        match tensor.life.filter(|index| cut.lives.contains(index)) {
            Some(index) if tensor.recurs() && tensor.category != Category::Retained => {
                let earlier =
                    partner(index).map(|earlier| Use::of(program, earlier, tensor.growth));
                tensor.freed = earlier.map_or(new_end, |earlier| earlier.freed + by).max(end - 0.5);
            }
            None if tensor.category == Category::Gradients => {
                tensor.freed = next_backward.map_or(NEVER, |pass| pass.span.start - 0.5);
            }
            _ => {}
        }
    }
    for (index, &growth) in (reached..model.lives.end).zip(&growth[reached..]) {
        let mut copy = Use::of(program, index, growth).shifted(by);
        copy.size = match (copy.growth, grown.get(&copy.size)) {
            (Growth::Fixed, _) | (Growth::Unsure, None) => copy.size,
            (_, Some(&size)) => size,
            (Growth::Scales, None) => scale(copy.size, ratio),
        };
        workload.uses.extend(copy.recurs().then_some(copy));
    }

    replace_caches(workload, cut.lives.start as Tick, end - 1.0);

    let Some(step) = workload.steps.last_mut() else { return };
    step.span.end = new_end;
    for mut pass in rest.passes.into_iter().filter(|pass| pass.span.end > end) {
        match step.passes.last_mut() {
            Some(last) if pass.span.start < end && last.phase == pass.phase => {
                last.span.end = pass.span.end;
                pass.layers.retain(|layer| layer.end > end);
                if let Some(first) = pass.layers.first_mut().filter(|layer| layer.start < end)
                    && let Some(begun) = last.layers.pop_if(|layer| layer.end > first.start)
                {
                    first.start = begun.start;
                }
                last.layers.extend(pass.layers);
            }
            _ => step.passes.push(pass),
        }
    }
}

/// Each tensor of the cache that is made from `since` on replaces the oldest from before the step.
fn replace_caches(workload: &mut Workload, step_start: Tick, since: Tick) {
    let is_cache = |tensor: &Use| tensor.category == Category::KvCache;
    let heirs = workload.uses.iter().filter(|tensor| is_cache(tensor) && tensor.born >= since);
    let heirs: Vec<Tick> = heirs.map(|tensor| tensor.born).collect();
    let is_old = |t: &&mut Use| is_cache(t) && t.born < step_start && t.freed == NEVER;
    for (old, born) in workload.uses.iter_mut().filter(is_old).zip(heirs) {
        old.freed = born + 0.5;
    }
}
