//! Says what a snapshot leaves unknown.

use super::rewind::Start;
use super::{Device, PID};
use ingcap::{Coverage, Missing, Note};

pub(super) fn notes(
    devices: &[Device],
    starts: &[Start],
    has_settings: bool,
    has_stacks: bool,
) -> Vec<Note> {
    let has_trace = devices.iter().any(|device| !device.trace.is_empty());
    let has_times = devices.iter().flat_map(|device| &device.trace).any(|entry| entry.time_us != 0);
    let began_late = starts.iter().any(|s| !s.segments.is_empty() || !s.blocks.is_empty());
    let untraced_pools = devices.iter().any(|device| {
        !device.traced_pools && device.segments.iter().any(|segment| segment.pool != 0)
    });
    let unaccounted: u64 = starts.iter().map(|start| start.unaccounted).sum();
    let mismatch = format!(
        "The snapshot's trace does not lead to its final state: {unaccounted} allocations are \
         never freed, yet are gone at the end. They are counted as live."
    );
    let gaps = [
        (
            true,
            Missing::Calls,
            "A PyTorch snapshot shows PyTorch's allocator alone: no driver calls, no other \
             libraries or processes, and no memory fraction.",
        ),
        (
            !has_trace,
            Missing::Trace,
            "The snapshot has no trace, so it shows one moment: earlier peaks and OOMs are unknown.",
        ),
        (
            has_trace && began_late,
            Missing::Start,
            "The snapshot's trace begins mid-run. What was there before was worked out backwards \
             from the final state, and earlier peaks are unknown.",
        ),
        (
            has_trace && !has_times,
            Missing::Times,
            "The snapshot has no times, only the order of events.",
        ),
        (
            starts.iter().any(|start| start.segments_unknown),
            Missing::Segments,
            "The snapshot lists no segments, so reserved memory and fragmentation are unknown, and \
             so are tensors that the trace never touches.",
        ),
        (
            has_trace && untraced_pools,
            Missing::Pools,
            "The snapshot's trace names no pools. They were taken from the final segments; \
             segments freed before the end and failed requests count as the default pool's.",
        ),
        (
            !has_settings,
            Missing::Settings,
            "The snapshot does not hold the allocator's settings, so defaults are assumed.",
        ),
        (
            !has_stacks,
            Missing::Stacks,
            "The snapshot has no Python stacks. Call \
             `torch.cuda.memory._record_memory_history()` at the start of the job to get them.",
        ),
        (unaccounted > 0, Missing::Other, &mismatch),
    ];
    (gaps.into_iter().filter(|(applies, ..)| *applies))
        .map(|(_, missing, detail)| {
            Note::Coverage(Coverage { pid: PID, missing, detail: detail.into() })
        })
        .collect()
}
