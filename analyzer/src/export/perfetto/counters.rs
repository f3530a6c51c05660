//! One device's counters, thinned so that the UI stays quick.

use super::Trace;
use crate::program::{Category, Split};
use crate::state::{DeviceState, Fact};
use crate::tables::outline::Outline;
use anyhow::Result;

const TOTALS: [&str; 3] = ["allocated", "reserved", "outside PyTorch"];
const ALLOCATED: usize = 0;
const RESERVED: usize = 1;
const COUNTERS: usize = TOTALS.len() + Category::ALL.len();
/// The totals, and then the bytes of each category.
type Levels = [u64; COUNTERS];

/// Each stretch of events gives its highest point and its last.
#[derive(Default)]
pub(super) struct Track {
    /// The state before the first event that is shown.
    opening: Option<Levels>,
    events: u64,
    peak: Option<(u64, Levels)>,
    last: (u64, Levels),
    written: [Option<u64>; COUNTERS],
    has_tensors: bool,
    split: Split,
    /// The category of each live tensor, by its slot.
    categories: Vec<Option<Category>>,
}

impl Track {
    pub fn sort(&mut self, fact: Fact, outline: Option<&Outline>) {
        self.has_tensors |= matches!(fact, Fact::Alloc(_));
        match (fact, outline) {
            (Fact::Alloc(block), Some(outline)) => {
                let (slot, category) =
                    (block.slot as usize, outline.program.category(&block.tensor));
                self.categories.resize(self.categories.len().max(slot + 1), None);
                self.categories[slot] = Some(category);
                self.split.add(category, block.tensor.requested);
            }
            (Fact::Free(block) | Fact::FreeDeferred(block) | Fact::Vanished(block), _) => {
                if let Some(category) =
                    self.categories.get_mut(block.slot as usize).and_then(Option::take)
                {
                    self.split.remove(category, block.tensor.requested);
                }
            }
            _ => {}
        }
    }

    pub fn before_window(&mut self, device: &DeviceState) {
        self.opening = self.written.iter().all(Option::is_none).then(|| self.levels(device));
    }

    /// Takes the state after an event, and says whether a stretch of `most` events ends with it.
    pub fn advance(&mut self, time_ns: u64, device: &DeviceState, most: u64) -> bool {
        let levels = self.levels(device);
        self.last = (time_ns, levels);
        if self.peak.is_none_or(|(_, peak)| levels[ALLOCATED] > peak[ALLOCATED]) {
            self.peak = Some(self.last);
        }
        self.events += 1;
        // Reserved memory changes seldom, and every change is kept.
        self.events >= most || self.written[RESERVED] != Some(levels[RESERVED])
    }

    fn levels(&self, device: &DeviceState) -> Levels {
        let totals = [device.counters().allocated, device.counters().reserved, device.direct];
        std::array::from_fn(|index| match index.checked_sub(TOTALS.len()) {
            Some(category) => self.split.of(Category::ALL[category]),
            None => totals[index],
        })
    }
}

impl Trace<'_> {
    pub(super) fn open(&mut self, key: (u32, u8), track: &mut Track, start_ns: u64) -> Result<()> {
        let Some(levels) = track.opening.take() else { return Ok(()) };
        (track.peak, track.last) = (Some((start_ns, levels)), (start_ns, levels));
        self.flush(key, track)
    }

    pub(super) fn flush(&mut self, (pid, device): (u32, u8), track: &mut Track) -> Result<()> {
        track.events = 0;
        let Some(peak) = track.peak.take() else { return Ok(()) };
        for (time_ns, levels) in [peak, track.last] {
            for (index, bytes) in levels.into_iter().enumerate() {
                // A counter begins when it has something to show: until then it may be unknown.
                let shown = track.written[index].is_some()
                    || bytes > 0
                    || index == ALLOCATED && track.has_tensors;
                if shown && track.written[index].replace(bytes) != Some(bytes) {
                    let name = match index.checked_sub(TOTALS.len()) {
                        Some(category) => {
                            format!("cuda:{device} tensors: {}", Category::ALL[category].name())
                        }
                        None => format!("cuda:{device} {}", TOTALS[index]),
                    };
                    self.counter(pid, &name, time_ns, bytes)?;
                }
            }
        }
        Ok(())
    }
}
