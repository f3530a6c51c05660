//! Sees past the OOM: the whole of what the job was about to ask for.

use super::workload::{Growth, Workload};
use super::{first_forward, first_update, from_earlier};
use crate::program::{Meaning, Phase, Program, StepKind};
use serde::Serialize;

/// What a first forward pass is taken for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Training,
    Inference,
}

/// The part of a step that the capture never reached, and that no earlier step foretells.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unseen {
    Nothing,
    /// The optimizer had begun to make its state.
    RestOfUpdate,
    /// Part of the backward pass, and the optimizer.
    Optimizer,
    /// The last layers are like those seen. The head and all after it are not known.
    Head,
    /// As `Head`, in `generate`, whose number of new tokens is not known.
    Tokens,
    /// The weights show further layers of another kind, such as a decoder's.
    OtherLayers,
    /// Nothing says how much of the model is still to come.
    RestOfModel,
    /// It died before any step.
    RestOfJob,
}

impl Unseen {
    /// Whether there is anything to base a guess on.
    pub fn is_bounded(self) -> bool {
        !matches!(self, Self::RestOfModel | Self::RestOfJob)
    }
}

/// `purpose` matters only if the program leaves it undecided.
pub(super) fn complete(
    program: &Program,
    growth: &[Growth],
    purpose: Purpose,
) -> (Workload, Unseen) {
    let mut workload = Workload::of(program, growth);
    let Some(cut) = program.steps().last() else {
        return (workload, if program.died() { Unseen::RestOfJob } else { Unseen::Nothing });
    };
    let trains = cut.kind == StepKind::Training
        || (cut.kind == StepKind::Undecided && purpose == Purpose::Training);
    let model = from_earlier::model_step(program);
    let unseen = match (model, cut.passes.last()) {
        _ if !program.died() => Unseen::Nothing,
        (Some(model), _) => {
            from_earlier::complete(&mut workload, program, model, growth);
            Unseen::Nothing
        }
        (None, None) => Unseen::RestOfJob,
        (None, Some(pass)) => {
            let mut unseen = match pass.phase {
                Phase::Forward | Phase::Inference => {
                    first_forward::add_layers(&mut workload, program, pass)
                }
                Phase::Backward => Unseen::Optimizer,
                _ => Unseen::RestOfUpdate,
            };
            let Some(mut step) = workload.steps.pop() else { return (workload, unseen) };
            // While it generates, a model works out logits for the last token alone.
            let decodes = program.role(pass.lives.end - 1).is(Meaning::Decodes);
            if let Some(last) = step.passes.last_mut() {
                if matches!(pass.phase, Phase::Forward | Phase::Inference)
                    && !decodes
                    && let Some(logits) = first_forward::logit_count(program, pass)
                {
                    first_forward::add_head(&mut workload, last, logits, trains);
                }
                step.span.end = last.span.end;
            }
            if decodes && unseen == Unseen::Head {
                unseen = Unseen::Tokens;
            }
            if trains && pass.phase != Phase::Optimizer {
                first_update::finish_backward(&mut workload, program, &mut step);
            }
            if trains {
                first_update::finish_optimizer(&mut workload, program, &mut step);
            }
            workload.steps.push(step);
            unseen
        }
    };
    if trains && model.is_none() {
        first_update::repeat_last_step(&mut workload);
    }
    (workload, unseen)
}
