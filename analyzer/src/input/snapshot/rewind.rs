//! Runs a device's trace backwards from its final state, to find the state at the start.

use super::{Device, Entry};
use ingcap::{Event, Extent, Flags, Op, Ranges, StackId};
use rustc_hash::FxHashMap;

/// What was there before the first event, as checkpoint events in order of address.
#[derive(Debug, Default)]
pub(super) struct Start {
    pub segments: Vec<Event>,
    pub blocks: Vec<Event>,
    /// Allocations that the trace never frees and the final state lacks.
    pub unaccounted: u64,
    /// Some tensors lie in segments that the snapshot does not describe.
    pub segments_unknown: bool,
}

/// Also completes the trace: gives its events their pools, and ends frees that it leaves open.
pub(super) fn to_start(device: &mut Device) -> Start {
    let mut segments = Segments::default();
    device.segments.iter().for_each(|&segment| add(&mut segments, segment));
    let mut blocks: FxHashMap<u64, Event> = device.blocks.iter().map(|b| (b.address, *b)).collect();
    let has_state = !device.segments.is_empty();
    let infer_pools = !device.traced_pools && device.segments.iter().any(|s| s.pool != 0);
    // Recent versions can leave whole kinds of event out of the trace.
    let has_requests = device.trace.iter().any(|entry| entry.op == Op::FreeRequested);
    let mut unaccounted = 0;

    for entry in device.trace.iter_mut().rev() {
        if infer_pools && entry.op != Op::Oom {
            entry.pool = segments.holding(entry.address).map_or(0, |segment| segment.pool);
        }
        match entry.op {
            Op::Alloc => unaccounted += u64::from(blocks.remove(&entry.address).is_none()),
            Op::FreeCompleted => {
                let flags = if has_requests { Flags::PENDING } else { Flags::NONE };
                blocks.insert(entry.address, Event { flags, ..before(entry, Op::Alloc) });
            }
            Op::FreeRequested => match blocks.get_mut(&entry.address) {
                Some(block) => block.flags = Flags(block.flags.0 & !Flags::PENDING.0),
                None => {
                    blocks.insert(entry.address, before(entry, Op::Alloc));
                    if has_state {
                        entry.op = Op::FreeCompleted;
                    }
                }
            },
            Op::SegmentAlloc | Op::SegmentMap => remove(&mut segments, &entry.event()),
            Op::SegmentFree => add(&mut segments, before(entry, Op::SegmentAlloc)),
            Op::SegmentUnmap => add(&mut segments, before(entry, Op::SegmentMap)),
            _ => {}
        }
    }

    // A full trace drops its oldest entries, and so may begin between the two steps of an ordinary
    // free. That block was not waiting for anything.
    if let Some(first) = device.trace.first().filter(|first| first.op == Op::FreeCompleted) {
        blocks.entry(first.address).and_modify(|block| block.flags = Flags::NONE);
    }

    let mut blocks: Vec<Event> = blocks.into_values().collect();
    blocks.sort_unstable_by_key(|block| block.address);
    measure_room(&mut blocks, &segments);
    Start {
        segments: segments.iter().copied().collect(),
        unaccounted: if has_state { unaccounted } else { 0 },
        segments_unknown: !has_state && !covers_all(segments, &blocks, &device.trace),
        blocks,
    }
}

/// What `entry` releases. Its stack is that of the release, so the owner stays unknown.
fn before(entry: &Entry, op: Op) -> Event {
    Event { op, stack: StackId::NONE, flags: Flags::NONE, ..entry.event() }
}

/// A block known only from its free has no true size. The room up to its neighbour tells the
/// timeline whether a remainder too small to split off stayed on it.
fn measure_room(blocks: &mut [Event], segments: &Segments) {
    let mut next = u64::MAX;
    for block in blocks.iter_mut().rev() {
        if !block.flags.has(Flags::SIZED)
            && let Some(segment) = segments.holding(block.address)
            && segment.op == Op::SegmentAlloc
        {
            block.aux = next.min(segment.range().end) - block.address;
        }
        next = block.address;
    }
}

/// Whether every block, at the start and later, lies in a known segment.
fn covers_all(mut segments: Segments, blocks: &[Event], trace: &[Entry]) -> bool {
    blocks.iter().all(|block| segments.holding(block.address).is_some())
        && trace.iter().all(|entry| {
            if matches!(entry.op, Op::SegmentAlloc | Op::SegmentMap) {
                add(&mut segments, entry.event());
            }
            entry.op != Op::Alloc || segments.holding(entry.address).is_some()
        })
}

type Segments = Ranges<Event>;

fn add(segments: &mut Segments, segment: Event) {
    if segment.size > 0 {
        remove(segments, &segment);
        segments.insert(segment);
    }
}

/// The parts of a range outside the removed one stay: expandable segments are mapped in pieces.
fn remove(segments: &mut Segments, gone: &Event) {
    segments.subtract(gone.address..gone.address + gone.size, |_| true, drop);
}
