//! Turns one device's events within one span into its history.

use super::frees::Frees;
use super::history::{Failure, History, Mark, Releases};
use super::layout::{Change, MAX_SIZE};
use super::series::{Position, Sample};
use super::world::DeviceState;
use ingcap::{Effect, Event, Flags, GpuSample, Op, StackId};
use std::sync::Arc;

/// A reading of NVML this close to a call that moves memory may or may not include it.
const RACE_NS: u64 = 2_000_000;

pub(super) struct Tally {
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
}

impl Tally {
    pub fn new(pid: u32, state: &DeviceState, at: Position, bucket: u64) -> Self {
        let mark = Mark { at, counters: state.counters(), direct: state.direct };
        let history = History {
            pid,
            process: state.process,
            device: state.device,
            has_tensors: state.layout.counters().reserved > 0,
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

    /// Takes an event that `state` already reflects. `own` is whether PyTorch's allocator made it.
    #[inline]
    pub fn event(
        &mut self,
        event: &Event,
        change: Change,
        own: bool,
        state: &DeviceState,
        at: Position,
        bucket: u64,
    ) {
        let mark = Mark { at, counters: state.counters(), direct: state.direct };
        let sample = self.sample(bucket, &mark);
        sample.observe(at.time_ns, &mark.counters, mark.direct);
        let sample_began_ns = sample.start.time_ns;
        match event.op {
            Op::Alloc => {
                self.settle(Some(event));
                let history = &mut self.history;
                self.frees.confirm_lives(&mut history.sites);
                let site = history.sites.entry(event.stack).or_default();
                if site.calls == 0 {
                    site.first_ns = event.time_ns;
                }
                (site.calls, site.last_ns) = (site.calls + 1, event.time_ns);
                site.bytes = site.bytes.saturating_add(event.size);
                if let Some(oom) = history.ooms.kept.last_mut()
                    && oom.progress[0] == history.allocations
                {
                    // A handler that drops the batch and starts again may also begin at that line.
                    oom.retried_in_place = oom.event.stack == event.stack
                        && history.end.counters.allocated >= oom.mark.counters.allocated;
                }
                (history.has_tensors, history.last_allocation) = (true, Some(mark));
                history.allocations += 1;
                history.raise_peaks(&mark);
                self.sample(bucket, &mark).allocations += 1;
            }
            Op::FreeRequested | Op::FreeCompleted => {
                if let Change::Freed(tensor, size) = change {
                    self.frees.add(&mut self.history.sites, event, tensor, size, sample_began_ns);
                }
                // Every free is pending for an instant. It only counts if the next event finds it so.
                let before = &self.history.end;
                if event.op == Op::FreeRequested
                    && before.counters.pending > self.history.peak_pending.counters.pending
                {
                    self.history.peak_pending = *before;
                }
            }
            _ => self.rare_event(event, own, &mark, bucket),
        }
        self.history.end = mark;
    }

    #[cold]
    fn rare_event(&mut self, event: &Event, own: bool, mark: &Mark, bucket: u64) {
        self.history.raise_peaks(mark);
        match event.op {
            Op::SegmentAlloc | Op::SegmentMap => {
                self.settle(Some(event));
                self.moved(event);
                self.history.has_tensors = true;
                self.history.obtained_bytes =
                    self.history.obtained_bytes.saturating_add(event.size);
            }
            Op::SegmentFree | Op::SegmentUnmap => {
                self.moved(event);
                let emptying = self.emptying.filter(|(tid, _)| *tid == event.tid);
                let stack = emptying.map_or(event.stack, |(_, stack)| stack);
                let release = self.begin_release(stack);
                release.bytes = release.bytes.saturating_add(event.size);
                release.by_empty_cache |=
                    emptying.is_some() || event.flags.has(Flags::IN_EMPTY_CACHE);
            }
            Op::EmptyCache => self.empty_cache(event),
            Op::Oom => {
                self.begin_release(event.stack).forced = true;
                self.settle(Some(event));
                self.read_free(event.address, mark, bucket);
                let failure = self.failure(event, mark);
                self.history.has_tensors = true;
                self.history.ooms.push(failure);
            }
            Op::Totals => self.totals(mark, bucket),
            Op::CuMemGetInfo | Op::CudaMemGetInfo if event.result == 0 => {
                self.learn_total(event);
                self.read_free(event.address, mark, bucket);
            }
            op if op.effect() != Effect::Neither && !event.flags.has(Flags::NESTED) => {
                self.call(event, own, mark, bucket)
            }
            _ => {}
        }
    }

    /// PyTorch states its totals just after an OOM, which may be the first that is known of them.
    fn totals(&mut self, mark: &Mark, bucket: u64) {
        let history = &mut self.history;
        history.has_tensors = true;
        if let Some(oom) = history.ooms.kept.last_mut().filter(|oom| oom.mark.at == history.end.at)
        {
            oom.mark.counters = mark.counters;
            let free = oom.event.address;
            self.read_free(free, mark, bucket);
        }
    }

    fn call(&mut self, event: &Event, own: bool, mark: &Mark, bucket: u64) {
        self.moved(event);
        match (event.op.effect(), own) {
            (Effect::Allocates, true) if event.is_refusal() => {
                let failure = self.failure(event, mark);
                self.history.own_refusals.push(failure);
                self.emptying = None;
                self.begin_release(event.stack).forced = true;
            }
            (Effect::Allocates, false) if event.is_refusal() => {
                let failure = self.failure(event, mark);
                self.history.refusals.push(failure);
            }
            (Effect::Allocates, _) if event.result == 0 => {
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
                    self.settle(Some(event));
                }
            }
            // With no segment events, the calls themselves show what was given back. A
            // stream-ordered free only returns a tensor to the driver's pool.
            (Effect::Frees, true) if !self.history.has_tensors && event.op != Op::CudaFreeAsync => {
                let bytes =
                    self.history.end.counters.reserved.saturating_sub(mark.counters.reserved);
                let by_empty_cache =
                    self.emptying.is_some() || event.flags.has(Flags::IN_EMPTY_CACHE);
                let release = self.begin_release(event.stack);
                release.bytes = release.bytes.saturating_add(bytes);
                release.by_empty_cache |= by_empty_cache;
            }
            _ => {}
        }
    }

    pub fn empty_cache(&mut self, event: &Event) {
        self.settle(None);
        self.emptying = Some((event.tid, event.stack));
    }

    pub fn learn_total(&mut self, memory_info: &Event) {
        self.history.total = Some(memory_info.size).filter(|size| (1..=MAX_SIZE).contains(size));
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

    fn moved(&mut self, event: &Event) {
        self.moved_ns = event.time_ns;
        if let Some((read_ns, index)) = self.unconfirmed.take()
            && event.time_ns.saturating_sub(event.duration_ns) < read_ns + RACE_NS
        {
            self.history.series[index].accounted = None;
        }
    }

    fn failure(&self, event: &Event, mark: &Mark) -> Failure {
        let samples = [self.history.gpu_sample.clone(), None];
        Failure {
            mark: *mark,
            event: *event,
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
        })
    }

    /// Closes the runs of frees and releases that `request` ends.
    #[inline]
    fn settle(&mut self, request: Option<&Event>) {
        self.emptying = None;
        self.frees.settle(&mut self.history.sites);
        let Some(release) = self.release.take() else { return };
        // The allocator releases from inside the request, so both have the same stack. That says
        // nothing in a capture without stacks.
        let has_stacks = release.stack != StackId::NONE || self.history.sites.len() > 1;
        let for_request = request.is_some_and(|r| r.stack == release.stack && has_stacks);
        if release.forced || (for_request && !release.by_empty_cache) {
            let retry = self.failure(&request.copied().unwrap_or_default(), &release.before);
            self.history.retries.push(Failure { survived: true, ..retry });
        } else {
            let Release { before, bytes, by_empty_cache, .. } = release;
            let (first_ns, last_ns) = (before.at.time_ns, before.at.time_ns);
            let releases = Releases { count: 1, bytes, first_ns, last_ns, by_empty_cache };
            self.history.releases.entry(release.stack).or_default().add(&releases);
        }
    }
}

/// What processes other than `pid` hold, if the reading tells them from it.
pub(super) fn others(sample: &GpuSample, pid: u32) -> Option<u64> {
    let is_own = |user: &ingcap::GpuUser| user.matched && user.pid == pid;
    if sample.users.iter().any(is_own)
        || (!sample.users.is_empty() && sample.users.iter().all(|user| user.matched))
    {
        Some(
            sample
                .users
                .iter()
                .filter(|user| !is_own(user))
                .map(|user| user.bytes.min(MAX_SIZE))
                .sum(),
        )
    } else {
        // The process uses this GPU, so a sole user can only be itself.
        (sample.users.len() == 1).then_some(0)
    }
}
