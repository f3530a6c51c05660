//! Resuming a process that the probes paused when it loaded a GPU library.

use crate::discover::procfs;
use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, pipe2};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

const F_SETSIG: i32 = 10;

/// Has the kernel itself send SIGCONT if the recorder dies, even of SIGKILL.
///
/// It is a pipe whose two ends the recorder holds, each set to signal the job when the other
/// closes. Dropping it in the ordinary way sends nothing.
pub struct DeadManSwitch([OwnedFd; 2]);

impl DeadManSwitch {
    pub fn new() -> io::Result<Self> {
        let switch = Self(pipe2(OFlag::O_CLOEXEC)?.into());
        control(switch.ends(), F_SETSIG, libc::SIGCONT)?;
        control(switch.ends(), libc::F_SETFL, libc::O_ASYNC)?;
        Ok(switch)
    }

    /// A switch for a pid, or for a process group given as its negative.
    pub fn aimed_at(owner: i32) -> io::Result<Self> {
        let switch = Self::new()?;
        Self::aim(switch.ends(), owner)?;
        Ok(switch)
    }

    pub fn ends(&self) -> [RawFd; 2] {
        [self.0[0].as_raw_fd(), self.0[1].as_raw_fd()]
    }

    /// May be called between fork and exec.
    pub fn aim(ends: [RawFd; 2], owner: i32) -> io::Result<()> {
        control(ends, libc::F_SETOWN, owner)
    }
}

impl Drop for DeadManSwitch {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = control(self.ends(), libc::F_SETFL, 0);
        }
    }
}

fn control(ends: [RawFd; 2], command: i32, value: i32) -> io::Result<()> {
    for end in ends {
        // SAFETY: these commands take an integer and touch no memory.
        if unsafe { libc::fcntl(end, command, value) } == -1 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

pub fn resume(pid: u32) {
    // Some kernels send the stop from an interrupt, a moment after the probe asked for it.
    for _ in 0..20 {
        if procfs::status_field(pid, "State").is_none_or(|state| state.starts_with(['T', 'Z'])) {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let _ = kill(Pid::from_raw(pid as i32), Signal::SIGCONT);
}
