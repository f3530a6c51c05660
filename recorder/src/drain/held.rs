//! The running totals of the status line. They add up sizes and pair nothing, so live bytes are as
//! requested, a little under PyTorch's own rounded figure.

use crate::status::Held;
use ingcap::{Event, Op};
use rustc_hash::FxHashMap;

/// One process's totals, by device.
#[derive(Default)]
pub struct Devices(FxHashMap<Option<u8>, Held>);

impl Devices {
    pub fn apply(&mut self, event: &Event) {
        let Held { live, reserved } = self.0.entry(event.device).or_default();
        match event.op {
            Op::Alloc => *live = live.saturating_add(event.size),
            Op::FreeCompleted => *live = live.saturating_sub(event.size),
            Op::SegmentAlloc | Op::SegmentMap => *reserved = reserved.saturating_add(event.size),
            Op::SegmentFree | Op::SegmentUnmap => *reserved = reserved.saturating_sub(event.size),
            // After a late start or lost events, PyTorch's own figures put the sums right.
            Op::Totals => (*live, *reserved) = (event.address, event.size),
            _ => {}
        }
    }
}

pub fn total<'a>(processes: impl Iterator<Item = &'a Devices>) -> Held {
    processes.flat_map(|devices| devices.0.values()).fold(Held::default(), |sum, held| Held {
        live: sum.live.saturating_add(held.live),
        reserved: sum.reserved.saturating_add(held.reserved),
    })
}
