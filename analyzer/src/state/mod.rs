//! The one engine that knows what is live. Everything else observes it.
//!
//! A [`Follower`] moves a [`LiveState`] through a recording, and tells its observer of each
//! [`Fact`]. A free comes paired with its tensor, so that no observer matches addresses itself.
//! [`follow`] is the short way to watch one stretch.

mod calls;
mod counters;
mod fact;
mod follow;
mod heap;
mod layout;
mod live;
mod process;
mod restate;
#[cfg(test)]
mod tests;
mod walk;

pub(crate) use {
    calls::{is_allocator, resident},
    counters::Counters,
    fact::{Allocation, Call, Fact, Position, Seen},
    follow::{Follower, Until},
    heap::{Kind, Segment, State, Tensor, releasable},
    live::{DeviceState, LiveState, within_limits},
    process::{applied_at_start, remember, unread_variable},
    restate::{Scope, follow},
};
