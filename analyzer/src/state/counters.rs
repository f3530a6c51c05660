//! An allocator's totals at one moment.

use crate::units::ratio;

/// All in bytes. `allocated`, `reserved` and `inactive_split` mean what `memory_stats()` means,
/// less what is `asleep`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Counters {
    pub allocated: u64,
    /// `allocated` before rounding.
    pub requested: u64,
    /// Freed by the program, and waiting for another stream.
    pub pending: u64,
    pub reserved: u64,
    pub inactive_split: u64,
    /// Idle, but it shares a segment or a page with a block in use, or lies in a private pool.
    pub pinned: u64,
    /// The part of `pinned` that lies in private pools.
    pub private: u64,
    /// Idle, and `empty_cache()` would give it back.
    pub releasable: u64,
    /// Segments that PyTorch still counts, and whose memory another library gave back to the GPU.
    /// They are in none of the figures above.
    pub asleep: u64,
    /// Some memory lies in segments that the capture never saw, so the idle parts are lower bounds.
    pub partial: bool,
}

impl Counters {
    /// In use, or not yet reusable.
    pub fn active(&self) -> u64 {
        self.allocated + self.pending
    }

    /// The share of reserved memory that is idle and cannot be given back.
    pub fn fragmentation(&self) -> f64 {
        ratio(self.pinned, self.reserved)
    }
}
