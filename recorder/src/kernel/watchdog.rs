//! Bounds every pause, whatever becomes of the recorder.
//!
//! A stopped recorder cannot resume its job, and neither can any of its threads. So this is a
//! process of its own, with its own name and session, which no signal meant for the recorder reaches.

use super::{Table, monotonic_ns, pause};
use crate::discover::procfs;
use anyhow::Result;
use aya::maps::{IterableMap, Map, MapData};
use ingero_probes as abi;
use nix::poll::{PollFd, PollFlags, poll};
use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

const NAME: &std::ffi::CStr = c"pause-watchdog";
/// Attaching takes tens of milliseconds. This allows for libraries on a cold network disk.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A stopped recorder gets nowhere. This lets a passing stop, such as a debugger's, cost no events.
const LONGEST_PAUSE_IF_STOPPED: Duration = Duration::from_secs(2);
/// Small beside those bounds, and rare enough to cost nothing.
const LOOK_INTERVAL_MS: u16 = 250;

pub struct Watchdog {
    process: Child,
    /// The watchdog sees this close when the recorder dies.
    _lifeline: PipeReader,
}

impl Watchdog {
    pub fn start(pauses: &Table<u32, u64>) -> Result<Self> {
        let (lifeline, far_end) = io::pipe()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME.to_str()?).current_dir("/");
        command.stdin(pauses.map().fd().as_fd().try_clone_to_owned()?);
        command.stdout(far_end).stderr(Stdio::null());
        // SAFETY: the hook makes one system call.
        unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
        Ok(Self { process: command.spawn()?, _lifeline: lifeline })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // After a panic it may still have a process to resume.
        if !std::thread::panicking() && matches!(self.process.try_wait(), Ok(None)) {
            let _ = self.process.kill();
            let _ = self.process.wait();
        }
    }
}

/// Does the watchdog's work, if this process was started as one.
pub fn run_if_asked() -> Option<ExitCode> {
    let is_asked = std::env::args_os().next()?.as_encoded_bytes() == NAME.to_bytes();
    is_asked.then(|| watch().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn watch() -> Result<()> {
    nix::sys::prctl::set_name(NAME)?;
    let data = MapData::from_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut pauses = Table::<u32, u64>::try_from(Map::HashMap(data))?;
    let (recorder, lifeline) = (parent_id(), io::stdout());
    loop {
        let closed =
            poll(&mut [PollFd::new(lifeline.as_fd(), PollFlags::empty())], LOOK_INTERVAL_MS);
        let recorder_died = closed == Ok(1);
        for (pid, began) in Vec::from_iter(pauses.iter().flatten()) {
            if began != u64::from(abi::PAUSE_ABANDONED)
                && (recorder_died || is_overdue(began, recorder))
                && pauses
                    .insert(pid, u64::from(abi::PAUSE_ABANDONED), super::ONLY_IF_PRESENT)
                    .is_ok()
            {
                pause::resume(pid);
            }
        }
        if recorder_died {
            return Ok(());
        }
    }
}

fn is_overdue(began: u64, recorder: u32) -> bool {
    let state = procfs::status_field(recorder, "State");
    let is_stopped = state.is_some_and(|state| state.starts_with(['T', 't']));
    let longest = if is_stopped { LONGEST_PAUSE_IF_STOPPED } else { LONGEST_PAUSE };
    Duration::from_nanos(monotonic_ns().saturating_sub(began)) > longest
}
