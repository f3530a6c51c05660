//! Where a GPU's memory was: rows that add up to its total.

use super::Counters;
use super::history::{Failure, History, Mark};
use super::series::Sample;
use crate::input::facts::MAX_SIZE;
use crate::units::MIB;
use ingcap::{GpuSample, GpuUser};

/// NVML's used bytes exceed the sum over its processes by the driver's own few MiB.
const UNOWNED_BYTES: u64 = 64 * MIB;

/// In bytes. `None` is what the capture does not show.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Ledger {
    pub live: u64,
    pub rounding: u64,
    pub pending: u64,
    pub pinned: u64,
    pub releasable: u64,
    /// Reserved by PyTorch, and not known to be any of the above.
    pub unknown: u64,
    /// Counted by PyTorch, and not on the GPU. It is no part of the total.
    pub asleep: u64,
    /// PyTorch has no cache. The idle part of the driver's pool lies in `outside`.
    pub driver_pool: bool,
    /// Held by this process outside PyTorch's allocator, CUDA's context included.
    pub outside: Option<u64>,
    /// The part of `outside` that recorded calls allocated.
    pub direct: u64,
    pub others: Option<u64>,
    /// Outside PyTorch's allocator, and not known to be this process's or another's.
    pub unattributed: u64,
    pub free: Option<u64>,
    pub total: Option<u64>,
    /// The other processes, largest first.
    pub neighbours: Vec<GpuUser>,
}

impl Ledger {
    pub fn reserved(&self) -> u64 {
        self.live + self.rounding + self.pending + self.pinned + self.releasable + self.unknown
    }

    fn new(
        history: &History,
        counters: &Counters,
        direct: u64,
        free: Option<u64>,
        others: Option<u64>,
    ) -> Self {
        let known = counters.active() + counters.pinned + counters.releasable;
        let mut ledger = Ledger {
            live: counters.requested.min(counters.allocated),
            rounding: counters.allocated.saturating_sub(counters.requested),
            pending: counters.pending,
            pinned: counters.pinned,
            releasable: counters.releasable,
            unknown: counters.reserved.saturating_sub(known),
            asleep: counters.asleep,
            direct,
            free,
            driver_pool: history.driver_pool,
            total: history.total.filter(|&total| total >= counters.reserved),
            ..Ledger::default()
        };
        if let Some(total) = ledger.total {
            let room = total.saturating_sub(ledger.reserved());
            ledger.free = free.map(|free| free.min(room));
            let rest = room - ledger.free.unwrap_or(0);
            ledger.direct = direct.min(rest);
            ledger.others = others.map(|others| others.min(rest - ledger.direct));
            match (ledger.free, ledger.others) {
                (Some(_), Some(others)) => ledger.outside = Some(rest - others),
                _ => ledger.unattributed = rest - ledger.direct - ledger.others.unwrap_or(0),
            }
        }
        ledger
    }
}

impl History {
    /// The ledger at the busiest point of a sample.
    pub fn ledger_of(&self, sample: &Sample) -> Ledger {
        let free = sample.capacity.map(|capacity| capacity.saturating_sub(sample.peak.reserved));
        Ledger::new(self, &sample.peak, sample.direct, free, sample.others)
    }

    pub fn ledger(&self, mark: &Mark) -> Ledger {
        let failure = self.failures().find(|failure| failure.mark.at == mark.at);
        let sample = self.sample_at(mark.at);
        let mut others = sample.and_then(|sample| sample.others);
        let held = |others: Option<u64>| mark.counters.reserved + mark.direct + others.unwrap_or(0);
        let mut free =
            sample.and_then(|sample| sample.accounted).map(|all| all.saturating_sub(held(others)));
        let mut reading = self.gpu_sample.as_deref();
        if let Some(failure) = failure {
            free = failure.request().device_free.or(free);
            reading = closest_reading(failure, free);
            others = reading.and_then(|reading| self::others(reading, self.pid));
        }
        let mut ledger = Ledger::new(self, &mark.counters, mark.direct, free, others);
        if let Some(reading) = reading.filter(|_| ledger.others.is_some_and(|others| others > 0)) {
            ledger.neighbours = reading
                .users
                .iter()
                .filter(|user| !(user.matched && user.pid == self.pid))
                .cloned()
                .collect();
            ledger.neighbours.sort_by_key(|user| std::cmp::Reverse(user.bytes));
        }
        ledger
    }
}

/// A neighbour may come or go between two readings. The one that agrees on free memory is right.
fn closest_reading(failure: &Failure, free: Option<u64>) -> Option<&GpuSample> {
    let readings = failure.samples.iter().flatten();
    readings
        .min_by_key(|reading| reading.free_bytes.abs_diff(free.unwrap_or(0)))
        .map(|reading| &**reading)
}

/// What processes other than `pid` hold, if the reading tells them from it.
pub(super) fn others(sample: &GpuSample, pid: u32) -> Option<u64> {
    let (own, rest): (Vec<_>, Vec<_>) =
        sample.users.iter().partition(|user| user.matched && user.pid == pid);
    let sum = |users: &[&GpuUser]| users.iter().map(|user| user.bytes.min(MAX_SIZE)).sum::<u64>();
    if own.is_empty() && (rest.is_empty() || rest.iter().any(|user| !user.matched)) {
        // The process uses this GPU, so a sole user can only be itself.
        return (rest.len() == 1).then_some(0);
    }
    // The total and the list of processes are two queries, and a neighbour may move in between.
    // The process's own figure then tells what was left for the others.
    let left = sample.used_bytes.min(MAX_SIZE).checked_sub(sum(&own));
    let torn = |left: &u64| {
        !own.is_empty() && !rest.is_empty() && left.abs_diff(sum(&rest)) > UNOWNED_BYTES
    };
    Some(left.filter(torn).unwrap_or(sum(&rest)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_neighbour_that_moves_during_a_reading_is_not_charged_to_the_job() {
        let user =
            |pid, mib| GpuUser { pid, bytes: mib * MIB, matched: true, ..GpuUser::default() };
        let others_mib = |used_mib| {
            let users = vec![user(1, 1000), user(2, 5000)];
            others(&GpuSample { used_bytes: used_mib * MIB, users, ..GpuSample::default() }, 1)
                .unwrap()
                / MIB
        };
        assert_eq!([6010, 5500, 6500].map(others_mib), [5000, 4500, 5500]);
    }
}
