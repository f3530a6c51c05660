//! What is live at a point in a capture, kept as the events and notes that would restate it.

use crate::{Event, Extent, Flags, Holdings, Interference, Item, Lost, Note, Op, Ranges};
use std::collections::BTreeMap;

/// How many settings, caps and coverage notes are kept for one process.
const MAX_STANDING_NOTES: usize = 64;

/// The state behind checkpoints. It only pairs addresses, and applies no allocator's rules.
#[derive(Debug, Default)]
pub struct Live {
    capture: Option<(u64, Note)>,
    gpus: BTreeMap<String, (u64, Note)>,
    samples: BTreeMap<String, (u64, Note)>,
    lost: Option<Note>,
    processes: BTreeMap<u32, ProcessState>,
}

#[derive(Debug, Default)]
struct ProcessState {
    process: Option<(u64, Note)>,
    standing: Vec<(u64, Note)>,
    devices: BTreeMap<Option<u8>, DeviceState>,
    holdings: Holdings,
}

#[derive(Debug, Default)]
struct DeviceState {
    segments: Ranges<Event>,
    blocks: Ranges<Event>,
    /// The calls that unmapped a segment behind PyTorch's back, one for each segment.
    asleep: Ranges<Event>,
    released_pools: BTreeMap<u64, Event>,
    totals: Option<Event>,
    memory_info: Option<Event>,
    last_requested: u64,
}

impl Live {
    /// Takes the next event.
    pub fn event(&mut self, event: &Event) {
        self.apply(event, false);
    }

    /// Takes an event from a checkpoint.
    pub fn restate(&mut self, event: &Event) {
        self.apply(event, true);
    }

    fn apply(&mut self, event: &Event, restated: bool) {
        let process = self.processes.entry(event.pid).or_default();
        if event.op.is_call() || matches!(event.op, Op::SegmentAlloc | Op::SegmentMap) {
            process.holdings.apply(event, |_| {});
        }
        process.devices.entry(event.device).or_default().apply(event, restated);
        if event.op.is_call() {
            process.interfere(event);
        }
    }

    /// Takes the next note, or one from a checkpoint.
    pub fn note(&mut self, time_ns: u64, note: &Note) {
        let entry = || (time_ns, note.clone());
        let pid = match note {
            Note::Capture(_) => return self.capture = Some(entry()),
            Note::Gpu(gpu) => return drop(self.gpus.insert(gpu.uuid.clone(), entry())),
            Note::GpuSample(sample) => {
                return drop(self.samples.insert(sample.uuid.clone(), entry()));
            }
            Note::Exit(exit) => return drop(self.processes.remove(&exit.pid)),
            Note::Lost(lost) => {
                let before =
                    if let Some(Note::Lost(before)) = &self.lost { before.events } else { 0 };
                let events = before.saturating_add(lost.events);
                return self.lost = Some(Note::Lost(Lost { events, cause: lost.cause.clone() }));
            }
            Note::Process(process) => {
                let state = self.processes.entry(process.pid).or_default();
                if matches!(&state.process, Some((_, Note::Process(old))) if old.identity != process.identity)
                {
                    *state = ProcessState::default();
                }
                let first_seen = state.process.as_ref().map_or(time_ns, |(time_ns, _)| *time_ns);
                return state.process = Some((first_seen, note.clone()));
            }
            Note::Settings(settings) => settings.pid,
            Note::MemoryCap(cap) => cap.pid,
            Note::Coverage(coverage) => coverage.pid,
            Note::CpuWait(_) | Note::Pressure(_) => return,
        };
        let standing = &mut self.processes.entry(pid).or_default().standing;
        standing.retain(|(_, earlier)| earlier != note);
        if standing.len() == MAX_STANDING_NOTES {
            // The earliest notes describe how the process began, so they stay.
            standing.remove(MAX_STANDING_NOTES / 2);
        }
        standing.push(entry());
    }

    /// The notes, then the events, of a checkpoint.
    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let notes = (self.capture.iter().chain(self.gpus.values()))
            .chain(self.processes.values().flat_map(|p| p.process.iter().chain(&p.standing)))
            .chain(self.samples.values())
            .map(|(time_ns, note)| Item::Note(*time_ns, note))
            .chain(self.lost.iter().map(|note| Item::Note(0, note)));
        let events = self.processes.values().flat_map(|process| {
            let devices = process.devices.values().flat_map(|device| {
                (device.segments.iter().chain(device.blocks.iter()))
                    .chain(device.asleep.iter())
                    .chain(device.released_pools.values())
                    .chain(&device.totals)
                    .chain(&device.memory_info)
            });
            devices.chain(process.holdings.iter())
        });
        notes.chain(events.map(Item::Event))
    }

    /// The `Alloc` of the block that begins at an address, if it is live or pending.
    pub fn block(&self, pid: u32, device: Option<u8>, address: u64) -> Option<&Event> {
        self.processes.get(&pid)?.devices.get(&device)?.blocks.at(address)
    }

    /// The number of live segments, blocks and holdings.
    pub fn count(&self) -> usize {
        let on_device = |device: &DeviceState| device.segments.count() + device.blocks.count();
        let in_process = |p: &ProcessState| {
            p.holdings.count() + p.devices.values().map(on_device).sum::<usize>()
        };
        self.processes.values().map(in_process).sum()
    }
}

impl ProcessState {
    fn interfere(&mut self, call: &Event) {
        let Some(interference) = Interference::of(call) else { return };
        for (number, device) in &mut self.devices {
            let range = match &interference {
                Interference::Reset if number.unwrap_or(0) == call.device.unwrap_or(0) => {
                    0..u64::MAX
                }
                Interference::Reset => continue,
                Interference::Unmap(range) | Interference::Map(range) => range.clone(),
            };
            let plain = device.segments.beginning_in(range).filter(|s| s.op == Op::SegmentAlloc);
            for segment in plain.copied().collect::<Vec<_>>() {
                match interference {
                    Interference::Reset => {
                        device.apply(&Event { op: Op::SegmentFree, ..segment }, false)
                    }
                    Interference::Unmap(_) => device
                        .asleep
                        .insert(Event { device: *number, ..call.part(segment.range()) }),
                    Interference::Map(_) => {
                        device.asleep.remove(segment.address);
                        self.holdings.apply(&segment, |_| {});
                    }
                }
            }
        }
    }
}

impl DeviceState {
    fn apply(&mut self, event: &Event, restated: bool) {
        let start = event.address;
        match event.op {
            Op::Alloc => {
                let room = self.make_room(event);
                self.blocks
                    .insert(Event { aux: if restated { event.aux } else { room }, ..*event });
                self.adjust_totals(event.size, 0, u64::saturating_add);
            }
            Op::FreeRequested => {
                let mut size = event.size;
                if let Some(block) = self.blocks.at_mut(start) {
                    block.flags = block.flags | Flags::PENDING;
                    size = block.size;
                }
                self.last_requested = start;
                self.adjust_totals(size, 0, u64::saturating_sub);
            }
            Op::FreeCompleted => {
                let (counted, size) = match self.blocks.remove(start) {
                    Some(block) => (block.flags.has(Flags::PENDING), block.size),
                    None => (self.last_requested == start, event.size),
                };
                if !counted {
                    self.adjust_totals(size, 0, u64::saturating_sub);
                }
            }
            Op::SegmentAlloc | Op::SegmentMap => {
                self.release(event);
                self.segments.insert(*event);
                self.adjust_totals(0, event.size, u64::saturating_add);
            }
            Op::SegmentFree | Op::SegmentUnmap => {
                self.release(event);
                self.adjust_totals(0, event.size, u64::saturating_sub);
                if self.released_pools.contains_key(&event.pool)
                    && !self.segments.iter().any(|segment| segment.pool == event.pool)
                {
                    self.released_pools.remove(&event.pool);
                }
            }
            Op::PoolRelease => drop(self.released_pools.insert(event.pool, *event)),
            Op::Totals => self.totals = Some(*event),
            Op::CuMemGetInfo | Op::CudaMemGetInfo if event.result == 0 => {
                self.memory_info = Some(*event)
            }
            _ => {}
        }
    }

    /// Carries PyTorch's last counters forward by requested sizes, which leaves out rounding.
    fn adjust_totals(&mut self, allocated: u64, reserved: u64, by: fn(u64, u64) -> u64) {
        if let Some(totals) = &mut self.totals {
            totals.address = by(totals.address, allocated);
            totals.size = by(totals.size, reserved);
        }
    }

    /// Drops the blocks in the way, whose frees were lost, and measures the free room there.
    fn make_room(&mut self, alloc: &Event) -> u64 {
        self.blocks.subtract(alloc.range(), |_| false, drop);
        let segment = self.segments.holding(alloc.address);
        let Some(segment) = segment.filter(|segment| segment.op == Op::SegmentAlloc) else {
            return 0;
        };
        let next = self.blocks.from(alloc.address).map_or(u64::MAX, |block| block.address);
        next.min(segment.range().end) - alloc.address
    }

    /// Removes a segment's addresses. Mapped ranges keep the parts outside them.
    fn release(&mut self, segment: &Event) {
        self.blocks.subtract(segment.range(), |_| false, drop);
        self.asleep.subtract(segment.range(), |_| false, drop);
        self.segments.subtract(
            segment.range(),
            |old| old.op == Op::SegmentMap,
            |piece| self.blocks.subtract(piece.range(), |_| false, drop),
        );
    }
}
