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
}

impl Recording {
    /// Sorts the chunks of named files into recordings, in order of first appearance.
    pub fn assemble(files: Vec<(String, Bytes, Vec<ChunkRef>)>) -> Vec<Recording> {
        let mut recordings: Vec<Recording> = Vec::new();
        let mut by_id = rustc_hash::FxHashMap::default();
        for (name, bytes, chunks) in files {
            for chunk in chunks {
                let index = *by_id.entry(chunk.header.capture_id).or_insert_with(|| {
                    recordings.push(Recording { name: name.clone(), chunks: Vec::new() });
                    recordings.len() - 1
                });
                recordings[index].chunks.push((chunk, bytes.clone()));
            }
        }
        for recording in &mut recordings {
            recording.chunks.sort_by_key(|(chunk, _)| chunk.header.sequence);
            recording.chunks.dedup_by_key(|(chunk, _)| chunk.header.sequence);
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

    /// Every chunk, as a range for [`Recording::read`].
    pub fn whole(&self) -> Range<usize> {
        0..self.chunks.len()
    }

    /// Ranges of chunks that can be read side by side, as each begins with a checkpoint.
    /// Only the first may lack one.
    pub fn spans(&self) -> Vec<Range<usize>> {
        let starts =
            self.whole().filter(|&i| i == 0 || self.header(i).kind == ChunkKind::Checkpoint);
        let bounds: Vec<usize> = starts.chain([self.chunks.len()]).collect();
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// Decodes a range of chunks in order, until `visit` breaks.
    pub fn read<B>(
        &self,
        chunks: Range<usize>,
        decoder: &mut Decoder,
        mut visit: impl FnMut(Piece) -> ControlFlow<B>,
    ) -> ControlFlow<B> {
        for index in chunks {
            let (ChunkRef { header, body, .. }, bytes) = &self.chunks[index];
            match (decoder.decode(header, &(**bytes).as_ref()[body.clone()]), header.kind) {
                (Ok(chunk), ChunkKind::Events) => visit(Piece::Events { header, chunk })?,
                (Ok(chunk), kind @ (ChunkKind::Checkpoint | ChunkKind::CheckpointPart)) => {
                    visit(Piece::Checkpoint {
                        header,
                        chunk,
                        first: kind == ChunkKind::Checkpoint,
                    })?;
                }
                (Ok(_), _) => {}
                (Err(error), _) => visit(Piece::Gap(Gap {
                    time_ns: header.first_ns..header.last_ns,
                    events: new_events(header),
                    cause: format!("chunk {} is damaged: {error}", header.sequence),
                }))?,
            }
            if let Some((next, _)) = self.chunks.get(index + 1)
                && next.header.sequence != header.sequence + 1
            {
                let missing = next.header.sequence - header.sequence - 1;
                visit(Piece::Gap(Gap {
                    time_ns: header.last_ns..next.header.first_ns.max(header.last_ns),
                    events: next
                        .header
                        .first_event
                        .saturating_sub(header.first_event + new_events(header)),
                    cause: format!(
                        "{} missing or unreadable",
                        crate::units::counted(missing, "chunk")
                    ),
                }))?;
            }
        }
        ControlFlow::Continue(())
    }
}

/// The events that a chunk adds to the recording. A checkpoint only restates.
pub(crate) fn new_events(header: &Header) -> u64 {
    if header.kind == ChunkKind::Events { header.events.into() } else { 0 }
}
