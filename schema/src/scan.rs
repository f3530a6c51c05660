//! Finds the chunks in a file without opening them.

use crate::header::SIGNATURE_OFFSET;
use crate::{Error, Header, SIGNATURE};
use memchr::memmem;
use std::ops::Range;

/// The most that [`scan`] finds in one file: over three weeks at a chunk a second.
pub const MAX_CHUNKS: usize = 1 << 21;

/// A chunk with a sound header. Its body is checked when it is decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChunkRef {
    pub header: Header,
    /// Where the header begins.
    pub offset: usize,
    pub body: Range<usize>,
}

/// Bytes that belong to no readable chunk.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Damage {
    pub bytes: Range<usize>,
    pub cause: Error,
}

#[derive(Debug, Default)]
pub struct Scan {
    pub chunks: Vec<ChunkRef>,
    pub damage: Vec<Damage>,
}

/// Hops from header to header, and searches for the next signature after damage.
pub fn scan(bytes: &[u8]) -> Scan {
    let mut found = Scan::default();
    let mut offset = 0;
    while offset < bytes.len() {
        if found.chunks.len() == MAX_CHUNKS {
            let limit = MAX_CHUNKS as u64;
            let cause = Error::OverLimit { what: "the count of chunks", found: limit + 1, limit };
            found.damage.push(Damage { bytes: offset..bytes.len(), cause });
            break;
        }
        match chunk_at(bytes, offset) {
            Ok(chunk) => {
                offset = chunk.body.end;
                found.chunks.push(chunk);
            }
            Err(cause) => {
                let next = next_candidate(bytes, offset + 1).unwrap_or(bytes.len());
                match found.damage.last_mut() {
                    Some(last) if last.bytes.end == offset => last.bytes.end = next,
                    _ => found.damage.push(Damage { bytes: offset..next, cause }),
                }
                offset = next;
            }
        }
    }
    found
}

fn chunk_at(bytes: &[u8], offset: usize) -> Result<ChunkRef, Error> {
    let (header, length) = Header::parse(&bytes[offset..])?;
    let body = offset + length..offset + length + header.stored_bytes as usize;
    if body.end > bytes.len() {
        return Err(Error::Truncated);
    }
    // A cut file with another joined on has the next header inside this body.
    let followed = body.end == bytes.len() || Header::parse(&bytes[body.end..]).is_ok();
    if !followed {
        let reach = bytes.len().min(body.end + SIGNATURE_OFFSET + SIGNATURE.len() - 1);
        let next = |from| next_candidate(&bytes[..reach], from);
        let mut inside = std::iter::successors(next(body.start), |&start| next(start + 1));
        if inside.any(|start| Header::parse(&bytes[start..]).is_ok()) {
            return Err(Error::Truncated);
        }
    }
    Ok(ChunkRef { header, offset, body })
}

fn next_candidate(bytes: &[u8], from: usize) -> Option<usize> {
    Some(from + memmem::find(bytes.get(from + SIGNATURE_OFFSET..)?, SIGNATURE)?)
}
