//! Walks a table's rows, decoding one chunk whenever it runs out.

use super::context::Context;
use super::{Cell, Data, Heading, Table, TimedOut};
use crate::input::recording::{Piece, Recording};
use crate::units::{counted, duration};
use ingcap::{ChunkKind, Decoder, Note};
use std::ops::{ControlFlow, RangeInclusive};

pub(crate) trait Cursor {
    /// Moves to the next row, and says whether there is one. A cursor begins before the first.
    fn advance(&mut self) -> Result<bool, TimedOut>;
    fn cell(&self, column: usize) -> Cell<'_>;
}

/// Makes one recording's rows out of its chunks.
pub(super) trait Source: Default {
    type Row;
    /// Whether rows have a `timestamp` that chunks can be skipped by.
    const TIMED: bool;

    fn take(&mut self, piece: &Piece, context: &Context, rows: &mut Vec<Self::Row>);

    /// Whether a row that began within `window` still waits for its end.
    fn waits(&self, _window: &RangeInclusive<u64>) -> bool {
        false
    }

    /// Gives the rows that are still open.
    fn finish(self, _rows: &mut Vec<Self::Row>) {}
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
            decoder: Decoder::default(),
            recordings_begun: 0,
            reading: None,
            context: Context::default(),
            rows: Vec::new(),
            row: 0,
        })
    }
}

struct Scan<'a, S: Source> {
    data: &'a Data,
    window: RangeInclusive<u64>,
    columns: Vec<Column<S::Row>>,
    decoder: Decoder,
    recordings_begun: usize,
    /// A recording, its next chunk, and the source that has seen those before.
    reading: Option<(&'a Recording, usize, S)>,
    context: Context,
    rows: Vec<S::Row>,
    row: usize,
}

impl<S: Source> Cursor for Scan<'_, S> {
    fn advance(&mut self) -> Result<bool, TimedOut> {
        self.row += 1;
        while self.row >= self.rows.len() {
            self.data.check_time()?;
            self.rows.clear();
            self.row = 0;
            match self.reading.take() {
                Some((recording, chunk, source)) => self.read(recording, chunk, source),
                None if self.recordings_begun == self.data.recordings.len() => return Ok(false),
                None => self.begin_recording(),
            }
        }
        Ok(true)
    }

    fn cell(&self, column: usize) -> Cell<'_> {
        let found = self.columns.get(column).zip(self.rows.get(self.row));
        found.map_or(Cell::Null, |(column, row)| (column.get)(row, &self.context))
    }
}

impl<'a, S: Source> Scan<'a, S> {
    fn begin_recording(&mut self) {
        let recording = &self.data.recordings[self.recordings_begun];
        // Reading can begin only at a checkpoint, which restates processes and stacks.
        let start = recording.whole().rfind(|&index| {
            let header = recording.header(index);
            header.kind == ChunkKind::Checkpoint && header.last_ns < *self.window.start()
        });
        self.context = Context::new(self.recordings_begun, recording.header(0).capture_id);
        self.reading = Some((recording, start.unwrap_or(0), S::default()));
        self.recordings_begun += 1;
    }

    fn read(&mut self, recording: &'a Recording, index: usize, mut source: S) {
        let past_window = || {
            let header = recording.header(index);
            // A checkpoint restates older things, so only new events can be past the window.
            header.kind == ChunkKind::Events && header.first_ns > *self.window.end()
        };
        if index == recording.whole().end || past_window() && !source.waits(&self.window) {
            return source.finish(&mut self.rows);
        }
        let _ = recording.read(index..index + 1, &mut self.decoder, |piece| {
            match &piece {
                Piece::Events { chunk, .. } | Piece::Checkpoint { chunk, .. } => {
                    self.context.absorb(chunk);
                    if chunk.notes.iter().any(|(_, _, note)| matches!(note, Note::Lost(_))) {
                        self.data.warn(format!("{}: the recorder lost events.", recording.name));
                    }
                }
                Piece::Gap(gap) => self.data.warn(format!(
                    "{}: lost {} at {}: {}.",
                    recording.name,
                    counted(gap.events, "event"),
                    duration(gap.time_ns.start),
                    gap.cause
                )),
            }
            source.take(&piece, &self.context, &mut self.rows);
            ControlFlow::<()>::Continue(())
        });
        self.reading = Some((recording, index + 1, source));
    }
}
