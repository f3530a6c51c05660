//! Tells from one capture which tensors grow with the batch.

use super::workload::Growth;
use crate::program::{Category, Meaning, Phase, Program};

/// A bias is cast along with its weight, and is at least this many times smaller.
const BIAS_RATIO: u64 = 64;

/// For each of the program's lives.
pub(super) fn judge(program: &Program) -> Vec<Growth> {
    let (lives, weights) = (program.lives(), program.parameter_sizes());
    let is_like_weight =
        |size: u64| [size, size * 2, size / 2].iter().any(|size| weights.count(*size) > 0);
    // Under autocast a layer first casts its weight, and then makes more on the same line.
    let is_cast = |index: usize| {
        let life = &lives[index];
        let mut before = lives[..index].iter().rev().take_while(|l| l.stack == life.stack).take(2);
        program.role(index).is(Meaning::Multiplies)
            && weights.count(life.size * 2) > 0
            && lives.get(index + 1).is_some_and(|next| next.stack == life.stack)
            && before.all(|bias| bias.size * BIAS_RATIO <= life.size)
    };

    let mut growth = vec![Growth::Fixed; lives.len()];
    for step in program.steps() {
        let phases = step.passes.iter().map(|pass| (Some(pass.phase), pass.lives.clone()));
        let whole = step.passes.is_empty().then(|| (None, step.lives.clone()));
        for (phase, range) in phases.chain(whole) {
            for index in range {
                let life = &lives[index];
                let in_model = program.role(index).is(Meaning::CallsModel);
                growth[index] = match phase {
                    _ if !life.category.comes_with_step()
                        && life.category != Category::Retained =>
                    {
                        Growth::Fixed
                    }
                    Some(Phase::Optimizer) if life.category != Category::Retained => Growth::Fixed,
                    _ if is_cast(index) => Growth::Fixed,
                    // Compiled code and the backward pass do not show which tensor is a weight's.
                    _ if program.role(index).is(Meaning::Compiled) && is_like_weight(life.size) => {
                        Growth::Unsure
                    }
                    Some(Phase::Backward) if !in_model && is_like_weight(life.size) => {
                        Growth::Unsure
                    }
                    _ => Growth::Scales,
                };
            }
        }
    }
    growth
}
