//! The uncompressed header before each chunk: a zstd skippable frame.

use crate::Error;

pub const FORMAT_VERSION: u16 = 1;
/// Stands at byte 8 of every chunk. Its line endings expose a transfer in text mode.
pub const SIGNATURE: &[u8; 10] = b"INGCAP\r\n\x1a\n";
/// The most that a chunk's body may take, stored or expanded.
pub const MAX_CHUNK_BYTES: u32 = 32 << 20;
pub const MAX_CHUNK_EVENTS: u32 = 1 << 18;

pub(crate) const SIGNATURE_OFFSET: usize = 8;
const SKIPPABLE_MAGIC: [u8; 4] = 0x184D_2A5A_u32.to_le_bytes();
const LENGTH: usize = 84;
/// A later version may lengthen the header up to this.
const MAX_LENGTH: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChunkKind {
    /// What happened next.
    Events,
    /// The first part of a restatement of all that is live. Reading can begin here.
    Checkpoint,
    /// A further part of the checkpoint before.
    CheckpointPart,
    /// Written by a later version.
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub kind: ChunkKind,
    /// The writer closed the capture with this chunk.
    pub closing: bool,
    /// The same in all chunks of one recording, across rotated files.
    pub capture_id: u64,
    /// Counts the recording's chunks from 0, so that a gap shows.
    pub sequence: u64,
    /// The number of events recorded before this chunk, not counting restated ones.
    pub first_event: u64,
    pub first_ns: u64,
    pub last_ns: u64,
    pub events: u32,
    pub stored_bytes: u32,
    pub expanded_bytes: u32,
    /// CRC-32 of the stored body.
    pub checksum: u32,
}

impl Header {
    pub fn to_bytes(&self) -> Vec<u8> {
        let kind: u16 = match self.kind {
            ChunkKind::Events => 0,
            ChunkKind::Checkpoint => 1,
            ChunkKind::CheckpointPart => 2,
            ChunkKind::Unknown => u16::MAX,
        };
        let mut out = Vec::with_capacity(LENGTH);
        out.extend(SKIPPABLE_MAGIC);
        out.extend((LENGTH as u32 - 8).to_le_bytes());
        out.extend(SIGNATURE);
        for value in [FORMAT_VERSION, kind, u16::from(self.closing)] {
            out.extend(value.to_le_bytes());
        }
        for value in [self.capture_id, self.sequence, self.first_event, self.first_ns, self.last_ns]
        {
            out.extend(value.to_le_bytes());
        }
        for value in [self.events, self.stored_bytes, self.expanded_bytes, self.checksum] {
            out.extend(value.to_le_bytes());
        }
        out.extend(crc32fast::hash(&out).to_le_bytes());
        out
    }

    /// Reads the header at the start of `bytes`, and gives its length too.
    pub(crate) fn parse(bytes: &[u8]) -> Result<(Self, usize), Error> {
        let agrees = |offset: usize, expected: &[u8]| {
            bytes.iter().skip(offset).zip(expected).all(|(found, expected)| found == expected)
        };
        if !agrees(0, &SKIPPABLE_MAGIC) || !agrees(SIGNATURE_OFFSET, SIGNATURE) {
            return Err(Error::NoHeader);
        }
        if bytes.len() < LENGTH {
            return Err(Error::Truncated);
        }
        let number = |offset: usize, width: usize| {
            bytes[offset..offset + width].iter().rev().fold(0, |sum, &b| sum << 8 | u64::from(b))
        };
        let length = (number(4, 4) as usize).saturating_add(8);
        if !(LENGTH..=MAX_LENGTH).contains(&length) {
            return Err(Error::NoHeader);
        }
        if bytes.len() < length {
            return Err(Error::Truncated);
        }
        let version = number(18, 2) as u16;
        if version > FORMAT_VERSION {
            return Err(Error::NewerFormat { found: version });
        }
        verify(&bytes[..length - 4], number(length - 4, 4) as u32)?;
        let header = Self {
            kind: match number(20, 2) {
                0 => ChunkKind::Events,
                1 => ChunkKind::Checkpoint,
                2 => ChunkKind::CheckpointPart,
                _ => ChunkKind::Unknown,
            },
            closing: number(22, 2) & 1 != 0,
            capture_id: number(24, 8),
            sequence: number(32, 8),
            first_event: number(40, 8),
            first_ns: number(48, 8),
            last_ns: number(56, 8),
            events: number(64, 4) as u32,
            stored_bytes: number(68, 4) as u32,
            expanded_bytes: number(72, 4) as u32,
            checksum: number(76, 4) as u32,
        };
        header.check_limits()?;
        Ok((header, length))
    }

    pub(crate) fn check_limits(&self) -> Result<(), Error> {
        // Counters stay far enough below 2^64 for readers to add to them freely.
        const MAX_COUNTER: u64 = 1 << 62;
        within("a chunk's event count", self.events.into(), MAX_CHUNK_EVENTS.into())?;
        within("a chunk's stored size", self.stored_bytes.into(), MAX_CHUNK_BYTES.into())?;
        within("a chunk's expanded size", self.expanded_bytes.into(), MAX_CHUNK_BYTES.into())?;
        within("a chunk's number", self.sequence, MAX_COUNTER)?;
        within("a chunk's first event number", self.first_event, MAX_COUNTER)?;
        within("a chunk's end time", self.last_ns, MAX_COUNTER)?;
        within("a chunk's start time", self.first_ns, self.last_ns)
    }
}

pub(crate) fn within(what: &'static str, found: u64, limit: u64) -> Result<(), Error> {
    if found > limit { Err(Error::OverLimit { what, found, limit }) } else { Ok(()) }
}

pub(crate) fn verify(bytes: &[u8], stored: u32) -> Result<(), Error> {
    let computed = crc32fast::hash(bytes);
    if computed == stored { Ok(()) } else { Err(Error::Checksum { stored, computed }) }
}
