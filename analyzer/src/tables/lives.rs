//! Pairs each allocation or segment with its end: the rows of `allocations` and `segments`.

use super::context::Context;
use super::cursor::Source;
use crate::input::recording::Piece;
use ingcap::{Event, Flags, Holdings, Item, Note, Op};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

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

/// Process, device and address.
type Key = (u32, Option<u8>, u64);

fn key(event: &Event) -> Key {
    (event.pid, event.device, event.address)
}

pub(super) type Allocations = Lives<false>;
pub(super) type Segments = Lives<true>;

#[derive(Default)]
pub(super) struct Lives<const SEGMENTS: bool> {
    open: BTreeMap<Key, Life>,
    /// Memory taken straight from CUDA, by pid.
    direct: BTreeMap<u32, Holdings>,
    identities: BTreeMap<u32, u64>,
    /// Whether every event since the last checkpoint taken was seen, so the next adds nothing.
    current: bool,
    restating: bool,
    /// What was open before a gap, until the checkpoint after it has been read.
    doubtful: BTreeMap<(Key, u64), Life>,
}

impl<const SEGMENTS: bool> Source for Lives<SEGMENTS> {
    type Row = Life;
    const TIMED: bool = true;

    fn take(&mut self, piece: &Piece, _: &Context, rows: &mut Vec<Life>) {
        let (chunk, restated) = match piece {
            Piece::Gap(_) => return self.current = false,
            Piece::Checkpoint { chunk, first, .. } => {
                if *first && !self.current {
                    let open = self.drain(0..=u32::MAX);
                    self.doubtful.extend(open.map(|l| ((key(&l.event), l.event.time_ns), l)));
                    (self.current, self.restating) = (true, true);
                }
                if !self.restating {
                    return;
                }
                (chunk, true)
            }
            Piece::Events { chunk, .. } => {
                self.settle(rows);
                (chunk, false)
            }
        };
        for item in chunk.items() {
            match item {
                Item::Event(event) if SEGMENTS => self.segment(event, restated, rows),
                Item::Event(event) => self.allocation(event, restated, rows),
                Item::Note(time_ns, note) => self.note(time_ns, note, rows),
            }
        }
    }

    fn waits(&self, window: &RangeInclusive<u64>) -> bool {
        let open = self.open.values().chain(self.doubtful.values()).map(|life| &life.event);
        let direct = self.direct.values().flat_map(Holdings::iter);
        open.chain(direct).any(|event| window.contains(&event.time_ns))
    }

    fn finish(mut self, rows: &mut Vec<Life>) {
        self.settle(rows);
        let doubt = !self.current;
        rows.extend(self.drain(0..=u32::MAX).map(|l| if doubt { l.ended(End::Lost) } else { l }));
    }
}

impl<const SEGMENTS: bool> Lives<SEGMENTS> {
    fn allocation(&mut self, event: &Event, restated: bool, rows: &mut Vec<Life>) {
        match event.op {
            Op::Alloc => self.begin(event, restated, rows),
            Op::FreeRequested => {
                if let Some(life) = self.open.get_mut(&key(event)) {
                    life.free_requested_ns = Some(event.time_ns);
                }
            }
            Op::FreeCompleted => {
                rows.extend(
                    self.open.remove(&key(event)).map(|l| l.ended(End::Freed(event.time_ns))),
                );
            }
            // The call turns out to have been for a segment, which has a table of its own.
            Op::SegmentAlloc | Op::SegmentMap => {
                self.direct.entry(event.pid).or_default().apply(event, |_| {});
            }
            op if op.is_call() => {
                if restated {
                    self.doubtful.remove(&(key(event), event.time_ns));
                }
                self.direct.entry(event.pid).or_default().apply(event, |held| {
                    let reused = op.effect() == ingcap::Effect::Allocates;
                    let end = if reused { End::Lost } else { End::Freed(event.time_ns) };
                    rows.push(Life::new(held, true).ended(end));
                });
            }
            _ => {}
        }
    }

    fn segment(&mut self, event: &Event, restated: bool, rows: &mut Vec<Life>) {
        match event.op {
            Op::SegmentAlloc | Op::SegmentMap => self.begin(event, restated, rows),
            Op::SegmentFree | Op::SegmentUnmap => self.release(event, rows),
            _ => {}
        }
    }

    fn begin(&mut self, event: &Event, restated: bool, rows: &mut Vec<Life>) {
        if restated {
            self.doubtful.remove(&(key(event), event.time_ns));
        }
        let displaced = self.open.insert(key(event), Life::new(event, restated));
        rows.extend(displaced.map(|life| life.ended(End::Lost)));
    }

    /// Pages are unmapped in other pieces than they were mapped in, so a row may be split.
    fn release(&mut self, event: &Event, rows: &mut Vec<Life>) {
        let end_of = |event: &Event| event.address.saturating_add(event.size);
        let at = |address| (event.pid, event.device, address);
        let (start, stop) = (event.address, end_of(event));
        while let Some((_, &life)) = self.open.range(at(0)..at(stop)).next_back()
            && end_of(&life.event) > start
        {
            let (from, to) = (life.event.address, end_of(&life.event));
            let part = |address, end: u64| Life {
                event: Event { address, size: end - address, ..life.event },
                ..life
            };
            self.open.remove(&at(from));
            if to > stop {
                self.open.insert(at(stop), part(stop, to));
            }
            if from < start {
                self.open.insert(at(from), part(from, start));
            }
            rows.push(part(from.max(start), to.min(stop)).ended(End::Freed(event.time_ns)));
        }
    }

    fn note(&mut self, time_ns: u64, note: &Note, rows: &mut Vec<Life>) {
        let pid = match note {
            Note::Exit(exit) => exit.pid,
            Note::Process(new) => match self.identities.insert(new.pid, new.identity) {
                Some(old) if old != new.identity => new.pid,
                _ => return,
            },
            _ => return,
        };
        rows.extend(self.drain(pid..=pid).map(|life| life.ended(End::Exited(time_ns))));
    }

    fn drain(&mut self, pids: RangeInclusive<u32>) -> impl Iterator<Item = Life> + use<SEGMENTS> {
        let keys = (*pids.start(), None, 0)..=(*pids.end(), Some(u8::MAX), u64::MAX);
        let mut lives: Vec<_> = self.open.extract_if(keys, |_, _| true).map(|(_, l)| l).collect();
        for (_, holdings) in self.direct.extract_if(pids, |_, _| true) {
            lives.extend(holdings.iter().map(|held| Life::new(held, true)));
        }
        lives.into_iter()
    }

    /// Whatever the checkpoint did not restate ended in the gap before it.
    fn settle(&mut self, rows: &mut Vec<Life>) {
        self.restating = false;
        rows.extend(std::mem::take(&mut self.doubtful).into_values().map(|l| l.ended(End::Lost)));
    }
}
