//! Everything that one allocator held at a chosen position.

use super::{History, Timeline};
use crate::input::facts::Request;
use crate::input::recording::{Piece, Recording};
use crate::state::{
    Counters, Fact, Follower, Kind, LiveState, Position, Scope, Segment, State, Tensor, Until,
    follow, is_allocator, releasable,
};
use ingcap::{Decoder, Event};
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::ops::{ControlFlow, Deref};
use std::sync::Arc;

#[derive(Debug, Clone, Default)]
pub(crate) struct Moment {
    pub at: Position,
    pub counters: Counters,
    /// In order of address.
    pub segments: Vec<SegmentView>,
    /// Blocks in use whose segments the capture never saw.
    pub strays: BlockViews,
    /// Allocated before recording began, and not seen since.
    pub unseen_bytes: u64,
    /// The unfreed CUDA allocations that PyTorch's allocator did not make.
    pub direct: Vec<Event>,
}

#[derive(Debug, Clone)]
pub(crate) struct SegmentView {
    pub segment: Segment,
    pub kind: Kind,
    /// In order of address, and covering the segment.
    pub blocks: BlockViews,
    /// Idle bytes that cannot be given back.
    pub pinned: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct BlockView {
    pub address: u64,
    pub size: u64,
    pub state: State,
    /// Meaningless in a free block.
    pub tensor: Tensor,
}

/// Moments share the blocks that did not change between them, which are most of a large job's.
#[derive(Debug, Clone, Default)]
pub(crate) struct BlockViews(Arc<[BlockView]>);

impl BlockViews {
    fn new<I: Iterator<Item = BlockView>>(blocks: impl Fn() -> I, earlier: Option<&Self>) -> Self {
        let same = earlier.filter(|earlier| blocks().eq(earlier.iter().copied()));
        same.cloned().unwrap_or_else(|| Self(blocks().collect()))
    }
}

impl Deref for BlockViews {
    type Target = [BlockView];

    fn deref(&self) -> &[BlockView] {
        &self.0
    }
}

impl<'a> IntoIterator for &'a BlockViews {
    type Item = &'a BlockView;
    type IntoIter = std::slice::Iter<'a, BlockView>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl SegmentView {
    pub fn used(&self) -> impl Iterator<Item = &BlockView> {
        self.blocks.iter().filter(|block| block.state != State::Free)
    }

    /// The blocks that keep idle memory from being released. In an expandable segment, pages go
    /// back one by one, so those are only the blocks beside a hole.
    pub fn pins(&self) -> impl Iterator<Item = &BlockView> {
        let is_hole =
            |index: usize| self.blocks.get(index).is_some_and(|block| block.state == State::Free);
        let pins = move |index: usize| {
            !self.kind.is_expandable() || is_hole(index.wrapping_sub(1)) || is_hole(index + 1)
        };
        self.blocks
            .iter()
            .enumerate()
            .filter(move |(index, _)| !is_hole(*index) && pins(*index))
            .map(|(_, block)| block)
    }

    pub fn holes(&self) -> impl Iterator<Item = &BlockView> {
        self.blocks.iter().filter(|block| block.state == State::Free)
    }
}

impl Moment {
    /// What one of the state's devices holds now. Segments that are asleep are left out.
    fn of(live: &LiveState, device: usize, at: Position, earlier: &Self) -> Self {
        let state = &live.devices[device];
        let heap = &state.layout.heap;
        let segments = heap.segments.iter().filter_map(|segment| {
            let holes = heap.chain(segment).filter(|block| block.data.state == State::Free);
            let blocks = || {
                heap.chain(segment).map(|block| BlockView {
                    address: block.address,
                    size: block.size,
                    state: block.data.state,
                    tensor: block.data.tensor,
                })
            };
            let before = earlier
                .segments
                .binary_search_by_key(&segment.address, |view| view.segment.address);
            Some(SegmentView {
                segment: *segment,
                kind: heap.kind(segment).filter(|kind| !kind.asleep)?,
                pinned: holes.map(|hole| hole.size - releasable(hole)).sum(),
                blocks: BlockViews::new(
                    blocks,
                    before.ok().map(|index| &earlier.segments[index].blocks),
                ),
            })
        });
        let strays = || {
            state.layout.strays().map(|stray| BlockView {
                address: stray.address,
                size: stray.size,
                state: state.layout.state_of(&stray),
                tensor: stray.tensor,
            })
        };
        let direct = live.processes[state.process].holdings.iter().filter(|call| {
            call.device.unwrap_or(0) == state.device && !is_allocator(&live.symbols, call.library)
        });
        Self {
            at,
            counters: state.counters(),
            segments: segments.collect(),
            strays: BlockViews::new(strays, Some(&earlier.strays)),
            unseen_bytes: state.layout.unseen_allocated,
            direct: direct.copied().collect(),
        }
    }

    /// Blocks that are live or pending.
    pub fn used(&self) -> impl Iterator<Item = &BlockView> {
        self.segments.iter().flat_map(SegmentView::used).chain(&self.strays)
    }

    pub fn live(&self) -> impl Iterator<Item = &BlockView> {
        self.used().filter(|block| block.state == State::Live)
    }

    /// The largest free block in the segments that `wanted` accepts.
    pub fn largest_hole(&self, wanted: impl Fn(&SegmentView) -> bool) -> u64 {
        let segments = self.segments.iter().filter(|view| wanted(view));
        segments.flat_map(SegmentView::holes).map(|hole| hole.size).max().unwrap_or(0)
    }

    /// The largest free block that a request could take: in its stream, pool and size class.
    pub fn largest_usable(&self, request: &Request) -> u64 {
        let small = crate::allocator::rules::is_small(request.size);
        self.largest_hole(|view| {
            (view.segment.stream, view.segment.pool, view.kind.small)
                == (request.stream, request.pool, small)
        })
    }
}

impl History {
    /// What to [`follow`] to see this history again, from its start to its end.
    pub fn scope(&self) -> Scope {
        Scope {
            from: self.start.at,
            until: Until::Position(self.end.at),
            only: Some((self.pid, self.device)),
        }
    }

    /// The position after the allocation that has `earlier` others before it, and its size.
    pub fn find_allocation(
        &self,
        recording: &Recording,
        mut earlier: u64,
    ) -> Option<(Position, u64)> {
        let found = follow(recording, self.scope(), |seen| {
            if let (Fact::Alloc(block), false) = (&seen.fact, seen.restated) {
                if earlier == 0 {
                    return ControlFlow::Break((seen.at, block.tensor.requested));
                }
                earlier -= 1;
            }
            ControlFlow::Continue(())
        });
        found.ok()?
    }
}

impl Timeline {
    /// The moments at the given positions, in the order asked. Each span is read at most once.
    pub fn moments(&self, recording: &Recording, wanted: &[(&History, Position)]) -> Vec<Moment> {
        self.map_moments(recording, wanted, |moment| moment)
    }

    /// As [`Timeline::moments`], keeping only what `digest` makes of each.
    pub fn map_moments<T: Send>(
        &self,
        recording: &Recording,
        wanted: &[(&History, Position)],
        digest: impl Fn(Moment) -> T + Sync,
    ) -> Vec<T> {
        let mut by_span: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for (index, (_, at)) in wanted.iter().enumerate() {
            by_span.entry(at.span).or_default().push(index);
        }
        let mut found: Vec<(usize, T)> = by_span
            .into_par_iter()
            .flat_map_iter(|(span, mut indexes)| {
                indexes.sort_by_key(|&index| wanted[index].1);
                let mut latest: BTreeMap<usize, Moment> = BTreeMap::new();
                let pids = indexes.iter().map(|&index| wanted[index].0.pid);
                let mut follower = Follower::new(recording, span).only(pids);
                let digest = &digest;
                indexes.into_iter().map(move |index| {
                    let (allocator, at) = wanted[index];
                    // The timeline was read within the same limits, so this cannot fail.
                    let _ = follower.skip(recording, Until::Position(at));
                    let Some(device) = self.device_of(follower.state(), allocator) else {
                        return (index, digest(Moment { at, ..Moment::default() }));
                    };
                    let moment = latest.entry(device).or_default();
                    *moment = Moment::of(follower.state(), device, at, moment);
                    (index, digest(moment.clone()))
                })
            })
            .collect();
        found.sort_unstable_by_key(|(index, _)| *index);
        found.into_iter().map(|(_, digest)| digest).collect()
    }

    fn device_of(&self, live: &LiveState, allocator: &History) -> Option<usize> {
        let identity = self.processes[allocator.process].info.identity;
        live.devices.iter().rposition(|state| {
            let info = &live.processes[state.process].info;
            (info.pid, state.device) == (allocator.pid, allocator.device)
                && [identity, 0].contains(&info.identity)
        })
    }

    /// The position of the last event at or before a time.
    pub fn position_at(&self, recording: &Recording, time_ns: u64) -> Position {
        let spans = recording.spans();
        let span = recording.span_before(time_ns.saturating_add(1));
        let mut events = recording.header(spans[span].start).first_event;
        let _ = recording.read(spans[span].clone(), &mut Decoder::default(), |piece| {
            if let Piece::Events { header, chunk } = piece {
                if header.first_ns > time_ns {
                    return ControlFlow::Break(());
                }
                events = header.first_event
                    + chunk.events.partition_point(|e| e.time_ns <= time_ns) as u64;
            }
            ControlFlow::Continue(())
        });
        Position { events, span, time_ns }
    }
}
