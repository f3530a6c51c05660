//! PyTorch and another library or process were in each other's way.

use super::piles::outlook;
use super::{Chain, Phrases};
use crate::findings::Finding;
use crate::findings::cache_starves_driver::CacheStarvesDriver;
use crate::findings::other_processes::{Neighbour, OtherProcesses};
use crate::findings::outside_allocator::OutsideAllocator;
use crate::units::{bytes, counted, percent};

const LISTED_NEIGHBOURS: usize = 4;

pub(super) fn outside_allocator(
    cause: &OutsideAllocator,
    finding: &Finding,
    phrases: Phrases,
) -> Chain {
    const STRANGER: &str = "by another library or process";
    const UNKNOWN: &str = "The capture does not show who holds it.";
    let Phrases { amount, line, since, consequence, .. } = phrases;
    let held = format!("{amount} was held outside PyTorch's allocator");
    match *cause {
        OutsideAllocator::Recorded { allocations, pile } => Chain {
            title: format!("{held}, in {}", counted(allocations, "CUDA allocation")),
            root: format!(
                "{line} has allocated straight from CUDA{since}. PyTorch's counters and empty_cache() do not reach that memory."
            ),
            effect: match pile {
                Some((blocks, ahead)) => format!(
                    "{consequence} {} piled up without a free. {}",
                    counted(blocks, "allocation"),
                    outlook(ahead)
                ),
                None => consequence,
            },
        },
        OutsideAllocator::Missing { gpu_bytes, in_this_process } => Chain {
            title: format!(
                "{held}, {}",
                if in_this_process { "by this process" } else { STRANGER }
            ),
            root: format!(
                "That is {} of the GPU, and no recorded call allocated it. {UNKNOWN}",
                percent(finding.bytes, gpu_bytes)
            ),
            effect: consequence,
        },
        OutsideAllocator::RoomShrank { from, to } => Chain {
            title: format!("At least {held}, {STRANGER}"),
            root: format!(
                "PyTorch had reserved {} earlier, and could now get only {}. {UNKNOWN}",
                bytes(from),
                bytes(to)
            ),
            effect: consequence,
        },
    }
}

pub(super) fn cache_starves_driver(cause: &CacheStarvesDriver, phrases: Phrases) -> Chain {
    let Phrases { amount, line, .. } = phrases;
    let idle = if cause.releasable.is_some() { "of idle cache" } else { "that may have been idle" };
    Chain {
        title: format!("{} failed while PyTorch held {amount} {idle}", cause.call.name()),
        root: format!(
            "{line} asked CUDA for {} directly. PyTorch releases its cache only when a request of its own fails, so it never knew.",
            bytes(cause.size)
        ),
        effect: format!(
            "{} refused in all, with no message from PyTorch. At this one, {} of the cache could have been released.",
            counted(cause.refusals, "call"),
            cause.releasable.map_or("an unknown part".into(), bytes),
        ),
    }
}

pub(super) fn other_processes(
    cause: &OtherProcesses,
    finding: &Finding,
    phrases: Phrases,
) -> Chain {
    let Phrases { amount, since, consequence, .. } = phrases;
    let mut holders: Vec<_> = cause.neighbours.iter().take(LISTED_NEIGHBOURS).map(holder).collect();
    if cause.neighbours.len() > holders.len() {
        holders.push(format!("{} more held the rest", cause.neighbours.len() - holders.len()));
    }
    let share = percent(finding.bytes, cause.gpu_bytes);
    Chain {
        title: format!("Other processes held {amount}, {share} of the GPU"),
        root: format!("The GPU has been shared{since}: {}.", holders.join("; ")),
        effect: format!(
            "{consequence} PyTorch had reserved {} in this process.",
            bytes(cause.own_reserved)
        ),
    }
}

fn holder(Neighbour { user, started_by_job }: &Neighbour) -> String {
    let name = user.name.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("process");
    let child = if *started_by_job { ", started by this job" } else { "" };
    format!("{name} (pid {}{child}) held {}", user.pid, bytes(user.bytes))
}
