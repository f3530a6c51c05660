//! A model of PyTorch's CUDA caching allocator on one device: requests and settings in, addresses
//! and out-of-memory errors out. It has no I/O and no clock, and knows nothing of captures.
//!
//! The behaviour is that of `DeviceCachingAllocator` in `c10/cuda/CUDACachingAllocator.cpp`, and
//! the `differential` example holds it to the real library. When a deferred free completes is up
//! to the GPU, so the caller says.

mod adopt;
mod cache;
mod expandable;
mod fingerprint;
mod free_list;
mod journal;
mod release;
#[cfg(test)]
mod tests;

use crate::allocator::blocks::BlockId;
use crate::allocator::rules;
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
pub(crate) use adopt::{AdoptedBlock, AdoptedSegment};
use cache::{Cache, ListId, State, Ties};
pub use journal::{Action, Memory};
use std::collections::BTreeMap;
use std::num::NonZeroU64;

/// A capacity beyond any device, and small enough that sums of sizes cannot overflow.
pub const UNLIMITED: u64 = 1 << 52;

/// Where made-up addresses begin, as a Linux driver's do.
const FIRST_ADDRESS: u64 = 0x7f00_0000_0000;

/// The caller's name for a live allocation. Keys index a table, so keep them small by reusing them.
pub type Key = u32;

#[derive(Debug, Clone, Copy, Default)]
pub struct Request {
    pub size: u64,
    pub stream: u64,
    /// Zero is the default pool.
    pub pool: u64,
    /// A CUDA graph is being captured, so the allocator may not synchronise and retry.
    pub capturing: bool,
    /// Where the driver puts a new segment, if this request needs one. Up to 2.11, best fit breaks
    /// ties by address. Without it, segments go downwards, as the driver's mostly do.
    pub segment_address: Option<u64>,
}

/// A request that the allocator could not serve.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutOfMemory {
    /// How many more bytes the last attempt needed.
    pub short_by: u64,
}

/// Counters, with the meanings that they have in `torch.cuda.memory_stats()`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Stats {
    pub allocated: u64,
    pub reserved: u64,
    /// Allocated, or freed and not yet reusable.
    pub active: u64,
    pub inactive_split: u64,
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    pub retries: u64,
    pub ooms: u64,
    pub device_allocs: u64,
    pub device_frees: u64,
}

#[derive(Debug, Clone, Copy)]
struct Held {
    id: BlockId,
    ticket: Option<NonZeroU64>,
    imprint: u64,
}

#[derive(Debug, Clone)]
pub struct Simulator {
    settings: Settings,
    version: Version,
    device_total: u64,
    capacity: u64,
    /// The limit that a memory fraction sets.
    cap: Option<u64>,
    cache: Cache,
    held: Vec<Option<Held>>,
    /// Deferred frees by ticket, which is the order in which synchronising completes them.
    pending: BTreeMap<NonZeroU64, Key>,
    lowest_address: Option<u64>,
    journal: Option<Vec<Action>>,
    stats: Stats,
    fingerprint: u64,
}

impl Simulator {
    /// An empty allocator that has a device of `device_total` bytes to itself.
    pub fn new(settings: Settings, version: Version, device_total: u64) -> Self {
        let (fraction, device_total) = (settings.memory_fraction, device_total.min(UNLIMITED));
        let mut simulator = Self {
            settings,
            version,
            device_total,
            capacity: device_total,
            cap: None,
            cache: Cache::new(Ties::of(version)),
            held: Vec::new(),
            pending: BTreeMap::new(),
            lowest_address: None,
            journal: None,
            stats: Stats::default(),
            fingerprint: 0,
        };
        if let Some(fraction) = fraction {
            simulator.set_memory_fraction(fraction);
        }
        simulator
    }

    pub fn settings_mut(&mut self) -> &mut Settings {
        &mut self.settings
    }

    /// Sets the most that the driver lets the allocator hold: the device less everyone else's share.
    #[inline]
    pub fn set_capacity(&mut self, bytes: u64) {
        self.capacity = bytes.min(UNLIMITED);
    }

    /// `torch.cuda.set_per_process_memory_fraction`.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L1596-L1603>
    pub fn set_memory_fraction(&mut self, fraction: f64) {
        // From 2.10, a fraction of 1 is no fraction, which also turns garbage collection off.
        let counts = fraction < 1.0 || self.version < Version::v2(10);
        self.cap = counts.then_some((fraction * self.device_total as f64) as u64);
    }

    /// Sets a memory fraction by the limit that it comes to.
    pub fn set_cap(&mut self, bytes: Option<u64>) {
        self.cap = bytes;
    }

    /// The most that the allocator may hold now.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.capacity.min(self.cap.unwrap_or(u64::MAX))
    }

    #[inline]
    pub fn stats(&self) -> Stats {
        Stats { inactive_split: self.cache.inactive_split, ..self.stats }
    }

    /// Reserved bytes that `empty_cache()` could not give back. It is a little low while frees
    /// are pending, since all of those count as returnable.
    #[inline]
    pub fn needed(&self) -> u64 {
        self.stats.reserved - self.cache.releasable - (self.stats.active - self.stats.allocated)
    }

    pub(crate) fn holds(&self, key: Key) -> bool {
        self.held.get(key as usize).is_some_and(Option::is_some)
    }

    /// Serves a request and returns its address. Whatever `key` still named is freed first.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L1371-L1467>
    pub fn alloc(&mut self, key: Key, request: &Request) -> Result<u64, OutOfMemory> {
        self.free(key);
        let size = rules::round_size(request.size.min(2 * UNLIMITED), &self.settings);
        let small = rules::is_small(size);
        let list = self.cache.list(request.pool, request.stream, small);
        if request.pool == 0 && !small && self.collects_garbage() {
            self.cache.searches += 1;
        }
        let id = match self.best_fit(list, size) {
            Some(id) => id,
            None => self.grow(list, size, request)?,
        };
        self.cache.take(id);
        let rest = self.cache[id].size - size;
        if rules::should_split(size, rest, self.settings.expandable_segments, &self.settings) {
            self.cache.trim(id, size);
        }
        self.hold(key, id);
        Ok(self.cache[id].address)
    }

    /// Frees an allocation, or completes its deferred free. Does nothing if that has happened.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2397-L2470>
    #[inline]
    pub fn free(&mut self, key: Key) {
        let Some(Held { id, ticket, imprint }) =
            self.held.get_mut(key as usize).and_then(Option::take)
        else {
            return;
        };
        self.fingerprint ^= imprint;
        let size = self.cache[id].size;
        match ticket {
            Some(ticket) => _ = self.pending.remove(&ticket),
            None => self.stats.allocated -= size,
        }
        self.stats.active -= size;
        self.cache.merge_and_put(id, State::Free);
    }

    /// Frees an allocation that other streams still use. It stays out of reach until
    /// [`free`](Self::free), or until the allocator synchronises.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L1469-L1523>
    pub fn defer(&mut self, key: Key) {
        if let Some(Some(Held { id, ticket: ticket @ None, imprint })) =
            self.held.get_mut(key as usize)
        {
            let next = self
                .pending
                .last_key_value()
                .map_or(NonZeroU64::MIN, |(last, _)| last.saturating_add(1));
            self.pending.insert(*ticket.insert(next), key);
            self.stats.allocated -= self.cache[*id].size;
            self.fingerprint ^=
                std::mem::replace(imprint, fingerprint::deferred(*imprint)) ^ *imprint;
        }
    }

    /// The last owner of a private pool gave it up, so its cache may go back to the driver.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2115-L2136>
    pub fn release_pool(&mut self, pool: u64) {
        self.cache.release_pool(pool);
    }

    #[inline]
    fn hold(&mut self, key: Key, id: BlockId) {
        if self.held.len() <= key as usize {
            self.held.resize(key as usize + 1, None);
        }
        let imprint = self.imprint(key, id);
        self.fingerprint ^= imprint;
        self.held[key as usize] = Some(Held { id, ticket: None, imprint });
        self.stats.allocated += self.cache[id].size;
        self.stats.active += self.cache[id].size;
        self.stats.peak_allocated = self.stats.peak_allocated.max(self.stats.allocated);
    }

    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2560-L2618>
    #[inline]
    fn best_fit(&mut self, list: ListId, size: u64) -> Option<BlockId> {
        let mut id = self.cache.best_fit(list, size)?;
        if self.cache[id].data.is_expandable() {
            id = self.best_expandable_fit(id, self.cache.worse_fits(list, size))?;
        }
        let Settings { max_split_size, max_non_split_rounding, .. } = self.settings;
        let too_big = if size < max_split_size {
            max_split_size
        } else {
            size.saturating_add(max_non_split_rounding)
        };
        (self.cache[id].size < too_big).then_some(id)
    }

    /// Gets a free block of at least `size` bytes from the driver, giving cache back if it must.
    /// The cache is not searched again, even if synchronising has freed a block that would do.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L1185-L1369>
    fn grow(&mut self, list: ListId, size: u64, request: &Request) -> Result<BlockId, OutOfMemory> {
        // From 2.16, nothing at all is released during a graph capture.
        let may_release = !request.capturing || self.version < Version::v2(16);
        if may_release && self.collects_garbage() {
            self.collect_garbage();
        }
        let mut rejected = self.rejects(size);
        let mut attempt = self.ask_driver(list, size, request);
        if rejected {
            return attempt;
        }
        if attempt.is_err() && may_release && self.release_oversize(list, size) {
            rejected = self.rejects(size);
            attempt = self.ask_driver(list, size, request);
        }
        if attempt.is_err() && !request.capturing {
            self.empty_cache();
            self.stats.retries += 1;
            rejected |= self.rejects(size);
            attempt = self.ask_driver(list, size, request);
        }
        self.stats.ooms += u64::from(attempt.is_err() && !rejected);
        attempt
    }

    /// Whether `throw_on_cudamalloc_oom` turns a request down. It goes by the fraction in the
    /// settings, sees only what the fraction in force lets through, and is not counted as an OOM.
    fn rejects(&self, size: u64) -> bool {
        let limit = self.settings.memory_fraction.unwrap_or(1.0) * self.device_total as f64;
        self.settings.throw_at_fraction
            && self.over_cap(size) == 0
            && self.with_segment_for(size) > limit as u64
    }

    fn with_segment_for(&self, size: u64) -> u64 {
        self.stats.reserved.saturating_add(rules::segment_size(size, &self.settings))
    }

    /// By how much a new segment would pass the memory fraction. An expandable segment is judged
    /// by that size too, though it may need less.
    fn over_cap(&self, size: u64) -> u64 {
        self.with_segment_for(size).saturating_sub(self.cap.unwrap_or(u64::MAX))
    }

    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2693-L2806>
    fn ask_driver(
        &mut self,
        list: ListId,
        size: u64,
        request: &Request,
    ) -> Result<BlockId, OutOfMemory> {
        if let short_by @ 1.. = self.over_cap(size).max(self.rejects(size).into()) {
            return Err(OutOfMemory { short_by });
        }
        // Private pools learnt to expand in 2.5.
        if self.settings.expandable_segments
            && (request.pool == 0 || self.version >= Version::v2(5))
        {
            return self.expand(list, size, request);
        }
        let size = rules::segment_size(size, &self.settings);
        self.reserve(size)?;
        let address = self.place(size, request.segment_address);
        self.note(Action::Obtained(self.memory(list, address, size, false)));
        Ok(self.cache.add_segment(list, address, size, None))
    }

    fn reserve(&mut self, bytes: u64) -> Result<(), OutOfMemory> {
        let after = self.stats.reserved.saturating_add(bytes);
        if after > self.capacity {
            self.note(Action::Refused(bytes));
            return Err(OutOfMemory { short_by: after - self.capacity });
        }
        self.stats.reserved = after;
        self.stats.peak_reserved = self.stats.peak_reserved.max(after);
        self.stats.device_allocs += 1;
        Ok(())
    }

    /// Addresses only break ties, so it does no harm if given and made-up segments overlap.
    fn place(&mut self, size: u64, wanted: Option<u64>) -> u64 {
        let lowest = self.lowest_address.filter(|&lowest| lowest >= size);
        let below = || lowest.unwrap_or(FIRST_ADDRESS).saturating_sub(size);
        let address = wanted.unwrap_or_else(below).min(1 << 62);
        self.lowest_address = Some(lowest.map_or(address, |lowest| lowest.min(address)));
        address
    }
}
