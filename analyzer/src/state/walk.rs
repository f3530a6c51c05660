//! Applies the items of one chunk to the state, and tells the observer what each did.

use super::{Fact, LiveState, Position, Seen, State, Until};
use crate::input::facts::Totals;
use crate::input::recording::Recording;
use ingcap::{Chunk, ChunkKind, Decoder, Event, Note, Op};
use rustc_hash::FxHashSet;
use std::ops::ControlFlow;

/// PyTorch states its totals microseconds after an OOM. All the other processes of a node do not
/// fit this many events in between.
const LOOKAHEAD_EVENTS: usize = 4096;

/// The last span, event and times that a run may take.
pub(super) struct Limit {
    pub span: usize,
    pub events: u64,
    before_ns: u64,
    /// For the notes that follow the last event.
    last_note_ns: u64,
}

impl Limit {
    pub fn of(until: Until) -> Self {
        let (span, events, never) = (usize::MAX, u64::MAX, u64::MAX);
        let none = Self { span, events, before_ns: never, last_note_ns: never };
        match until {
            Until::End | Until::EndOfChunk => none,
            Until::EndOfSpan(span) => Self { span, ..none },
            Until::Position(Position { events, span, time_ns }) => {
                Self { span, events, last_note_ns: time_ns, ..none }
            }
            Until::Time { span, time_ns } => Self { span, before_ns: time_ns, ..none },
        }
    }
}

/// A recording, and the sequence number of the chunk after the one being walked.
type Rest<'a> = (&'a Recording, u64);

#[derive(Default)]
pub(super) struct Walk {
    pub state: LiveState,
    pub at: Position,
    pub events_read: u64,
    pub pids: Option<FxHashSet<u32>>,
    pub both_steps: bool,
    events_done: usize,
    notes_done: usize,
    /// The first events of the next chunk, once an OOM has needed them.
    ahead: Option<Vec<Event>>,
}

impl Walk {
    pub fn new(at: Position) -> Self {
        Self { at, ..Self::default() }
    }

    pub fn begin_chunk(&mut self) {
        (self.events_done, self.notes_done, self.ahead) = (0, 0, None);
    }

    /// Says whether it reached the chunk's end. No limit applies within a checkpoint.
    #[inline]
    pub fn chunk<B>(
        &mut self,
        chunk: &Chunk,
        restated: bool,
        limit: &Limit,
        rest: Rest,
        visit: &mut impl FnMut(&Seen) -> ControlFlow<B>,
    ) -> ControlFlow<B, bool> {
        loop {
            let note = chunk.notes.get(self.notes_done);
            let end = note.map_or(chunk.events.len(), |(before, ..)| *before);
            let run = &chunk.events[self.events_done..end];
            let allowed = match restated {
                true => run.len(),
                false => (run.partition_point(|event| event.time_ns < limit.before_ns) as u64)
                    .min(limit.events.saturating_sub(self.at.events))
                    as usize,
            };
            self.events(&chunk.events, self.events_done + allowed, restated, rest, visit)?;
            let Some((_, time_ns, note)) = note.filter(|_| allowed == run.len()) else {
                return ControlFlow::Continue(allowed == run.len());
            };
            let too_late = *time_ns >= limit.before_ns
                || (self.at.events >= limit.events && *time_ns > limit.last_note_ns);
            if too_late && !restated {
                return ControlFlow::Continue(false);
            }
            self.notes_done += 1;
            self.note(*time_ns, note, restated, visit)?;
        }
    }

    #[inline]
    fn events<B>(
        &mut self,
        events: &[Event],
        end: usize,
        restated: bool,
        rest: Rest,
        visit: &mut impl FnMut(&Seen) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let run = &events[..end];
        while let Some(event) = run.get(self.events_done) {
            self.events_done += 1;
            if !restated {
                (self.at.events, self.at.time_ns) = (self.at.events + 1, event.time_ns);
                self.events_read += 1;
            }
            // Most frees complete at once, and the completion alone says all that the pair does.
            let completes = |next: &Event| {
                (next.op, next.address, next.pid, next.flags)
                    == (Op::FreeCompleted, event.address, event.pid, event.flags)
            };
            if (event.op == Op::FreeRequested
                && !self.both_steps
                && run.get(self.events_done).is_some_and(completes))
                || self.pids.as_ref().is_some_and(|pids| !pids.contains(&event.pid))
            {
                continue;
            }
            let index = self.state.locate(event);
            if matches!(event.op, Op::Alloc | Op::FreeRequested | Op::FreeCompleted) && !restated {
                let fact = self.state.apply_to_block(index, event);
                if self.state.devices[index].layout.vanished.is_empty() {
                    visit(&self.seen(fact, Some(index), event, false))?;
                } else {
                    self.tell_vanished(index, event, false, visit)?;
                    self.tell_of(fact, index, event, false, visit)?;
                }
            } else {
                self.rare_event(
                    index,
                    event,
                    restated,
                    (&events[self.events_done..], rest),
                    visit,
                )?;
            }
        }
        ControlFlow::Continue(())
    }

    #[inline(never)]
    fn rare_event<B>(
        &mut self,
        index: usize,
        event: &Event,
        restated: bool,
        (following, rest): (&[Event], Rest),
        visit: &mut dyn FnMut(&Seen) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        if event.op == Op::Totals && std::mem::take(&mut self.state.devices[index].totals_told) {
            return ControlFlow::Continue(());
        }
        if event.op == Op::Oom
            && let Some(totals) = self.late_totals(event, following, rest)
        {
            let fact = self.state.apply(index, &totals, restated);
            self.state.devices[index].totals_told = true;
            let at = Position { events: self.at.events.saturating_sub(1), ..self.at };
            visit(&Seen { at, ..self.seen(fact, Some(index), event, restated) })?;
        }
        if event.op.is_call() {
            let (call, tensor) = self.state.call(index, event);
            self.tell_vanished(index, event, restated, visit)?;
            let call = super::Call { ended: &self.state.ended, ..call };
            self.tell_of(Fact::Call(call), index, event, restated, visit)?;
            return match tensor {
                Some(fact) => self.tell_of(fact, index, event, restated, visit),
                None => ControlFlow::Continue(()),
            };
        }
        let fact = self.state.apply(index, event, restated);
        self.tell_vanished(index, event, restated, visit)?;
        self.tell_of(fact, index, event, restated, visit)?;
        match fact {
            Fact::Alloc(block)
                if self.state.devices[index].layout.state_of(&block) == State::Pending =>
            {
                self.tell_of(Fact::FreeDeferred(block), index, event, restated, visit)
            }
            _ => ControlFlow::Continue(()),
        }
    }

    /// The totals that are the next event of an OOM's device. They may be the first that is known of
    /// what the allocator held, so whoever looks at the OOM needs them.
    fn late_totals(&mut self, oom: &Event, following: &[Event], rest: Rest) -> Option<Event> {
        let same = |next: &&Event| {
            (next.pid, next.device.unwrap_or(0)) == (oom.pid, oom.device.unwrap_or(0))
        };
        let next = following.iter().take(LOOKAHEAD_EVENTS).find(same).or_else(|| {
            let left = LOOKAHEAD_EVENTS.checked_sub(following.len())?;
            self.ahead.get_or_insert_with(|| first_events(rest)).iter().take(left).find(same)
        })?;
        Totals::of(next).map(|_| *next)
    }

    fn note<B>(
        &mut self,
        time_ns: u64,
        note: &Note,
        restated: bool,
        visit: &mut dyn FnMut(&Seen) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        if !restated {
            self.at.time_ns = time_ns;
        }
        self.state.note(time_ns, note);
        visit(&self.seen(Fact::Note(note), None, &Event { time_ns, ..Event::default() }, restated))
    }

    /// Forgets all that was live, for a checkpoint to restate it.
    pub fn restart<B>(&mut self, visit: &mut dyn FnMut(&Seen) -> ControlFlow<B>) -> ControlFlow<B> {
        let told = self.tell(Fact::Restart, visit);
        let vanished = self.state.forget_all();
        told?;
        let blank = Event { time_ns: self.at.time_ns, ..Event::default() };
        vanished.into_iter().try_for_each(|(index, allocation)| {
            self.tell_of(Fact::Vanished(allocation), index, &blank, false, visit)
        })
    }

    /// Tells a fact that is of no event and no allocator.
    pub fn tell<B>(
        &self,
        fact: Fact,
        visit: &mut dyn FnMut(&Seen) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        visit(&self.seen(
            fact,
            None,
            &Event { time_ns: self.at.time_ns, ..Event::default() },
            false,
        ))
    }

    fn tell_of<B>(
        &self,
        fact: Fact,
        index: usize,
        event: &Event,
        restated: bool,
        visit: &mut dyn FnMut(&Seen) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        visit(&self.seen(fact, Some(index), event, restated))
    }

    fn tell_vanished<B>(
        &mut self,
        index: usize,
        event: &Event,
        restated: bool,
        visit: &mut dyn FnMut(&Seen) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        let vanished = std::mem::take(&mut self.state.devices[index].layout.vanished);
        vanished.into_iter().try_for_each(|allocation| {
            self.tell_of(Fact::Vanished(allocation), index, event, restated, visit)
        })
    }

    #[inline]
    fn seen<'a>(
        &'a self,
        fact: Fact<'a>,
        allocator: Option<usize>,
        event: &'a Event,
        restated: bool,
    ) -> Seen<'a> {
        Seen { fact, at: self.at, restated, allocator, state: &self.state, event }
    }
}

/// The events with which the recording goes on, unless some were lost first.
fn first_events((recording, sequence): Rest) -> Vec<Event> {
    let unbroken = (sequence..).map_while(|wanted| {
        recording.index_from(wanted).filter(|&index| recording.header(index).sequence == wanted)
    });
    let mut of_events = unbroken.filter(|&index| recording.header(index).kind == ChunkKind::Events);
    let decode = |index| {
        let mut decoder = Decoder::default();
        let chunk = recording.decode(index, &mut decoder).ok()?;
        Some(chunk.events.iter().take(LOOKAHEAD_EVENTS).copied().collect())
    };
    of_events.next().and_then(decode).unwrap_or_default()
}
