//! What a job asked of its allocator, and what went on around it, whatever the settings.

use crate::simulator::Key;
use ingcap::MemoryCap;

#[derive(Debug, Clone, Copy)]
pub(super) enum Step {
    Ask(Ask),
    Free(Key),
    Defer(Key),
    EmptyCache,
    ReleasePool(u64),
    /// What the allocator could hold from here on, and what others held of the device.
    Room {
        capacity: Option<u64>,
        taken: u64,
    },
    /// Bytes in blocks from before the recording that no event describes.
    Unseen(u64),
    Cap(MemoryCap),
    /// The job applied the settings with this index.
    Configure(usize),
    /// The job died when a call from outside the allocator was refused this many bytes.
    RefusedOutside(u64),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Ask {
    pub key: Key,
    pub size: u64,
    pub stream: u64,
    pub pool: u64,
    pub answer: Answer,
    /// What the recorded allocator gave back to the driver, and got from it, on the way.
    pub released: u64,
    pub obtained: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Answer {
    At(u64),
    /// An OOM that the job caught and got past, as cuDNN does when it tries for a workspace.
    Caught,
    Fatal,
}

/// What the requests turned out to include.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Seen {
    pub allocations: u64,
    /// In requested bytes, the failed request included.
    pub peak_live: u64,
    pub streams_differ: bool,
    pub pools_differ: bool,
    pub defers: bool,
    pub empties_cache: bool,
    /// The reading stopped at a limit.
    pub overflowed: bool,
}
