//! What went on around the allocator: the job's changes of settings, and how much room it had.

use super::baseline::{Baseline, DRIVER_SLACK};
use super::requests::Request;
use crate::allocator::rules;
use crate::simulator::UNLIMITED;
use crate::state::{Fact, Seen};

#[derive(Default)]
pub(super) struct Surroundings {
    samples_used: usize,
    settings_used: usize,
    room: Option<Request>,
    asleep: u64,
    /// Nothing changes before this count of events, nor before this time.
    calm_until: (u64, u64),
    /// The most that other processes held.
    pub neighbours: u64,
}

impl Surroundings {
    /// Brings settings and room up to the request that was `seen`.
    #[inline]
    pub fn catch_up(&mut self, baseline: &Baseline, seen: &Seen, requests: &mut Vec<Request>) {
        let calm = seen.at.events < self.calm_until.0 && seen.at.time_ns < self.calm_until.1;
        if !calm || matches!(seen.fact, Fact::Oom(_)) {
            self.update(baseline, seen, requests);
        }
    }

    /// Follows a call that put memory to sleep or woke it.
    pub fn after_call(&mut self, baseline: &Baseline, seen: &Seen, requests: &mut Vec<Request>) {
        if seen.counters().asleep != self.asleep {
            self.update(baseline, seen, requests);
        }
    }

    /// What was free on the card as far as the last room tells, if that is known.
    pub fn free(&self, seen: &Seen) -> Option<u64> {
        let Some(Request::Room { capacity, .. }) = self.room else { return None };
        (capacity < UNLIMITED).then(|| capacity.saturating_sub(seen.counters().reserved))
    }

    fn update(&mut self, baseline: &Baseline, seen: &Seen, requests: &mut Vec<Request>) {
        let (history, applied) = (baseline.allocator, &baseline.process.settings);
        while applied.get(self.settings_used).is_some_and(|(ns, _)| *ns <= seen.at.time_ns) {
            requests.push(Request::Configure(self.settings_used));
            self.settings_used += 1;
        }
        let ahead = history.series[self.samples_used..].iter();
        self.samples_used += ahead.take_while(|next| next.start.events <= seen.at.events).count();
        self.calm_until = (
            history.series.get(self.samples_used).map_or(u64::MAX, |next| next.start.events),
            applied.get(self.settings_used).map_or(u64::MAX, |(ns, _)| *ns),
        );
        let asleep = seen.counters().asleep;
        if std::mem::replace(&mut self.asleep, asleep) != asleep {
            requests.push(Request::Asleep(asleep));
        }
        let Some(sample) = history.series.get(self.samples_used.saturating_sub(1)) else { return };

        let mut capacity = sample.capacity;
        if let Fact::Oom(request) = seen.fact
            && let Some(free) = request.device_free
        {
            // The error itself has the best reading, and the driver's refusal outranks that.
            let segment = rules::segment_size(request.size, &baseline.settings);
            let refused = free <= segment.saturating_add(DRIVER_SLACK);
            let free = if refused { free.min(segment - 1) } else { free };
            capacity = Some(seen.counters().reserved.saturating_add(free));
            // The next request goes back to the sample's.
            self.calm_until.0 = 0;
        }
        let taken = history.total.zip(capacity).map(|(total, own)| total.saturating_sub(own));
        let taken = taken.unwrap_or(sample.direct);
        let ledger = history.ledger_of(sample);
        let own_share = ledger.outside.filter(|_| ledger.others > Some(0));
        let outside = own_share.map_or(taken, |own| own.min(taken));
        self.neighbours = self.neighbours.max(taken - outside);
        let capacity = capacity.unwrap_or(baseline.presumed_capacity());
        let room = Request::Room { capacity, outside, neighbours: taken - outside };
        if self.room.replace(room) != Some(room) {
            requests.push(room);
        }
    }
}
