//! What a row needs besides its own fields: names, stacks, ranks and steps.

use super::TimedOut;
use super::outline::{Outline, Outlines};
use crate::input::recording::Recording;
use crate::timeline::sites::blamed;
use crate::timeline::{Filter, Timeline};
use anyhow::Result;
use ingcap::{Chunk, Event, Note, StackId, Symbols};
use rustc_hash::FxHashMap;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Instant;

/// The frame that reports blame for a stack.
pub(super) struct Site {
    pub file: String,
    pub line: u32,
    pub function: String,
    /// `file:line`.
    pub text: String,
}

pub(super) struct Context {
    pub capture: String,
    pub node: String,
    pub started_unix_ns: u64,
    pub symbols: Symbols,
    pub ranks: FxHashMap<u32, u32>,
    pub outlines: Arc<LazyOutlines>,
    /// Keeps the stack ids of several recordings apart.
    stack_base: u64,
    sites: FxHashMap<StackId, Option<Site>>,
}

impl Context {
    pub fn new(recording_index: usize, outlines: Arc<LazyOutlines>) -> Self {
        Self {
            capture: format!("{:016x}", outlines.recording.header(0).capture_id),
            node: String::new(),
            started_unix_ns: 0,
            symbols: Symbols::default(),
            ranks: FxHashMap::default(),
            outlines,
            stack_base: (recording_index as u64) << 32,
            sites: FxHashMap::default(),
        }
    }

    pub fn outline(&self, event: &Event) -> Option<&Outline> {
        self.outlines.get()?.find(event.pid, event.device.unwrap_or(0), event.time_ns)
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

/// A recording's outlines, which are read only if a query asks for something in them.
pub(super) struct LazyOutlines {
    recording: Arc<Recording>,
    deadline: Option<Instant>,
    read: OnceLock<Result<Outlines>>,
}

impl LazyOutlines {
    pub fn new(recording: Arc<Recording>, deadline: Option<Instant>) -> Self {
        Self { recording, deadline, read: OnceLock::new() }
    }

    pub fn get(&self) -> Option<&Outlines> {
        self.read.get_or_init(|| self.read_in_time()).as_ref().ok()
    }

    pub fn failure(&self) -> Option<String> {
        let error = self.read.get()?.as_ref().err()?;
        Some(format!("{}: steps and categories are NULL, since {error}.", self.recording.name))
    }

    /// The reading cannot be interrupted, so under a deadline it has a thread of its own.
    fn read_in_time(&self) -> Result<Outlines> {
        let recording = self.recording.clone();
        let read = move || {
            let timeline = Timeline::build(&recording, &Filter::default(), &|_| {})?;
            Ok(Outlines::read(&recording, &timeline, &timeline.allocators))
        };
        let Some(deadline) = self.deadline else { return read() };
        let left = deadline.checked_duration_since(Instant::now()).ok_or(TimedOut)?;
        let (done, outcome) = mpsc::channel();
        std::thread::Builder::new().spawn(move || done.send(read()).is_ok())?;
        outcome.recv_timeout(left).map_err(|_| TimedOut)?
    }
}
