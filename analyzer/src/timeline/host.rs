//! What is remembered of the host: waits for a CPU, and pressure.

use ingcap::{CpuWait, Pressure};
use std::collections::BTreeMap;

/// How long one process's threads waited for a CPU inside CUDA calls.
#[derive(Debug, Clone, Default)]
pub(crate) struct Waits {
    pub first_ns: u64,
    pub waited_ns: u64,
    pub waits: u64,
    /// Time that others ran instead, by their parent, name and pid.
    pub rivals: BTreeMap<(u32, String, u32), u64>,
}

impl Waits {
    pub(super) fn note(&mut self, time_ns: u64, wait: &CpuWait) {
        let rivals =
            wait.rivals.iter().map(|r| ((r.parent, r.name.clone(), r.pid), r.ran_ns)).collect();
        let first_ns = time_ns.saturating_sub(wait.period_ns);
        self.add(Waits { first_ns, waited_ns: wait.waited_ns, waits: wait.waits, rivals });
    }

    pub(super) fn add(&mut self, later: Waits) {
        if self.waited_ns == 0 {
            self.first_ns = later.first_ns;
        }
        self.waited_ns = self.waited_ns.saturating_add(later.waited_ns);
        self.waits = self.waits.saturating_add(later.waits);
        for (rival, ran_ns) in later.rivals {
            let total = self.rivals.entry(rival).or_default();
            *total = total.saturating_add(ran_ns);
        }
    }
}

pub(super) fn add_pressure(total: &mut Pressure, more: &Pressure) {
    total.period_ns = total.period_ns.saturating_add(more.period_ns);
    total.cpu_some_ns = total.cpu_some_ns.saturating_add(more.cpu_some_ns);
    total.memory_some_ns = total.memory_some_ns.saturating_add(more.memory_some_ns);
    total.memory_full_ns = total.memory_full_ns.saturating_add(more.memory_full_ns);
}
