//! Takes segments, blocks and traces out of a snapshot's dictionaries. The layout is documented at
//! `torch.cuda.memory._snapshot`; older versions leave fields out.

use super::stacks::Stacks;
use super::{Device, Entry, Error, PID, members};
use crate::input::pickle::{Pickle, Record, Value};
use ingcap::{Event, Flags, Op};

const MAX_DEVICES: usize = 256;
/// Events, segments and blocks together.
const MAX_ITEMS: u64 = 20_000_000;
/// Sizes and addresses stay below this, so that their sums cannot overflow.
const MAX_BYTES: u64 = 1 << 60;

const ACTIONS: [(&str, Op); 9] = [
    ("alloc", Op::Alloc),
    ("free_requested", Op::FreeRequested),
    ("free_completed", Op::FreeCompleted),
    ("segment_alloc", Op::SegmentAlloc),
    ("segment_free", Op::SegmentFree),
    ("segment_map", Op::SegmentMap),
    ("segment_unmap", Op::SegmentUnmap),
    ("oom", Op::Oom),
    ("free", Op::FreeCompleted),
];

/// Indexed by device number. `visited` counts list items over all the snapshots of one pickle.
pub(super) fn devices<'a>(
    pickle: &'a Pickle,
    snapshot: Value,
    stacks: &mut Stacks<'a>,
    visited: &mut u64,
) -> Result<Vec<Device>, Error> {
    let (segments, traces) = members::parts(pickle, snapshot).ok_or(Error::NotASnapshot)?;
    let mut reader = Reader { pickle, stacks, devices: Vec::new(), earlier: *visited, visited };
    for (index, &segment) in segments.iter().enumerate() {
        reader.visit(1).map_err(|what| malformed("segments".into(), what))?;
        reader.segment(segment).map_err(|what| malformed(format!("segments[{index}]"), what))?;
    }
    for (device, &trace) in traces.iter().enumerate() {
        reader.trace(device, trace)?;
    }
    Ok(reader.devices)
}

fn malformed(place: String, what: &str) -> Error {
    Error::Malformed(format!("{place} {what}"))
}

struct Reader<'a, 's> {
    pickle: &'a Pickle,
    stacks: &'s mut Stacks<'a>,
    devices: Vec<Device>,
    /// List items so far. Without a bound, a small file of shared lists could take forever.
    visited: &'s mut u64,
    /// Those of them that belong to the snapshots before this one.
    earlier: u64,
}

impl<'a> Reader<'a, '_> {
    fn segment(&mut self, value: Value) -> Result<(), &'static str> {
        let pickle = self.pickle;
        let record = pickle.record(value).ok_or("is not a dictionary")?;
        let field = |name| record.get(pickle.key(name));
        let expandable = pickle.integer(field("is_expandable")) == Some(1);
        let segment = Event {
            op: if expandable { Op::SegmentMap } else { Op::SegmentAlloc },
            address: self.bytes(field("address")).ok_or("has no usable `address`")?,
            size: self.bytes(field("total_size")).ok_or("has no usable `total_size`")?,
            stream: pickle.integer(field("stream")).unwrap_or(0),
            pool: self.pool(field("segment_pool_id")).unwrap_or(0),
            stack: self.stacks.add(field("frames")),
            pid: PID,
            ..Event::default()
        };
        let mut blocks = Vec::new();
        let mut address = segment.address;
        for &block in self.list(field("blocks"))? {
            let block = pickle.record(block).ok_or("has a block that is not a dictionary")?;
            // Blocks tile their segment, and old versions give no addresses.
            address = self.bytes(block.get(pickle.key("address"))).unwrap_or(address);
            let size = self.bytes(block.get(pickle.key("size")));
            let size = size.ok_or("has a block with no usable `size`")?;
            if address < segment.address || address + size > segment.address + segment.size {
                return Err("has a block that lies outside it");
            }
            blocks.extend(self.block(block, Event { address, size, ..segment })?);
            address += size;
        }
        let device = self.device(pickle.integer(field("device")).unwrap_or(0))?;
        device.segments.push(segment);
        device.blocks.extend(blocks);
        Ok(())
    }

    /// `place` gives the block's address, true size, stream and pool.
    fn block(&mut self, block: Record, place: Event) -> Result<Option<Event>, &'static str> {
        let pickle = self.pickle;
        let field = |name| block.get(pickle.key(name));
        let flags = match pickle.text(field("state")) {
            Some("inactive") => return Ok(None),
            Some("active_allocated") => Flags::SIZED,
            Some("active_pending_free" | "active_awaiting_free") => Flags::SIZED | Flags::PENDING,
            _ => return Err("has a block in an unknown `state`"),
        };
        // Up to PyTorch 2.0, the stack and the requested size stand in a list named `history`.
        let history = pickle.list(field("history")).and_then(|list| pickle.record(*list.first()?));
        let either = |name, old_name| match (field(name), history) {
            (Value::NONE, Some(history)) => history.get(pickle.key(old_name)),
            (value, _) => value,
        };
        let requested = self.bytes(either("requested_size", "real_size"));
        Ok(Some(Event {
            op: Op::Alloc,
            size: requested.filter(|size| (1..=place.size).contains(size)).unwrap_or(place.size),
            aux: place.size,
            stack: self.stacks.add(either("frames", "frames")),
            flags,
            ..place
        }))
    }

    fn trace(&mut self, device: usize, value: Value) -> Result<(), Error> {
        let pickle = self.pickle;
        let in_trace = |what| malformed(format!("device_traces[{device}]"), what);
        let entries = self.list(value).map_err(in_trace)?;
        if entries.is_empty() {
            return Ok(());
        }
        let actions = ACTIONS.map(|(name, op)| (pickle.key(name), op));
        let [action, addr, device_free, size, stream, time_us, pool_id, frames] =
            ["action", "addr", "device_free", "size", "stream", "time_us", "pool_id", "frames"]
                .map(|name| pickle.key(name));

        let mut trace = Vec::with_capacity(entries.len());
        let (mut traced_pools, mut now_us) = (false, 0);
        for (index, &entry) in entries.iter().enumerate() {
            let bad = |what| malformed(format!("device_traces[{device}][{index}]"), what);
            let record = pickle.record(entry).ok_or_else(|| bad("is not a dictionary"))?;
            let name = record.get(action);
            let Some(&(_, op)) = actions.iter().find(|(key, _)| *key == Some(name)) else {
                // `snapshot`, and the markers that later versions add, move no memory.
                pickle.text(name).ok_or_else(|| bad("has no `action`"))?;
                continue;
            };
            // A request that failed may be of any size: garbage is one cause of an OOM.
            let (address, size) = match op {
                Op::Oom => (
                    Some(self.bytes(record.get(device_free)).unwrap_or(0)),
                    pickle.integer(record.get(size)),
                ),
                _ => (self.bytes(record.get(addr)), self.bytes(record.get(size))),
            };
            let pool = self.pool(record.get(pool_id));
            traced_pools |= pool.is_some();
            let time = pickle.integer(record.get(time_us)).filter(|&time| time as i64 > 0);
            now_us = time.unwrap_or(now_us);
            // Only our own exports say this.
            let emptying = matches!(op, Op::SegmentFree | Op::SegmentUnmap)
                && pickle.integer(record.get(pickle.key("in_empty_cache"))).is_some();
            trace.push(Entry {
                op,
                flags: if emptying { Flags::IN_EMPTY_CACHE } else { Flags::NONE },
                address: address.ok_or_else(|| bad("has no usable `addr`"))?,
                size: size.ok_or_else(|| bad("has no usable `size`"))?,
                stream: pickle.integer(record.get(stream)).unwrap_or(0),
                pool: pool.unwrap_or(0),
                time_us: now_us,
                stack: self.stacks.add(record.get(frames)),
            });
        }
        let device = self.device(device as u64).map_err(in_trace)?;
        (device.trace, device.traced_pools) = (trace, traced_pools);
        Ok(())
    }

    fn device(&mut self, number: u64) -> Result<&mut Device, &'static str> {
        if number >= MAX_DEVICES as u64 {
            return Err("is on a device numbered above 255");
        }
        let count = self.devices.len().max(number as usize + 1);
        self.devices.resize_with(count, Device::default);
        Ok(&mut self.devices[number as usize])
    }

    /// A missing list is an empty one.
    fn list(&mut self, value: Value) -> Result<&'a [Value], &'static str> {
        if value == Value::NONE {
            return Ok(&[]);
        }
        let list = self.pickle.list(value).ok_or("has something else where a list belongs")?;
        self.visit(list.len()).map(|()| list)
    }

    fn visit(&mut self, items: usize) -> Result<(), &'static str> {
        *self.visited += items as u64;
        if *self.visited > MAX_ITEMS {
            return Err("is over the limit of 20 million events and blocks");
        }
        if *self.visited - self.earlier > self.pickle.list_items() {
            return Err("repeats a list that other parts of the snapshot use");
        }
        Ok(())
    }

    fn bytes(&self, value: Value) -> Option<u64> {
        self.pickle.integer(value).filter(|&bytes| bytes < MAX_BYTES)
    }

    fn pool(&self, value: Value) -> Option<u64> {
        let &[high, low] = self.pickle.list(value)? else { return None };
        Some(self.pickle.integer(high)? << 32 | self.pickle.integer(low)? & 0xffff_ffff)
    }
}
