//! Memory piled up.

use super::{Chain, Phrases};
use crate::findings::Finding;
use crate::findings::growth::Outlook;
use crate::findings::leak::{Leak, Lookalike, Shape};
use crate::findings::sawtooth::Sawtooth;
use crate::findings::stale::Origin;
use crate::units::{MIB, bytes, counted, duration, percent};

pub(super) fn leak(cause: &Leak, finding: &Finding, phrases: Phrases) -> Chain {
    let Phrases { amount, line, lines, since, consequence, .. } = phrases;
    let lookalike = match cause.lookalike {
        Some(Lookalike::ResultsGathered) => {
            " As much was freed after the last allocation, so results that are gathered until the end would look the same."
        }
        Some(Lookalike::CacheFilling) => " A cache or buffer that is still filling looks the same.",
        Some(Lookalike::WeightsLoading) => " Weights that are still loading look the same.",
        None => "",
    };
    let pile = |count, noun| {
        (
            format!("{amount} piled up in {}, kept step after step", counted(count, noun)),
            format!("What {line} allocates has stayed alive{since}, step after step."),
        )
    };
    let (title, root) = match cause.shape {
        Shape::Tensors(count) => pile(count, "tensor"),
        Shape::CudaAllocations(count) => pile(count, "CUDA allocation"),
        Shape::Graphs => (
            format!("{amount} piled up in the autograd graphs of earlier steps"),
            format!(
                "Each call of the model at {line} has left its activations behind{since}. A running sum or a list of losses does that, unless they are detached."
            ),
        ),
        Shape::Regrown(times) => (
            format!(
                "One tensor is replaced by a larger one again and again, and has reached {amount}"
            ),
            format!(
                "The tensor from {lines} has been regrown at least {}{since}, as torch.cat in a loop does. Each time, the old and the new one are alive together.",
                counted(times, "time")
            ),
        ),
        Shape::Stale(Origin::Checkpoint) => (
            format!(
                "{amount} that was loaded from a file stayed on the GPU, beside the model's own weights"
            ),
            format!(
                "What {line} loaded has stayed alive{since}, although the model has tensors of the same sizes."
            ),
        ),
        Shape::Stale(Origin::FailedAttempt) => (
            format!("{amount} from an attempt that ran out of memory was still alive afterwards"),
            format!(
                "The failed attempt made those tensors at {line}. An exception holds the frames that it came through, and their tensors, for as long as it is being handled or is stored."
            ),
        ),
        Shape::Stale(Origin::EarlierStep) => (
            format!("{amount} from an earlier step was still alive in this one"),
            format!(
                "What {lines} made has outlived its step. A variable that holds an output or a loss keeps its autograd graph too."
            ),
        ),
    };
    let outlook = cause.outlook.map_or(String::new(), |ahead| outlook(ahead) + " ");
    let share = percent(finding.bytes, cause.in_use);
    let effect =
        format!("It came to {share} of the memory in use. {outlook}{consequence}{lookalike}");
    Chain { title, root, effect }
}

pub(super) fn sawtooth(cause: &Sawtooth, finding: &Finding, phrases: Phrases) -> Chain {
    let Phrases { amount, line, since, consequence, .. } = phrases;
    let effect = format!(
        "Memory climbed and fell {}, and a pile reached {} of the peak. {consequence}",
        counted(cause.rounds, "time"),
        percent(finding.bytes, cause.peak),
    );
    match cause.proven {
        true => Chain {
            title: format!("Up to {amount} of tensors waited for Python's garbage collector"),
            root: format!(
                "Tensors from {line} have been caught in reference cycles{since}: only the cycle collector frees them."
            ),
            effect,
        },
        false => Chain {
            title: format!(
                "Up to {amount} of tensors piled up and were freed together, again and again"
            ),
            root: format!(
                "Tensors from {line} have been freed in batches{since}. Reference cycles do that, and so does clearing a list; a snapshot does not show which."
            ),
            effect,
        },
    }
}

pub(super) fn outlook(outlook: Outlook) -> String {
    let rate = |bytes_per_second: f64| match bytes_per_second {
        fast if fast >= MIB as f64 => format!("{} a second", bytes(fast as u64)),
        slow => format!("{} an hour", bytes((slow * 3600.0) as u64)),
    };
    match outlook {
        Outlook::Untimed => "The capture has no times, so the rate is unknown.".into(),
        Outlook::Unseen => "The capture is too short to show the rate.".into(),
        Outlook::Ended { bytes_per_second } => format!("It grew by {}.", rate(bytes_per_second)),
        Outlook::Growing { bytes_per_second, time_left_ns: Some(left) } => format!(
            "It grows by {}, which would fill the GPU in about {}.",
            rate(bytes_per_second),
            duration(left)
        ),
        Outlook::Growing { bytes_per_second, time_left_ns: None } => format!(
            "It grows by {}. The GPU's free memory is unknown, and so is the time left.",
            rate(bytes_per_second)
        ),
    }
}
