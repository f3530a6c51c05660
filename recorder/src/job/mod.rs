//! Runs the job as if the recorder were not there: its user, environment, signals and exit status.

pub mod keeper;
mod owner;
mod sigpipe;

pub use owner::{Environment, Owner, environment};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{self, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getpid, getsid};
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitCode, ExitStatus};

const HANDLED: [Signal; 9] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGCHLD,
    // Blocked so that a file-size limit fails the write and does not kill the recorder.
    Signal::SIGXFSZ,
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
        let handled = SigSet::from_iter(HANDLED);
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
        self.0.try_wait()
    }
}

/// Passes on a signal that was meant for the job. What the terminal sends, such as Ctrl-C, has
/// reached the job already, apart from the hangup that only a session's leader gets.
pub fn forward(child: u32, received: &siginfo) {
    let Ok(signal) = Signal::try_from(received.ssi_signo as i32) else { return };
    let from_process =
        received.ssi_code <= 0 && ![child, std::process::id()].contains(&received.ssi_pid);
    let is_hangup = signal == Signal::SIGHUP && getsid(None) == Ok(getpid());
    if (from_process || is_hangup) && signal != Signal::SIGCHLD {
        let _ = signal::kill(Pid::from_raw(child as i32), signal);
    }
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
    if let Ok(signal) = Signal::try_from(number) {
        let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
        let _ = nix::sys::prctl::set_dumpable(false);
        // SAFETY: the default action is no handler.
        let _ = unsafe { signal::signal(signal, signal::SigHandler::SigDfl) };
        let _ = SigSet::from(signal).thread_unblock();
        let _ = signal::raise(signal);
    }
    ExitCode::from(128 + number as u8)
}

/// Whether the recorder was started under nohup. A blocked signal arrives even if it is ignored.
pub fn ignores_hangup() -> bool {
    let ignored = crate::discover::procfs::status_field(std::process::id(), "SigIgn");
    ignored.and_then(|hex| u64::from_str_radix(&hex, 16).ok()).is_some_and(|bits| bits & 1 == 1)
}
