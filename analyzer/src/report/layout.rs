//! The segments and blocks of each allocator at one moment.

use super::{Analysis, SCHEMA_VERSION, Who};
use crate::findings::{Culprit, Role, Share};
use crate::timeline::{History, Moment, SegmentView, State, Timeline};
use crate::units::{duration, parse_duration};
use anyhow::{Result, ensure};
use serde::Serialize;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum At {
    #[default]
    FatalOrPeak,
    Oom,
    Peak,
    End,
    /// Since the capture began.
    Time(u64),
}

impl std::str::FromStr for At {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text {
            "oom" => Self::Oom,
            "peak" => Self::Peak,
            "end" => Self::End,
            _ => Self::Time(
                parse_duration(text)
                    .map_err(|_| "expected oom, peak, end or a time such as 90s")?,
            ),
        })
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Layouts {
    pub schema_version: u32,
    pub layouts: Vec<Layout>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Layout {
    #[serde(flatten)]
    pub who: Who,
    /// `oom`, `peak`, `end` or `time`.
    pub at: &'static str,
    pub time_ns: u64,
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    pub failed_request_bytes: Option<u64>,
    /// Reserved in segments that the capture never saw.
    pub unknown_bytes: u64,
    /// Counted by PyTorch, and unmapped by another library. It is in no other figure.
    pub asleep_bytes: u64,
    /// Those that pin most come first.
    pub segments: Vec<Segment>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Segment {
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
    pub pool: u64,
    pub small: bool,
    pub expandable: bool,
    pub pinned_bytes: u64,
    pub largest_free_block_bytes: u64,
    /// Where the largest block that pins it came from, if the segment has pinned memory.
    pub pinned_by: Option<String>,
    pub blocks: Vec<Block>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Block {
    pub bytes: u64,
    /// `live`, `pending` or `free`.
    pub state: &'static str,
}

pub(crate) fn layouts(analysis: &Analysis, at: At) -> Result<Layouts> {
    let mut layouts = Vec::new();
    for (recording, timeline) in &analysis.parts {
        let chosen = match at {
            At::Time(time_ns) => {
                let (start, end) = (duration(timeline.start_ns), duration(timeline.end_ns));
                let within = (timeline.start_ns..=timeline.end_ns).contains(&time_ns);
                ensure!(
                    within,
                    "{} runs from {start} to {end}, so it has no {}",
                    timeline.name,
                    duration(time_ns)
                );
                Some(timeline.position_at(recording, time_ns))
            }
            _ => None,
        };
        let choose = |allocator: &History| {
            let failure = allocator
                .fatal()
                .or(allocator.failures().max_by_key(|f| f.mark.at).filter(|_| at == At::Oom));
            match (at, failure) {
                (At::FatalOrPeak | At::Oom, Some(failure)) => {
                    Some(("oom", failure.mark.at, Some(failure.request().size)))
                }
                (At::Oom, None) => None,
                (At::FatalOrPeak | At::Peak, _) => {
                    Some(("peak", allocator.peak_allocated.at, None))
                }
                (At::End, _) => Some(("end", allocator.end.at, None)),
                (At::Time(_), _) => chosen.map(|position| ("time", position, None)),
            }
        };
        let chosen: Vec<_> = timeline
            .allocators
            .iter()
            .filter_map(|allocator| Some((allocator, choose(allocator)?)))
            .collect();
        let wanted: Vec<_> =
            chosen.iter().map(|(allocator, (_, position, _))| (*allocator, *position)).collect();
        for ((allocator, (at, _, failed)), moment) in
            chosen.iter().zip(timeline.moments(recording, &wanted))
        {
            layouts.push(layout(timeline, analysis.who(timeline, allocator), at, *failed, &moment));
        }
    }
    ensure!(
        at != At::Oom || !layouts.is_empty(),
        "the capture holds no OOM; try --at peak or --at end"
    );
    Ok(Layouts { schema_version: SCHEMA_VERSION, layouts })
}

fn layout(
    timeline: &Timeline,
    who: Who,
    at: &'static str,
    failed_request_bytes: Option<u64>,
    moment: &Moment,
) -> Layout {
    let mut segments: Vec<Segment> =
        moment.segments.iter().map(|view| segment(timeline, view)).collect();
    segments
        .sort_by_key(|s| std::cmp::Reverse((s.pinned_bytes, s.largest_free_block_bytes, s.bytes)));
    Layout {
        who,
        at,
        time_ns: moment.at.time_ns,
        allocated_bytes: moment.counters.allocated,
        reserved_bytes: moment.counters.reserved,
        failed_request_bytes,
        asleep_bytes: moment.counters.asleep,
        unknown_bytes: moment
            .counters
            .reserved
            .saturating_sub(segments.iter().map(|segment| segment.bytes).sum()),
        segments,
    }
}

fn segment(timeline: &Timeline, view: &SegmentView) -> Segment {
    let pin = view.pins().max_by_key(|block| block.size).filter(|_| view.pinned > 0);
    let name = |state| match state {
        State::Live => "live",
        State::Pending => "pending",
        State::Free => "free",
    };
    Segment {
        address: view.segment.address,
        bytes: view.segment.size,
        stream: view.segment.stream,
        pool: view.segment.pool,
        small: view.kind.small,
        expandable: view.kind.is_expandable(),
        pinned_bytes: view.pinned,
        largest_free_block_bytes: view.holes().map(|hole| hole.size).max().unwrap_or(0),
        pinned_by: pin
            .map(|block| Culprit::new(timeline, Role::Live, Share::from(block)).location()),
        blocks: view
            .blocks
            .iter()
            .map(|block| Block { bytes: block.size, state: name(block.state) })
            .collect(),
    }
}
