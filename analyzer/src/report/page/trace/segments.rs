//! The segments in the stretches of full detail. One that grows, shrinks or leaves its pool ends
//! there, and begins again as another.

use crate::state::{Call, DeviceState, Fact, Kind, Seen, Segment};
use std::collections::BTreeMap;
use std::ops::Range;

#[derive(Debug, Clone, Copy)]
pub(crate) struct SegmentLife {
    pub segment: Segment,
    pub kind: Kind,
    /// In events.
    pub born: u64,
    pub gone: Option<u64>,
}

#[derive(Default)]
pub(super) struct Segments {
    pub kept: Vec<SegmentLife>,
    /// The index of each that has not ended, by its address.
    open: BTreeMap<u64, usize>,
}

impl Segments {
    #[inline]
    pub fn see(&mut self, seen: &Seen, device: &DeviceState) {
        let changed = match seen.fact {
            Fact::SegmentObtained { segment, .. } => segment.address..segment.end(),
            Fact::SegmentReleased { address, size, .. } => address..address.saturating_add(size),
            Fact::PoolReleased(_) | Fact::Call(Call { reset: true, .. }) => 0..u64::MAX,
            _ => return,
        };
        self.refresh(device, changed, seen.at.events);
    }

    /// Takes from the state the segments that lie in a range of addresses, or touch it.
    pub fn refresh(&mut self, device: &DeviceState, changed: Range<u64>, event: u64) {
        let heap = &device.layout.heap;
        let touching = self.open.range(..=changed.end).rev().map(|(_, &index)| index);
        let mut old: BTreeMap<u64, usize> = touching
            .take_while(|&index| self.kept[index].segment.end() >= changed.start)
            .map(|index| (self.kept[index].segment.address, index))
            .collect();
        let before = heap.segments.holding(changed.start.saturating_sub(1));
        let first = before.or_else(|| heap.segments.from(changed.start));
        let present = std::iter::successors(first, |last| heap.segments.from(last.end()));
        for &segment in present.take_while(|segment| segment.address <= changed.end) {
            let Some(kind) = heap.kind(&segment).filter(|kind| !kind.asleep) else { continue };
            let known = old.get(&segment.address).map(|&index| &self.kept[index]);
            if known.is_some_and(|known| (known.segment.size, known.kind) == (segment.size, kind)) {
                old.remove(&segment.address);
            } else {
                self.open.insert(segment.address, self.kept.len());
                self.kept.push(SegmentLife { segment, kind, born: event, gone: None });
            }
        }
        for (address, index) in old {
            self.kept[index].gone = Some(event);
            if self.open.get(&address) == Some(&index) {
                self.open.remove(&address);
            }
        }
    }

    pub fn end_all(&mut self, event: u64) {
        for index in std::mem::take(&mut self.open).into_values() {
            self.kept[index].gone = Some(event);
        }
    }
}
