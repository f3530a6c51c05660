//! Tries the probes on a throwaway child, before they touch any job.
//!
//! From Linux 6.11 a return probe on x86-64 makes a system call, and a seccomp filter that refuses
//! it crashes the process. "seccomp: passthrough uretprobe systemcall without filtering" ended
//! that in 6.12.14 and 6.13.3. Vendors port both changes to other versions, so only a trial tells.

use super::{Point, Probes, detach_in_background};
use crate::discover::procfs;
use anyhow::{Context, Result};
use ingero_probes as abi;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};

/// `__NR_uretprobe` on x86-64. The number is unused on aarch64.
const URETPROBE_CALL: u32 = 335;

#[inline(never)]
extern "C" fn probed() -> u32 {
    std::hint::black_box(URETPROBE_CALL)
}

/// Fails if probes cannot be attached. Gives whether a process under seccomp survives return probes.
pub fn run(probes: &mut Probes) -> Result<bool> {
    let address = probed as *const () as u64;
    let mappings = procfs::mappings(std::process::id())?;
    let own = mappings.iter().find(|it| (it.start..it.end).contains(&address));
    let own = own.context("the recorder cannot find its own code")?;
    let point =
        Point { offset: address - own.start + own.offset, probe: abi::PROBE_CALL, detail: 0 };

    let file = File::open("/proc/self/exe")?;
    let mut links = Vec::new();
    let attach = |child| probes.attach(child, &file, &[point]).map(|made| links = made);
    let survived = survives(probed, URETPROBE_CALL, attach);
    detach_in_background(links);
    survived
}

/// Whether a child that may not make one system call gets through `action`, after `prepare`.
fn survives(
    action: extern "C" fn() -> u32,
    forbidden_call: u32,
    prepare: impl FnOnce(u32) -> Result<()>,
) -> Result<bool> {
    let (prepared, mut preparing) = io::pipe()?;
    // SAFETY: the child only makes system calls. It takes no lock and allocates nothing.
    let child = match unsafe { fork() }? {
        ForkResult::Parent { child } => child,
        ForkResult::Child => {
            drop(preparing);
            call_under_seccomp(prepared, action, forbidden_call)
        }
    };
    let outcome = prepare(child.as_raw() as u32);
    preparing.write_all(&[0])?;
    let survived = waitpid(child, None) == Ok(WaitStatus::Exited(child, 0));
    outcome.map(|()| survived)
}

fn call_under_seccomp(
    mut prepared: PipeReader,
    action: extern "C" fn() -> u32,
    forbidden: u32,
) -> ! {
    extern "C" fn exit_with(status: i32) {
        // SAFETY: it may be called anywhere, even in a signal handler.
        unsafe { libc::_exit(status) }
    }
    let _ = prepared.read(&mut [0]);
    // A handler spares the machine a core dump and a line in its log.
    // SAFETY: the handler only exits.
    let _ = unsafe { signal(Signal::SIGSYS, SigHandler::Handler(exit_with)) };
    let _ = SigSet::from(Signal::SIGSYS).thread_unblock();
    if forbid(forbidden).is_err() {
        // Without a trial nothing speaks for the kernel.
        exit_with(1);
    }
    std::hint::black_box(action)();
    exit_with(0);
    unreachable!()
}

fn forbid(call: u32) -> nix::Result<()> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ, call, 1),
        step(BPF_RET, libc::SECCOMP_RET_TRAP, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs()?;
    // SAFETY: the kernel only reads the filter, which outlives the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) };
    nix::errno::Errno::result(result).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A patched kernel cannot be made to fail, so another call stands in for the return probe's.
    #[test]
    fn the_trial_fails_only_if_the_forbidden_call_is_made() {
        extern "C" fn makes_the_call() -> u32 {
            std::os::unix::process::parent_id()
        }
        let tried = |action| survives(action, libc::SYS_getppid as u32, |_| Ok(())).unwrap();
        assert!(tried(probed) && !tried(makes_the_call));
    }
}
