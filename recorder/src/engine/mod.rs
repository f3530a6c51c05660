//! The seam between a source of probe records and the rest of a recording.
//!
//! An engine has two halves. The session holds the [`Engine`], which follows processes and tells the
//! drain what it finds out about them through a [`Mailbox`](crate::drain::Mailbox). The drain's
//! thread holds the [`Feed`], which yields the records of `ebpf/c/records.h`.

pub mod ebpf;

use crate::drain::Message;
use anyhow::Result;
use ingero_probes as abi;
use std::os::fd::BorrowedFd;
use std::process::{Command, ExitStatus};

/// What a recording covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// The recorder's own command, and its descendants.
    Job,
    /// A running process, and its descendants.
    Family(u32),
    Node,
}

pub trait Engine {
    /// Readies the command of [`Scope::Job`], which already has its arguments and environment. A
    /// `pre_exec` hook added here runs before the job gives up the recorder's privileges.
    fn prepare(&mut self, command: &mut Command) -> Result<()>;

    /// Starts to follow the scope. `job` is the pid of the prepared command, which now runs.
    fn begin(&mut self, job: Option<u32>);

    /// Becomes readable when [`Engine::handle_wakeups`] has work that cannot wait for a tick.
    fn wakeups(&self) -> BorrowedFd<'_>;

    /// Takes all that is waiting. Gives whether some process ran short of GPU memory.
    fn handle_wakeups(&mut self) -> bool;

    /// Called every second, with the number of events lost so far.
    fn tick(&mut self, lost_events: u64);

    /// Whether any process of the scope is left.
    fn follows_any(&self) -> bool;

    /// Called once the job has been waited for, while the drain still runs.
    fn job_ended(&mut self, _status: ExitStatus) {}

    /// Lets go of every process. The job may run on.
    fn stop(self: Box<Self>);
}

pub trait Feed: Send {
    /// Replaces `record` with the oldest one not yet taken, or gives false if there is none.
    fn next(&mut self, record: &mut Vec<u8>) -> bool;

    /// What the drain is to be told before it takes a record, from an engine whose processes
    /// describe themselves.
    fn messages_in(&mut self, _header: &abi::Header, _record: &[u8]) -> Vec<Message> {
        Vec::new()
    }

    /// Running counts of what was dropped, if they can be read just now.
    fn counters(&mut self) -> Option<abi::Counters>;

    /// The waits for a CPU since the last call.
    fn take_waits(&mut self) -> Vec<(abi::WaitKey, abi::Wait)>;

    /// Has each stack and code object sent again before its next use, so that the drain can forget
    /// the old ones. Gives false if that could not be arranged.
    fn begin_generation(&mut self, generation: u32) -> bool;
}
