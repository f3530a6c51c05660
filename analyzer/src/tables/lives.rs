//! The rows of `allocations` and `segments`: each from its beginning to its end, as the live state
//! pairs them.

use super::cursor::{Reading, Source};
use crate::state::{Fact, Follower, LiveState, Seen, Until};
use anyhow::Result;
use ingcap::{Effect, Event, Extent, Flags, Note, Op, Ranges};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range, RangeInclusive};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Live,
    Freed(u64),
    /// It went with its process.
    Exited(u64),
    /// It ended among lost events.
    Lost,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Life {
    pub event: Event,
    /// Unknown for what was there before recording began.
    pub began_ns: Option<u64>,
    pub free_requested_ns: Option<u64>,
    pub end: End,
}

impl Life {
    fn new(event: &Event, restated: bool) -> Self {
        let began_ns = (!restated || event.time_ns > 0).then_some(event.time_ns);
        Self { event: *event, began_ns, free_requested_ns: None, end: End::Live }
    }

    fn ended(self, end: End) -> Self {
        Self { end, ..self }
    }

    /// When the program let go of it.
    pub fn freed_ns(&self) -> Option<u64> {
        self.free_requested_ns.or(match self.end {
            End::Freed(time_ns) => Some(time_ns),
            _ => None,
        })
    }

    pub fn state(&self) -> &'static str {
        match self.end {
            End::Live if self.free_requested_ns.is_some() => "pending",
            End::Live if self.event.flags.has(Flags::PENDING) => "pending",
            End::Live => "live",
            End::Freed(_) => "freed",
            End::Exited(_) => "exited",
            End::Lost => "unknown",
        }
    }
}

impl Extent for Life {
    fn range(&self) -> Range<u64> {
        self.event.range()
    }

    fn part(&self, range: Range<u64>) -> Self {
        Self { event: self.event.part(range), ..*self }
    }
}

pub(super) type Allocations = Lives<false>;
pub(super) type Segments = Lives<true>;

#[derive(Default)]
pub(super) struct Lives<const SEGMENTS: bool> {
    follower: Option<Follower>,
    open: Open<SEGMENTS>,
}

/// The rows that have not ended.
#[derive(Default)]
struct Open<const SEGMENTS: bool> {
    /// One for each of the state's devices.
    devices: Vec<OnDevice>,
    /// The process that each pid named when it was last described.
    holders: FxHashMap<u32, usize>,
    /// The processes whose rows were given.
    closed: FxHashSet<usize>,
    /// What was open before a gap, until the checkpoint after it has been read.
    doubtful: BTreeMap<Identity, Life>,
}

#[derive(Default)]
struct OnDevice {
    by_slot: Vec<Option<Life>>,
    /// Pages are unmapped in other pieces than they were mapped in, so a row may be split.
    segments: Ranges<Life>,
}

/// Process, device, address and time: the same in a checkpoint as when it happened.
type Identity = (u32, Option<u8>, u64, u64);

fn identity(event: &Event) -> Identity {
    (event.pid, event.device, event.address, event.time_ns)
}

impl<const SEGMENTS: bool> Source for Lives<SEGMENTS> {
    type Row = Life;
    const TIMED: bool = true;

    fn read(&mut self, reading: &mut Reading, rows: &mut Vec<Life>) -> Result<()> {
        let (recording, span) = (reading.recording, reading.first_span);
        let follower =
            self.follower.get_or_insert_with(|| Follower::new(recording, span).with_both_steps());
        let mut damaged = false;
        follower.run(recording, Until::EndOfChunk, |seen| {
            if let Fact::Gap(gap) = seen.fact {
                reading.warn_of(gap);
                damaged = gap.damaged;
            }
            self.open.observe(seen, rows);
            ControlFlow::<()>::Continue(())
        })?;
        if !damaged {
            reading.absorb(follower.chunk());
        }
        Ok(())
    }

    fn waits(&self, window: &RangeInclusive<u64>) -> bool {
        let Some(follower) = &self.follower else { return false };
        let open = self.open.devices.iter().flat_map(OnDevice::lives);
        let held = (0..follower.state().processes.len())
            .flat_map(|process| self.open.held_by(follower.state(), process));
        (open.chain(self.open.doubtful.values()).map(|life| &life.event).chain(held))
            .any(|event| window.contains(&event.time_ns))
    }

    fn finish(mut self, rows: &mut Vec<Life>) {
        let Some(follower) = self.follower else { return };
        self.open.settle(rows);
        let end = if follower.in_doubt() { End::Lost } else { End::Live };
        for process in 0..follower.state().processes.len() {
            self.open.drain(follower.state(), process, end, rows);
        }
    }
}

impl OnDevice {
    fn lives(&self) -> impl Iterator<Item = &Life> {
        self.by_slot.iter().flatten().chain(self.segments.iter())
    }

    fn slot(&mut self, slot: u32) -> &mut Option<Life> {
        let slot = slot as usize;
        self.by_slot.resize(self.by_slot.len().max(slot + 1), None);
        &mut self.by_slot[slot]
    }
}

impl<const SEGMENTS: bool> Open<SEGMENTS> {
    fn observe(&mut self, seen: &Seen, rows: &mut Vec<Life>) {
        if !self.doubtful.is_empty() {
            match (seen.restated, seen.fact) {
                (true, _) => _ = self.doubtful.remove(&identity(seen.recorded())),
                (_, Fact::Vanished(_) | Fact::Gap(_) | Fact::Restart) => {}
                _ => self.settle(rows),
            }
        }
        let (state, time_ns) = (seen.state, seen.time_ns());
        match (seen.allocator, seen.fact) {
            (Some(index), _) => {
                self.devices.resize_with(state.devices.len(), OnDevice::default);
                if SEGMENTS {
                    self.segment(index, seen, rows)
                } else {
                    self.allocation(index, seen, rows)
                }
            }
            (_, Fact::Note(Note::Exit(exit))) => {
                self.close(state, state.holder_of(exit.pid), time_ns, rows)
            }
            (_, Fact::Note(Note::Process(info))) => {
                let Some(holder) = state.holder_of(info.pid) else { return };
                let replaced = self.holders.insert(info.pid, holder).filter(|&old| old != holder);
                self.close(state, replaced, time_ns, rows);
            }
            (_, Fact::Restart) => {
                let mut lives = Vec::new();
                (0..state.processes.len())
                    .for_each(|process| self.drain(state, process, End::Lost, &mut lives));
                self.doubtful.extend(lives.into_iter().map(|life| (identity(&life.event), life)));
            }
            _ => {}
        }
    }

    fn allocation(&mut self, index: usize, seen: &Seen, rows: &mut Vec<Life>) {
        let (device, freed) = (&mut self.devices[index], End::Freed(seen.time_ns()));
        let mut end = |slot, end| rows.extend(device.slot(slot).take().map(|life| life.ended(end)));
        match seen.fact {
            Fact::Free(block) | Fact::FreeCompleted(block) => end(block.slot, freed),
            Fact::Vanished(block) if seen.recorded().op.ends_context() => end(block.slot, freed),
            Fact::Vanished(block) => end(block.slot, End::Lost),
            // Its row is that of its call.
            Fact::Alloc(_) if seen.recorded().op.is_call() => {}
            Fact::Alloc(block) => {
                *device.slot(block.slot) = Some(Life::new(seen.recorded(), seen.restated))
            }
            Fact::FreeDeferred(block) if !seen.restated => {
                if let Some(life) = device.slot(block.slot) {
                    life.free_requested_ns = Some(seen.time_ns());
                }
            }
            Fact::Call(call) if !self.closed.contains(&seen.state.devices[index].process) => {
                let end = if call.op.effect() == Effect::Allocates { End::Lost } else { freed };
                rows.extend(call.ended.iter().map(|held| Life::new(held, true).ended(end)));
            }
            _ => {}
        }
    }

    fn segment(&mut self, index: usize, seen: &Seen, rows: &mut Vec<Life>) {
        let segments = &mut self.devices[index].segments;
        match seen.fact {
            Fact::SegmentObtained { segment, .. } => {
                segments.subtract(
                    segment.range(),
                    |_| true,
                    |life| rows.push(life.ended(End::Lost)),
                );
                segments.insert(Life::new(seen.recorded(), seen.restated));
            }
            Fact::SegmentReleased { address, size, .. } => {
                let freed = End::Freed(seen.time_ns());
                segments.subtract(
                    address..address + size,
                    |_| true,
                    |life| rows.push(life.ended(freed)),
                );
            }
            Fact::Call(call) if call.reset => {
                let plain = segments.iter().filter(|life| life.event.op == Op::SegmentAlloc);
                for life in plain.copied().collect::<Vec<_>>() {
                    segments.cut(&life);
                    rows.push(life.ended(End::Freed(seen.time_ns())));
                }
            }
            _ => {}
        }
    }

    /// The calls whose memory a process still holds straight from CUDA.
    fn held_by<'a>(
        &self,
        state: &'a LiveState,
        process: usize,
    ) -> impl Iterator<Item = &'a Event> + use<'a, SEGMENTS> {
        let wanted = !SEGMENTS && !self.closed.contains(&process);
        state.processes[process].holdings.iter().filter(move |_| wanted)
    }

    fn close(
        &mut self,
        state: &LiveState,
        process: Option<usize>,
        time_ns: u64,
        rows: &mut Vec<Life>,
    ) {
        if let Some(process) = process {
            self.drain(state, process, End::Exited(time_ns), rows);
            self.closed.insert(process);
        }
    }

    fn drain(&mut self, state: &LiveState, process: usize, end: End, rows: &mut Vec<Life>) {
        let first = rows.len();
        for index in state.processes[process].device_indexes() {
            let device = self.devices.get_mut(index).map(std::mem::take).unwrap_or_default();
            rows.extend(device.lives().map(|life| life.ended(end)));
        }
        rows[first..].sort_unstable_by_key(|life| identity(&life.event));
        rows.extend(self.held_by(state, process).map(|held| Life::new(held, true).ended(end)));
    }

    /// Whatever the checkpoint did not restate ended in the gap before it.
    fn settle(&mut self, rows: &mut Vec<Life>) {
        rows.extend(std::mem::take(&mut self.doubtful).into_values());
    }
}
