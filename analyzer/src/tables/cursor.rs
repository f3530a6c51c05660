//! Walks a table's rows, decoding one chunk whenever it runs out.

use super::context::Context;
use super::{Cell, Data, Heading, Table};
use crate::input::recording::{Gap, Piece, Recording};
use crate::units::{counted, duration};
use anyhow::Result;
use ingcap::{Chunk, ChunkKind, Decoder, Note};
use std::ops::{ControlFlow, RangeInclusive};

pub(crate) trait Cursor {
    /// Moves to the next row, and says whether there is one. A cursor begins before the first.
    fn advance(&mut self) -> Result<bool>;
    fn cell(&self, column: usize) -> Cell<'_>;
}

/// Makes one recording's rows out of its chunks.
pub(super) trait Source: Default {
    type Row;
    /// Whether rows have a `timestamp` that chunks can be skipped by.
    const TIMED: bool;

    /// Takes the next chunk.
    fn read(&mut self, reading: &mut Reading, rows: &mut Vec<Self::Row>) -> Result<()>;

    /// Whether a row that began within `window` still waits for its end.
    fn waits(&self, _window: &RangeInclusive<u64>) -> bool {
        false
    }

    /// Gives the rows that are still open.
    fn finish(self, _rows: &mut Vec<Self::Row>) {}
}

/// A scan's place in one recording.
pub(super) struct Reading<'a> {
    pub recording: &'a Recording,
    pub first_span: usize,
    next_chunk: usize,
    data: &'a Data,
    decoder: Decoder,
    pub context: Context,
}

impl Reading<'_> {
    /// Decodes the next chunk, for a source that needs no live state. `take` also hears whether
    /// it is a checkpoint's.
    pub fn decode(&mut self, mut take: impl FnMut(&Chunk, bool, &Context)) -> Result<()> {
        let (mut decoder, index) = (std::mem::take(&mut self.decoder), self.next_chunk);
        let _ = self.recording.read(index..index + 1, &mut decoder, |piece| {
            match piece {
                Piece::Events { chunk, .. } | Piece::Checkpoint { chunk, .. } => {
                    self.absorb(chunk);
                    take(chunk, matches!(piece, Piece::Checkpoint { .. }), &self.context);
                }
                Piece::Gap(gap) => self.warn_of(&gap),
            }
            ControlFlow::<()>::Continue(())
        });
        self.decoder = decoder;
        Ok(())
    }

    pub fn absorb(&mut self, chunk: &Chunk) {
        self.context.absorb(chunk);
        if chunk.notes.iter().any(|(_, _, note)| matches!(note, Note::Lost(_))) {
            self.data.warn(format!("{}: the recorder lost events.", self.recording.name));
        }
    }

    pub fn warn_of(&self, gap: &Gap) {
        self.data.warn(format!(
            "{}: lost {} at {}: {}.",
            self.recording.name,
            counted(gap.events, "event"),
            duration(gap.time_ns.start),
            gap.cause
        ));
    }
}

pub(super) struct Column<R> {
    pub heading: Heading,
    pub get: for<'a> fn(&'a R, &'a Context) -> Cell<'a>,
}

pub(super) struct Definition<S: Source> {
    pub name: &'static str,
    pub about: &'static str,
    pub columns: fn() -> Vec<Column<S::Row>>,
}

impl<S: Source> Table for Definition<S> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn about(&self) -> &'static str {
        self.about
    }

    fn headings(&self) -> Vec<Heading> {
        (self.columns)().iter().map(|column| column.heading).collect()
    }

    fn scan<'a>(&'a self, data: &'a Data, window: RangeInclusive<u64>) -> Box<dyn Cursor + 'a> {
        Box::new(Scan::<S> {
            data,
            window: if S::TIMED { window } else { 0..=u64::MAX },
            columns: (self.columns)(),
            source: None,
            recordings_begun: 0,
            reading: None,
            rows: Vec::new(),
            row: 0,
        })
    }
}

struct Scan<'a, S: Source> {
    data: &'a Data,
    window: RangeInclusive<u64>,
    columns: Vec<Column<S::Row>>,
    recordings_begun: usize,
    reading: Option<Reading<'a>>,
    /// It has seen the chunks so far, and is gone once it has given its last rows.
    source: Option<S>,
    rows: Vec<S::Row>,
    row: usize,
}

impl<S: Source> Cursor for Scan<'_, S> {
    fn advance(&mut self) -> Result<bool> {
        self.row += 1;
        while self.row >= self.rows.len() {
            self.data.check_time()?;
            self.rows.clear();
            self.row = 0;
            match self.source.take() {
                Some(source) => self.read(source)?,
                None if self.recordings_begun == self.data.recordings.len() => return Ok(false),
                None => self.begin_recording(),
            }
        }
        Ok(true)
    }

    fn cell(&self, column: usize) -> Cell<'_> {
        match (self.columns.get(column), self.rows.get(self.row), &self.reading) {
            (Some(column), Some(row), Some(reading)) => (column.get)(row, &reading.context),
            _ => Cell::Null,
        }
    }
}

impl<S: Source> Scan<'_, S> {
    fn begin_recording(&mut self) {
        let recording = &self.data.recordings[self.recordings_begun];
        // Reading can begin only at a checkpoint, which restates processes and stacks.
        let first_span = recording.span_before(*self.window.start());
        self.reading = Some(Reading {
            recording,
            first_span,
            next_chunk: recording.span_start(first_span),
            data: self.data,
            decoder: Decoder::default(),
            context: Context::new(
                self.recordings_begun,
                self.data.outlines[self.recordings_begun].clone(),
            ),
        });
        self.source = Some(S::default());
        self.recordings_begun += 1;
    }

    fn read(&mut self, mut source: S) -> Result<()> {
        let Some(reading) = &mut self.reading else { return Ok(()) };
        let past_window = || {
            let header = reading.recording.header(reading.next_chunk);
            // A checkpoint restates older things, so only new events can be past the window.
            header.kind == ChunkKind::Events && header.first_ns > *self.window.end()
        };
        if reading.next_chunk == reading.recording.whole().end
            || past_window() && !source.waits(&self.window)
        {
            source.finish(&mut self.rows);
            return Ok(());
        }
        source.read(reading, &mut self.rows)?;
        reading.next_chunk += 1;
        self.source = Some(source);
        Ok(())
    }
}
