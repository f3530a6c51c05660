//! Turns one device's facts within one span into its history.

use super::frees::Frees;
use super::history::{Failure, History, Mark, Releases};
use super::ledger::others;
use super::series::Sample;
use crate::allocator::rules::SMALL_SEGMENT;
use crate::input::facts::{MAX_SIZE, Request};
use crate::state::{Call, DeviceState, Fact, Position, Seen};
use ingcap::{Effect, GpuSample, StackId};
use std::sync::Arc;

/// A reading of NVML this close to a call that moves memory may or may not include it.
const RACE_NS: u64 = 2_000_000;

pub(super) struct HistoryBuilder {
    pub history: History,
    release: Option<Release>,
    frees: Frees,
    /// The thread that is inside `empty_cache()`, and its stack.
    emptying: Option<(u32, StackId)>,
    moved_ns: u64,
    /// The time and sample of an NVML reading that a call still under way could spoil.
    unconfirmed: Option<(u64, usize)>,
    others: Option<u64>,
}

/// A run of segments given back.
struct Release {
    before: Mark,
    stack: StackId,
    bytes: u64,
    by_empty_cache: bool,
    /// One of the allocator's own calls was refused first.
    forced: bool,
    /// The size, stream and pool of the largest segment among them.
    largest: (u64, u64, u64),
}

impl Release {
    /// Whether the allocator may have made it to serve a request, which then needed new memory.
    /// A snapshot does not record `empty_cache()`, which cuDNN's search calls from the same line.
    fn could_serve(&self, request: &Seen) -> bool {
        let Fact::SegmentObtained { segment, expandable } = request.fact else {
            return !matches!(request.fact, Fact::Alloc(_));
        };
        let (size, stream, pool) = self.largest;
        let splits_any =
            request.settings().is_some_and(|settings| settings.max_split_size == u64::MAX);
        let had_one = (stream, pool) == (segment.stream, segment.pool)
            && (SMALL_SEGMENT + 1..=size).contains(&segment.size);
        expandable || !(had_one && splits_any)
    }
}

impl HistoryBuilder {
    pub fn new(pid: u32, state: &DeviceState, mark: Mark, bucket: u64) -> Self {
        let at = mark.at;
        let history = History {
            pid,
            process: state.process,
            device: state.device,
            has_tensors: mark.counters.reserved > 0 && state.layout.counters().reserved > 0,
            driver_pool: state.driver_pool,
            slept: mark.counters.asleep > 0,
            start: mark,
            end: mark,
            peak_allocated: mark,
            peak_reserved: mark,
            peak_pending: mark,
            peak_direct: mark,
            series: vec![Sample::new(bucket, at, mark.counters, mark.direct)],
            ..History::default()
        };
        Self {
            history,
            release: None,
            frees: Frees::default(),
            emptying: None,
            moved_ns: at.time_ns,
            unconfirmed: None,
            others: None,
        }
    }

    /// Takes a fact of the device `state`.
    #[inline]
    pub fn observe(&mut self, seen: &Seen, state: &DeviceState, bucket: u64) {
        let mark = Mark { at: seen.at, counters: state.counters(), direct: state.direct };
        let sample = self.sample(bucket, &mark);
        sample.observe(seen.at.time_ns, &mark.counters, mark.direct);
        let sample_began_ns = sample.start.time_ns;
        match &seen.fact {
            Fact::Alloc(block) => {
                sample.allocations += 1;
                self.allocated(seen, block.tensor.requested, &mark);
            }
            Fact::Free(block) => {
                self.frees.add(&mut self.history.sites, seen, block, sample_began_ns)
            }
            Fact::FreeDeferred(block) => {
                self.frees.add(&mut self.history.sites, seen, block, sample_began_ns);
                self.raise_pending();
            }
            Fact::UnknownFree { completed: false, .. } => self.raise_pending(),
            Fact::FreeCompleted(_) | Fact::UnknownFree { .. } => {}
            // The counters are already those of the fact that follows.
            Fact::Vanished(_) => return,
            _ => self.rare_fact(seen, &mark, bucket),
        }
        self.history.end = mark;
    }

    #[inline]
    fn allocated(&mut self, seen: &Seen, requested: u64, mark: &Mark) {
        self.settle(Some(seen));
        let history = &mut self.history;
        self.frees.confirm_lives(&mut history.sites);
        let site = history.sites.entry(seen.stack()).or_default();
        if site.calls == 0 {
            site.first_ns = seen.time_ns();
        }
        (site.calls, site.last_ns) = (site.calls + 1, seen.time_ns());
        site.bytes = site.bytes.saturating_add(requested);
        if let Some(oom) = history.ooms.kept.last_mut()
            && oom.progress[0] == history.allocations
        {
            // A handler that drops the batch and starts again may also begin at that line.
            oom.retried_in_place = oom.request().stack == seen.stack()
                && history.end.counters.allocated >= oom.mark.counters.allocated;
        }
        (history.has_tensors, history.last_allocation) = (true, Some(*mark));
        history.allocations += 1;
        history.raise_peaks(mark);
    }

    /// Every free is pending for an instant. It only counts if the next free finds it so.
    fn raise_pending(&mut self) {
        let before = &self.history.end;
        if before.counters.pending > self.history.peak_pending.counters.pending {
            self.history.peak_pending = *before;
        }
    }

    #[cold]
    fn rare_fact(&mut self, seen: &Seen, mark: &Mark, bucket: u64) {
        self.history.raise_peaks(mark);
        match &seen.fact {
            Fact::SegmentObtained { segment, expandable } => {
                self.history.mapped_pages |= expandable;
                self.history.plain_segments |= !expandable && segment.pool == 0;
                self.settle(Some(seen));
                self.moved(seen, 0);
                self.history.has_tensors = true;
                self.history.obtained_bytes =
                    self.history.obtained_bytes.saturating_add(segment.size);
            }
            Fact::SegmentReleased { size, stream, pool, .. } => {
                self.moved(seen, 0);
                let emptying = self.emptying.filter(|(tid, _)| *tid == seen.tid());
                let release = self.begin_release(emptying.map_or(seen.stack(), |(_, stack)| stack));
                release.bytes = release.bytes.saturating_add(*size);
                release.largest = release.largest.max((*size, *stream, *pool));
                release.by_empty_cache |= emptying.is_some() || seen.in_empty_cache();
            }
            Fact::EmptyCache { .. } => self.empty_cache(seen),
            Fact::Oom(request) => {
                // Only the native allocator gives back its cache and tries again.
                if !request.is_call() {
                    self.begin_release(request.stack).forced = true;
                }
                self.settle(Some(seen));
                if let Some(free) = request.device_free {
                    self.read_free(free, mark, bucket);
                }
                let failure = self.failure(seen.request(), mark);
                self.history.has_tensors = true;
                self.history.ooms.push(failure);
            }
            Fact::Totals => self.history.has_tensors = true,
            Fact::Call(Call { memory_info: Some(info), .. }) => {
                self.learn_total(info.total);
                self.read_free(info.free, mark, bucket);
            }
            Fact::Call(call) if !call.nested => self.call(call, seen, mark, bucket),
            _ => {}
        }
    }

    fn call(&mut self, call: &Call, seen: &Seen, mark: &Mark, bucket: u64) {
        if call.op.effect() != Effect::Neither || call.op.ends_context() {
            self.moved(seen, call.duration_ns);
        }
        self.history.slept |= mark.counters.asleep > 0;
        self.history.driver_pool |= call.pooled;
        let own = call.by_allocator;
        match (call.op.effect(), own) {
            _ if call.pooled => {}
            _ if call.woke => self.history.last_allocation = Some(*mark),
            _ if call.refused_host_memory => self.history.host_refusals.push(seen.request()),
            (Effect::Allocates, true) if call.refused => {
                let failure = self.failure(seen.request(), mark);
                self.history.own_refusals.push(failure);
                self.emptying = None;
                self.begin_release(seen.stack()).forced = true;
            }
            _ if call.refused => {
                let failure = self.failure(seen.request(), mark);
                self.history.refusals.push(failure);
            }
            (Effect::Allocates, _) if call.succeeded => {
                *(if own {
                    &mut self.history.own_calls
                } else {
                    &mut self.history.direct_allocations
                }) += 1;
                self.history.last_allocation = Some(*mark);
                // A segment is no progress beyond the tensor that it is for.
                if !(own && self.history.has_tensors) {
                    self.sample(bucket, mark).allocations += 1;
                }
                if own && !self.history.has_tensors {
                    self.settle(Some(seen));
                }
            }
            // With no segment events, the calls themselves show what was given back.
            (Effect::Frees, true) if !self.history.has_tensors => {
                let bytes =
                    self.history.end.counters.reserved.saturating_sub(mark.counters.reserved);
                let by_empty_cache = self.emptying.is_some() || seen.in_empty_cache();
                let release = self.begin_release(seen.stack());
                release.bytes = release.bytes.saturating_add(bytes);
                release.by_empty_cache |= by_empty_cache;
            }
            _ => {}
        }
    }

    pub fn empty_cache(&mut self, seen: &Seen) {
        self.settle(None);
        self.emptying = Some((seen.tid(), seen.stack()));
    }

    pub fn learn_total(&mut self, total: u64) {
        self.history.total = Some(total).filter(|total| (1..=MAX_SIZE).contains(total));
    }

    /// Takes a reading of NVML. A `restated` one is from before the span.
    pub fn gpu_sample(
        &mut self,
        sample: &Arc<GpuSample>,
        at: Position,
        bucket: u64,
        restated: bool,
    ) {
        self.others = others(sample, self.history.pid);
        let history = &mut self.history;
        for failure in [&mut history.ooms, &mut history.refusals, &mut history.own_refusals]
            .into_iter()
            .flat_map(|f| f.kept.iter_mut().rev().take_while(|f| f.samples[1].is_none()))
        {
            failure.samples[1] = Some(sample.clone());
        }
        history.gpu_sample = Some(sample.clone());
        let (mark, others) = (Mark { at, ..history.end }, self.others);
        self.sample(bucket, &mark).others = others;
        if !restated && sample.began_ns > self.moved_ns.saturating_add(RACE_NS) {
            self.read_free(sample.free_bytes, &mark, bucket);
            self.unconfirmed = Some((at.time_ns, self.history.series.len() - 1));
        }
    }

    pub fn finish(mut self) -> History {
        self.settle(None);
        self.history
    }

    #[inline]
    fn sample(&mut self, bucket: u64, mark: &Mark) -> &mut Sample {
        let series = &mut self.history.series;
        if series.last().is_none_or(|last| last.bucket < bucket) {
            series.push(Sample::new(bucket, mark.at, mark.counters, mark.direct));
        }
        let last = series.len() - 1;
        &mut series[last]
    }

    fn read_free(&mut self, free: u64, mark: &Mark, bucket: u64) {
        if free <= MAX_SIZE {
            let accounted = free + mark.counters.reserved + mark.direct + self.others.unwrap_or(0);
            self.sample(bucket, mark).accounted = Some(accounted);
            self.unconfirmed = None;
        }
    }

    fn moved(&mut self, seen: &Seen, duration_ns: u64) {
        self.moved_ns = seen.time_ns();
        if let Some((read_ns, index)) = self.unconfirmed.take()
            && self.moved_ns.saturating_sub(duration_ns) < read_ns + RACE_NS
        {
            self.history.series[index].accounted = None;
        }
    }

    fn failure(&self, request: Request, mark: &Mark) -> Failure {
        let samples = [self.history.gpu_sample.clone(), None];
        Failure {
            mark: *mark,
            request,
            progress: self.history.progress(),
            survived: false,
            retried_in_place: false,
            samples,
        }
    }

    fn begin_release(&mut self, stack: StackId) -> &mut Release {
        let before = self.history.end;
        self.release.get_or_insert(Release {
            before,
            stack,
            bytes: 0,
            by_empty_cache: false,
            forced: false,
            largest: Default::default(),
        })
    }

    /// Closes the runs of frees and releases that `request` ends.
    #[inline]
    fn settle(&mut self, request: Option<&Seen>) {
        self.emptying = None;
        self.frees.settle(&mut self.history.sites);
        let Some(release) = self.release.take() else { return };
        // The allocator releases from inside the request, so both have the same stack. That says
        // nothing in a capture without stacks.
        let has_stacks = release.stack != StackId::NONE || self.history.sites.len() > 1;
        // Segments that were mostly pending could serve no request before the retry waited for them.
        let was_pending = self.history.peak_pending.counters.pending > release.bytes / 2;
        let for_request = request.is_some_and(|r| {
            r.stack() == release.stack && has_stacks && (was_pending || release.could_serve(r))
        });
        if release.forced || (for_request && !release.by_empty_cache) {
            let retry =
                self.failure(request.map(Seen::request).unwrap_or_default(), &release.before);
            self.history.retries.push(Failure { survived: true, ..retry });
        } else {
            let Release { before, bytes, by_empty_cache, .. } = release;
            let (first_ns, last_ns) = (before.at.time_ns, before.at.time_ns);
            let releases = Releases { count: 1, bytes, first_ns, last_ns, by_empty_cache };
            self.history.releases.entry(release.stack).or_default().add(&releases);
        }
    }
}
