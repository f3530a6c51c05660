//! Steps, phases, layers and categories.

use crate::findings::situation::{Situation, StepSize};
use crate::program::{Category, Phase, StepKind};
use crate::units::{bytes, count, counted};

/// From this factor on, a fraction says nothing.
const WHOLE_TIMES: f64 = 10.0;

impl Situation {
    /// Such as "step 27", or nothing outside any step.
    pub fn step_name(&self) -> Option<String> {
        let (noun, unnumbered) = match self.kind? {
            StepKind::Training | StepKind::Undecided => ("step", "a step"),
            StepKind::Inference => ("inference step", "an inference step"),
            StepKind::Decoding => ("decoding step", "a decoding step"),
            StepKind::Loop => ("loop iteration", "a loop"),
        };
        let recorded = if self.began_late { "recorded " } else { "" };
        Some(self.step.map_or(unnumbered.into(), |n| format!("{recorded}{noun} {}", count(n))))
    }

    /// Such as "in the forward pass of step 27".
    pub fn phrase(&self) -> Option<String> {
        let Some(step) = self.step_name() else {
            return (self.phase == Some(Phase::Setup)).then(|| "during setup".into());
        };
        let pass = |name: &str| match self.pass {
            0 | 1 => format!("in the {name} pass of {step}"),
            number => format!("in {name} pass {number} of {step}"),
        };
        Some(match self.phase {
            Some(Phase::Forward) => pass("forward"),
            Some(Phase::Backward) => pass("backward"),
            Some(Phase::Optimizer) => format!("in the optimizer's part of {step}"),
            Some(Phase::Inference) if self.pass > 1 => {
                format!("in model call {} of {step}", self.pass)
            }
            _ => format!("in {step}"),
        })
    }

    /// Such as "in layer 28 of 32".
    pub fn layer_phrase(&self) -> Option<String> {
        let layers = self.layers?;
        let in_call = matches!(self.phase, Some(Phase::Forward | Phase::Inference));
        match (self.layer, layers.total) {
            (Some(layer), Some(total)) => Some(format!("in layer {layer} of {total}")),
            (Some(layer), None) => Some(format!("in layer {layer}")),
            (None, Some(total)) if in_call && layers.begun == total => {
                Some(format!("after the last of {total} layers"))
            }
            (None, _) => None,
        }
    }

    /// Such as "2.20 GiB a layer".
    pub fn layer_cost(&self) -> Option<String> {
        let each = self.layers.map(|layers| layers.kept_each).filter(|&each| each > 0)?;
        Some(format!("{} a layer", bytes(each)))
    }

    /// A sentence on whether the step was an unusual one.
    pub fn size_sentence(&self) -> Option<String> {
        let size = self.size?;
        let all = !self.began_late && self.step == Some(size.compared as u64 + 1);
        let before = match size.compared {
            1 => "the step before it".into(),
            steps => format!("the {} before it", counted(steps as u64, "step")),
        };
        let median =
            if size.compared == 1 { before.clone() } else { format!("the median of {before}") };
        Some(match (size.is_unusual(), size.times_largest > 1.0) {
            (true, true) if all => {
                format!("Its input was the largest so far, {} {median}.", times(size))
            }
            (true, true) => format!("Its input was the largest of late, {} {median}.", times(size)),
            (true, false) => {
                format!("Its input was {} {median}, though not the largest.", times(size))
            }
            (false, _) => format!("Its input was of ordinary size beside {before}."),
        })
    }
}

pub(super) fn times(size: StepSize) -> String {
    let decimals = usize::from(size.times_median < WHOLE_TIMES);
    format!("{:.decimals$} times", size.times_median)
}

impl Category {
    /// As it stands in a sentence.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Gradients => "gradients",
            Self::Optimizer => "optimizer state",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
            Self::KvCache => "KV cache",
            Self::Communication => "communication buffers",
            Self::Workspace => "library workspace",
            Self::Retained => "retained tensors",
            Self::Other => "other tensors",
        }
    }

    /// As it stands in a table.
    pub fn label(self) -> String {
        capitalised(self.noun())
    }
}

pub(crate) fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}
