//! What an observer is told.

use super::{Counters, DeviceState, LiveState, Segment, Tensor};
use crate::allocator::settings::Settings;
use crate::input::facts::{MemoryInfo, Request};
use crate::input::recording::Gap;
use ingcap::{Event, Flags, Note, Op, StackId, StringId};

/// A place in a recording: the state after `events` events, as read from the span `span`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub events: u64,
    pub span: usize,
    pub time_ns: u64,
}

/// A tensor, and the block that holds it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Allocation {
    /// A small index, fit for a `Vec`, that no other tensor of this allocator has from `Alloc` until
    /// `Free`, `FreeCompleted` or `Vanished`. It means nothing to another follower.
    pub slot: u32,
    pub address: u64,
    /// The block's size: the request, its rounding and any remainder.
    pub size: u64,
    pub stream: u64,
    pub pool: u64,
    pub tensor: Tensor,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Fact<'a> {
    Alloc(Allocation),
    /// The program let go of a tensor, and its block can be reused.
    Free(Allocation),
    /// The program let go of a tensor, and its block waits for `FreeCompleted`. That may be the
    /// allocator's very next fact, where a chunk ended or another process came in between.
    FreeDeferred(Allocation),
    FreeCompleted(Allocation),
    /// A tensor is gone and its free was never seen. It comes before the fact that shows this.
    Vanished(Allocation),
    /// A free of a tensor whose allocation was never seen. `size` is as requested, or 0.
    UnknownFree {
        size: u64,
        completed: bool,
    },
    /// A new segment, or newly mapped pages of an expandable one.
    SegmentObtained {
        segment: Segment,
        expandable: bool,
    },
    SegmentReleased {
        address: u64,
        size: u64,
        stream: u64,
        pool: u64,
    },
    /// PyTorch's allocator could not serve a request.
    Oom(Request),
    /// `empty_cache()` was entered, for this device or for all of the process's.
    EmptyCache {
        all_devices: bool,
    },
    /// PyTorch stated its own counters. Those that follow an OOM are told before it.
    Totals,
    /// The owner of this private pool gave it up.
    PoolReleased(u64),
    Call(Call<'a>),
    Note(&'a Note),
    /// Chunks are missing or damaged. The state is in doubt until `Restart`.
    Gap(&'a Gap),
    /// A checkpoint follows a gap. The state is still the old one. Next every tensor vanishes, and
    /// then all that is live is restated.
    Restart,
    /// An event with an address or a size that no GPU has.
    Impossible,
    /// An event that changed nothing, such as one that a later version wrote.
    Other,
}

/// A finished call to the CUDA runtime or driver.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call<'a> {
    pub op: Op,
    pub size: u64,
    pub duration_ns: u64,
    pub library: StringId,
    pub succeeded: bool,
    /// It failed for lack of GPU memory.
    pub refused: bool,
    /// It failed for lack of pinned memory on the host.
    pub refused_host_memory: bool,
    /// A driver call inside a runtime call that is recorded too.
    pub nested: bool,
    /// PyTorch's allocator made it.
    pub by_allocator: bool,
    /// It is the `cudaMallocAsync` backend's. What it did to a tensor is the next fact.
    pub pooled: bool,
    /// It gave memory to a segment that was asleep. The call that made that memory holds it no more.
    pub woke: bool,
    /// It ended the context of PyTorch's plain segments, whose tensors have just vanished.
    pub reset: bool,
    /// The bytes that it gave back, where they are known.
    pub freed: Option<u64>,
    /// The earlier calls whose memory it ended.
    pub ended: &'a [Event],
    pub memory_info: Option<MemoryInfo>,
}

/// A fact in its place. The state already reflects it, and all other facts of the same event.
#[derive(Clone, Copy)]
pub(crate) struct Seen<'a> {
    pub fact: Fact<'a>,
    pub at: Position,
    /// It was so already where the reading began, or where it began again after a gap.
    pub restated: bool,
    /// An index into the state's `devices`. A note or a gap has none.
    pub allocator: Option<usize>,
    pub state: &'a LiveState,
    pub(super) event: &'a Event,
}

impl<'a> Seen<'a> {
    #[inline]
    pub fn device(&self) -> Option<&'a DeviceState> {
        Some(&self.state.devices[self.allocator?])
    }

    #[inline]
    pub fn counters(&self) -> Counters {
        self.device().map(DeviceState::counters).unwrap_or_default()
    }

    /// The allocator's settings as they are now.
    pub fn settings(&self) -> Option<&'a Settings> {
        Some(&self.state.processes[self.device()?.process].settings)
    }

    /// When it happened. For a restated fact, that is before `at`.
    pub fn time_ns(&self) -> u64 {
        self.event.time_ns
    }

    pub fn tid(&self) -> u32 {
        self.event.tid
    }

    /// Where the program was. For a free, that is not where the tensor was allocated.
    pub fn stack(&self) -> StackId {
        self.event.stack
    }

    /// Whether Python's cycle collector was running.
    pub fn in_gc(&self) -> bool {
        self.event.flags.has(Flags::IN_GC)
    }

    pub fn in_empty_cache(&self) -> bool {
        self.event.flags.has(Flags::IN_EMPTY_CACHE)
    }

    /// What an allocation, a new segment, an OOM or a call asked for.
    pub fn request(&self) -> Request {
        Request::of(self.event)
    }

    /// The event as it is stored, for those who copy it out.
    pub fn recorded(&self) -> &'a Event {
        self.event
    }
}
