//! The one loop that reads a recording's chunks in order. It can stop anywhere and go on later,
//! also after the recording has grown.

use super::walk::{Limit, Walk};
use super::{Fact, LiveState, Position, Seen};
use crate::input::recording::{Gap, Recording};
use anyhow::Result;
use ingcap::{Chunk, ChunkKind, Decoder, Header};
use std::ops::ControlFlow;

/// A chunk of fewer events is decoded in less time than it takes to wake another thread.
const WORTH_READING_AHEAD: usize = 4096;

/// Where a run stops.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) enum Until {
    /// The recording's last chunk.
    #[default]
    End,
    /// The end of this span, and any gap after it.
    EndOfSpan(usize),
    /// The end of the next chunk.
    EndOfChunk,
    /// This position, and the notes that follow it up to its time.
    Position(Position),
    /// Just before the first thing in this span that happened at this time or later.
    Time { span: usize, time_ns: u64 },
}

#[derive(Default)]
pub(crate) struct Follower {
    walk: Walk,
    decoder: Decoder,
    /// The sequence number of the next chunk. Indexes shift when old files are deleted.
    next_sequence: u64,
    /// The chunk before it, unless a gap after that was told already.
    previous: Option<Header>,
    began: bool,
    /// The decoder holds a chunk that is only partly walked.
    unfinished: bool,
    /// The chunks of a checkpoint are being applied, and not passed over as known.
    restating: bool,
    in_doubt: bool,
    ahead: Option<Ahead>,
}

/// A second decoder, which works on another core while a chunk is walked.
#[derive(Default)]
struct Ahead {
    decoder: Decoder,
    /// The sequence number of the chunk that it holds.
    holds: Option<u64>,
}

impl Ahead {
    fn decode(&mut self, recording: &Recording, sequence: u64) {
        if let Some(index) = recording.index_from(sequence)
            && self.holds != Some(sequence)
        {
            let decoded = recording.decode(index, &mut self.decoder).is_ok();
            self.holds = decoded.then(|| recording.header(index).sequence);
        }
    }
}

impl Follower {
    /// Begins at the checkpoint that opens a span, whose facts come as restated.
    pub fn new(recording: &Recording, span: usize) -> Self {
        let mut follower = Self::default();
        follower.jump(recording, span);
        follower
    }

    /// Becomes as [`Follower::new`], and keeps its buffers.
    pub fn jump(&mut self, recording: &Recording, span: usize) {
        let first = recording.header(recording.span_start(span));
        let at = Position { events: first.first_event, span, time_ns: first.first_ns };
        self.walk = Walk::new(at);
        (self.next_sequence, self.previous) = (first.sequence, None);
        (self.began, self.unfinished, self.restating, self.in_doubt) = (false, false, true, true);
    }

    /// Passes over the events of all other processes.
    pub fn only(mut self, pids: impl IntoIterator<Item = u32>) -> Self {
        self.walk.pids = Some(pids.into_iter().collect());
        self
    }

    /// Tells both steps of every free for which both were recorded, even one that completes at once.
    pub fn with_both_steps(mut self) -> Self {
        self.walk.both_steps = true;
        self
    }

    /// Decodes each next chunk on another core, for a long reading that nothing runs beside.
    pub fn reading_ahead(mut self) -> Self {
        self.ahead = Some(Ahead::default());
        self
    }

    pub fn state(&self) -> &LiveState {
        &self.walk.state
    }

    /// Takes the state out. The follower is of no use until it jumps.
    pub fn take_state(&mut self) -> LiveState {
        std::mem::take(&mut self.walk.state)
    }

    pub fn at(&self) -> Position {
        self.walk.at
    }

    /// How many events it has walked over, not counting restated ones.
    pub fn events_read(&self) -> u64 {
        self.walk.events_read
    }

    /// Whether chunks were lost since the last checkpoint, or that checkpoint was.
    pub fn in_doubt(&self) -> bool {
        self.in_doubt
    }

    /// The chunk that it last decoded.
    pub fn chunk(&self) -> &Chunk {
        self.decoder.chunk()
    }

    /// Moves on with nobody watching.
    pub fn skip(&mut self, recording: &Recording, until: Until) -> Result<()> {
        self.run(recording, until, |_| ControlFlow::<()>::Continue(())).map(drop)
    }

    /// Moves on, and gives what `visit` broke with. After a break it goes on from the next event,
    /// so that any further facts of the last one are never told.
    pub fn run<B>(
        &mut self,
        recording: &Recording,
        until: Until,
        mut visit: impl FnMut(&Seen) -> ControlFlow<B>,
    ) -> Result<Option<B>> {
        let limit = Limit::of(until);
        loop {
            if !self.unfinished {
                match self.open_next(recording, &limit, &mut visit) {
                    ControlFlow::Continue(true) => {}
                    ControlFlow::Continue(false) => return Ok(None),
                    ControlFlow::Break(value) => return Ok(Some(value)),
                }
            }
            if self.unfinished {
                let (chunk, next) = (self.decoder.chunk(), self.next_sequence);
                let mut walk = || {
                    self.walk.chunk(chunk, self.restating, &limit, (recording, next), &mut visit)
                };
                let walked = match &mut self.ahead {
                    Some(ahead) if chunk.events.len() >= WORTH_READING_AHEAD => {
                        rayon::in_place_scope(|scope| {
                            scope.spawn(|_| ahead.decode(recording, next));
                            walk()
                        })
                    }
                    _ => walk(),
                };
                match walked {
                    ControlFlow::Continue(true) => self.unfinished = false,
                    ControlFlow::Continue(false) => return Ok(None),
                    ControlFlow::Break(value) => return Ok(Some(value)),
                }
            }
            self.walk.state.check_limits()?;
            if matches!(until, Until::EndOfChunk) {
                return Ok(None);
            }
        }
    }

    /// Says whether there was a chunk within the limit. One that has items to walk is `unfinished`.
    fn open_next<B>(
        &mut self,
        recording: &Recording,
        limit: &Limit,
        visit: &mut dyn FnMut(&Seen) -> ControlFlow<B>,
    ) -> ControlFlow<B, bool> {
        let Some(index) = recording.index_from(self.next_sequence) else {
            return ControlFlow::Continue(false);
        };
        let header = recording.header(index);
        if let Some(gap) = self.previous.take().and_then(|before| Gap::between(&before, header)) {
            self.in_doubt = true;
            self.walk.tell(Fact::Gap(&gap), visit)?;
        }
        let opens_span = header.kind == ChunkKind::Checkpoint && self.began;
        if self.walk.at.span + usize::from(opens_span) > limit.span
            || (header.kind == ChunkKind::Events && header.first_event > limit.events)
        {
            return ControlFlow::Continue(false);
        }
        (self.next_sequence, self.previous, self.began) =
            (header.sequence + 1, Some(*header), true);
        if opens_span {
            self.walk.at = Position {
                events: header.first_event,
                span: self.walk.at.span + 1,
                time_ns: header.first_ns,
            };
            self.walk.state.retire_ended();
            self.restating = false;
        }
        let decoded = match &mut self.ahead {
            Some(ahead) if ahead.holds == Some(header.sequence) => {
                std::mem::swap(&mut self.decoder, &mut ahead.decoder);
                ahead.holds = None;
                Ok(self.decoder.chunk())
            }
            _ => recording.decode(index, &mut self.decoder),
        };
        match decoded {
            Ok(chunk) => self.walk.state.symbols.absorb(&chunk.symbols),
            Err(gap) => {
                self.in_doubt = true;
                self.walk.tell(Fact::Gap(&gap), visit)?;
                return ControlFlow::Continue(true);
            }
        }
        let restarts = opens_span && self.in_doubt;
        match header.kind {
            ChunkKind::Events => {
                (self.walk.at.events, self.restating) = (header.first_event, false)
            }
            ChunkKind::Checkpoint => (self.restating, self.in_doubt) = (self.in_doubt, false),
            _ => {}
        }
        // With nothing lost, a checkpoint says only what the state knows.
        self.unfinished = header.kind == ChunkKind::Events || self.restating;
        self.walk.begin_chunk();
        if restarts {
            self.walk.restart(visit)?;
        }
        ControlFlow::Continue(true)
    }
}
