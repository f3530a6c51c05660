//! The lives of tensors, and of CUDA allocations made outside the allocator, that reach into a
//! stretch of full detail. Each is followed to its end, wherever that lies.

use crate::program::{Category, Program, Split};
use crate::state::{
    Allocation, Call, DeviceState, Fact, Position, Seen, Tensor, is_allocator, resident,
};
use ingcap::Event;
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holder {
    Tensor(Category),
    Outside,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Life {
    pub holder: Holder,
    pub tensor: Tensor,
    pub address: u64,
    pub size: u64,
    /// The event that allocated it, or the run's first if it is older.
    pub born: u64,
    pub freed: Option<Position>,
    /// The event after which its block could be used again.
    pub reusable: Option<u64>,
    /// It was not freed, but its memory left the GPU. If that comes back, it has another life.
    pub slept: bool,
}

/// A life that has not ended, and its index among those kept.
#[derive(Clone, Copy)]
struct Open {
    life: Life,
    index: Option<usize>,
}

pub(super) struct Lives<'a> {
    program: &'a Program,
    start: Position,
    pub kept: Vec<Life>,
    pub split: Split,
    by_slot: Vec<Option<Open>>,
    /// By the time and address of the call.
    calls: BTreeMap<(u64, u64), Open>,
    /// What calls held after the last one. Unknown until the first fact.
    direct: Option<u64>,
}

impl<'a> Lives<'a> {
    pub fn new(program: &'a Program, start: Position) -> Self {
        let (kept, by_slot, calls, split) = Default::default();
        Self { program, start, kept, split, by_slot, calls, direct: None }
    }

    pub fn calls(&self) -> usize {
        self.calls.len()
    }

    #[inline]
    pub fn see(&mut self, seen: &Seen, device: &DeviceState, keeps: bool) {
        if self.direct.is_none() {
            self.inherit_calls(seen, device);
        }
        match seen.fact {
            Fact::Alloc(block) => {
                self.begin(block, seen.at.events, keeps);
                if device.layout.heap.counters.asleep > 0 {
                    self.match_sleep(block, device, seen.at, keeps);
                }
            }
            Fact::FreeDeferred(block) => self.end(block, seen.at, false),
            Fact::Free(block) | Fact::FreeCompleted(block) | Fact::Vanished(block) => {
                self.end(block, seen.at, true);
            }
            Fact::Call(call) => self.call(&call, seen, device, keeps),
            _ => {}
        }
    }

    /// Keeps all that is live, as a stretch of full detail begins.
    pub fn keep_all(&mut self) {
        let all = self.by_slot.iter_mut().flatten().chain(self.calls.values_mut());
        let mut new: Vec<&mut Open> = all.filter(|open| open.index.is_none()).collect();
        new.sort_by_key(|open| open.life.born);
        for open in new {
            *open = Open::new(open.life, Some(&mut self.kept));
        }
    }

    /// Takes in that segments have gone to sleep, or woken.
    pub fn follow_sleep(&mut self, device: &DeviceState, at: Position, keeps: bool) {
        device.layout.in_use().for_each(|block| self.match_sleep(block, device, at, keeps));
    }

    fn match_sleep(&mut self, block: Allocation, device: &DeviceState, at: Position, keeps: bool) {
        let heap = &device.layout.heap;
        let kind = heap.segments.holding(block.address).and_then(|segment| heap.kind(segment));
        let Some(Some(open)) = self.by_slot.get_mut(block.slot as usize) else { return };
        match (open.life, kind.is_some_and(|kind| kind.asleep)) {
            (Life { slept: true, .. }, false) => self.begin(block, at.events, keeps),
            (Life { holder: Holder::Tensor(category), freed: None, .. }, true) => {
                self.split.remove(category, block.tensor.requested);
                open.life.slept = true;
                open.end(at, true, &mut self.kept);
            }
            _ => {}
        }
    }

    pub fn end_calls(&mut self, at: Position) {
        std::mem::take(&mut self.calls)
            .values_mut()
            .for_each(|open| open.end(at, true, &mut self.kept));
        self.direct = Some(0);
    }

    #[inline]
    fn begin(
        &mut self,
        Allocation { slot, address, size, tensor, .. }: Allocation,
        born: u64,
        keeps: bool,
    ) {
        let category = self.program.category(&tensor);
        self.split.add(category, tensor.requested);
        let holder = Holder::Tensor(category);
        let life = Life::new(holder, tensor, address, size, born);
        if self.by_slot.len() <= slot as usize {
            self.by_slot.resize(slot as usize + 1, None);
        }
        self.by_slot[slot as usize] = Some(Open::new(life, keeps.then_some(&mut self.kept)));
    }

    #[inline]
    fn end(&mut self, block: Allocation, at: Position, is_reusable: bool) {
        let Some(entry) = self.by_slot.get_mut(block.slot as usize) else { return };
        let Some(open) = entry else { return };
        if let Life { holder: Holder::Tensor(category), freed: None, tensor, .. } = open.life {
            self.split.remove(category, tensor.requested);
        }
        open.end(at, is_reusable, &mut self.kept);
        if is_reusable {
            *entry = None;
        }
    }

    fn call(&mut self, call: &Call, seen: &Seen, device: &DeviceState, keeps: bool) {
        let mut left = self.direct.replace(device.direct).unwrap_or(0);
        for ended in call.ended {
            if let Some(mut open) = self.calls.remove(&(ended.time_ns, ended.address)) {
                left = left.saturating_sub(open.life.size);
                open.end(seen.at, true, &mut self.kept);
            }
        }
        if device.direct > left {
            self.begin_call(seen.recorded(), seen.at.events, keeps);
        }
    }

    fn inherit_calls(&mut self, seen: &Seen, device: &DeviceState) {
        self.direct = Some(device.direct);
        for call in seen.state.processes[device.process].holdings.iter() {
            if call.device.unwrap_or(0) == device.device
                && !is_allocator(&seen.state.symbols, call.library)
            {
                let born = if call == seen.recorded() { seen.at } else { self.start };
                self.begin_call(call, born.events, false);
            }
        }
    }

    fn begin_call(&mut self, call: &Event, born: u64, keeps: bool) {
        let (size, Event { address, stack, time_ns, .. }) = (resident(call), *call);
        let tensor = Tensor { requested: size, stack, time_ns };
        let life = Life::new(Holder::Outside, tensor, address, size, born);
        self.calls.insert((time_ns, address), Open::new(life, keeps.then_some(&mut self.kept)));
    }
}

impl Life {
    fn new(holder: Holder, tensor: Tensor, address: u64, size: u64, born: u64) -> Self {
        Self { holder, tensor, address, size, born, freed: None, reusable: None, slept: false }
    }
}

impl Open {
    #[inline]
    fn new(life: Life, kept: Option<&mut Vec<Life>>) -> Self {
        let index = kept.map(|kept| {
            kept.push(life);
            kept.len() - 1
        });
        Self { life, index }
    }

    #[inline]
    fn end(&mut self, at: Position, is_reusable: bool, kept: &mut [Life]) {
        self.life.freed.get_or_insert(at);
        self.life.reusable = self.life.reusable.or(is_reusable.then_some(at.events));
        if let Some(index) = self.index {
            kept[index] = self.life;
        }
    }
}
