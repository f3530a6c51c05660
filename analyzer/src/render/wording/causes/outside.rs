//! PyTorch and another library or process were in each other's way.

use super::piles::outlook;
use super::{Chain, HOW_TO_CONFIRM, Phrases};
use crate::findings::cache_starves_driver::CacheStarvesDriver;
use crate::findings::other_processes::{Neighbour, OtherProcesses};
use crate::findings::outside_allocator::OutsideAllocator;
use crate::findings::{Finding, Role};
use crate::render::wording::{places, steps::capitalised};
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
    // One package is named only if nearly all of the memory is its own.
    let first = finding.culprits.first().filter(|first| first.bytes >= finding.bytes / 10 * 9);
    let package = first.and_then(|first| first.package.as_ref());
    let share = |gpu_bytes: Option<u64>| {
        gpu_bytes
            .map_or(String::new(), |all| format!(", {} of the GPU", percent(finding.bytes, all)))
    };
    match *cause {
        OutsideAllocator::OpaquePool { gpu_bytes } => Chain {
            title: format!(
                "{} held {amount}{}, in a pool that the capture cannot see into",
                package.map_or("A library", String::as_str),
                share(gpu_bytes)
            ),
            root: format!(
                "{line} took that memory from CUDA{since}. The library serves its own requests from it, and one that fails there makes no CUDA call."
            ),
            effect: format!(
                "The job ended with an error, and the pool may have been full or fragmented. {HOW_TO_CONFIRM}"
            ),
        },
        OutsideAllocator::Recorded { allocations, gpu_bytes, pile } => Chain {
            title: match package {
                Some(package) => format!(
                    "{package} held {amount} outside PyTorch's allocator{}",
                    share(gpu_bytes)
                ),
                None => format!("{held}, in {}", counted(allocations, "CUDA allocation")),
            },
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

pub(super) fn cache_starves_driver(
    cause: &CacheStarvesDriver,
    finding: &Finding,
    phrases: Phrases,
) -> Chain {
    const UNAWARE: &str = "PyTorch releases its cache only when a request of its own fails";
    let Phrases { amount, line, .. } = phrases;
    match *cause {
        CacheStarvesDriver::Refused { call, size, refusals, releasable } => {
            let idle =
                if releasable.is_some() { "of idle cache" } else { "that may have been idle" };
            let call = match call.is_reported_failure() {
                true => capitalised(places::call(call)),
                false => call.name().into(),
            };
            let size = if size == 0 { "memory".into() } else { bytes(size) };
            Chain {
                title: format!("{call} failed while PyTorch held {amount} {idle}"),
                root: format!(
                    "{line} asked CUDA for {size} directly. {UNAWARE}, so it never knew."
                ),
                effect: format!(
                    "{} refused in all, with no message from PyTorch. At this one, {} of the cache could have been released.",
                    counted(refusals, "call"),
                    releasable.map_or("an unknown part".into(), bytes),
                ),
            }
        }
        CacheStarvesDriver::EndedFull { free } => {
            let caller = finding.culprits.first().filter(|first| first.role == Role::LastCall);
            let caller =
                caller.map_or(String::new(), |_| format!(" CUDA was last called by {line}."));
            Chain {
                title: format!(
                    "The GPU had only {} free when the job ended, while PyTorch held {amount} of idle cache",
                    bytes(free)
                ),
                root: format!(
                    "{UNAWARE}, so a library that needed memory would have found none.{caller}"
                ),
                effect: format!(
                    "No call was seen to fail, but not every call that takes memory is recorded. {HOW_TO_CONFIRM}"
                ),
            }
        }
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
