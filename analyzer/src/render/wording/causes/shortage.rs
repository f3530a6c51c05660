//! The job wanted more than there was, or than it was allowed.

use super::{Chain, Phrases};
use crate::findings::capacity::Capacity;
use crate::findings::fraction_cap::FractionCap;
use crate::units::{bytes, counted, percent};

pub(super) fn capacity(cause: &Capacity, phrases: Phrases) -> Chain {
    let Phrases { amount, line, consequence, .. } = phrases;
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
        Capacity::Full { room, dominant_request, idle, layout_unknown } => {
            let of_room =
                room.map_or(String::new(), |room| format!(" of the {} available", bytes(room)));
            Chain {
                title: format!("The job does not fit: {amount}{of_room} was in use"),
                root: match dominant_request {
                    Some(size) => format!(
                        "{line} asked for {} in one piece, more than all that was in use.",
                        bytes(size)
                    ),
                    None => format!("The memory was in use, most of all by {line}."),
                },
                effect: match layout_unknown {
                    0 => format!("{consequence} PyTorch's cache held {} idle.", bytes(idle)),
                    unknown => format!(
                        "{consequence} The layout of {} of cache is unknown, so fragmentation is not ruled out.",
                        bytes(unknown)
                    ),
                },
            }
        }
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
