//! The `.ingcap` capture format: events, notes, a writer and a reader.
//!
//! This crate knows nothing of eBPF or of any allocator's policy. The reader works on bytes, so
//! that callers choose between a mapped file and memory: [`scan`] finds the chunks, and
//! [`Decoder`] opens each one, in any order and on any thread.

mod columns;
mod decode;
mod encode;
mod event;
mod header;
mod holdings;
#[rustfmt::skip]
#[allow(dead_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod ingcap_capnp;
mod live;
mod note;
mod note_codec;
mod ranges;
mod rewrite;
mod scan;
mod symbols;
pub mod units;
mod writer;

pub use decode::{Chunk, Decoder, Item};
pub use event::{Effect, Event, Flags, Op};
pub use header::{ChunkKind, FORMAT_VERSION, Header, MAX_CHUNK_BYTES, MAX_CHUNK_EVENTS, SIGNATURE};
pub use holdings::Holdings;
#[doc(hidden)]
pub use holdings::Interference;
pub use live::Live;
pub use note::*;
#[doc(hidden)]
pub use ranges::{Extent, Ranges};
pub use rewrite::Editor;
pub use scan::{ChunkRef, Damage, MAX_CHUNKS, Scan, scan};
pub use symbols::{Frame, MAX_STACK_DEPTH, StackId, StringId, Symbols};
pub use writer::Writer;

/// Why a chunk cannot be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("no chunk begins here")]
    NoHeader,
    #[error("the file ends in the middle of a chunk")]
    Truncated,
    #[error("checksum mismatch (stored {stored:08x}, computed {computed:08x})")]
    Checksum { stored: u32, computed: u32 },
    #[error("format version {found} is newer than this build reads ({FORMAT_VERSION})")]
    NewerFormat { found: u16 },
    #[error("{what} is {found}, over the limit of {limit}")]
    OverLimit { what: &'static str, found: u64, limit: u64 },
    #[error("malformed chunk: {0}")]
    Malformed(String),
}

impl From<capnp::Error> for Error {
    fn from(error: capnp::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}
