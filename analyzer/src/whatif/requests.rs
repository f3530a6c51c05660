//! What a job asked of its allocator, and what went on around it, whatever the settings.

use crate::simulator::Key;
use ingcap::MemoryCap;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Request {
    Alloc(Alloc),
    Free(Key),
    /// A free that waits for another stream, until its [`Request::Free`].
    Defer(Key),
    EmptyCache,
    ReleasePool(u64),
    /// A tensor that was alive when the recording began.
    Inherit(Tensor),
    /// What the allocator could hold from here on. The rest of the card was held by the job
    /// `outside` the allocator, and by its `neighbours`.
    Room {
        capacity: u64,
        outside: u64,
        neighbours: u64,
    },
    /// Bytes in blocks from before the recording that no event describes.
    Unseen(u64),
    /// Bytes of segments whose memory a library has taken off the card for a while.
    Asleep(u64),
    Cap(MemoryCap),
    /// The highest that a memory fraction can have been, where it was not recorded.
    HiddenCap(u64),
    /// The job applied the settings with this index.
    Configure(usize),
    /// The job died when a call from outside the allocator was refused `size` bytes. A call that
    /// names no size, such as one that makes a stream, needed at least `least`.
    RefusedOutside {
        size: u64,
        least: u64,
    },
}

impl Request {
    #[cfg(test)]
    pub fn alloc(key: Key, size: u64) -> Self {
        Self::alloc_on(key, size, 0, 0)
    }

    /// A made-up request. Keys index a table, so reuse freed ones.
    pub fn alloc_on(key: Key, size: u64, stream: u64, pool: u64) -> Self {
        let tensor = Tensor { key, size, stream, pool };
        Self::Alloc(Alloc { tensor, answer: Answer::Unasked, released: 0, obtained: 0 })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tensor {
    pub key: Key,
    pub size: u64,
    pub stream: u64,
    pub pool: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Alloc {
    pub tensor: Tensor,
    pub answer: Answer,
    /// What the recorded allocator gave back to the driver, and got from it, on the way.
    pub released: u64,
    pub obtained: u64,
}

/// How the recorded allocator answered a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Answer {
    At(u64),
    /// An OOM that the job caught and got past, as cuDNN does when it tries for a workspace.
    Caught,
    Fatal,
    /// The request was made up.
    Unasked,
}

/// What the requests of a recording turned out to include.
#[derive(Debug, Clone, Default)]
pub(super) struct Contents {
    pub allocations: u64,
    /// In requested bytes, the failed request included.
    pub peak_live: u64,
    /// The largest request.
    pub largest: u64,
    /// The most that other processes held.
    pub neighbours: u64,
    pub streams_differ: bool,
    pub pools_differ: bool,
    /// It has private pools other than those that graphs make for themselves.
    pub makes_pools: bool,
    /// Another library was seen to supply the segments of one.
    pub pool_has_own_allocator: bool,
    pub defers: bool,
    pub empties_cache: bool,
    /// The reading stopped at a limit.
    pub overflowed: bool,
    /// Where in the recording each point of a curve ends.
    pub landmarks: Vec<crate::timeline::Position>,
}
