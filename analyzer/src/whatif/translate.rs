//! Separates what the job asked for from what its allocator then did.
//!
//! Events mix the two. Segments come and go because of a request, or because of `empty_cache()`;
//! a deferred free completes because the GPU got there, or because a retry waited for it.

use super::baseline::{Baseline, DRIVER_SLACK, Inherited, MOST_TENSORS};
use super::curve;
use super::requests::{Alloc, Answer, Contents, Request, Tensor};
use crate::allocator::rules;
use crate::input::recording::Piece;
use crate::simulator::Key;
use crate::timeline::{Position, is_allocator};
use ingcap::{Decoder, Event, Flags, Item, Note, Op, Source, StackId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::ControlFlow;

/// Requests are handed on in batches of about this many, which bounds memory.
const BATCH: usize = 1 << 15;
const MOST_QUEUES: usize = 1 << 14;

/// What the allocator has done since the job last asked for anything.
#[derive(Default)]
struct Doings {
    released: u64,
    obtained: u64,
    release_stack: StackId,
    refused: bool,
    in_empty_cache: bool,
}

struct Held {
    key: Key,
    size: u64,
    pending: bool,
}

struct Translator<'a> {
    baseline: &'a Baseline<'a>,
    requests: Vec<Request>,
    contents: Contents,
    held: FxHashMap<u64, Held>,
    spare_keys: Vec<Key>,
    key_count: Key,
    live: u64,
    pending: usize,
    reserved: u64,
    unseen: u64,
    /// The address of a free that the next event may complete at once.
    just_freed: Option<u64>,
    completed: Vec<Key>,
    doings: Doings,
    /// Each pair of a pool and a stream.
    queues: FxHashSet<(u64, u64)>,
    samples_used: usize,
    settings_used: usize,
}

/// Reads the baseline's part of the recording, unless `take` breaks.
pub(super) fn read(
    baseline: &Baseline,
    mut take: impl FnMut(&[Request]) -> ControlFlow<()>,
) -> Option<Contents> {
    let Baseline { recording, allocator, .. } = baseline;
    let (first, last) =
        (allocator.start.at, baseline.fatal.map_or(allocator.end.at, |fatal| fatal.mark.at));
    let chunks = recording.spans()[first.span].start..recording.whole().end;
    let mut translator = Translator::new(baseline);
    let (mut started, mut cut_short) = (false, false);
    let _ = recording.read(chunks, &mut Decoder::default(), |piece| {
        let (chunk, mut count) = match piece {
            Piece::Events { header, chunk } => (chunk, header.first_event),
            Piece::Checkpoint { chunk, .. } if !started => {
                chunk.items().for_each(|item| translator.standing(item));
                return ControlFlow::Continue(());
            }
            _ => return ControlFlow::Continue(()),
        };
        started = true;
        for item in chunk.items() {
            count += u64::from(matches!(item, Item::Event(_)));
            match item {
                _ if count > last.events || translator.contents.overflowed => {
                    return ControlFlow::Break(());
                }
                Item::Event(event) if count > first.events => translator.event(event, count),
                _ => translator.standing(item),
            }
            if translator.requests.len() >= BATCH {
                if take(&translator.requests).is_break() {
                    cut_short = true;
                    return ControlFlow::Break(());
                }
                translator.requests.clear();
            }
        }
        ControlFlow::Continue(())
    });
    if cut_short {
        return None;
    }
    translator.settle();
    translator.contents.landmarks.push(last);
    let _ = take(&translator.requests);
    let streams: FxHashSet<_> = translator.queues.iter().map(|(_, stream)| stream).collect();
    let pools: FxHashSet<_> =
        translator.queues.iter().map(|(pool, _)| pool).filter(|&&pool| pool != 0).collect();
    Some(Contents {
        streams_differ: streams.len() > 1,
        pools_differ: pools.len() > 1,
        ..translator.contents
    })
}

impl<'a> Translator<'a> {
    fn new(baseline: &'a Baseline<'a>) -> Self {
        let tensors = &baseline.tensors;
        let held = (0..)
            .zip(tensors)
            .map(|(key, t)| (t.address, Held { key, size: t.requested, pending: t.pending }));
        let live =
            tensors.iter().filter(|tensor| !tensor.pending).map(|tensor| tensor.requested).sum();
        let mut requests = Vec::from_iter(baseline.hidden_cap.map(Request::HiddenCap));
        for (key, &Inherited { requested: size, stream, pool, pending, .. }) in (0..).zip(tensors) {
            requests.push(Request::Inherit(Tensor { key, size, stream, pool }));
            requests.extend(pending.then_some(Request::Defer(key)));
        }
        requests.push(Request::Unseen(baseline.unseen));
        Self {
            baseline,
            requests,
            contents: Contents { peak_live: live, ..Contents::default() },
            held: held.collect(),
            spare_keys: Vec::new(),
            key_count: tensors.len() as Key,
            live,
            pending: tensors.iter().filter(|tensor| tensor.pending).count(),
            reserved: baseline.allocator.start.counters.reserved,
            unseen: baseline.unseen,
            just_freed: None,
            completed: Vec::new(),
            doings: Doings::default(),
            queues: FxHashSet::default(),
            samples_used: 0,
            settings_used: 0,
        }
    }

    fn is_ours(&self, event: &Event) -> bool {
        let allocator = self.baseline.allocator;
        let any_device = event.op == Op::EmptyCache && event.device.is_none();
        event.pid == allocator.pid && (any_device || event.device.unwrap_or(0) == allocator.device)
    }

    /// Takes the facts that hold from when they appear, even if that is before the start.
    fn standing(&mut self, item: Item) {
        let allocator = self.baseline.allocator;
        match item {
            Item::Note(_, Note::MemoryCap(cap))
                if (cap.pid, cap.device) == (allocator.pid, allocator.device) =>
            {
                self.requests.push(Request::Cap(*cap));
            }
            Item::Event(event) if event.op == Op::PoolRelease && self.is_ours(event) => {
                self.requests.push(Request::ReleasePool(event.pool));
            }
            _ => {}
        }
    }

    /// `count` is the number of events up to and including this one.
    fn event(&mut self, event: &Event, count: u64) {
        if !self.is_ours(event) {
            return;
        }
        let fatal = self.baseline.fatal.is_some_and(|fatal| fatal.mark.at.events == count);
        match event.op {
            Op::FreeRequested => {
                self.settle();
                self.just_freed = Some(event.address);
            }
            Op::FreeCompleted => self.complete(event),
            Op::Alloc => self.ask(event, count, Answer::At(event.address)),
            Op::Oom => self.ask(event, count, if fatal { Answer::Fatal } else { Answer::Caught }),
            Op::SegmentAlloc | Op::SegmentMap => {
                self.doings.obtained = self.doings.obtained.saturating_add(event.size)
            }
            Op::SegmentFree | Op::SegmentUnmap => {
                self.doings.released = self.doings.released.saturating_add(event.size);
                self.doings.release_stack = event.stack;
                if event.flags.has(Flags::IN_EMPTY_CACHE) && !self.doings.in_empty_cache {
                    self.empty_cache();
                }
            }
            Op::EmptyCache => {
                self.settle();
                self.empty_cache();
            }
            Op::PoolRelease => {
                self.settle();
                self.requests.push(Request::ReleasePool(event.pool));
            }
            Op::Totals if self.baseline.partial => {
                self.settle();
                self.learn_totals(event.address, event.size);
            }
            _ if fatal => {
                self.settle();
                self.catch_up(event, count);
                self.requests.push(Request::RefusedOutside(event.size));
            }
            _ if event.is_refusal()
                && is_allocator(&self.baseline.timeline.symbols, event.library) =>
            {
                self.doings.refused = true;
            }
            _ => {}
        }
    }

    fn learn_totals(&mut self, allocated: u64, reserved: u64) {
        (self.unseen, self.reserved) = (allocated.saturating_sub(self.live), reserved);
        self.requests.push(Request::Unseen(self.unseen));
    }

    fn empty_cache(&mut self) {
        self.defer_last_free();
        self.requests.push(Request::EmptyCache);
        (self.doings.in_empty_cache, self.contents.empties_cache) = (true, true);
    }

    fn complete(&mut self, event: &Event) {
        let at_once = self.just_freed.take_if(|address| *address == event.address).is_some();
        self.defer_last_free();
        match self.held.remove(&event.address) {
            Some(Held { key, pending: true, .. }) if !at_once => {
                self.pending -= 1;
                self.completed.push(key);
            }
            Some(held) => self.free(held),
            None if self.unseen > 0 => {
                self.unseen = self.unseen.saturating_sub(event.size);
                self.requests.push(Request::Unseen(self.unseen));
            }
            None => {}
        }
    }

    fn free(&mut self, held: Held) {
        if held.pending {
            self.pending -= 1
        } else {
            self.live = self.live.saturating_sub(held.size)
        }
        self.requests.push(Request::Free(held.key));
        self.spare_keys.push(held.key);
    }

    fn defer_last_free(&mut self) {
        if let Some(held) = self.just_freed.take().and_then(|address| self.held.get_mut(&address))
            && !held.pending
        {
            (held.pending, self.contents.defers) = (true, true);
            self.pending += 1;
            self.live = self.live.saturating_sub(held.size);
            self.requests.push(Request::Defer(held.key));
        }
    }

    fn flush_completed(&mut self) {
        self.requests.extend(self.completed.iter().map(|&key| Request::Free(key)));
        self.spare_keys.append(&mut self.completed);
    }

    /// Closes doings that served no request. A release among them was `empty_cache()`.
    fn settle(&mut self) {
        self.defer_last_free();
        if self.doings.released > 0 && !self.doings.in_empty_cache {
            self.empty_cache();
        }
        self.flush_completed();
        self.take_doings();
    }

    fn take_doings(&mut self) -> Doings {
        let doings = std::mem::take(&mut self.doings);
        self.reserved =
            self.reserved.saturating_add(doings.obtained).saturating_sub(doings.released);
        doings
    }

    /// Whether the releases just made were for this request. A snapshot does not record
    /// `empty_cache()`, but the allocator releases from inside the request, under its stack.
    fn released_for(&self, request: &Event) -> bool {
        let doings = &self.doings;
        if doings.in_empty_cache || (request.op == Op::Alloc && doings.obtained == 0) {
            return false;
        }
        let was_short = || {
            request.op == Op::Oom
                || self.reserved.saturating_add(doings.obtained) > self.baseline.proven()
        };
        let snapshot = self.baseline.timeline.source() == Source::Snapshot;
        doings.refused
            || (doings.release_stack == request.stack
                && (request.stack != StackId::NONE || !snapshot || was_short()))
    }

    fn ask(&mut self, event: &Event, count: u64, answer: Answer) {
        self.defer_last_free();
        let retried = self.doings.released > 0 && self.released_for(event);
        let obtained = self.doings.obtained;
        // A full retry waits for every deferred free, and uses none of them. Those completions
        // follow the request, so that a replay that does not retry does not gain by the wait.
        let released = if retried || (event.op == Op::Oom && self.doings.released == 0) {
            if self.pending > 0 {
                self.flush_completed();
            }
            self.take_doings().released
        } else {
            self.settle();
            0
        };
        if let Some(fatal) = self.baseline.fatal.filter(|_| answer == Answer::Fatal)
            && fatal.mark.counters.partial
        {
            self.learn_totals(fatal.mark.counters.allocated, fatal.mark.counters.reserved);
        }
        self.catch_up(event, count);

        // A block that is still held at this address lost its free.
        if let Answer::At(address) = answer
            && let Some(stale) = self.held.remove(&address)
        {
            self.free(stale);
        }
        let key = self.spare_keys.pop().unwrap_or_else(|| {
            self.key_count += 1;
            self.key_count - 1
        });
        let Event { size, stream, pool, .. } = *event;
        self.requests.push(Request::Alloc(Alloc {
            tensor: Tensor { key, size, stream, pool },
            answer,
            released,
            obtained,
        }));
        self.flush_completed();

        self.queues.insert((pool, stream));
        self.contents.overflowed |=
            self.queues.len() > MOST_QUEUES || self.key_count as usize > MOST_TENSORS;
        if answer == Answer::Caught {
            return self.spare_keys.push(key);
        }
        self.live = self.live.saturating_add(size);
        self.contents.peak_live = self.contents.peak_live.max(self.live);
        if let Answer::At(address) = answer {
            self.contents.allocations += 1;
            let Baseline { allocator, .. } = self.baseline;
            if self.contents.allocations.is_multiple_of(curve::stretch(allocator.allocations)) {
                let at = Position { events: count, time_ns: event.time_ns, span: 0 };
                let span = allocator.sample_at(at).map_or(0, |sample| sample.start.span);
                self.contents.landmarks.push(Position { span, ..at });
            }
            self.held.insert(address, Held { key, size, pending: false });
        }
    }

    /// Brings settings and capacity up to a request.
    fn catch_up(&mut self, event: &Event, count: u64) {
        let Baseline { allocator, process, settings, .. } = self.baseline;
        while process
            .settings
            .get(self.settings_used)
            .is_some_and(|(time_ns, _)| *time_ns <= event.time_ns)
        {
            self.requests.push(Request::Configure(self.settings_used));
            self.settings_used += 1;
        }
        let passed = allocator.series[self.samples_used..]
            .iter()
            .take_while(|s| s.start.events <= count)
            .count();
        self.samples_used += passed;
        let Some(sample) = allocator.series.get(self.samples_used.saturating_sub(1)) else {
            return;
        };
        let mut capacity = sample.capacity;
        if event.op == Op::Oom {
            // The error itself has the best reading, and the driver's refusal outranks that.
            let (free, segment) = (event.address, rules::segment_size(event.size, settings));
            let refused = free <= segment.saturating_add(DRIVER_SLACK);
            capacity = Some(self.reserved.saturating_add(if refused {
                free.min(segment - 1)
            } else {
                free
            }));
            // The next request goes back to the sample's.
            self.samples_used = self.samples_used.saturating_sub(1);
        } else if passed == 0 {
            return;
        }
        let taken =
            allocator.total.zip(capacity).map(|(total, capacity)| total.saturating_sub(capacity));
        let capacity = capacity.unwrap_or(self.baseline.presumed_capacity());
        self.requests.push(Request::Room { capacity, taken: taken.unwrap_or(sample.direct) });
    }
}
