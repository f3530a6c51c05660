//! Memory piled up.

use super::{Chain, Phrases};
use crate::findings::Finding;
use crate::findings::growth::Outlook;
use crate::findings::leak::{Leak, Lookalike};
use crate::findings::sawtooth::Sawtooth;
use crate::units::{MIB, bytes, counted, duration, percent};

pub(super) fn leak(cause: &Leak, finding: &Finding, phrases: Phrases) -> Chain {
    let Phrases { amount, line, since, consequence, .. } = phrases;
    let blocks = counted(cause.blocks, if cause.of_tensors { "tensor" } else { "CUDA allocation" });
    let lookalike = match cause.lookalike {
        Some(Lookalike::ResultsGathered) => {
            " As much was freed after the last allocation, so results that are gathered until the end would look the same."
        }
        Some(Lookalike::CacheFilling) => " A cache or buffer that is still filling looks the same.",
        None => "",
    };
    Chain {
        title: format!("{amount} piled up in {blocks}, kept step after step"),
        root: format!("What {line} allocates has stayed alive{since}, step after step."),
        effect: format!(
            "It came to {} of the memory in use. {} {consequence}{lookalike}",
            percent(finding.bytes, cause.in_use),
            outlook(cause.outlook),
        ),
    }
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
