//! What a row needs besides its own fields: names, stacks and ranks.

use crate::timeline::sites::blamed;
use ingcap::{Chunk, Note, StackId, Symbols};
use rustc_hash::FxHashMap;

/// The frame that reports blame for a stack.
pub(super) struct Site {
    pub file: String,
    pub line: u32,
    pub function: String,
    /// `file:line`.
    pub text: String,
}

#[derive(Default)]
pub(super) struct Context {
    pub capture: String,
    pub node: String,
    pub started_unix_ns: u64,
    pub symbols: Symbols,
    pub ranks: FxHashMap<u32, u32>,
    /// Keeps the stack ids of several recordings apart.
    stack_base: u64,
    sites: FxHashMap<StackId, Option<Site>>,
}

impl Context {
    pub fn new(recording_index: usize, capture_id: u64) -> Self {
        let stack_base = (recording_index as u64) << 32;
        Self { capture: format!("{capture_id:016x}"), stack_base, ..Self::default() }
    }

    pub fn absorb(&mut self, chunk: &Chunk) {
        self.symbols.absorb(&chunk.symbols);
        for (_, _, note) in &chunk.notes {
            match note {
                Note::Capture(capture) => {
                    self.node.clone_from(&capture.host);
                    self.started_unix_ns = capture.started_unix_ns;
                }
                Note::Process(process) => drop(match process.rank() {
                    Some(rank) => self.ranks.insert(process.pid, rank),
                    None => self.ranks.remove(&process.pid),
                }),
                _ => {}
            }
        }
        for event in chunk.events.iter().filter(|event| event.stack != StackId::NONE) {
            self.sites.entry(event.stack).or_insert_with(|| {
                let frames: Vec<_> = self.symbols.frames(event.stack).collect();
                let frame = frames[blamed(&frames)?];
                Some(Site {
                    file: frame.file.into(),
                    line: frame.line,
                    function: frame.function.into(),
                    text: format!("{}:{}", frame.file, frame.line),
                })
            });
        }
    }

    pub fn site(&self, stack: StackId) -> Option<&Site> {
        self.sites.get(&stack)?.as_ref()
    }

    pub fn stack_id(&self, stack: StackId) -> Option<u64> {
        (stack != StackId::NONE).then_some(self.stack_base | u64::from(stack.0))
    }
}
