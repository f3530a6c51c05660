//! What the allocator did on its own account, for callers that write a capture of it.

use super::Simulator;
use super::cache::ListId;

/// One thing that happened inside a call to the [`Simulator`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Obtained(Memory),
    Released(Memory),
    /// The driver refused this many bytes.
    Refused(u64),
    /// Synchronising completed the deferred free of this key.
    Completed(super::Key),
}

/// A segment, or pages of an expandable one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Memory {
    pub address: u64,
    pub size: u64,
    pub stream: u64,
    pub pool: u64,
    pub expandable: bool,
}

impl Simulator {
    /// The actions since the last call. None are kept until the first call.
    pub fn take_journal(&mut self) -> Vec<Action> {
        self.journal.replace(Vec::new()).unwrap_or_default()
    }

    pub(super) fn note(&mut self, action: Action) {
        if let Some(journal) = &mut self.journal {
            journal.push(action);
        }
    }

    pub(super) fn memory(&self, list: ListId, address: u64, size: u64, expandable: bool) -> Memory {
        let list = &self.cache.lists[list as usize];
        Memory { address, size, stream: list.stream, pool: list.pool, expandable }
    }
}
