//! What is remembered of one process's memory on one device. Histories of consecutive spans
//! append to one another, which is what lets spans be read side by side.

use super::series::{self, Sample};
use crate::input::facts::Request;
use crate::state::{Counters, Position};
use ingcap::{Gpu, GpuSample, MemoryCap, StackId};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Of a long list of incidents, this many are kept from each end: reports show how trouble began
/// and how it ended.
const KEPT_AT_EACH_END: usize = 64;

#[derive(Debug, Clone, Default)]
pub(crate) struct History {
    /// Index into `Timeline::processes`.
    pub process: usize,
    pub pid: u32,
    pub device: u8,
    pub gpu: Option<Gpu>,
    /// The GPU's memory as CUDA reports it.
    pub total: Option<u64>,
    pub cap: Option<MemoryCap>,
    /// Whether the allocator's own events were recorded, and not only CUDA calls.
    pub has_tensors: bool,
    /// Its tensors came from the driver's pool, whose idle memory no call shows.
    pub driver_pool: bool,
    /// Another library unmapped some of its segments for a while.
    pub slept: bool,
    /// Whether it was seen to map pages, and to get plain segments for its default pool.
    pub(super) mapped_pages: bool,
    pub(super) plain_segments: bool,
    pub allocations: u64,
    /// Successful allocating calls that PyTorch's allocator did not make.
    pub direct_allocations: u64,
    /// Successful allocating calls that it did make.
    pub own_calls: u64,
    /// Bytes of all the segments and pages that were ever obtained.
    pub obtained_bytes: u64,
    pub start: Mark,
    pub end: Mark,
    /// The last allocation of any kind. After it a job only winds down.
    pub last_allocation: Option<Mark>,
    pub peak_allocated: Mark,
    pub peak_reserved: Mark,
    pub peak_pending: Mark,
    pub peak_direct: Mark,
    /// PyTorch's OOMs.
    pub ooms: Incidents<Failure>,
    /// Calls refused for lack of memory, which PyTorch's allocator did not make.
    pub refusals: Incidents<Failure>,
    /// Refused calls that it did make. It then releases its cache and tries again.
    pub own_refusals: Incidents<Failure>,
    /// Calls refused for lack of pinned memory on the host.
    pub host_refusals: Incidents<Request>,
    /// Times at which it released its cache to satisfy a request, as things stood just before.
    pub retries: Incidents<Failure>,
    pub sites: FxHashMap<StackId, Site>,
    /// Cache given back other than to satisfy a request, by the stack that caused it.
    pub releases: FxHashMap<StackId, Releases>,
    pub series: Vec<Sample>,
    /// NVML's latest reading.
    pub gpu_sample: Option<Arc<GpuSample>>,
}

/// A position and the totals there.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Mark {
    pub at: Position,
    pub counters: Counters,
    pub direct: u64,
}

/// A request for memory that was refused.
#[derive(Debug, Clone)]
pub(crate) struct Failure {
    pub mark: Mark,
    pub(super) request: Request,
    /// The allocator's counts of allocations, direct allocations and own calls until then.
    pub(super) progress: [u64; 3],
    /// Whether the job went on allocating afterwards.
    pub survived: bool,
    /// Whether the next allocation had the same stack, as when a library tries a smaller workspace.
    pub retried_in_place: bool,
    /// NVML's readings on either side.
    pub(super) samples: [Option<Arc<GpuSample>>; 2],
}

impl Failure {
    /// What was refused. For a retry, what it obtained, and `Op::Unknown` if that was nothing.
    pub fn request(&self) -> Request {
        self.request
    }
}

/// A count of incidents, with the earliest and the latest of them.
#[derive(Debug, Clone)]
pub(crate) struct Incidents<T> {
    pub count: u64,
    pub kept: Vec<T>,
}

impl<T> Default for Incidents<T> {
    fn default() -> Self {
        Self { count: 0, kept: Vec::new() }
    }
}

impl<T> Incidents<T> {
    pub(super) fn push(&mut self, item: T) {
        if self.kept.len() == 2 * KEPT_AT_EACH_END {
            self.kept.remove(KEPT_AT_EACH_END);
        }
        self.kept.push(item);
        self.count += 1;
    }

    fn append(&mut self, later: Self) {
        let count = self.count + later.count;
        later.kept.into_iter().for_each(|item| self.push(item));
        self.count = count;
    }
}

/// The tensors that one stack allocated.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Site {
    pub first_ns: u64,
    pub last_ns: u64,
    pub calls: u64,
    pub bytes: u64,
    /// Those freed by Python's cycle collector.
    pub collected: Batches,
    /// Those freed several at once by anything else.
    pub dropped: Batches,
    /// The longest life that ended while the job was at work. Lives within one sample are not kept.
    pub longest_life: Life,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Life {
    pub born_ns: u64,
    pub freed_ns: u64,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Batches {
    pub count: u64,
    pub blocks: u64,
    pub bytes: u64,
    pub max_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Releases {
    pub count: u64,
    pub bytes: u64,
    pub first_ns: u64,
    pub last_ns: u64,
    /// Whether the recorder saw `empty_cache()` cause them.
    pub by_empty_cache: bool,
}

impl Batches {
    pub fn add(&mut self, other: Batches) {
        self.count += other.count;
        self.blocks += other.blocks;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.max_bytes = self.max_bytes.max(other.max_bytes);
    }
}

impl Site {
    pub fn add(&mut self, other: &Site) {
        self.first_ns = if self.calls == 0 { other.first_ns } else { self.first_ns };
        self.last_ns = self.last_ns.max(other.last_ns);
        self.calls += other.calls;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.collected.add(other.collected);
        self.dropped.add(other.dropped);
        self.note_life(other.longest_life);
    }

    pub(super) fn note_life(&mut self, life: Life) {
        let length = |life: Life| life.freed_ns.saturating_sub(life.born_ns);
        if length(life) > length(self.longest_life) {
            self.longest_life = life;
        }
    }
}

impl Releases {
    pub fn add(&mut self, other: &Releases) {
        self.first_ns =
            if self.count == 0 { other.first_ns } else { self.first_ns.min(other.first_ns) };
        self.last_ns = self.last_ns.max(other.last_ns);
        self.count += other.count;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.by_empty_cache |= other.by_empty_cache;
    }
}

impl History {
    pub(super) fn progress(&self) -> [u64; 3] {
        [self.allocations, self.direct_allocations, self.own_calls]
    }

    /// Keeps the first of equal peaks.
    #[inline]
    pub(super) fn raise_peaks(&mut self, mark: &Mark) {
        if mark.counters.allocated > self.peak_allocated.counters.allocated {
            self.peak_allocated = *mark;
        }
        if mark.counters.reserved > self.peak_reserved.counters.reserved {
            self.peak_reserved = *mark;
        }
        if mark.counters.pending > self.peak_pending.counters.pending {
            self.peak_pending = *mark;
        }
        if mark.direct > self.peak_direct.direct {
            self.peak_direct = *mark;
        }
    }

    pub(super) fn append(&mut self, mut later: History) {
        for failure in [&mut later.ooms, &mut later.refusals, &mut later.own_refusals]
            .into_iter()
            .flat_map(|f| &mut f.kept)
        {
            failure
                .progress
                .iter_mut()
                .zip(self.progress())
                .for_each(|(count, before)| *count += before);
        }
        for (own, theirs, size) in [
            (
                &mut self.peak_allocated,
                later.peak_allocated,
                (|m| m.counters.allocated) as fn(&Mark) -> u64,
            ),
            (&mut self.peak_reserved, later.peak_reserved, |m| m.counters.reserved),
            (&mut self.peak_pending, later.peak_pending, |m| m.counters.pending),
            (&mut self.peak_direct, later.peak_direct, |m| m.direct),
        ] {
            if size(&theirs) > size(own) {
                *own = theirs;
            }
        }
        self.gpu = later.gpu.or(self.gpu.take());
        self.total = later.total.or(self.total);
        self.cap = later.cap;
        self.has_tensors |= later.has_tensors;
        self.driver_pool |= later.driver_pool;
        self.slept |= later.slept;
        self.mapped_pages |= later.mapped_pages;
        self.plain_segments |= later.plain_segments;
        self.allocations += later.allocations;
        self.direct_allocations += later.direct_allocations;
        self.own_calls += later.own_calls;
        self.obtained_bytes = self.obtained_bytes.saturating_add(later.obtained_bytes);
        self.end = later.end;
        self.last_allocation = later.last_allocation.or(self.last_allocation);
        self.ooms.append(later.ooms);
        self.refusals.append(later.refusals);
        self.own_refusals.append(later.own_refusals);
        self.host_refusals.append(later.host_refusals);
        self.retries.append(later.retries);
        later
            .sites
            .iter()
            .for_each(|(stack, site)| self.sites.entry(*stack).or_default().add(site));
        later
            .releases
            .iter()
            .for_each(|(stack, r)| self.releases.entry(*stack).or_default().add(r));
        series::append(&mut self.series, later.series);
        self.gpu_sample = later.gpu_sample.or(self.gpu_sample.take());
    }

    /// Settles what only the whole history can tell. `failed` is whether the process exited badly.
    /// If it exited well, `worked_until` is its last allocation on any device.
    pub(super) fn finish(&mut self, failed: bool, worked_until: Option<Position>) {
        /// An error handler may allocate this little before the job dies anyway.
        const LAST_GASP: u64 = 16;
        let grace = if failed { LAST_GASP } else { 0 };
        let [tensors, direct, own] = self.progress();
        for failure in &mut self.ooms.kept {
            failure.survived =
                tensors - failure.progress[0] > grace || worked_until > Some(failure.mark.at);
        }
        for failure in self.refusals.kept.iter_mut().chain(&mut self.own_refusals.kept) {
            let [tensors_then, direct_then, own_then] = failure.progress;
            failure.survived =
                own > own_then || (tensors - tensors_then) + (direct - direct_then) > grace;
        }
        self.total =
            self.total.or(self.gpu.as_ref().map(|gpu| gpu.total_bytes).filter(|&total| total > 0));
        series::fill_capacity(&mut self.series);
    }

    /// Refused requests that reached the program, in order of kind and then of time.
    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        // Without PyTorch's own events, its OOM shows only as a refusal that nothing follows.
        let unseen_oom =
            self.own_refusals.kept.last().filter(|last| !self.has_tensors && !last.survived);
        self.refusals.kept.iter().chain(unseen_oom).chain(&self.ooms.kept)
    }

    /// The last refused request that the job did not get past.
    pub fn fatal(&self) -> Option<&Failure> {
        let last_oom = self.ooms.kept.last().filter(|oom| !oom.survived);
        last_oom.or(self
            .failures()
            .filter(|failure| !failure.survived)
            .max_by_key(|failure| failure.mark.at))
    }

    /// The fatal failure, else the end.
    pub fn fatal_or_end(&self) -> &Mark {
        self.fatal().map_or(&self.end, |failure| &failure.mark)
    }

    /// The moment that tells most: the fatal failure, else the peak.
    pub fn fatal_or_peak(&self) -> &Mark {
        let peak = match (self.has_tensors, self.own_calls) {
            (true, _) => &self.peak_allocated,
            (false, 0) => &self.peak_direct,
            (false, _) => &self.peak_reserved,
        };
        self.fatal().map_or(peak, |failure| &failure.mark)
    }

    /// The memory fraction in bytes.
    pub fn cap_bytes(&self) -> Option<u64> {
        let cap = self.cap?;
        cap.bytes.or_else(|| Some((cap.fraction? * self.total? as f64) as u64))
    }

    /// The sample that covers a position.
    pub fn sample_at(&self, at: Position) -> Option<&Sample> {
        let after = self.series.partition_point(|sample| sample.start <= at);
        self.series.get(after.saturating_sub(1))
    }
}
