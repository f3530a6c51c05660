//! Writes a capture: cuts chunks, defines symbols as they are used, and repeats checkpoints.

use crate::encode::Draft;
use crate::symbols::{Interner, Node};
use crate::{
    Capture, ChunkKind, Event, Frame, Header, Item, Live, MAX_STACK_DEPTH, Note, Op, StackId,
    StringId, Symbols,
};
use std::io::{self, Write};

/// Checkpoints are at least this many events apart,
const MIN_SPAN_EVENTS: u64 = 1 << 17;
/// and this many times the size of one, so that they stay a small part of the file.
const SPAN_PER_LIVE_ITEM: u64 = 16;
/// A chunk counts as this many events, so that a quiet job gets checkpoints too.
const CHUNK_WEIGHT: u64 = 256;

/// Each chunk reaches `W` in one `write_all`. Dropping the writer loses what was not flushed.
/// After an error, the chunk that failed is lost, and shows as a gap if writing goes on.
pub struct Writer<W: Write> {
    sink: Sink<W>,
    interner: Interner,
    live: Live,
    /// What was defined since the last checkpoint began.
    defined: Symbols,
    draft: Draft,
    draft_began_ns: u64,
    now_ns: u64,
    checkpoint_due: bool,
    span_weight: u64,
}

struct Sink<W> {
    out: W,
    zstd: zstd::bulk::Compressor<'static>,
    capture_id: u64,
    sequence: u64,
    events: u64,
    bytes: u64,
}

impl<W: Write> Writer<W> {
    /// `capture_id` tells this recording from others that it may be joined with: make it random.
    pub fn new(out: W, capture_id: u64, capture: Capture) -> io::Result<Self> {
        let zstd = crate::encode::compressor()?;
        let mut live = Live::default();
        live.note(0, &Note::Capture(capture));
        Ok(Self {
            sink: Sink { out, zstd, capture_id, sequence: 0, events: 0, bytes: 0 },
            interner: Interner::default(),
            live,
            defined: Symbols::default(),
            draft: Draft::default(),
            draft_began_ns: 0,
            now_ns: 0,
            checkpoint_due: true,
            span_weight: 0,
        })
    }

    pub fn string(&mut self, text: &str) -> StringId {
        self.interner.string(text)
    }

    /// The stack made of `caller` and one more frame inside it.
    pub fn frame(
        &mut self,
        caller: StackId,
        file: StringId,
        function: StringId,
        line: u32,
    ) -> StackId {
        self.interner.node(Node { caller, file, function, line })
    }

    /// Interns frames given innermost first.
    pub fn stack(&mut self, frames: &[Frame]) -> StackId {
        frames.iter().take(MAX_STACK_DEPTH).rev().fold(StackId::NONE, |caller, frame| {
            let (file, function) = (self.string(frame.file), self.string(frame.function));
            self.frame(caller, file, function, frame.line)
        })
    }

    /// The strings and stacks interned so far.
    pub fn symbols(&self) -> &Symbols {
        &self.interner.symbols
    }

    /// What is live after all that was added so far.
    pub fn live(&self) -> &Live {
        &self.live
    }

    /// Bounds memory in a long recording: forgets every string and stack that nothing live uses.
    /// The caller must forget the ids that it holds.
    pub fn forget_symbols(&mut self) {
        let (mut kept, mut unused) = (Symbols::default(), Symbols::default());
        for item in self.live.items() {
            if let Item::Event(event) = item {
                define(event, &self.interner.symbols, &mut kept, &mut unused);
            }
        }
        self.interner.keep_only(kept);
    }

    /// Adds an event. A time earlier than the last one written is moved up to it.
    pub fn event(&mut self, event: &Event) -> io::Result<()> {
        if event.op == Op::Unknown {
            return Ok(());
        }
        let event = Event { time_ns: self.advance(event.time_ns)?, ..*event };
        define(&event, &self.interner.symbols, &mut self.defined, &mut self.draft.symbols);
        self.live.event(&event);
        self.draft.event(&event);
        self.cut_if_full()
    }

    /// Adds a note. Its time is treated as an event's is.
    pub fn note(&mut self, time_ns: u64, note: Note) -> io::Result<()> {
        let time_ns = self.advance(time_ns)?;
        self.live.note(time_ns, &note);
        self.draft.note(time_ns, note);
        self.cut_if_full()
    }

    /// States something that was so before the first event, for the opening checkpoint.
    /// Give them in the order of [`Live::items`]: notes, then segments, then their blocks.
    pub fn restate(&mut self, item: Item) {
        let time_ns = match item {
            Item::Event(event) => {
                self.live.restate(event);
                event.time_ns
            }
            Item::Note(time_ns, note) => {
                self.live.note(time_ns, note);
                time_ns
            }
        };
        self.now_ns = self.now_ns.max(time_ns.min(MAX_TIME_NS));
    }

    /// Writes out everything added so far.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.draft.is_empty() {
            if self.sink.bytes == 0 {
                self.checkpoint()?;
            }
        } else {
            self.cut(false)?;
        }
        self.sink.out.flush()
    }

    /// Bytes written to the current output.
    pub fn bytes_written(&self) -> u64 {
        self.sink.bytes
    }

    /// Goes on in `next`, which begins with a checkpoint, and gives back the output before.
    pub fn rotate(&mut self, next: W) -> io::Result<W> {
        self.flush()?;
        self.checkpoint_due = true;
        self.sink.bytes = 0;
        Ok(std::mem::replace(&mut self.sink.out, next))
    }

    /// Writes the rest, marked as the capture's last chunk.
    pub fn finish(mut self) -> io::Result<W> {
        self.advance(self.now_ns)?;
        self.cut(true)?;
        self.sink.out.flush()?;
        Ok(self.sink.out)
    }

    fn advance(&mut self, time_ns: u64) -> io::Result<u64> {
        self.now_ns = self.now_ns.max(time_ns.min(MAX_TIME_NS));
        if self.draft.is_empty() {
            if self.checkpoint_due {
                self.checkpoint()?;
            }
            self.draft_began_ns = self.now_ns;
        }
        Ok(self.now_ns)
    }

    fn cut_if_full(&mut self) -> io::Result<()> {
        if self.draft.is_full() { self.cut(false) } else { Ok(()) }
    }

    fn cut(&mut self, closing: bool) -> io::Result<()> {
        let draft = std::mem::take(&mut self.draft);
        self.span_weight += u64::from(draft.events) + CHUNK_WEIGHT;
        let span = MIN_SPAN_EVENTS.max(self.live.count() as u64 * SPAN_PER_LIVE_ITEM);
        let times = (self.draft_began_ns, self.now_ns);
        let written = self.sink.write(draft, ChunkKind::Events, times, closing);
        self.checkpoint_due = self.span_weight >= span || written.is_err();
        written
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        self.defined = Symbols::default();
        let times = (self.now_ns, self.now_ns);
        let (mut draft, mut kind) = (Draft::default(), ChunkKind::Checkpoint);
        for item in self.live.items() {
            if draft.is_full() {
                self.sink.write(std::mem::take(&mut draft), kind, times, false)?;
                kind = ChunkKind::CheckpointPart;
            }
            match item {
                Item::Event(event) => {
                    define(event, &self.interner.symbols, &mut self.defined, &mut draft.symbols);
                    draft.event(event);
                }
                Item::Note(time_ns, note) => draft.note(time_ns, note.clone()),
            }
        }
        self.sink.write(draft, kind, times, false)?;
        (self.checkpoint_due, self.span_weight) = (false, 0);
        Ok(())
    }
}

/// The latest time that a header may carry.
const MAX_TIME_NS: u64 = 1 << 62;

fn define(event: &Event, source: &Symbols, defined: &mut Symbols, fresh: &mut Symbols) {
    if event.stack != StackId::NONE {
        defined.learn_stack(event.stack, source, fresh);
    }
    defined.learn_string(event.library, source, fresh);
}

impl<W: Write> Sink<W> {
    fn write(
        &mut self,
        draft: Draft,
        kind: ChunkKind,
        times: (u64, u64),
        closing: bool,
    ) -> io::Result<()> {
        let events = draft.events;
        let header = Header {
            kind,
            closing,
            capture_id: self.capture_id,
            sequence: self.sequence,
            first_event: self.events,
            first_ns: times.0,
            last_ns: times.1,
            events,
            stored_bytes: 0,
            expanded_bytes: 0,
            checksum: 0,
        };
        let bytes = draft.seal(header, &mut self.zstd)?;
        self.sequence += 1;
        if kind == ChunkKind::Events {
            self.events += u64::from(events);
        }
        self.out.write_all(&bytes)?;
        self.bytes += bytes.len() as u64;
        Ok(())
    }
}
