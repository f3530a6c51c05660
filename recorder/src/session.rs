//! One recording, from loading the probes to the closing summary.

use crate::check::{self, Capability};
use crate::cli::Cli;
use crate::discover::{self, Watcher};
use crate::drain::{self, Mailbox, Message, SharedProgress};
use crate::gpus::Sampler;
use crate::job::keeper::{self, Role};
use crate::job::{self, Environment, Job, Owner, Signals};
use crate::kernel::pause::DeadManSwitch;
use crate::kernel::{self, Probes};
use crate::status;
use crate::store::{SizeReached, Store};
use anyhow::Result;
use ingero_probes as abi;
use nix::sys::signalfd::siginfo;
use nix::unistd::{Uid, getpgrp};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

struct Session<'a> {
    cli: &'a Cli,
    signals: Signals,
    watcher: Watcher,
    sampler: Sampler,
    mailbox: Mailbox,
    progress: SharedProgress,
    drained: oneshot::Receiver<io::Result<()>>,
    job: Option<Job>,
}

pub fn record(cli: &Cli) -> Result<ExitCode> {
    check::require()?;
    if let Some(pid) = cli.pid {
        discover::require_process(pid)?;
    }
    let owner = Owner::find(cli.user.as_deref())?;
    let environment = job::environment(owner.as_ref());
    let store = Store::create(cli.output.as_deref(), cli.max_size, cli.force, owner.clone())?;
    let signals = Signals::block()?;
    let keeper = match keeper::split(!cli.command.is_empty(), &signals)? {
        Role::Recorder(keeper) => keeper,
        Role::Keeper(status) => return Ok(job::exit_like(status)),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // The switches must outlive the probes' power to pause.
    let (mut session, _switches) =
        Session::start(cli, owner.as_ref(), environment, signals, &store)
            .inspect_err(|_| store.discard())?;
    if let Some(job) = &session.job {
        keeper.tell_job(job.pid());
    }

    let early_end = runtime.block_on(session.run());
    let Session { signals, watcher, sampler, mailbox, progress, drained, job, .. } = session;
    mailbox.send(Message::Stop);
    drop(sampler);
    watcher.stop();
    let close = async {
        let written = match early_end {
            Some(outcome) => outcome,
            None => drained.await.unwrap_or(Err(writer_died())),
        };
        if let Err(error) = &written {
            status::say(format_args!("recording to {} stopped: {error}", store.path().display()));
        }
        if !cli.quiet {
            status::show_summary(progress.get(), &store.path(), written.is_ok());
        }
        written.is_err_and(|error| !error.get_ref().is_some_and(|it| it.is::<SizeReached>()))
    };
    match job {
        // Side by side, so that signals reach the job even while the disk hangs.
        Some(job) => {
            let (_, status) =
                runtime.block_on(async { tokio::join!(close, wait_for(job, &signals)) });
            status::finish();
            Ok(job::exit_like(status?))
        }
        None => Ok(if runtime.block_on(close) { ExitCode::FAILURE } else { ExitCode::SUCCESS }),
    }
}

fn writer_died() -> io::Error {
    io::Error::other("the thread that writes it died")
}

fn readable(fd: &impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let own = fd.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is held.
    Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?)
}

async fn next_signal(ready: &AsyncFd<OwnedFd>, signals: &Signals) -> io::Result<siginfo> {
    loop {
        let mut guard = ready.readable().await?;
        match signals.fd.read_signal()? {
            Some(received) => return Ok(received),
            None => guard.clear_ready(),
        }
    }
}

/// The job may outlive the recording.
async fn wait_for(mut job: Job, signals: &Signals) -> io::Result<std::process::ExitStatus> {
    let ready = readable(&signals.fd)?;
    loop {
        if let Some(status) = job.status()? {
            return Ok(status);
        }
        job::forward(job.pid(), &next_signal(&ready, signals).await?);
    }
}

impl<'a> Session<'a> {
    fn start(
        cli: &'a Cli,
        owner: Option<&Owner>,
        environment: Environment,
        signals: Signals,
        store: &Store,
    ) -> Result<(Self, Vec<DeadManSwitch>)> {
        status::speak_in_background();
        let (mailbox, inbox) = drain::mailbox();
        let sampler = Sampler::start(cli.nvml.clone(), mailbox.clone());
        let (mut probes, feeds) = Probes::load(cli.buffer)?;
        // Better to fail now than to run a job for hours and record nothing.
        probes.try_attaching()?;

        let zero = kernel::monotonic_ns();
        let progress = SharedProgress::default();
        let (finished, drained) = oneshot::channel();
        let setup =
            drain::Setup { store: store.clone(), level: cli.level, stacks: !cli.no_stack, zero };
        let shared = progress.clone();
        std::thread::Builder::new()
            .name("ingero-drain".into())
            .spawn(move || finished.send(drain::run(feeds, inbox, setup, &shared)))?;

        let runs_job = !cli.command.is_empty();
        let may_pause = runs_job && !cli.no_pause;
        let options = discover::Options { level: cli.level, stacks: !cli.no_stack, may_pause };
        // A group that began outside this PID namespace has no number here.
        let group = getpgrp().as_raw();
        let mut switches = Vec::from_iter(
            (may_pause && group > 0).then(|| DeadManSwitch::aimed_at(-group)).transpose()?,
        );
        probes.configure(|config| {
            config.follow_recorder = runs_job.into();
            config.whole_node = (!runs_job && cli.pid.is_none()).into();
            config.may_pause = may_pause.into();
            config.pausable_group = group as u32;
            let user = Uid::effective();
            config.pausable_user = if user.is_root() && Capability::Kill.is_held() {
                abi::ANY_USER
            } else {
                user.as_raw()
            };
        })?;
        let mut watcher = Watcher::new(probes, options, mailbox.clone());

        let mut job = None;
        if runs_job {
            sampler.wait_until_started();
            let switch = DeadManSwitch::new()?;
            job = Some(Job::start(&cli.command, owner, environment, &signals, &switch)?);
            switches.push(switch);
        }
        kernel::raise_file_limit();
        match (&job, cli.pid) {
            (Some(job), _) => watcher.inspect(job.pid(), true),
            (None, Some(pid)) => watcher.adopt_family(pid),
            (None, None) => watcher.adopt_node(),
        }
        store.replace_old();
        if !runs_job && !cli.quiet {
            let what = cli.pid.map_or("the whole node".into(), |pid| format!("process {pid}"));
            status::say(format_args!(
                "recording {what} to {}; Ctrl-C stops",
                store.path().display()
            ));
        }
        Ok((Self { cli, signals, watcher, sampler, mailbox, progress, drained, job }, switches))
    }

    /// Runs until the recording should end. Gives the outcome if it has ended already.
    async fn run(&mut self) -> Option<io::Result<()>> {
        self.follow().await.unwrap_or_else(|error| {
            status::say(format_args!("recording ends early: {error}"));
            None
        })
    }

    async fn follow(&mut self) -> io::Result<Option<io::Result<()>>> {
        let began = Instant::now();
        let (signals, wakeups) =
            (readable(&self.signals.fd)?, readable(&self.watcher.probes.wakeups)?);
        let second = Duration::from_secs(1);
        let mut ticks = tokio::time::interval_at((began + second).into(), second);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut deadline =
            std::pin::pin!(tokio::time::sleep(self.cli.duration.unwrap_or_default()));
        let shows_status =
            self.cli.status || !self.cli.quiet && self.job.is_none() && status::can_redraw();
        loop {
            tokio::select! {
                guard = wakeups.readable() => {
                    guard?.clear_ready();
                    if self.watcher.handle_wakeups() {
                        self.sampler.sample_now();
                    }
                }
                received = next_signal(&signals, &self.signals) => {
                    if self.ends_recording(&received?)? {
                        return Ok(None);
                    }
                }
                _ = ticks.tick() => {
                    let progress = self.progress.get();
                    self.watcher.tick(progress.lost);
                    if shows_status {
                        status::show_live(progress, began.elapsed());
                    }
                }
                () = &mut deadline, if self.cli.duration.is_some() => return Ok(None),
                outcome = &mut self.drained => return Ok(Some(outcome.unwrap_or(Err(writer_died())))),
            }
            if self.cli.pid.is_some() && !self.watcher.follows_any() {
                return Ok(None);
            }
        }
    }

    fn ends_recording(&mut self, received: &siginfo) -> io::Result<bool> {
        let Some(job) = &mut self.job else {
            let ending = [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT];
            let number = received.ssi_signo as i32;
            return Ok(ending.contains(&number) || number == libc::SIGHUP && !job::ignores_hangup());
        };
        // Once the job has been waited for, its pid may be another process's.
        if job.status()?.is_some() {
            return Ok(true);
        }
        job::forward(job.pid(), received);
        Ok(false)
    }
}
