//! Keeps the job's terminal open if the recorder is killed.
//!
//! At a terminal, sudo gives its command a terminal of its own, and hangs that up when the command
//! ends. So there the command is a keeper, which only waits, and the recorder is its child.

use super::{Signals, forward, owner};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::{ForkResult, fork, getppid, getsid};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

pub enum Role {
    Recorder(Keeper),
    /// Everything has ended, like this.
    Keeper(ExitStatus),
}

/// The recorder's line to its keeper, if it has one.
pub struct Keeper(Option<PipeWriter>);

impl Keeper {
    pub fn tell_job(self, pid: u32) {
        if let Some(mut pipe) = self.0 {
            let _ = pipe.write_all(&pid.to_ne_bytes());
        }
    }
}

/// Call it before any thread starts.
pub fn split(runs_job: bool, signals: &Signals) -> io::Result<Role> {
    let parent = getppid();
    if !runs_job || getsid(None) != Ok(parent) || !owner::is_sudo(parent.as_raw() as u32) {
        return Ok(Role::Recorder(Keeper(None)));
    }
    let (reader, writer) = io::pipe()?;
    prctl::set_child_subreaper(true)?;
    // SAFETY: the process has one thread, so the child may do anything.
    match unsafe { fork() }? {
        ForkResult::Child => Ok(Role::Recorder(Keeper(Some(writer)))),
        ForkResult::Parent { child } => {
            drop(writer);
            // So that `pkill ingero-record` does not find it.
            let _ = prctl::set_name(c"job-keeper");
            keep(child.as_raw(), reader, signals).map(Role::Keeper)
        }
    }
}

/// Stands in for the recorder, and after it for a job that it left behind.
fn keep(recorder: i32, mut pipe: PipeReader, signals: &Signals) -> io::Result<ExitStatus> {
    let status = stand_in(recorder, signals)?;
    let mut job = [0; 4];
    if pipe.read_exact(&mut job).is_err() {
        return Ok(status);
    }
    let job = i32::from_ne_bytes(job);
    // A job that the recorder waited for is no child of this process.
    match reap(job) {
        Ok(Some((_, status))) => Ok(status),
        Ok(None) => stand_in(job, signals),
        Err(_) => Ok(status),
    }
}

fn stand_in(child: i32, signals: &Signals) -> io::Result<ExitStatus> {
    loop {
        // The job's orphans come here too.
        while let Some((pid, status)) = reap_next(child)? {
            if pid == child {
                return Ok(status);
            }
        }
        forward(child as u32, &signals.wait()?);
    }
}

/// `first` goes first, so that a job which outlived the recorder is not taken for an orphan.
fn reap_next(first: i32) -> nix::Result<Option<(i32, ExitStatus)>> {
    reap(first)?.map_or_else(|| reap(-1), |ended| Ok(Some(ended)))
}

pub(super) fn reap(pid: i32) -> nix::Result<Option<(i32, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: the kernel writes one integer.
    let ended = Errno::result(unsafe { libc::waitpid(pid, &mut status, libc::WNOHANG) })?;
    Ok((ended > 0).then(|| (ended, ExitStatus::from_raw(status))))
}
