//! One trial's run through the recorded requests.

use super::candidates::{Change, Trial};
use super::steps::{Answer, Ask, Seen, Step};
use super::subject::{Platform, Subject};
use super::translate;
use super::trend::Trend;
use crate::allocator::settings::Settings;

use crate::simulator::{OutOfMemory, Request, Simulator, UNLIMITED};
use ingcap::MemoryCap;
use rayon::prelude::*;
use std::ops::ControlFlow;

/// Readings of free memory are good to about one part in this many.
const READING_ERROR: u64 = 200;

/// How much the simulated driver hands out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    /// It refuses exactly where the recorded one did, so that no capacity is needed.
    Guided,
    /// What the capture shows. If it shows nothing: a shade more than the job held when it was
    /// full, or else any amount.
    Recorded,
    /// A card of this size, less what others held.
    Card(u64),
}

/// The request at which a replay stopped.
#[derive(Debug, Clone, Copy)]
pub(super) struct Stop {
    pub size: u64,
    pub short_by: u64,
    /// Whether the recorded job died on the same one.
    pub as_recorded: bool,
    /// How many allocations came before it.
    pub after: u64,
}

pub(super) struct Replay<'a> {
    subject: &'a Subject<'a>,
    pub room: Room,
    change: Option<Change>,
    /// Follows the job's own changes of settings.
    recorded: bool,
    pub allocator: Simulator,
    capacity: u64,
    unseen: u64,
    served: u64,
    inherited_calls: u64,
    pub matched: u64,
    pub stop: Option<Stop>,
    /// What had to be added to a capacity that is only an estimate, for the replay to go on.
    pub stretch: u64,
    /// The most cache that stood in the way of what someone else took.
    pub crowding: u64,
    /// OOMs that the job caught, and that happen in this replay too.
    pub caught_ooms: u64,
    pub peak_reserved: u64,
    pub peak_needed: u64,
    /// Of what is idle and cannot be given back.
    pub waste: Trend,
    pub headroom: i64,
    pub spare_at_oom: Option<u64>,
    /// Of what is left, negated so that trouble is upwards.
    pub trend: Trend,
}

/// Runs replays side by side, decoding the recording once.
pub(super) fn run_all(subject: &Subject, replays: &mut [Replay]) -> Seen {
    translate::read(subject, |steps| {
        replays.par_iter_mut().with_max_len(1).for_each(|replay| {
            for step in steps {
                if replay.stop.is_some() {
                    break;
                }
                replay.step(step);
            }
        });
        let going = replays.iter().any(|replay| replay.stop.is_none());
        if going { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })
}

impl<'a> Replay<'a> {
    pub fn new(subject: &'a Subject<'a>, trial: &Trial, room: Room) -> Self {
        Self::on(subject, trial, room, subject.platform)
    }

    pub fn on(subject: &'a Subject<'a>, trial: &Trial, room: Room, platform: Platform) -> Self {
        let total = if let Room::Card(size) = room { size } else { platform.device_total };
        let mut settings = trial.settings.clone();
        if trial.recorded && subject.process.settings.len() > 1 {
            let start_ns = subject.allocator.start.at.time_ns;
            let earlier =
                subject.process.settings.iter().take_while(|(time_ns, _)| *time_ns <= start_ns);
            let at_start = Settings::recorded(
                earlier.map(|(_, text)| text.as_str()),
                &subject.process.info.torch,
            );
            (settings, settings.memory_fraction) = (at_start, trial.settings.memory_fraction);
        }
        let mut replay = Self {
            subject,
            room,
            change: trial.change,
            recorded: trial.recorded && subject.process.settings.len() > 1,
            allocator: Simulator::new(settings, platform.version, total),
            capacity: UNLIMITED,
            unseen: 0,
            served: 0,
            inherited_calls: 0,
            matched: 0,
            stop: None,
            stretch: 0,
            crowding: 0,
            caught_ooms: 0,
            peak_reserved: 0,
            peak_needed: 0,
            waste: Trend::default(),
            headroom: i64::MAX,
            spare_at_oom: None,
            trend: Trend::default(),
        };
        if room == Room::Guided && subject.allocator.total.is_none() {
            // A fraction of a guessed total would refuse where the driver did not.
            replay.allocator.set_cap(None);
        } else if let Some(bytes) = subject
            .hidden_cap
            .filter(|_| room != Room::Guided && trial.change != Some(Change::NoFraction))
        {
            replay.allocator.set_cap(Some(bytes));
        }
        replay.inherit(trial.recorded);
        replay.inherited_calls = replay.driver_calls();
        replay
    }

    /// The most that the allocator may hold now, unless that is unknown.
    pub fn limit(&self) -> Option<u64> {
        let known = self.room != Room::Recorded
            || self.subject.knows_capacity
            || self.subject.allocator.cap_bytes().is_some();
        let guessed = self.subject.hidden_cap.is_some() && self.change != Some(Change::NoFraction);
        (known && !guessed).then(|| self.allocator.limit().min(self.capacity))
    }

    /// As [`Replay::limit`], with the blocks from before the recording that are not replayed.
    pub fn whole_limit(&self) -> Option<u64> {
        self.limit().map(|limit| if limit == self.usable() { self.capacity } else { limit })
    }

    pub fn driver_calls(&self) -> u64 {
        let stats = self.allocator.stats();
        stats.device_allocs + stats.device_frees - self.inherited_calls
    }

    /// Other settings would have laid out the earlier tensors differently, in a way that nothing
    /// recorded tells. They are allocated afresh.
    fn inherit(&mut self, as_recorded: bool) {
        self.allocator.set_capacity(UNLIMITED);
        if as_recorded {
            self.subject.segments.iter().for_each(|segment| self.allocator.adopt(segment));
        }
        for (key, tensor) in (0..).zip(&self.subject.tensors) {
            if !(as_recorded && tensor.placed) {
                let request = self.request(tensor.requested, tensor.stream, tensor.pool);
                self.allocator.alloc(key, &request).ok();
            }
            if tensor.pending {
                self.step(&Step::Defer(key));
            }
        }
    }

    #[inline]
    fn step(&mut self, step: &Step) {
        match (*step, self.change) {
            (Step::Ask(ask), _) if self.room == Room::Guided => self.follow(&ask),
            (Step::Ask(ask), _) => self.ask(&ask),
            (Step::Free(key), _)
            | (Step::Defer(key), Some(Change::NoDeferral | Change::OneStream)) => {
                self.allocator.free(key)
            }
            (Step::Defer(key), _) => self.allocator.defer(key),
            (Step::EmptyCache, Some(Change::NoEmptyCache))
            | (Step::ReleasePool(_), Some(Change::SharedPool))
            | (Step::Cap(_), Some(Change::NoFraction)) => {}
            (Step::EmptyCache, _) => self.allocator.empty_cache(),
            (Step::ReleasePool(pool), _) => self.allocator.release_pool(pool),
            (Step::Room { capacity, taken }, _) => self.resize(capacity, taken),
            (Step::Unseen(bytes), _) => self.unseen = bytes.min(UNLIMITED),
            (Step::Cap(cap), _) => self.set_cap(&cap),
            (Step::Configure(index), _) if self.recorded => {
                let text = &self.subject.process.settings[index].1;
                self.allocator.settings_mut().apply_recorded(text, self.subject.parser());
            }
            (Step::Configure(_), _) => {}
            (Step::RefusedOutside(size), _) => self.ask_outside(size),
        }
    }

    fn request(&self, size: u64, stream: u64, pool: u64) -> Request {
        Request {
            size,
            stream: if self.change == Some(Change::OneStream) { 0 } else { stream },
            pool: if self.change == Some(Change::SharedPool) { pool.min(1) } else { pool },
            capturing: false,
            segment_address: None,
        }
    }

    fn recorded_request(&self, ask: &Ask) -> Request {
        let address = if let Answer::At(address) = ask.answer { Some(address) } else { None };
        Request {
            // Events do not tell a graph's pool from a MemPool, unless the allocator retried.
            capturing: ask.pool != 0 && ask.released == 0,
            segment_address: address.filter(|_| ask.obtained > 0 || self.room == Room::Guided),
            ..self.request(ask.size, ask.stream, ask.pool)
        }
    }

    /// Leaves the allocator exactly the room that the recorded one ended up with.
    fn follow(&mut self, ask: &Ask) {
        let request = self.recorded_request(ask);
        let served = matches!(ask.answer, Answer::At(_));
        let after = self
            .allocator
            .stats()
            .reserved
            .saturating_add(ask.obtained)
            .saturating_sub(ask.released);
        self.allocator.set_capacity(if served && ask.released == 0 { UNLIMITED } else { after });
        let mut address = self.allocator.alloc(ask.key, &request);
        if served && address.is_err() {
            self.allocator.set_capacity(UNLIMITED);
            address = self.allocator.alloc(ask.key, &request);
        }
        self.matched += u64::from(address.is_ok_and(|address| ask.answer == Answer::At(address)));
        self.caught_ooms += u64::from(ask.answer == Answer::Caught);
        if !served {
            self.allocator.free(ask.key);
        }
        self.allocator.set_capacity(self.usable());
        match address {
            Err(_) if ask.answer == Answer::Fatal => self.stop_at(ask.size, 0, true),
            _ => _ = self.observe(0),
        }
    }

    fn ask(&mut self, ask: &Ask) {
        let request = self.recorded_request(ask);
        loop {
            self.allocator.set_capacity(self.usable());
            match (self.allocator.alloc(ask.key, &request), ask.answer) {
                // How long the job would have kept it is unknown.
                (Ok(_), Answer::Caught) => return self.allocator.free(ask.key),
                (Err(_), Answer::Caught) => return self.caught_ooms += 1,
                (Ok(_), _) => break,
                (Err(OutOfMemory { short_by }), _) if self.may_stretch(short_by) => {
                    self.stretch += short_by.max(self.capacity / READING_ERROR / 4);
                }
                (Err(OutOfMemory { short_by }), answer) => {
                    return self.stop_at(ask.size, short_by, answer == Answer::Fatal);
                }
            }
        }
        self.served += 1;
        let left = self.observe(ask.size);
        if ask.answer == Answer::Fatal {
            self.spare_at_oom = Some(left.max(0) as u64);
        }
    }

    /// The allocator does not give back its cache for others.
    fn ask_outside(&mut self, size: u64) {
        if self.change == Some(Change::EmptyCacheFirst) {
            self.allocator.empty_cache();
        }
        let free = self.usable().saturating_sub(self.allocator.stats().reserved);
        if size > free || (self.room == Room::Recorded && !self.subject.knows_capacity) {
            return self.stop_at(size, size.saturating_sub(free), true);
        }
        self.spare_at_oom = Some(free - size);
        self.trend.add(size, -((free - size) as i64));
        self.headroom = self.headroom.min((free - size) as i64);
    }

    fn stop_at(&mut self, size: u64, short_by: u64, as_recorded: bool) {
        self.stop = Some(Stop { size, short_by, as_recorded, after: self.served });
        self.peak_reserved = self.peak_reserved.max(self.allocator.stats().peak_reserved);
    }

    /// A failure proves nothing where the capacity is a lower bound, or within a reading's error.
    fn may_stretch(&self, short_by: u64) -> bool {
        let by_driver = self.allocator.limit() == self.usable();
        let most =
            if self.subject.knows_capacity { self.capacity / READING_ERROR } else { self.capacity };
        self.room == Room::Recorded
            && self.subject.fatal.is_none()
            && by_driver
            && short_by > 0
            && self.stretch.saturating_add(short_by) <= most
    }

    fn usable(&self) -> u64 {
        (self.capacity + self.stretch).saturating_sub(self.unseen).min(UNLIMITED)
    }

    /// Notes the state after an allocation of `size` bytes, and returns what is left.
    #[inline]
    fn observe(&mut self, size: u64) -> i64 {
        let (stats, needed) = (self.allocator.stats(), self.allocator.needed());
        let left = self.allocator.limit() as i64 - self.stretch as i64 - needed as i64;
        self.peak_reserved =
            self.peak_reserved.max(stats.peak_reserved).max(stats.reserved + self.unseen);
        self.peak_needed = self.peak_needed.max(needed + self.unseen);
        self.waste.add(size, needed.saturating_sub(stats.allocated) as i64);
        self.headroom = self.headroom.min(left);
        self.trend.add(size, -left);
        left
    }

    fn resize(&mut self, recorded: Option<u64>, taken: u64) {
        let capacity = match (self.room, recorded) {
            (Room::Card(size), _) => size.saturating_sub(taken),
            (_, Some(capacity)) => capacity,
            (_, None) if self.subject.was_full() => {
                self.subject.proven() + self.subject.proven() / READING_ERROR
            }
            (_, None) => UNLIMITED,
        };
        let before = std::mem::replace(&mut self.capacity, capacity.min(UNLIMITED));
        let excess = self.allocator.stats().reserved.saturating_sub(self.usable());
        if self.room == Room::Guided
            || excess == 0
            || (before < UNLIMITED && excess <= capacity / READING_ERROR)
        {
            return;
        }
        // At the start this is only inherited cache. Later, someone else got memory that this
        // replay holds, and would in truth have been refused.
        if before < UNLIMITED {
            self.crowding = self.crowding.max(excess);
        }
        self.allocator.empty_cache();
        let short_by = self.allocator.stats().reserved.saturating_sub(self.usable());
        if short_by > capacity / READING_ERROR {
            self.stop_at(0, short_by, false);
        }
    }

    fn set_cap(&mut self, cap: &MemoryCap) {
        let total = self.subject.allocator.total;
        let fraction =
            cap.fraction.or(cap.bytes.zip(total).map(|(bytes, total)| bytes as f64 / total as f64));
        match (fraction, cap.bytes, self.room) {
            (Some(fraction), _, Room::Card(_)) => self.allocator.set_memory_fraction(fraction),
            (_, Some(bytes), _) if cap.fraction != Some(1.0) => self.allocator.set_cap(Some(bytes)),
            (Some(fraction), ..) if total.is_some() => self.allocator.set_memory_fraction(fraction),
            _ => {}
        }
    }
}
