//! Resuming a process that the probes paused when it loaded a GPU library.

use crate::discover::procfs;
use nix::fcntl::OFlag;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, pipe2};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

const F_SETSIG: i32 = 10;

/// Some kernels send the stop from an interrupt, a moment after the probe asked for it. A SIGCONT
/// before that would be lost, so it waits up to this long to see the process stopped.
const LONGEST_WAIT_FOR_STOP_MS: u32 = 20;

/// Has the kernel itself send SIGCONT to a process group if the recorder dies, even of SIGKILL.
///
/// The watchdog would be too late: the recorder's death orphans the group, and an orphaned group
/// with a stopped member gets SIGHUP. This is a pipe whose two ends the recorder holds, each set to
/// signal when the other closes. Dropping it in the ordinary way sends nothing.
pub struct DeadManSwitch([OwnedFd; 2]);

impl DeadManSwitch {
    /// `leader` need not have made its group yet.
    pub fn for_group_of(leader: i32) -> io::Result<Self> {
        let switch = Self(pipe2(OFlag::O_CLOEXEC)?.into());
        switch.control(F_SETSIG, libc::SIGCONT)?;
        switch.control(libc::F_SETOWN, -leader)?;
        switch.control(libc::F_SETFL, libc::O_ASYNC)?;
        Ok(switch)
    }

    fn control(&self, command: i32, value: i32) -> io::Result<()> {
        for end in &self.0 {
            // SAFETY: these commands take an integer and touch no memory.
            if unsafe { libc::fcntl(end.as_raw_fd(), command, value) } == -1 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    }
}

impl Drop for DeadManSwitch {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.control(libc::F_SETFL, 0);
        }
    }
}

pub fn resume(pid: u32) {
    for _ in 0..LONGEST_WAIT_FOR_STOP_MS {
        if procfs::status_field(pid, "State").is_none_or(|state| state.starts_with(['T', 'Z'])) {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let _ = kill(Pid::from_raw(pid as i32), Signal::SIGCONT);
}
