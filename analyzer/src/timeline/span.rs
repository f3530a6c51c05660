//! Reads one span of a recording, from its checkpoint on, into a timeline of its own.

use super::calls::Calls;
use super::host::{Waits, add_pressure};
use super::layout::is_possible;
use super::series::{Buckets, Position};
use super::tally::Tally;
use super::world::{World, is_allocator};
use super::{Process, Timeline, within_limits};
use crate::input::recording::{Piece, Recording};
use anyhow::Result;
use ingcap::{Decoder, Event, Item, Note, Op};
use rustc_hash::FxHashMap;
use std::ops::{ControlFlow, Range};

/// What all spans of one timeline have in common.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// Earlier events only move the state forward.
    pub from_ns: u64,
    pub buckets: Buckets,
    pub call_window_ns: u64,
}

struct Reader {
    plan: Plan,
    at: Position,
    world: World,
    /// One for each of the world's devices, once the window has opened.
    tallies: Vec<Tally>,
    open: bool,
    memory_info: Vec<(usize, Event)>,
    activity: FxHashMap<usize, (Calls, Waits)>,
    out: Timeline,
}

pub(super) fn read(
    recording: &Recording,
    span: usize,
    chunks: Range<usize>,
    plan: Plan,
    decoder: &mut Decoder,
) -> Result<Timeline> {
    let first = recording.header(chunks.start);
    let mut reader = Reader {
        plan,
        at: Position { events: first.first_event, span, time_ns: first.first_ns },
        world: World::default(),
        tallies: Vec::new(),
        open: false,
        memory_info: Vec::new(),
        activity: FxHashMap::default(),
        out: Timeline::default(),
    };
    let stopped = recording.read(chunks, decoder, |piece| {
        reader.piece(piece);
        let World { devices, processes, symbols, .. } = &reader.world;
        within_limits(reader.world.count(), devices.len(), processes.len(), symbols.count())
            .map_or_else(ControlFlow::Break, ControlFlow::Continue)
    });
    stopped.break_value().map_or_else(|| Ok(reader.finish()), Err)
}

impl Reader {
    fn piece(&mut self, piece: Piece) {
        match piece {
            Piece::Checkpoint { chunk, .. } => {
                self.world.symbols.absorb(&chunk.symbols);
                chunk.items().for_each(|item| self.restate(item));
            }
            Piece::Events { header, chunk } => {
                self.world.symbols.absorb(&chunk.symbols);
                self.at.events = header.first_event;
                let mut done = 0;
                for (before, time_ns, note) in &chunk.notes {
                    self.events(&chunk.events[done..*before]);
                    self.note(*time_ns, note);
                    done = *before;
                }
                self.events(&chunk.events[done..]);
            }
            Piece::Gap(gap) if gap.time_ns.end >= self.plan.from_ns => {
                self.out.lost_events = self.out.lost_events.saturating_add(gap.events);
                self.out.gaps.push(gap);
            }
            Piece::Gap(_) => self.out.lost_earlier = true,
        }
    }

    fn restate(&mut self, item: Item) {
        match item {
            Item::Event(event) => {
                let index = self.world.locate(event);
                self.world.event(index, event, true);
                if matches!(event.op, Op::CuMemGetInfo | Op::CudaMemGetInfo) && !self.open {
                    self.memory_info.push((index, *event));
                }
            }
            Item::Note(_, Note::Capture(capture)) => self.out.capture = Some(capture.clone()),
            Item::Note(_, Note::Lost(_)) => self.out.lost_earlier = true,
            Item::Note(time_ns, note) => self.world.note(time_ns, note),
        }
    }

    /// Moves the clock, and says whether the window is open.
    #[inline]
    fn advance(&mut self, time_ns: u64) -> bool {
        if !self.open && time_ns >= self.plan.from_ns {
            self.open_window();
        }
        self.at.time_ns = time_ns;
        self.open
    }

    #[cold]
    fn open_window(&mut self) {
        self.open = true;
        self.at.time_ns = self.at.time_ns.max(self.plan.from_ns);
        self.add_tallies();
        for (index, event) in std::mem::take(&mut self.memory_info) {
            self.tallies[index].learn_total(&event);
        }
    }

    #[cold]
    fn add_tallies(&mut self) {
        let bucket = self.plan.buckets.at(self.at);
        for index in self.tallies.len()..self.world.devices.len() {
            let state = &self.world.devices[index];
            let mut tally =
                Tally::new(self.world.processes[state.process].info.pid, state, self.at, bucket);
            if let Some((_, sample)) = self.world.samples.get(self.world.uuid(index)) {
                tally.gpu_sample(sample, self.at, bucket, true);
            }
            self.tallies.push(tally);
        }
    }

    fn events(&mut self, mut events: &[Event]) {
        while let [event, rest @ ..] = events {
            events = rest;
            // Most frees complete at once, and the completion alone says all that the pair does.
            let redundant = event.op == Op::FreeRequested
                && self.open
                && rest.first().is_some_and(|next| {
                    (next.op, next.address, next.pid, next.flags)
                        == (Op::FreeCompleted, event.address, event.pid, event.flags)
                });
            if redundant {
                self.at.events += 1;
                self.out.events += 1;
            } else {
                self.event(event);
            }
        }
    }

    #[inline(always)]
    fn event(&mut self, event: &Event) {
        let open = self.advance(event.time_ns);
        let index = self.world.locate(event);
        if open && index >= self.tallies.len() {
            self.add_tallies();
        }
        let change = self.world.event(index, event, false);
        self.at.events += 1;
        if !open {
            if matches!(event.op, Op::CuMemGetInfo | Op::CudaMemGetInfo) && event.result == 0 {
                self.memory_info.retain(|(device, _)| *device != index);
                self.memory_info.push((index, *event));
            }
            return;
        }
        self.out.events += 1;
        self.out.impossible_events += u64::from(!is_possible(event));
        let state = &self.world.devices[index];
        let mut own = true;
        if event.op.is_call() {
            own = is_allocator(&self.world.symbols, event.library);
            let (calls, _) = self.activity.entry(state.process).or_default();
            calls.entry((state.device, event.op)).or_default().call(
                event,
                change,
                self.plan.call_window_ns,
            );
        } else if event.op == Op::EmptyCache {
            let of_process =
                self.tallies.iter_mut().filter(|tally| tally.history.process == state.process);
            of_process.for_each(|tally| tally.empty_cache(event));
        }
        let bucket = self.plan.buckets.at(self.at);
        self.tallies[index].event(event, change, own, state, self.at, bucket);
    }

    fn note(&mut self, time_ns: u64, note: &Note) {
        let open = self.advance(time_ns);
        self.world.note(time_ns, note);
        match note {
            Note::Capture(capture) => self.out.capture = Some(capture.clone()),
            Note::Lost(_) if !open => self.out.lost_earlier = true,
            _ if !open => {}
            Note::Lost(lost) => {
                self.out.lost_events = self.out.lost_events.saturating_add(lost.events)
            }
            Note::Pressure(pressure) => add_pressure(&mut self.out.pressure, pressure),
            Note::CpuWait(wait) => {
                let process = self.world.process(wait.pid, time_ns);
                self.activity.entry(process).or_default().1.note(time_ns, wait);
            }
            Note::GpuSample(sample) => {
                let (bucket, (_, sample)) =
                    (self.plan.buckets.at(self.at), &self.world.samples[&sample.uuid]);
                for (index, tally) in self.tallies.iter_mut().enumerate() {
                    let running = self.world.processes[tally.history.process].exit.is_none();
                    if running && self.world.uuid(index) == sample.uuid {
                        tally.gpu_sample(sample, self.at, bucket, false);
                    }
                }
            }
            _ => {}
        }
    }

    fn finish(mut self) -> Timeline {
        if !self.open {
            self.open_window();
        }
        self.add_tallies();
        let Self { world, mut out, mut activity, .. } = self;
        for (index, tally) in self.tallies.into_iter().enumerate() {
            let (gpu, cap) = (world.gpus.get(world.uuid(index)).cloned(), world.devices[index].cap);
            out.allocators.push(super::History { gpu, cap, ..tally.finish() });
        }
        for (index, state) in world.processes.into_iter().enumerate() {
            let (calls, waits) = activity.remove(&index).unwrap_or_default();
            out.processes.push(Process {
                info: state.info,
                first_ns: state.first_ns,
                exit: state.exit,
                settings: state.settings_texts,
                coverage: state.coverage,
                calls,
                waits,
            });
        }
        Timeline { symbols: world.symbols, gpus: world.gpus, coverage: world.coverage, ..out }
    }
}
