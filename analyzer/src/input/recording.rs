//! One recording: its chunks in order, from however many files.

use ingcap::{Chunk, ChunkKind, ChunkRef, Decoder, Header};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

/// A file's contents, mapped or in memory.
pub(crate) type Bytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Recording {
    /// What to call it in a report: the name of its first file.
    pub name: String,
    chunks: Vec<(ChunkRef, Bytes)>,
    span_starts: Vec<usize>,
}

/// What a reader meets next.
pub(crate) enum Piece<'a> {
    /// A part of a checkpoint. With `first` it replaces all that the reader knew.
    Checkpoint { header: &'a Header, chunk: &'a Chunk, first: bool },
    /// The index of `chunk.events[i]` in the recording is `header.first_event + i`.
    Events { header: &'a Header, chunk: &'a Chunk },
    /// Chunks are missing or damaged here. State is in doubt until the next checkpoint.
    Gap(Gap),
}

#[derive(Debug, Clone)]
pub(crate) struct Gap {
    pub time_ns: Range<u64>,
    pub events: u64,
    pub cause: String,
    /// The chunk is there, and cannot be read.
    pub damaged: bool,
}

impl Recording {
    /// Sorts the chunks of named files into recordings, in order of first appearance.
    pub fn assemble(files: Vec<(String, Bytes, Vec<ChunkRef>)>) -> Vec<Recording> {
        let mut recordings: Vec<Recording> = Vec::new();
        let mut by_id = rustc_hash::FxHashMap::default();
        for (name, bytes, chunks) in files {
            for chunk in chunks {
                let index = *by_id.entry(chunk.header.capture_id).or_insert_with(|| {
                    recordings.push(Recording {
                        name: name.clone(),
                        chunks: Vec::new(),
                        span_starts: Vec::new(),
                    });
                    recordings.len() - 1
                });
                recordings[index].chunks.push((chunk, bytes.clone()));
            }
        }
        for recording in &mut recordings {
            recording.chunks.sort_by_key(|(chunk, _)| chunk.header.sequence);
            recording.chunks.dedup_by_key(|(chunk, _)| chunk.header.sequence);
            let opens_span =
                |&i: &usize| i == 0 || recording.header(i).kind == ChunkKind::Checkpoint;
            recording.span_starts = recording.whole().filter(opens_span).collect();
        }
        recordings
    }

    /// Opens a capture that was just written to memory.
    #[cfg(test)]
    pub fn from_memory(name: &str, bytes: Vec<u8>) -> Option<Recording> {
        let chunks = ingcap::scan(&bytes).chunks;
        Self::assemble(vec![(name.to_owned(), Arc::new(bytes), chunks)]).pop()
    }

    /// Never empty.
    pub fn headers(&self) -> impl DoubleEndedIterator<Item = &Header> + ExactSizeIterator {
        self.chunks.iter().map(|(chunk, _)| &chunk.header)
    }

    pub fn header(&self, index: usize) -> &Header {
        &self.chunks[index].0.header
    }

    /// A chunk as it lies in its file, header and all.
    pub fn stored(&self, index: usize) -> &[u8] {
        let (chunk, bytes) = &self.chunks[index];
        &(**bytes).as_ref()[chunk.offset..chunk.body.end]
    }

    /// The times of the first and the last thing recorded.
    pub fn time_ns(&self) -> (u64, u64) {
        let first = self.header(0).first_ns;
        (first, self.headers().map(|header| header.last_ns).max().unwrap_or(first))
    }

    /// Whether its writer has finished it.
    pub fn is_closed(&self) -> bool {
        self.headers().next_back().is_some_and(|last| last.closing)
    }

    /// Every chunk, as a range for [`Recording::read`].
    pub fn whole(&self) -> Range<usize> {
        0..self.chunks.len()
    }

    /// Ranges of chunks that can be read side by side, as each begins with a checkpoint.
    /// Only the first may lack one.
    pub fn spans(&self) -> Vec<Range<usize>> {
        let ends = self.span_starts.iter().skip(1).copied().chain([self.chunks.len()]);
        self.span_starts.iter().zip(ends).map(|(&start, end)| start..end).collect()
    }

    /// The index of a span's first chunk.
    pub fn span_start(&self, span: usize) -> usize {
        self.span_starts[span]
    }

    /// The last span that began before a time, or else the first.
    pub fn span_before(&self, time_ns: u64) -> usize {
        let began_before = |&start: &usize| self.header(start).first_ns < time_ns;
        self.span_starts.iter().rposition(began_before).unwrap_or(0)
    }

    /// The index of the first chunk with this sequence number or a later one.
    pub fn index_from(&self, sequence: u64) -> Option<usize> {
        let index = self.chunks.partition_point(|(chunk, _)| chunk.header.sequence < sequence);
        (index < self.chunks.len()).then_some(index)
    }

    /// A damaged chunk is a gap.
    pub fn decode<'d>(&self, index: usize, decoder: &'d mut Decoder) -> Result<&'d Chunk, Gap> {
        let (ChunkRef { header, body, .. }, bytes) = &self.chunks[index];
        decoder.decode(header, &(**bytes).as_ref()[body.clone()]).map_err(|error| Gap {
            time_ns: header.first_ns..header.last_ns,
            events: new_events(header),
            cause: format!("chunk {} is damaged: {error}", header.sequence),
            damaged: true,
        })
    }

    /// Decodes a range of chunks in order, until `visit` breaks. To know what is live as well,
    /// use a [`Follower`](crate::state::Follower).
    pub fn read<B>(
        &self,
        chunks: Range<usize>,
        decoder: &mut Decoder,
        mut visit: impl FnMut(Piece) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        for index in chunks {
            let header = self.header(index);
            match (self.decode(index, decoder), header.kind) {
                (Ok(chunk), ChunkKind::Events) => visit(Piece::Events { header, chunk })?,
                (Ok(chunk), kind @ (ChunkKind::Checkpoint | ChunkKind::CheckpointPart)) => {
                    visit(Piece::Checkpoint {
                        header,
                        chunk,
                        first: kind == ChunkKind::Checkpoint,
                    })?;
                }
                (Ok(_), _) => {}
                (Err(gap), _) => visit(Piece::Gap(gap))?,
            }
            let next = self.chunks.get(index + 1);
            if let Some(gap) = next.and_then(|(next, _)| Gap::between(header, &next.header)) {
                visit(Piece::Gap(gap))?;
            }
        }
        ControlFlow::Continue(())
    }
}

impl Gap {
    /// The chunks that are missing between two that were found.
    pub fn between(before: &Header, next: &Header) -> Option<Self> {
        let missing = next.sequence - before.sequence - 1;
        (missing > 0).then(|| Self {
            time_ns: before.last_ns..next.first_ns.max(before.last_ns),
            events: next.first_event.saturating_sub(before.first_event + new_events(before)),
            cause: format!("{} missing or unreadable", crate::units::counted(missing, "chunk")),
            damaged: false,
        })
    }
}

/// The events that a chunk adds to the recording. A checkpoint only restates.
pub(crate) fn new_events(header: &Header) -> u64 {
    if header.kind == ChunkKind::Events { header.events.into() } else { 0 }
}
