//! Follows a capture or a folder of them as they grow, and holds each recording's recent part.

use super::files;
use super::folder::{Stamp, stamps};
use super::recording::{Bytes, Recording, new_events};
use super::stream::load;
use anyhow::{Context, Result, ensure};
use ingcap::{ChunkKind, ChunkRef};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A recording is held from the last checkpoint that has this many events after it: some dozens
/// of steps, in a few megabytes.
const RECENT_EVENTS: u64 = 1 << 20;
/// A file's first header tells it from any other, also after the recorder has renamed it.
const IDENTITY_BYTES: u64 = 48;

pub(crate) struct Tail {
    path: PathBuf,
    /// Each file as it was last seen, and its identity if it is a capture.
    seen: FxHashMap<PathBuf, (Stamp, Vec<u8>)>,
    /// By identity, where the next chunk will begin.
    offsets: FxHashMap<Vec<u8>, usize>,
    /// By capture id.
    recent: BTreeMap<u64, Recent>,
}

#[derive(Default)]
struct Recent {
    name: String,
    /// By sequence number. Those marked still lie in a mapped file.
    chunks: BTreeMap<u64, (ChunkRef, Bytes, bool)>,
}

impl Tail {
    pub fn new(path: &Path) -> Result<Self> {
        let name = path.display();
        ensure!(path.exists(), "{name}: no such file or folder; start the recorder first");
        ensure!(path.is_dir() || path.is_file(), "{name}: only a file or a folder can be watched");
        if path.is_file() {
            let head = files::head(&mut File::open(path).with_context(|| name.to_string())?)?;
            ensure!(
                head.is_empty() || super::sniff::kind(&head) == super::sniff::Kind::Capture,
                "{name}: only a capture can be watched; `explain` reads snapshots, archives and logs"
            );
        }
        let (seen, offsets, recent) = Default::default();
        Ok(Self { path: path.to_owned(), seen, offsets, recent })
    }

    /// The recent part of each recording that has grown since the last call.
    pub fn poll(&mut self) -> Vec<Recording> {
        let mut before = std::mem::take(&mut self.seen);
        for (path, now) in stamps(&self.path) {
            // The recorder may delete or rename a file at any moment. It is then found next time.
            let identity = match before.remove(&path).filter(|(then, _)| *then == now) {
                Some((_, identity)) => Ok(identity),
                None => self.read(&path),
            };
            self.seen.extend(identity.ok().map(|identity| (path, (now, identity))));
        }
        let present: rustc_hash::FxHashSet<_> = self.seen.values().map(|(_, id)| id).collect();
        self.offsets.retain(|identity, _| present.contains(identity));
        self.recent.values_mut().filter_map(Recent::settle).collect()
    }

    /// Lets go of a recording that is of no more interest.
    pub fn forget(&mut self, capture_id: u64) {
        self.recent.remove(&capture_id);
    }

    fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let (file, mut identity) = (File::open(path)?, Vec::new());
        (&file).take(IDENTITY_BYTES).read_to_end(&mut identity)?;
        if memchr::memmem::find(&identity, ingcap::SIGNATURE).is_none() {
            return Ok(Vec::new());
        }
        let bytes = load(file, false)?;
        let offset = self.offsets.entry(identity.clone()).or_default();
        let start = *offset;
        for mut chunk in ingcap::scan((*bytes).as_ref().get(start..).unwrap_or_default()).chunks {
            chunk.offset += start;
            chunk.body = chunk.body.start + start..chunk.body.end + start;
            *offset = chunk.body.end;
            let name = || Recent { name: path.display().to_string(), ..Recent::default() };
            let recent = self.recent.entry(chunk.header.capture_id).or_insert_with(name);
            recent.chunks.entry(chunk.header.sequence).or_insert((chunk, bytes.clone(), true));
        }
        Ok(identity)
    }
}

impl Recent {
    /// Drops what is old and copies what is new, so that no file stays mapped between polls.
    fn settle(&mut self) -> Option<Recording> {
        self.chunks.values().any(|&(.., mapped)| mapped).then_some(())?;
        let mut events = 0;
        let start = self.chunks.values().rev().find_map(|(ChunkRef { header, .. }, ..)| {
            events += new_events(header);
            (events >= RECENT_EVENTS && header.kind == ChunkKind::Checkpoint)
                .then_some(header.sequence)
        });
        self.chunks = self.chunks.split_off(&start.unwrap_or(0));
        for (chunk, bytes, mapped) in self.chunks.values_mut().filter(|(.., mapped)| *mapped) {
            *bytes = Arc::new((**bytes).as_ref()[chunk.offset..chunk.body.end].to_vec());
            chunk.body = chunk.body.start - chunk.offset..chunk.body.end - chunk.offset;
            (chunk.offset, *mapped) = (0, false);
        }
        let part = |(chunk, bytes, _): &(ChunkRef, Bytes, bool)| {
            (self.name.clone(), bytes.clone(), vec![chunk.clone()])
        };
        Recording::assemble(self.chunks.values().map(part).collect()).pop()
    }
}
