//! A capture, read whole.

use ingcap::{ChunkKind, Decoder, Event, Exit, Missing, Note, Op, Process, Symbols};
use serde_json::{Value, json};
use std::path::Path;

#[derive(Default)]
pub struct Capture {
    pub events: Vec<Event>,
    pub notes: Vec<Note>,
    /// The events of the first checkpoint.
    pub restated: Vec<Event>,
    pub symbols: Symbols,
    pub is_closed: bool,
}

/// The notes of one kind.
macro_rules! notes {
    ($capture:expr, $kind:ident) => {
        Vec::from_iter($capture.notes.iter().filter_map(|note| match note {
            ingcap::Note::$kind(inner) => Some(inner),
            _ => None,
        }))
    };
}
pub(crate) use notes;

impl Capture {
    pub fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let found = ingcap::scan(&bytes);
        assert_eq!(found.damage, []);
        assert_eq!(found.chunks[0].header.kind, ChunkKind::Checkpoint);
        Self::decode(&bytes)
    }

    /// The whole chunks of a file that may be in mid-write, or not there yet.
    pub fn so_far(path: &Path) -> Self {
        Self::decode(&std::fs::read(path).unwrap_or_default())
    }

    fn decode(bytes: &[u8]) -> Self {
        let found = ingcap::scan(bytes);
        let (mut capture, mut decoder) = (Self::default(), Decoder::default());
        for (index, at) in found.chunks.iter().enumerate() {
            let chunk = decoder.decode(&at.header, &bytes[at.body.clone()]).unwrap();
            capture.symbols.absorb(&chunk.symbols);
            capture.is_closed = at.header.closing;
            match at.header.kind {
                ChunkKind::Events => capture.events.extend(&chunk.events),
                _ if index == 0 => capture.restated.extend(&chunk.events),
                _ => continue,
            }
            capture.notes.extend(chunk.notes.iter().map(|(.., note)| note.clone()));
        }
        capture
    }

    pub fn of(&self, op: Op) -> Vec<&Event> {
        self.events.iter().filter(|event| event.op == op).collect()
    }

    pub fn sizes(&self, op: Op) -> Vec<u64> {
        self.of(op).iter().map(|event| event.size).collect()
    }

    /// The last that was said of a process.
    pub fn process(&self, pid: u32) -> &Process {
        notes!(self, Process).into_iter().rfind(|process| process.pid == pid).unwrap()
    }

    pub fn exit(&self, pid: u32) -> Exit {
        *notes!(self, Exit).into_iter().find(|exit| exit.pid == pid).unwrap()
    }

    pub fn lost(&self) -> u64 {
        notes!(self, Lost).iter().map(|lost| lost.events).sum()
    }

    pub fn gaps(&self, missing: Missing) -> String {
        let gaps = notes!(self, Coverage).into_iter().filter(|gap| gap.missing == missing);
        gaps.map(|gap| gap.detail.as_str()).collect()
    }

    /// As `[file, line, function]`, innermost first.
    pub fn frames(&self, event: &Event) -> Vec<Value> {
        self.symbols.frames(event.stack).map(|it| json!([it.file, it.line, it.function])).collect()
    }

    pub fn library(&self, event: &Event) -> &str {
        self.symbols.string(event.library).rsplit('/').next().unwrap()
    }
}
