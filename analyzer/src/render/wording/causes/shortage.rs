//! The job wanted more than there was, or than it was allowed.

use super::{Chain, HOW_TO_CONFIRM, Phrases};
use crate::findings::capacity::{Capacity, Full};
use crate::findings::fraction_cap::FractionCap;
use crate::program::Category;
use crate::render::wording::steps::times;
use crate::units::{bytes, counted, percent};

pub(super) fn capacity(cause: &Capacity, phrases: Phrases) -> Chain {
    let Phrases { amount, line, lines, consequence, .. } = phrases;
    let at_peak =
        |in_use| format!("At the peak {} was in use, most of all by {line}.", bytes(in_use));
    match *cause {
        Capacity::Oversized { limit, whole_gpu } => {
            let whole =
                if whole_gpu { "the whole GPU" } else { "all the memory that PyTorch could get" };
            Chain {
                title: format!("One request was larger than {whole} ({})", bytes(limit)),
                root: format!("{line} asked for {amount} in one piece."),
                effect: consequence,
            }
        }
        Capacity::TensorsUnseen => Chain {
            title: format!("PyTorch had reserved {amount}, and the GPU had no more to give"),
            root: "Tensors were not recorded, so the capture cannot tell how much of that was in use: it may also be fragmentation or a leak.".into(),
            effect: consequence,
        },
        Capacity::Full(ref full) => Chain {
            title: why_full(full, &amount),
            root: match (full.dominant_request, full.held) {
                (Some(size), _) => format!(
                    "{line} asked for {} in one piece, more than all that was in use.",
                    bytes(size)
                ),
                (_, Some((category, held))) if category != Category::Other => {
                    format!("{} of {} came from {lines}.", bytes(held), category.noun())
                }
                _ => format!("The memory was in use, most of all by {lines}."),
            },
            effect: match full.layout_unknown {
                0 => format!("{consequence} PyTorch's cache held {} idle.", bytes(full.idle)),
                unknown => format!(
                    "{consequence} The layout of {} of cache is unknown, so fragmentation is not ruled out.",
                    bytes(unknown)
                ),
            },
        },
        Capacity::EndedFull { free } => Chain {
            title: format!("The GPU had only {} free when the job ended, with {amount} in use", bytes(free)),
            root: format!("The memory was in use, most of all by {lines}."),
            effect: format!("A library such as NCCL or cuBLAS needs room of its own, and not every call that takes it is recorded. {HOW_TO_CONFIRM}"),
        },
        Capacity::Search { ooms } => Chain {
            title: format!("The job provoked {} to find a size that fits, and went on", counted(ooms, "OOM")),
            root: format!("The requests that failed came from {lines}."),
            effect: "The peak belongs to an attempt that failed, and not to the size that the job settled on.".into(),
        },
        Capacity::Tight { in_use, room, peaks_rise } => Chain {
            title: format!(
                "The peak left only {} of {} unused{}",
                bytes(room.saturating_sub(in_use)),
                bytes(room),
                if peaks_rise { ", and peaks are still rising" } else { "" }
            ),
            root: at_peak(in_use),
            effect: format!(
                "That is {} of what was available: a slightly larger input may fail.",
                percent(in_use, room)
            ),
        },
        Capacity::Probes { in_use, ooms, last_size } => Chain {
            title: format!("A library caught {} and went on with less", counted(ooms, "OOM")),
            root: at_peak(in_use),
            effect: format!(
                "The last request that failed was for {}. cuDNN tries workspaces like that.",
                bytes(last_size)
            ),
        },
        Capacity::Retries { in_use, times } => Chain {
            title: format!("The allocator had to release cache {}", counted(times, "time")),
            root: at_peak(in_use),
            effect: consequence,
        },
    }
}

fn why_full(full: &Full, in_use: &str) -> String {
    let of_room =
        full.room.map_or(String::new(), |room| format!(" of the {} available", bytes(room)));
    let available =
        full.room.map_or(String::new(), |room| format!(", and {} is available", bytes(room)));
    if full.state_exceeds_room() {
        let state = bytes(full.state);
        return format!(
            "The model's state alone does not fit: parameters, gradients and optimizer state need about {state}{available}"
        );
    }
    let problem = match full.situation.size.filter(|size| size.is_unusual()) {
        Some(size) => format!("A step {} the usual size does not fit", times(size)),
        None => "The job does not fit".into(),
    };
    let largest = full.split.iter().max_by_key(|&(_, bytes)| bytes);
    let largest = largest.filter(|&(category, _)| category != Category::Other);
    match largest.map(|(category, held)| (category.noun(), bytes(held))) {
        Some((noun, held)) if held != in_use => {
            format!("{problem}: {in_use}{of_room} was in use, {held} of it for {noun}")
        }
        Some((noun, _)) => format!("{problem}: {in_use}{of_room} was in use for {noun}"),
        None => format!("{problem}: {in_use}{of_room} was in use"),
    }
}

pub(super) fn fraction_cap(cause: &FractionCap, phrases: Phrases) -> Chain {
    let Phrases { amount: free, consequence, .. } = phrases;
    let effect = format!("{consequence} PyTorch had reserved {}.", bytes(cause.reserved));
    let Some(cap) = cause.cap.map(bytes) else {
        return Chain {
            title: format!("PyTorch refused although the GPU had {free} free, as a memory fraction makes it do"),
            root: "The capture does not hold the fraction's value. Look for set_per_process_memory_fraction.".into(),
            effect,
        };
    };
    let fraction = (cause.fraction)
        .map_or(String::new(), |fraction| format!(" of {}", (fraction * 1e4).round() / 1e4));
    Chain {
        title: format!(
            "The job's own memory fraction capped it at {cap}, while the GPU had {free} free"
        ),
        root: format!(
            "A per-process memory fraction{fraction} limits what PyTorch may reserve to {cap}."
        ),
        effect,
    }
}
