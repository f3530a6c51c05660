//! Converts PyTorch's memory snapshot into a capture, so that later stages have one kind of input.
//!
//! A snapshot holds the allocator's state at the *end* and the events that led there. `extract`
//! takes both out of the pickle, `rewind` runs the events backwards to find the state at the
//! start, and this module writes that state and then the events.

mod coverage;
mod extract;
mod rewind;
mod settings;
mod stacks;
#[cfg(test)]
mod tests;

use super::pickle;
use ingcap::{Capture, Event, Item, Note, Op, Process, Settings, Source, StackId, Writer};
use rustc_hash::FxBuildHasher;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;
use std::io::Read;

/// A snapshot does not say which process it came from.
const PID: u32 = 0;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Pickle(#[from] pickle::Error),
    #[error(
        "this pickle is not a PyTorch memory snapshot: it has neither `segments` nor `device_traces`"
    )]
    NotASnapshot,
    #[error("the snapshot cannot be used: {0}")]
    Malformed(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// One device's part of a snapshot.
#[derive(Debug, Default)]
struct Device {
    /// The state at the end, as checkpoint events.
    segments: Vec<Event>,
    blocks: Vec<Event>,
    trace: Vec<Entry>,
    /// Whether the trace itself names pools, as it does after PyTorch 2.11.
    traced_pools: bool,
}

/// An event of the trace. There may be millions, so it is half the size of an [`Event`].
#[derive(Debug, Clone, Copy)]
struct Entry {
    address: u64,
    size: u64,
    stream: u64,
    pool: u64,
    /// Since 1970, or 0 if unknown.
    time_us: u64,
    stack: StackId,
    op: Op,
}

impl Entry {
    fn event(&self) -> Event {
        let Self { address, size, stream, pool, stack, op, .. } = *self;
        Event { address, size, stream, pool, stack, op, pid: PID, ..Event::default() }
    }
}

/// Reads a pickled snapshot and gives the bytes of a capture.
pub(crate) fn convert(reader: &mut dyn Read) -> Result<Vec<u8>, Error> {
    let pickle = pickle::read(reader)?;
    let mut stacks = stacks::Stacks::new(&pickle);
    let mut devices = extract::devices(&pickle, &mut stacks)?;

    let first_times = devices.iter().filter_map(|d| d.trace.iter().find(|e| e.time_us != 0));
    let zero_us = first_times.map(|entry| entry.time_us).min();
    let capture = Capture {
        source: Source::Snapshot,
        started_unix_ns: zero_us.unwrap_or(0).saturating_mul(1000),
        writer: concat!("ingero-analyze ", env!("CARGO_PKG_VERSION")).into(),
        ..Capture::default()
    };
    let mut writer = Writer::new(Vec::new(), identity(&devices), capture)?;
    let stack_ids = stacks.intern(&mut writer)?;
    let settings = settings::recorded(&pickle);
    drop(pickle);

    let starts: Vec<_> = devices.iter_mut().map(rewind::to_start).collect();
    let mut notes =
        vec![Note::Process(Process { pid: PID, backend: "native".into(), ..Process::default() })];
    notes.extend(coverage::notes(&devices, &starts, settings.is_some(), stack_ids.len() > 1));
    let settings = settings.or_else(|| settings::inferred(&devices));
    notes.extend(settings.map(|text| Note::Settings(Settings { pid: PID, text })));
    for note in &notes {
        writer.restate(Item::Note(0, note));
    }

    let place = |event: Event, device: usize| Event {
        device: Some(device as u8),
        stack: stack_ids[event.stack.0 as usize],
        ..event
    };
    for (device, start) in starts.iter().enumerate() {
        for &event in start.segments.iter().chain(&start.blocks) {
            writer.restate(Item::Event(&place(event, device)));
        }
    }
    for (order, (device, entry)) in in_time_order(&devices).enumerate() {
        let time_us = zero_us.map_or(order as u64, |zero| entry.time_us.saturating_sub(zero));
        let time_ns = time_us.saturating_mul(1000);
        writer.event(&Event { time_ns, ..place(entry.event(), device) })?;
    }
    Ok(writer.finish()?)
}

/// Merges the devices' traces, keeping the order within each.
fn in_time_order(devices: &[Device]) -> impl Iterator<Item = (usize, &Entry)> {
    let head = |device: usize, index: usize| {
        Some(Reverse((devices[device].trace.get(index)?.time_us, device, index)))
    };
    let mut waiting: BinaryHeap<_> = (0..devices.len()).filter_map(|d| head(d, 0)).collect();
    let mut current = waiting.pop();
    std::iter::from_fn(move || {
        let Reverse((_, device, index)) = current?;
        current = head(device, index + 1);
        if !waiting.is_empty() {
            waiting.extend(current);
            current = waiting.pop();
        }
        Some((device, &devices[device].trace[index]))
    })
}

/// The same snapshot always gets the same capture id, and different ones different ids.
fn identity(devices: &[Device]) -> u64 {
    devices.iter().fold(0_u64, |hash, device| {
        let state = device.segments.iter().chain(&device.blocks).map(|e| (e.address, e.size, 0));
        let trace = device.trace.iter().map(|e| (e.address, e.size, e.time_us));
        state
            .chain(trace)
            .fold(hash.wrapping_add(1), |hash, fields| FxBuildHasher.hash_one((hash, fields)))
    })
}
