//! Separates what the job asked for from what its allocator then did.
//!
//! Events mix the two. Segments come and go because of a request, or because of `empty_cache()`;
//! a deferred free completes because the GPU got there, or because a retry waited for it.

use super::baseline::{Baseline, MOST_TENSORS};
use super::curve;
use super::keys::Keys;
use super::requests::{Alloc, Answer, Contents, Request, Tensor};
use super::surroundings::Surroundings;
use crate::simulator::Key;
use crate::state::{self, Allocation, Call, Fact, Scope, Seen, Until};
use ingcap::{Effect, Note, Source, StackId, StringId};
use rustc_hash::FxHashSet;
use std::ops::ControlFlow::{self, Break, Continue};

/// Requests are handed on this many at a time, which stay in the processor's nearest cache.
const BATCH: usize = 256;
/// Each pair of a pool and a stream costs every replay two free lists.
const MOST_QUEUES: usize = 1 << 14;

/// What the allocator has done since the job last asked for anything.
#[derive(Default)]
struct Doings {
    released: u64,
    obtained: u64,
    release_stack: StackId,
    refused: bool,
    in_empty_cache: bool,
    /// The size of the last allocating call, if another library made it.
    foreign_call: Option<u64>,
}

struct Translator<'a> {
    baseline: &'a Baseline<'a>,
    requests: Vec<Request>,
    contents: Contents,
    keys: Keys,
    surroundings: Surroundings,
    doings: Doings,
    /// A deferred free that the next fact may complete at once.
    just_deferred: Option<Key>,
    pending: usize,
    completed: Vec<Key>,
    unseen: u64,
    /// Each pair of a pool and a stream.
    queues: FxHashSet<(u64, u64)>,
    last_queue: Option<(u64, u64)>,
    fatal_at: Option<u64>,
    next_landmark: u64,
}

/// Reads the baseline's part of the recording. Gives nothing if `take` breaks.
pub(super) fn read(
    baseline: &Baseline,
    mut take: impl FnMut(&[Request]) -> ControlFlow<()>,
) -> Option<Contents> {
    let history = baseline.allocator;
    let last = history.fatal_or_end().at;
    let only = Some((history.pid, history.device));
    let scope = Scope { from: history.start.at, until: Until::Position(last), only };
    let mut translator = Translator::new(baseline);
    let ended = state::follow(baseline.recording, scope, |seen| {
        translator.observe(seen);
        if translator.requests.len() < BATCH {
            return Continue(());
        }
        if translator.keys.count() > MOST_TENSORS || translator.queues.len() > MOST_QUEUES {
            return Break(Ending::Overflow);
        }
        take(&translator.requests).map_break(|()| Ending::Unwanted)?;
        translator.requests.clear();
        Continue(())
    });
    match ended {
        Ok(Some(Ending::Unwanted)) => return None,
        Ok(Some(Ending::Overflow)) | Err(_) => translator.contents.overflowed = true,
        Ok(None) => translator.settle(),
    }
    let _ = take(&translator.requests);
    translator.contents.landmarks.push(last);
    Some(translator.into_contents())
}

enum Ending {
    Unwanted,
    Overflow,
}

impl<'a> Translator<'a> {
    fn new(baseline: &'a Baseline<'a>) -> Self {
        let mut requests = Vec::from_iter(baseline.hidden_cap.map(Request::HiddenCap));
        requests.push(Request::Unseen(baseline.unseen));
        Self {
            baseline,
            requests,
            contents: Contents::default(),
            keys: Keys::default(),
            surroundings: Surroundings::default(),
            doings: Doings::default(),
            just_deferred: None,
            pending: 0,
            completed: Vec::new(),
            unseen: baseline.unseen,
            queues: FxHashSet::default(),
            last_queue: None,
            fatal_at: baseline.fatal.map(|fatal| fatal.mark.at.events),
            next_landmark: curve::stretch(baseline.allocator.allocations),
        }
    }

    fn into_contents(self) -> Contents {
        let streams: FxHashSet<_> = self.queues.iter().map(|&(_, stream)| stream).collect();
        let pools: FxHashSet<_> =
            self.queues.iter().map(|&(pool, _)| pool).filter(|&pool| pool != 0).collect();
        Contents {
            streams_differ: streams.len() > 1,
            pools_differ: pools.len() > 1,
            // PyTorch numbers the pools of graphs (n, 0), and those that the job makes (0, n).
            makes_pools: pools.iter().any(|pool| pool >> 32 == 0),
            pool_has_own_allocator: self.contents.pool_has_own_allocator
                || self.baseline.allocator.slept,
            neighbours: self.surroundings.neighbours,
            ..self.contents
        }
    }

    #[inline]
    fn observe(&mut self, seen: &Seen) {
        match seen.fact {
            Fact::Alloc(ref block) if !seen.restated => self.allocate(seen, block),
            Fact::Free(ref block) => {
                self.settle();
                self.free(self.keys.of(block.slot));
            }
            _ => self.observe_rare(seen),
        }
    }

    #[inline(never)]
    fn observe_rare(&mut self, seen: &Seen) {
        let history = self.baseline.allocator;
        let is_fatal = self.fatal_at == Some(seen.at.events);
        match seen.fact {
            Fact::Alloc(block) => self.inherit(&block),
            Fact::FreeDeferred(block) => {
                self.settle();
                self.just_deferred = Some(self.keys.of(block.slot));
            }
            Fact::FreeCompleted(block) => self.complete(self.keys.of(block.slot)),
            Fact::Vanished(block) => {
                self.defer_last_free();
                self.free(self.keys.of(block.slot));
            }
            Fact::UnknownFree { .. } | Fact::Totals => self.follow_unseen(seen),
            Fact::Oom(request) => {
                let answer = if is_fatal { Answer::Fatal } else { Answer::Caught };
                let key = self.ask(seen, (request.size, request.stream, request.pool), answer);
                self.keys.give_back(key);
            }
            Fact::SegmentObtained { segment, expandable } if !seen.restated => {
                self.doings.obtained = self.doings.obtained.saturating_add(segment.size);
                let foreign = self.doings.foreign_call.is_some_and(|size| size >= segment.size);
                self.contents.pool_has_own_allocator |= foreign && segment.pool != 0 && !expandable;
            }
            Fact::SegmentReleased { size, .. } => {
                self.doings.released = self.doings.released.saturating_add(size);
                self.doings.release_stack = seen.stack();
                if seen.in_empty_cache() && !self.doings.in_empty_cache {
                    self.empty_cache();
                }
            }
            Fact::EmptyCache { .. } => {
                self.settle();
                self.empty_cache();
            }
            Fact::PoolReleased(pool) => {
                self.settle();
                self.requests.push(Request::ReleasePool(pool));
            }
            Fact::Call(call) if is_fatal => {
                self.settle();
                self.surroundings.catch_up(self.baseline, seen, &mut self.requests);
                let unnamed = self.surroundings.free(seen).filter(|_| call.size == 0);
                let least = unnamed.map_or(call.size, |free| free + 1);
                self.requests.push(Request::RefusedOutside { size: call.size, least });
            }
            Fact::Call(call) => self.note_call(seen, &call),
            Fact::Note(&Note::MemoryCap(cap))
                if (cap.pid, cap.device) == (history.pid, history.device) =>
            {
                self.requests.push(Request::Cap(cap));
            }
            _ => {}
        }
    }

    fn note_call(&mut self, seen: &Seen, call: &Call) {
        self.surroundings.after_call(self.baseline, seen, &mut self.requests);
        if call.reset {
            // Its tensors have vanished, and their segments go with them.
            self.settle();
            self.requests.push(Request::EmptyCache);
        }
        self.doings.refused |= call.refused && call.by_allocator;
        if call.succeeded && !call.nested && call.op.effect() == Effect::Allocates {
            let foreign = !call.by_allocator && call.library != StringId::NONE;
            self.doings.foreign_call = foreign.then_some(call.size);
            if foreign {
                // It may have needed what `empty_cache()` gave back, though no request follows.
                self.surroundings.catch_up(self.baseline, seen, &mut self.requests);
            }
        }
    }

    /// At the start, tensors are restated by address, which is how the baseline numbers them too.
    fn inherit(&mut self, block: &Allocation) {
        let Allocation { slot, stream, pool, .. } = *block;
        let (key, size) = (self.keys.take(), block.tensor.requested);
        self.keys.bind(slot, key);
        self.contents.largest = self.contents.largest.max(size);
        self.requests.push(match self.contents.allocations {
            0 => Request::Inherit(Tensor { key, size, stream, pool }),
            _ => Request::alloc_on(key, size, stream, pool),
        });
    }

    fn follow_unseen(&mut self, seen: &Seen) {
        let unseen = seen.device().map_or(0, |device| device.layout.unseen_allocated);
        if std::mem::replace(&mut self.unseen, unseen) != unseen {
            self.requests.push(Request::Unseen(unseen));
        }
    }

    fn empty_cache(&mut self) {
        self.defer_last_free();
        self.requests.push(Request::EmptyCache);
        (self.doings.in_empty_cache, self.contents.empties_cache) = (true, true);
    }

    fn complete(&mut self, key: Key) {
        if self.just_deferred.take_if(|deferred| *deferred == key).is_some() {
            return self.free(key);
        }
        self.defer_last_free();
        self.pending = self.pending.saturating_sub(1);
        self.completed.push(key);
    }

    #[inline]
    fn free(&mut self, key: Key) {
        self.requests.push(Request::Free(key));
        self.keys.give_back(key);
    }

    #[inline]
    fn defer_last_free(&mut self) {
        if let Some(key) = self.just_deferred.take() {
            (self.pending, self.contents.defers) = (self.pending + 1, true);
            self.requests.push(Request::Defer(key));
        }
    }

    #[inline]
    fn flush_completed(&mut self) {
        if !self.completed.is_empty() {
            std::mem::take(&mut self.completed).into_iter().for_each(|key| self.free(key));
        }
    }

    /// Closes doings that served no request. A release among them was `empty_cache()`.
    #[inline]
    fn settle(&mut self) {
        self.defer_last_free();
        if self.doings.released > 0 && !self.doings.in_empty_cache {
            self.empty_cache();
        }
        self.flush_completed();
        self.doings = Doings::default();
    }

    /// Whether the releases just made were for this request. A snapshot does not record
    /// `empty_cache()`, but the allocator releases from inside the request, under its stack.
    fn released_for(&self, request: &Seen, served: bool) -> bool {
        let doings = &self.doings;
        if doings.in_empty_cache || (served && doings.obtained == 0) {
            return false;
        }
        let without_release = request.counters().reserved.saturating_add(doings.released);
        let was_short = !served || without_release > self.baseline.proven();
        let snapshot = self.baseline.timeline.source() == Source::Snapshot;
        doings.refused
            || (doings.release_stack == request.stack()
                && (request.stack() != StackId::NONE || !snapshot || was_short))
    }

    #[inline]
    fn allocate(&mut self, seen: &Seen, block: &Allocation) {
        let wanted = (block.tensor.requested, block.stream, block.pool);
        let key = self.ask(seen, wanted, Answer::At(block.address));
        self.keys.bind(block.slot, key);
        self.contents.allocations += 1;
        if self.contents.allocations == self.next_landmark {
            self.contents.landmarks.push(seen.at);
            self.next_landmark += curve::stretch(self.baseline.allocator.allocations);
        }
    }

    #[inline]
    fn ask(&mut self, seen: &Seen, (size, stream, pool): (u64, u64, u64), answer: Answer) -> Key {
        self.defer_last_free();
        let served = matches!(answer, Answer::At(_));
        let Doings { obtained, mut released, .. } = self.doings;
        // A full retry waits for every deferred free, and uses none of them. Those completions
        // follow the request, so that a replay that does not retry does not gain by the wait.
        if (released > 0 && self.released_for(seen, served)) || (!served && released == 0) {
            if self.pending > 0 {
                self.flush_completed();
            }
            self.doings = Doings::default();
        } else {
            self.settle();
            released = 0;
        }
        self.surroundings.catch_up(self.baseline, seen, &mut self.requests);
        let tensor = Tensor { key: self.keys.take(), size, stream, pool };
        self.requests.push(Request::Alloc(Alloc { tensor, answer, released, obtained }));
        self.flush_completed();

        if self.last_queue.replace((pool, stream)) != Some((pool, stream)) {
            self.queues.insert((pool, stream));
        }
        let live = seen.device().map_or(0, |device| device.layout.heap.counters.requested);
        let failed = if answer == Answer::Fatal { size } else { 0 };
        self.contents.peak_live = self.contents.peak_live.max(live.saturating_add(failed));
        self.contents.largest = self.contents.largest.max(size);
        tensor.key
    }
}
