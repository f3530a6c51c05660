//! The card and the settings that a workload is replayed on.

use super::workload::Workload;
use crate::allocator::conf;
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use crate::timeline::{History, Timeline};
use crate::units::GIB;
use crate::whatif::{Machine, with_expandable};

/// What a CUDA context and its libraries take, where the capture does not show it: the most that
/// was measured.
const USUAL_OUTSIDE: u64 = GIB * 4 / 5;

#[derive(Debug, Clone)]
pub(crate) struct Conditions {
    pub(super) machine: Machine,
    /// The whole value of `PYTORCH_CUDA_ALLOC_CONF`.
    pub conf: String,
    /// Otherwise the capacity is only what the job was seen to get.
    pub knows_capacity: bool,
    pub(super) lost_events: bool,
    /// The driver places the tensors, and settings for PyTorch's own allocator mean nothing.
    uses_driver_pool: bool,
    neighbours: u64,
    outside: u64,
}

impl Conditions {
    /// As they were at the job's fatal failure, or else at its peak.
    pub fn recorded(timeline: &Timeline, history: &History) -> Self {
        let process = &timeline.processes[history.process];
        let ledger = history.ledger(history.fatal_or_peak());
        let room = ledger.free.map(|free| free.saturating_add(ledger.reserved()));
        let room = room.into_iter().chain(history.cap_bytes()).min();
        let capacity = room.unwrap_or(history.peak_reserved.counters.reserved);
        let uses_driver_pool = process.uses_driver_pool();
        let machine = Machine {
            settings: Settings::default(),
            version: Version::parse(&process.info.torch).unwrap_or(Version::NEWEST),
            device_total: history.total.unwrap_or(capacity + USUAL_OUTSIDE),
            capacity,
        };
        let conditions = Self {
            machine,
            conf: String::new(),
            knows_capacity: room.is_some(),
            lost_events: timeline.lost_events > 0 || !timeline.gaps.is_empty(),
            uses_driver_pool,
            neighbours: ledger.others.unwrap_or(0),
            outside: ledger.outside.unwrap_or(USUAL_OUTSIDE + ledger.direct),
        };
        conditions.under(conf::merged(process.settings.iter().map(|(_, text)| text.as_str())))
    }

    /// The most that the allocator may hold.
    pub fn capacity(&self) -> u64 {
        self.machine.capacity
    }

    pub fn version(&self) -> Version {
        self.machine.version
    }

    pub fn under(&self, conf: String) -> Self {
        let mut settings = Settings::default();
        if !self.uses_driver_pool {
            settings.apply_recorded(&conf, self.machine.version);
        }
        Self { machine: Machine { settings, ..self.machine.clone() }, conf, ..self.clone() }
    }

    /// The job's own context goes with it, and its neighbours stay behind.
    pub fn on_card(&self, bytes: u64) -> Self {
        let capacity = bytes.saturating_sub(self.outside);
        let machine = Machine { device_total: bytes, capacity, ..self.machine.clone() };
        Self { machine, knows_capacity: true, neighbours: 0, ..self.clone() }
    }

    pub(super) fn alone(&self) -> Option<Self> {
        let capacity = self.machine.capacity + self.neighbours;
        let machine = Machine { capacity, ..self.machine.clone() };
        (self.neighbours > 0).then(|| Self { machine, neighbours: 0, ..self.clone() })
    }

    /// A private pool may have an allocator of its own, which expandable segments can break.
    pub(super) fn expandable_for(&self, workload: &Workload) -> Option<Self> {
        let has_pools = workload.uses.iter().any(|tensor| tensor.pool != 0);
        let is_new = !self.machine.settings.expandable_segments && !self.uses_driver_pool;
        (is_new && !has_pools).then(|| self.under(with_expandable(&self.conf)))
    }
}
