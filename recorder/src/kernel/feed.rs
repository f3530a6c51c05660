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

pub struct Maps {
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
            records: take(ebpf, "records")?,
            counters: take(ebpf, "counters")?,
            generation: take(ebpf, "generations")?,
            waits: take(ebpf, "waits")?,
            sent_stacks: take(ebpf, "sent_stacks")?,
            sent_codes: take(ebpf, "sent_codes")?,
        })
    }
}

impl Feed for Maps {
    fn next(&mut self, record: &mut Vec<u8>) -> bool {
        self.records.next().map(|next| (*next).clone_into(record)).is_some()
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
