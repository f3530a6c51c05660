//! Converts PyTorch's memory snapshot into a capture, so that later stages have one kind of input.
//!
//! A snapshot holds the allocator's state at the *end* and the events that led there. `extract`
//! takes both out of the pickle, `rewind` runs the events backwards to find the state at the
//! start, and this module writes that state and then the events.

mod coverage;
mod extract;
mod members;
mod rewind;
mod settings;
mod stacks;
#[cfg(test)]
mod tests;

use super::pickle::{self, Pickle, Pickles};
use ingcap::{Capture, Event, Item, Note, Op, Process, Settings, Source, StackId, Writer};
use members::Member;
use rustc_hash::FxBuildHasher;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;
use std::io::Read;
use std::rc::Rc;

/// A snapshot does not say which process it came from.
const PID: u32 = 0;
/// Each becomes a recording, and no more of those are read.
const MAX_SNAPSHOTS: usize = super::MAX_RECORDINGS;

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
    flags: ingcap::Flags,
}

impl Entry {
    fn event(&self) -> Event {
        let Self { address, size, stream, pool, stack, op, flags, .. } = *self;
        Event { address, size, stream, pool, stack, op, flags, pid: PID, ..Event::default() }
    }
}

/// A snapshot as a capture, or why it could not be made one.
pub(crate) struct Converted {
    /// The file's name, and where in the file it lies if there are several.
    pub name: String,
    pub capture: Result<Vec<u8>, Error>,
}

/// Reads every snapshot in a file. Gives at least one result.
pub(crate) fn convert(name: &str, reader: &mut dyn Read) -> Vec<Converted> {
    let mut all = Vec::new();
    for (index, pickle) in Pickles::new(reader).enumerate() {
        let dump = if index == 0 { String::new() } else { format!("#{}", index + 1) };
        let members = pickle.as_ref().map_or(Vec::new(), members::members);
        let refusal = match pickle {
            Err(error) => error.into(),
            Ok(_) if members.is_empty() => Error::NotASnapshot,
            Ok(_) if all.len() + members.len() > MAX_SNAPSHOTS => {
                Error::Malformed(format!("the file is over the limit of {MAX_SNAPSHOTS} snapshots"))
            }
            Ok(pickle) => {
                // The pickle is most of the memory, so the last snapshot lets go of it early.
                let (mut visited, shares) =
                    (0, std::iter::repeat_n(Rc::new(pickle), members.len()));
                for (member, pickle) in members.into_iter().zip(shares) {
                    let rank = member.rank.or(members::rank_in(name));
                    let member = Member { path: format!("{dump}{}", member.path), rank, ..member };
                    let name = format!("{name}{}", member.path);
                    let capture = capture(pickle, &member, &name, &mut visited);
                    all.push(Converted { name, capture });
                }
                continue;
            }
        };
        all.push(Converted { name: format!("{name}{dump}"), capture: Err(refusal) });
        break;
    }
    all
}

fn capture(
    pickle: Rc<Pickle>,
    member: &Member,
    name: &str,
    visited: &mut u64,
) -> Result<Vec<u8>, Error> {
    let mut stacks = stacks::Stacks::new(&pickle);
    let mut devices = extract::devices(&pickle, member.value, &mut stacks, visited)?;

    let first_times = devices.iter().filter_map(|d| d.trace.iter().find(|e| e.time_us != 0));
    let zero_us = first_times.map(|entry| entry.time_us).min();
    let capture = Capture {
        source: Source::Snapshot,
        started_unix_ns: zero_us.unwrap_or(0).saturating_mul(1000),
        writer: concat!("ingero-analyze ", env!("CARGO_PKG_VERSION")).into(),
        ..Capture::default()
    };
    let mut writer = Writer::new(Vec::new(), identity(&devices, member), capture)?;
    let stack_ids = stacks.intern(&mut writer)?;
    let settings = settings::recorded(&pickle, member.value);
    drop(pickle);

    let starts: Vec<_> = devices.iter_mut().map(rewind::to_start).collect();
    // A snapshot's file is all that tells it from its peers, and copies must not lose that.
    let mut notes = vec![Note::Process(Process {
        pid: PID,
        name: name.rsplit(['/', '\\']).next().unwrap_or(name).into(),
        environment: Vec::from_iter(member.rank.map(|rank| ("RANK".into(), rank.to_string()))),
        backend: "native".into(),
        ..Process::default()
    })];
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

/// The same snapshot always gets the same capture id, and different ones different ids. Two
/// ranks' snapshots may be equal in every figure.
fn identity(devices: &[Device], member: &Member) -> u64 {
    devices.iter().fold(FxBuildHasher.hash_one((member.rank, &member.path)), |hash, device| {
        let state = device.segments.iter().chain(&device.blocks).map(|e| (e.address, e.size, 0));
        let trace = device.trace.iter().map(|e| (e.address, e.size, e.time_us));
        state
            .chain(trace)
            .fold(hash.wrapping_add(1), |hash, fields| FxBuildHasher.hash_one((hash, fields)))
    })
}
