//! Runs the job as if the recorder were not there: its user, environment, signals and exit status.

pub mod keeper;
mod owner;
mod sigpipe;

pub use owner::{Environment, Owner, environment};

use crate::discover::procfs;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{getpid, getsid};
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};

/// Job control acts on the recorder itself, so that a shell sees its command stop. Every other
/// signal is read and passed on. A fault of the recorder's own still kills it, blocked or not,
/// and a file-size limit only fails the write.
const OF_JOB_CONTROL: [Signal; 4] =
    [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT];

/// These end a recording that has no job to pass them to.
const ENDING: [Signal; 6] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGQUIT,
    Signal::SIGABRT,
    Signal::SIGXCPU,
    Signal::SIGPWR,
];

/// Signals, read from a descriptor. No handler is installed, so what the job inherits is untouched:
/// under nohup it still ignores SIGHUP.
pub struct Signals {
    pub fd: SignalFd,
    inherited_mask: SigSet,
}

impl Signals {
    /// Call it before any thread starts.
    pub fn block() -> io::Result<Self> {
        let mut handled = SigSet::all();
        OF_JOB_CONTROL.into_iter().for_each(|signal| handled.remove(signal));
        let inherited_mask = handled.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: the default action is no handler. Were it ignored, the job's status would be lost.
        unsafe { signal::signal(Signal::SIGCHLD, signal::SigHandler::SigDfl) }?;
        let fd = SignalFd::with_flags(&handled, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { fd, inherited_mask })
    }

    fn wait(&self) -> io::Result<siginfo> {
        loop {
            if let Some(received) = self.fd.read_signal()? {
                return Ok(received);
            }
            // An interruption only means another look.
            let _ = poll(&mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        }
    }
}

#[derive(Debug)]
pub struct StartError {
    program: OsString,
    cause: io::Error,
}

impl StartError {
    /// As a shell would give.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

impl std::fmt::Display for StartError {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "cannot run {}: {}", self.program.display(), self.cause)
    }
}

impl std::error::Error for StartError {}

pub struct Job(Child);

impl Job {
    pub fn command(words: &[OsString], environment: Environment) -> Command {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_clear().envs(environment);
        command
    }

    pub fn start(
        mut command: Command,
        owner: Option<&Owner>,
        signals: &Signals,
    ) -> Result<Self, StartError> {
        let (owner, mask) = (owner.cloned(), signals.inherited_mask);
        let prepare = move || {
            drop_privileges(owner.as_ref())?;
            sigpipe::restore()?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: `prepare` only makes system calls. It takes no lock and allocates nothing.
        let spawned = unsafe { command.pre_exec(prepare) }.spawn();
        spawned
            .map(Self)
            .map_err(|cause| StartError { program: command.get_program().into(), cause })
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.reap_others();
        self.0.try_wait()
    }

    /// The job's orphans become the recorder's children, and must not stay as zombies.
    fn reap_others(&self) {
        loop {
            // SAFETY: the structure holds only integers, and the kernel writes no more than it.
            let ended = unsafe {
                let mut found: libc::siginfo_t = std::mem::zeroed();
                let only_look = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
                libc::waitid(libc::P_ALL, 0, &mut found, only_look);
                found.si_pid()
            };
            if ended == 0 || ended as u32 == self.pid() {
                return;
            }
            let _ = keeper::reap(ended);
        }
    }
}

/// Passes on a signal that was meant for the job. What the terminal sends, such as Ctrl-C, has
/// reached the job already, apart from the hangup that only a session's leader gets.
pub fn forward(child: u32, received: &siginfo) {
    let number = received.ssi_signo as i32;
    // An adopted orphan that signals its parent does not mean the job.
    let (own, sender) = (std::process::id(), received.ssi_pid);
    let is_own = || [child, own].contains(&sender) || procfs::parent(sender) == Some(own);
    let from_process = received.ssi_code <= 0 && !is_own();
    let is_hangup = number == libc::SIGHUP && getsid(None) == Ok(getpid());
    if !(from_process || is_hangup) || number == libc::SIGCHLD {
        return;
    }
    let value = libc::sigval { sival_ptr: received.ssi_ptr as *mut _ };
    // SAFETY: neither call touches memory. The value is only handed on.
    unsafe {
        match received.ssi_code {
            libc::SI_QUEUE => libc::sigqueue(child as i32, number, value),
            _ => libc::kill(child as i32, number),
        }
    };
}

fn drop_privileges(owner: Option<&Owner>) -> io::Result<()> {
    let check = |result: i32| if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) };
    // SAFETY: only `setgroups` takes a pointer, and it reads as many ids as there are.
    unsafe {
        // Ambient capabilities are the ones that an exec would hand on to an ordinary user.
        check(libc::prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0))?;
        let Some(owner) = owner else { return Ok(()) };
        check(libc::setgroups(owner.groups.len(), owner.groups.as_ptr()))?;
        check(libc::setgid(owner.gid))?;
        check(libc::setuid(owner.uid))
    }
}

/// Ends as the job did. If a signal killed it, this dies of the same one, without a core dump.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let _ = nix::sys::prctl::set_dumpable(false);
    // SAFETY: the default action is no handler, and the set is written before it is read. These
    // calls stand in for nix's, which lack the real-time signals.
    unsafe {
        let mut only_it = *SigSet::empty().as_ref();
        libc::sigaddset(&mut only_it, number);
        libc::signal(number, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &only_it, std::ptr::null_mut());
        libc::raise(number);
    }
    ExitCode::from(128 + number as u8)
}

/// Whether a signal ends a recording that has no job.
pub fn ends_recording(received: &siginfo) -> bool {
    Signal::try_from(received.ssi_signo as i32).is_ok_and(|signal| {
        ENDING.contains(&signal) || signal == Signal::SIGHUP && !ignores_hangup()
    })
}

/// Whether the recorder was started under nohup. A blocked signal arrives even if it is ignored.
fn ignores_hangup() -> bool {
    let ignored = procfs::status_field(std::process::id(), "SigIgn");
    ignored.and_then(|hex| u64::from_str_radix(&hex, 16).ok()).is_some_and(|bits| bits & 1 == 1)
}
