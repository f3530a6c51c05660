//! One simulator's run through requests. It knows nothing of recordings, nor of changes.

use super::gauge::{Gauge, Reading, Readings};
use super::requests::{Alloc, Answer, Request, Tensor};
use crate::allocator::settings::Settings;
use crate::simulator::{self, OutOfMemory, Simulator, Stats, UNLIMITED};
use ingcap::MemoryCap;

/// Readings of free memory are good to about one part in this many.
pub(super) const READING_ERROR: u64 = 200;
/// An estimated capacity is raised by at least one part in this many, so that a few tries do.
const LEAST_RAISE: u64 = 4 * READING_ERROR;

/// How much the simulated driver hands out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Room {
    /// It refuses exactly where the recorded one did, so that no capacity is needed.
    Guided,
    /// What the capture shows. If it shows nothing: a shade more than the job held when it was
    /// full, or else any amount.
    Recorded,
    /// A card of this size, less what the job held outside the allocator.
    Card(u64),
    /// The same, less what other processes held too.
    SharedCard(u64),
}

impl Room {
    pub fn card(self) -> Option<u64> {
        match self {
            Self::Card(size) | Self::SharedCard(size) => Some(size),
            Self::Guided | Self::Recorded => None,
        }
    }
}

/// What is known of the run that the requests come from.
#[derive(Debug, Clone, Default)]
pub(super) struct Origin {
    /// About how many allocations it asks for.
    pub allocations: u64,
    pub device_total: Option<u64>,
    pub knows_capacity: bool,
    pub knows_cap: bool,
    pub died: bool,
    /// What each [`Request::Configure`] puts in force. Without it, they change nothing.
    pub later_settings: Vec<Settings>,
}

/// The request at which a replay stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Stop {
    pub size: u64,
    pub short_by: u64,
    /// Whether the recorded job died on the same one.
    pub as_recorded: bool,
    /// How many allocations came before it.
    pub after: u64,
}

/// What a replay measured.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Figures {
    pub room: Room,
    pub gauge: Gauge,
    /// Allocations at their recorded address. Only a guided replay counts them.
    pub matched: u64,
    pub stop: Option<Stop>,
    /// What had to be added to a capacity that is only an estimate, for the replay to go on.
    pub raised_by: u64,
    /// The most cache that stood in the way of what someone else took.
    pub crowding: u64,
    /// OOMs that the job caught, and that happen in this replay too.
    pub caught_ooms: u64,
    pub spare_at_oom: Option<u64>,
    pub stats: Stats,
    pub driver_calls: u64,
    /// The most that the allocator may hold at the end, unless that is unknown.
    pub limit: Option<u64>,
    /// As `limit`, with the blocks from before the recording that are not replayed.
    pub whole_limit: Option<u64>,
}

/// What some requests add to a replay's figures.
pub(super) struct Effect {
    readings: Vec<Reading>,
    served: u64,
    matched: u64,
    /// They did nothing else, so from the same fingerprint they would do just the same again.
    pub repeatable: bool,
}

pub(super) struct Replay {
    origin: Origin,
    allocator: Simulator,
    capacity: u64,
    unseen: u64,
    asleep: u64,
    cap_is_guessed: bool,
    /// How many allocations have been counted.
    served: u64,
    readings: Readings,
    effect: Effect,
    inherited_calls: u64,
    figures: Figures,
}

impl Effect {
    const NONE: Self = Self { readings: Vec::new(), served: 0, matched: 0, repeatable: true };
}

impl Replay {
    pub fn new(mut allocator: Simulator, room: Room, origin: Origin) -> Self {
        allocator.set_capacity(UNLIMITED);
        let figures = Figures {
            room,
            gauge: Gauge::new(origin.allocations),
            matched: 0,
            stop: None,
            raised_by: 0,
            crowding: 0,
            caught_ooms: 0,
            spare_at_oom: None,
            stats: Stats::default(),
            driver_calls: 0,
            limit: None,
            whole_limit: None,
        };
        Self {
            readings: Readings::new(origin.allocations),
            effect: Effect::NONE,
            origin,
            allocator,
            capacity: UNLIMITED,
            unseen: 0,
            asleep: 0,
            cap_is_guessed: false,
            served: 0,
            inherited_calls: 0,
            figures,
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.figures.stop.is_some()
    }

    pub fn fingerprint(&self) -> u64 {
        self.allocator.fingerprint()
    }

    /// Moves the simulator on. The figures wait for [`Replay::count`].
    pub fn simulate(&mut self, requests: &[Request]) -> Effect {
        let era = self.allocator.era();
        for request in requests {
            match *request {
                Request::Alloc(ref alloc) => self.allocate(alloc),
                Request::Free(key) => self.allocator.free(key),
                Request::Defer(key) => self.allocator.defer(key),
                _ => self.serve_rare(request),
            }
            if self.has_stopped() {
                break;
            }
        }
        let effect = std::mem::replace(&mut self.effect, Effect::NONE);
        let repeatable = effect.repeatable && era.is_some() && era == self.allocator.era();
        Effect { readings: self.readings.take(), repeatable, ..effect }
    }

    pub fn count(&mut self, effect: &Effect) {
        effect.readings.iter().for_each(|reading| self.figures.gauge.add(reading));
        self.served += effect.served;
        self.figures.matched += effect.matched;
    }

    pub fn finish(mut self) -> Figures {
        let Origin { knows_capacity, knows_cap, .. } = self.origin;
        let known = self.figures.room != Room::Recorded || knows_capacity || knows_cap;
        let limit =
            (known && !self.cap_is_guessed).then(|| self.allocator.limit().min(self.capacity));
        let (stats, gauge) = (self.allocator.stats(), &mut self.figures.gauge);
        gauge.peak_allocated = gauge.peak_allocated.max(stats.peak_allocated);
        gauge.peak_reserved = gauge.peak_reserved.max(stats.peak_reserved);
        Figures {
            stats,
            driver_calls: self.driver_calls() - self.inherited_calls,
            limit,
            whole_limit: limit
                .map(|limit| if limit == self.usable() { self.capacity } else { limit }),
            ..self.figures
        }
    }

    fn driver_calls(&self) -> u64 {
        let stats = self.allocator.stats();
        stats.device_allocs + stats.device_frees
    }

    #[inline]
    fn allocate(&mut self, alloc: &Alloc) {
        self.effect.repeatable &= matches!(alloc.answer, Answer::At(_) | Answer::Unasked);
        if self.figures.room == Room::Guided { self.follow(alloc) } else { self.ask(alloc) }
    }

    #[inline(never)]
    fn serve_rare(&mut self, request: &Request) {
        self.effect.repeatable = false;
        match *request {
            Request::Alloc(_) | Request::Free(_) | Request::Defer(_) => {}
            Request::EmptyCache => self.allocator.empty_cache(),
            Request::ReleasePool(pool) => self.allocator.release_pool(pool),
            Request::Inherit(tensor) => self.inherit(tensor),
            Request::Room { capacity, outside, neighbours } => {
                self.resize(capacity, outside, neighbours)
            }
            Request::Unseen(bytes) => self.unseen = bytes.min(UNLIMITED),
            Request::Asleep(bytes) => self.set_asleep(bytes),
            Request::Cap(cap) => self.set_cap(&cap),
            Request::HiddenCap(bytes) => {
                self.cap_is_guessed = true;
                if self.figures.room != Room::Guided {
                    self.allocator.set_cap(Some(bytes));
                }
            }
            Request::Configure(index) => {
                if let Some(settings) = self.origin.later_settings.get(index) {
                    *self.allocator.settings_mut() = settings.clone();
                }
            }
            Request::RefusedOutside { size, least } => self.ask_outside(size, least),
        }
    }

    /// Other settings would have laid out the earlier tensors differently, in a way that nothing
    /// recorded tells. Those that the simulator did not adopt are allocated afresh.
    fn inherit(&mut self, tensor: Tensor) {
        if !self.allocator.holds(tensor.key) {
            self.allocator.alloc(tensor.key, &plain(tensor)).ok();
            self.inherited_calls = self.driver_calls();
        }
    }

    #[inline]
    fn for_simulator(&self, alloc: &Alloc) -> simulator::Request {
        let address = if let Answer::At(address) = alloc.answer { Some(address) } else { None };
        let guided = self.figures.room == Room::Guided;
        simulator::Request {
            // Events do not tell a graph's pool from a MemPool, unless the allocator retried.
            capturing: alloc.tensor.pool != 0 && alloc.released == 0,
            segment_address: address.filter(|_| alloc.obtained > 0 || guided),
            ..plain(alloc.tensor)
        }
    }

    /// Leaves the allocator exactly the room that the recorded one ended up with.
    fn follow(&mut self, alloc: &Alloc) {
        let (key, request) = (alloc.tensor.key, self.for_simulator(alloc));
        let served = matches!(alloc.answer, Answer::At(_) | Answer::Unasked);
        let reserved = self.allocator.stats().reserved;
        let after = reserved.saturating_add(alloc.obtained).saturating_sub(alloc.released);
        self.allocator.set_capacity(if served && alloc.released == 0 { UNLIMITED } else { after });
        let mut address = self.allocator.alloc(key, &request);
        if served && address.is_err() {
            self.allocator.set_capacity(UNLIMITED);
            address = self.allocator.alloc(key, &request);
        }
        let matched = address.is_ok_and(|address| alloc.answer == Answer::At(address));
        self.effect.matched += u64::from(matched);
        self.figures.caught_ooms += u64::from(alloc.answer == Answer::Caught);
        if !served {
            self.allocator.free(key);
        }
        self.allocator.set_capacity(self.usable());
        match address {
            Err(_) if alloc.answer == Answer::Fatal => self.stop_at(request.size, 0, true),
            _ if alloc.answer == Answer::Caught => {}
            _ => _ = self.observe(0),
        }
    }

    fn ask(&mut self, alloc: &Alloc) {
        let (key, request) = (alloc.tensor.key, self.for_simulator(alloc));
        loop {
            self.allocator.set_capacity(self.usable());
            match (self.allocator.alloc(key, &request), alloc.answer) {
                // How long the job would have kept it is unknown.
                (Ok(_), Answer::Caught) => return self.allocator.free(key),
                (Err(_), Answer::Caught) => return self.figures.caught_ooms += 1,
                (Ok(_), _) => break,
                (Err(OutOfMemory { short_by }), _) if self.may_raise(short_by) => {
                    self.effect.repeatable = false;
                    self.figures.raised_by += short_by.max(self.capacity / LEAST_RAISE);
                }
                (Err(OutOfMemory { short_by }), answer) => {
                    return self.stop_at(request.size, short_by, answer == Answer::Fatal);
                }
            }
        }
        self.effect.served += 1;
        let left = self.observe(request.size);
        if alloc.answer == Answer::Fatal {
            self.figures.spare_at_oom = Some(left.max(0) as u64);
        }
    }

    /// The allocator does not give back its cache for others.
    fn ask_outside(&mut self, size: u64, least: u64) {
        let free = self.usable().saturating_sub(self.allocator.stats().reserved);
        if least > free || (self.figures.room == Room::Recorded && !self.origin.knows_capacity) {
            return self.stop_at(size, least.saturating_sub(free), true);
        }
        self.figures.spare_at_oom = Some(free - least);
        self.readings.add(Reading::outside(least, (free - least) as i64));
    }

    /// Waking is a call from outside the allocator, so no cache is given back for it.
    fn set_asleep(&mut self, bytes: u64) {
        let woken = self.asleep.saturating_sub(bytes);
        self.asleep = bytes.min(UNLIMITED);
        let short_by = self.allocator.stats().reserved.saturating_sub(self.usable());
        let sure = woken > 0 && short_by > self.capacity / READING_ERROR;
        if sure && self.figures.room != Room::Guided {
            self.stop_at(0, short_by, false);
        }
    }

    fn stop_at(&mut self, size: u64, short_by: u64, as_recorded: bool) {
        let after = self.served + self.effect.served;
        self.figures.stop = Some(Stop { size, short_by, as_recorded, after });
    }

    /// A failure proves nothing where the capacity is a lower bound, or within a reading's error.
    fn may_raise(&self, short_by: u64) -> bool {
        let by_driver = self.allocator.limit() == self.usable();
        let most = self.capacity / if self.origin.knows_capacity { READING_ERROR } else { 1 };
        self.figures.room == Room::Recorded
            && !self.origin.died
            && by_driver
            && short_by > 0
            && self.figures.raised_by.saturating_add(short_by) <= most
    }

    #[inline]
    fn usable(&self) -> u64 {
        (self.capacity + self.figures.raised_by + self.asleep)
            .saturating_sub(self.unseen)
            .min(UNLIMITED)
    }

    /// Notes the state after an allocation of `size` bytes, and returns what is left.
    #[inline]
    fn observe(&mut self, size: u64) -> i64 {
        let (stats, needed) = (self.allocator.stats(), self.allocator.needed());
        let left = self.allocator.limit() as i64 - self.figures.raised_by as i64 - needed as i64;
        let [allocated, reserved, needed] =
            [stats.allocated, stats.reserved, needed].map(|bytes| bytes + self.unseen);
        self.readings.add(Reading::new(size, allocated, reserved, needed, left));
        left
    }

    fn resize(&mut self, recorded: u64, outside: u64, neighbours: u64) {
        let capacity = match self.figures.room {
            Room::Card(size) => size.saturating_sub(outside),
            Room::SharedCard(size) => size.saturating_sub(outside + neighbours),
            _ => recorded,
        };
        let before = std::mem::replace(&mut self.capacity, capacity.min(UNLIMITED));
        let excess = self.allocator.stats().reserved.saturating_sub(self.usable());
        if self.figures.room == Room::Guided
            || excess == 0
            || (before < UNLIMITED && excess <= capacity / READING_ERROR)
        {
            return;
        }
        // At the start this is only inherited cache. Later, someone else got memory that this
        // replay holds, and would in truth have been refused.
        if before < UNLIMITED {
            self.figures.crowding = self.figures.crowding.max(excess);
        }
        self.allocator.empty_cache();
        let short_by = self.allocator.stats().reserved.saturating_sub(self.usable());
        if short_by > capacity / READING_ERROR {
            self.stop_at(0, short_by, false);
        }
    }

    fn set_cap(&mut self, cap: &MemoryCap) {
        let total = self.origin.device_total;
        let fraction =
            cap.fraction.or(cap.bytes.zip(total).map(|(bytes, total)| bytes as f64 / total as f64));
        match (fraction, cap.bytes, self.figures.room.card()) {
            (Some(fraction), _, Some(_)) => self.allocator.set_memory_fraction(fraction),
            (_, Some(bytes), _) if cap.fraction != Some(1.0) => self.allocator.set_cap(Some(bytes)),
            (Some(fraction), ..) if total.is_some() => self.allocator.set_memory_fraction(fraction),
            _ => {}
        }
    }
}

fn plain(tensor: Tensor) -> simulator::Request {
    let Tensor { size, stream, pool, .. } = tensor;
    simulator::Request { size, stream, pool, ..simulator::Request::default() }
}
