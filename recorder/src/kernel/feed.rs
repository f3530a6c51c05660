//! The maps of the thread that drains.

use super::{Table, take};
use crate::engine::Feed;
use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, MapData, RingBuf};
use ingero_probes as abi;

/// The probes add keys while a table is walked, which can start the walk again. This is more than
/// any table holds.
const LONGEST_WALK: usize = 1 << 16;

/// How many records may pass between two looks for overflows. The smallest ring holds more, so an
/// overflow is found before any record that followed it is taken.
const RECORDS_BETWEEN_LOOKS: u32 = 128;

pub struct Maps {
    overflow: Table<[u64; 2], abi::OverflowEntry>,
    overflows_seen: u64,
    /// Taken from `overflow` and not yet handed on, latest first.
    overflowed: Vec<abi::OverflowEntry>,
    /// A record from the ring that waits for an earlier one of those.
    held: Option<Vec<u8>>,
    taken_since_look: u32,
    records: RingBuf<MapData>,
    counters: Array<MapData, abi::Counters>,
    generation: Array<MapData, u32>,
    waits: Table<abi::WaitKey, abi::Wait>,
    sent_stacks: Table<u64, u32>,
    sent_codes: Table<[u64; 2], u32>,
}

impl Maps {
    pub(super) fn take_from(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            overflow: take(ebpf, "overflow")?,
            overflows_seen: 0,
            overflowed: Vec::new(),
            held: None,
            taken_since_look: 0,
            records: take(ebpf, "records")?,
            counters: take(ebpf, "counters")?,
            generation: take(ebpf, "generations")?,
            waits: take(ebpf, "waits")?,
            sent_stacks: take(ebpf, "sent_stacks")?,
            sent_codes: take(ebpf, "sent_codes")?,
        })
    }

    fn next_from_ring(&mut self, record: &mut Vec<u8>) -> bool {
        match self.held.take() {
            Some(held) => *record = held,
            None => match self.records.next() {
                Some(next) => (*next).clone_into(record),
                None => return false,
            },
        }
        true
    }

    fn look_for_overflows(&mut self) {
        self.taken_since_look = 0;
        let Some(counters) = self.counters() else { return };
        if std::mem::replace(&mut self.overflows_seen, counters.overflows) != counters.overflows {
            let entries = remove_where(&mut self.overflow, |_| true);
            self.overflowed.extend(entries.into_iter().map(|(_, entry)| entry));
            self.overflowed.sort_by_key(|entry| std::cmp::Reverse(entry.header.time));
        }
    }
}

impl Feed for Maps {
    fn next(&mut self, record: &mut Vec<u8>) -> bool {
        let in_ring = self.next_from_ring(record);
        self.taken_since_look += 1;
        if !in_ring || self.taken_since_look >= RECORDS_BETWEEN_LOOKS {
            self.look_for_overflows();
        }
        let comes_first = |entry: &mut abi::OverflowEntry| {
            !in_ring || entry.header.time < crate::drain::read::<abi::Header>(record).time
        };
        let Some(entry) = self.overflowed.pop_if(comes_first) else { return in_ring };
        let from_ring = std::mem::replace(record, bytemuck::bytes_of(&entry).to_vec());
        self.held = in_ring.then_some(from_ring);
        true
    }

    fn counters(&mut self) -> Option<abi::Counters> {
        self.counters.get(&0, 0).ok()
    }

    fn take_waits(&mut self) -> Vec<(abi::WaitKey, abi::Wait)> {
        remove_where(&mut self.waits, |_| true)
    }

    fn begin_generation(&mut self, generation: u32) -> bool {
        if self.generation.set(0, generation, 0).is_err() {
            return false;
        }
        remove_where(&mut self.sent_stacks, |sent_in| *sent_in != generation);
        remove_where(&mut self.sent_codes, |sent_in| *sent_in != generation);
        true
    }
}

fn remove_where<K: aya::Pod, V: aya::Pod>(
    table: &mut Table<K, V>,
    goes: impl Fn(&V) -> bool,
) -> Vec<(K, V)> {
    let keys = Vec::from_iter(table.keys().flatten().take(LONGEST_WALK));
    let remove = |key| {
        let value = table.get(&key, 0).ok().filter(&goes)?;
        table.remove(&key).ok().map(|()| (key, value))
    };
    keys.into_iter().filter_map(remove).collect()
}
