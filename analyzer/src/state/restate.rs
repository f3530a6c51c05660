//! Follows a stretch that begins anywhere: what was live there comes first.

use super::{Fact, Follower, LiveState, Position, Seen, State, Until};
use crate::input::recording::Recording;
use anyhow::Result;
use ingcap::{Event, Note};
use std::ops::ControlFlow;

/// What [`follow`] reads. The default is everything.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Scope {
    pub from: Position,
    pub until: Until,
    /// One allocator, as its pid and device. Notes and gaps are told whomever they concern.
    pub only: Option<(u32, u8)>,
}

/// Restates each allocator as it was at `scope.from`: its cap, segments, tensors and released
/// pools. Then tells all that happened, and gives what `visit` broke with.
pub(crate) fn follow<B>(
    recording: &Recording,
    scope: Scope,
    mut visit: impl FnMut(&Seen) -> ControlFlow<B>,
) -> Result<Option<B>> {
    let mut follower = Follower::new(recording, scope.from.span).reading_ahead();
    if let Some((pid, _)) = scope.only {
        follower = follower.only([pid]);
    }
    let events = scope.from.events.max(follower.at().events);
    follower.skip(recording, Until::Position(Position { events, ..scope.from }))?;

    let wanted = |number: u8| scope.only.is_none_or(|(_, device)| device == number);
    let state = follower.state();
    for (index, device) in state.devices.iter().enumerate() {
        let pid = state.processes[device.process].info.pid;
        if wanted(device.device)
            && scope.only.is_none_or(|(only, _)| only == pid)
            && state.holder_of(pid) == Some(device.process)
            && let ControlFlow::Break(value) = restate(state, index, follower.at(), &mut visit)
        {
            return Ok(Some(value));
        }
    }
    follower.run(recording, scope.until, |seen| match seen.device() {
        Some(device) if !wanted(device.device) => match (seen.fact, scope.only) {
            (Fact::EmptyCache { all_devices: true }, Some((_, number))) => {
                let allocator = seen.state.processes[device.process].device_index(number);
                visit(&Seen { allocator, ..*seen })
            }
            _ => ControlFlow::Continue(()),
        },
        _ => visit(seen),
    })
}

fn restate<B>(
    state: &LiveState,
    index: usize,
    at: Position,
    visit: &mut dyn FnMut(&Seen) -> ControlFlow<B>,
) -> ControlFlow<B> {
    let (device, allocator) = (&state.devices[index], Some(index));
    let mut tell = |fact: Fact, stack, time_ns| {
        let event = &Event { stack, time_ns, ..Event::default() };
        visit(&Seen { fact, at, restated: true, allocator, state, event })
    };
    if let Some(cap) = device.cap {
        tell(Fact::Note(&Note::MemoryCap(cap)), Default::default(), at.time_ns)?;
    }
    let heap = &device.layout.heap;
    for &segment in heap.segments.iter() {
        let expandable = heap.is_expandable(&segment);
        tell(Fact::SegmentObtained { segment, expandable }, segment.stack, segment.time_ns)?;
    }
    for block in device.layout.in_use() {
        tell(Fact::Alloc(block), block.tensor.stack, block.tensor.time_ns)?;
        if device.layout.state_of(&block) == State::Pending {
            tell(Fact::FreeDeferred(block), Default::default(), at.time_ns)?;
        }
    }
    (device.layout.released_pools.iter())
        .try_for_each(|&pool| tell(Fact::PoolReleased(pool), Default::default(), at.time_ns))
}
