//! One recording, from loading the probes to the closing summary.

use crate::check;
use crate::cli::{Cli, EngineChoice};
use crate::discover;
use crate::drain::{self, Mailbox, Message, SharedProgress};
use crate::engine::{self, Engine, Feed, Scope};
use crate::gpus::Sampler;
use crate::job::keeper::{self, Role};
use crate::job::{self, Environment, Job, Owner, Signals};
use crate::kernel;
use crate::preload;
use crate::status;
use crate::store::{self, SizeReached, Store};
use anyhow::{Result, bail};
use nix::sys::signalfd::siginfo;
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
    engine: Box<dyn Engine>,
    sampler: Sampler,
    mailbox: Mailbox,
    progress: SharedProgress,
    drained: oneshot::Receiver<io::Result<()>>,
    job: Option<Job>,
}

pub fn record(cli: &Cli) -> Result<ExitCode> {
    if scope(cli) == Scope::Job && cli.output.as_deref().is_some_and(store::is_standard_output) {
        bail!(
            "standard output is the job's, so the capture cannot go there. Name a file, or a pipe \
             of its own: -o >(COMMAND), or one made by mkfifo"
        );
    }
    check::require(cli.engine, scope(cli) == Scope::Job)?;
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
    let mut session = Session::start(cli, owner.as_ref(), environment, signals, &store)
        .inspect_err(|_| store.discard())?;
    if let Some(job) = &session.job {
        keeper.tell_job(job.pid());
    }

    let early_end = runtime.block_on(session.run());
    let Session { signals, engine, sampler, mailbox, progress, drained, job, .. } = session;
    mailbox.send(Message::Stop);
    drop(sampler);
    engine.stop();
    let close = async {
        let written = match early_end {
            Some(outcome) => outcome,
            None => drained.await.unwrap_or(Err(writer_died())),
        };
        if let Err(error) = &written {
            status::say(format_args!("recording to {} stopped: {error}", store.path().display()));
        }
        if !cli.quiet && store.is_stream() {
            status::say(format_args!("streamed {}", progress.get()));
        } else if !cli.quiet {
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

fn scope(cli: &Cli) -> Scope {
    match cli.pid {
        Some(pid) => Scope::Family(pid),
        None if cli.command.is_empty() => Scope::Node,
        None => Scope::Job,
    }
}

fn start_engine(
    cli: &Cli,
    scope: Scope,
    owner: Option<&Owner>,
    environment: &Environment,
    mailbox: Mailbox,
) -> Result<(Box<dyn Engine>, Box<dyn Feed>)> {
    let may_pause = scope == Scope::Job && !cli.no_pause;
    let options = discover::Options { level: cli.level, stacks: !cli.no_stack, may_pause };
    let ebpf = || engine::ebpf::start(scope, options, cli.buffer, mailbox.clone());
    let preload = || preload::start(options, cli.buffer, owner, environment, mailbox.clone());
    match cli.engine {
        EngineChoice::Preload => preload(),
        EngineChoice::Auto if scope == Scope::Job => {
            check::require_ebpf().and_then(|()| ebpf()).or_else(|_| {
                if !cli.quiet {
                    status::say("eBPF is not available here, so the job is recorded through a preloaded library");
                }
                preload()
            })
        }
        _ => ebpf().map_err(check::with_way_out),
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
    ) -> Result<Self> {
        status::speak_in_background();
        let (mailbox, inbox) = drain::mailbox();
        let (scope, progress) = (scope(cli), SharedProgress::default());
        let shared = progress.clone();
        let is_wanted = move || scope != Scope::Node || shared.gpu_is_in_use();
        let sampler = Sampler::start(cli.nvml.clone(), mailbox.clone(), is_wanted);
        let (mut engine, feed) = start_engine(cli, scope, owner, &environment, mailbox.clone())?;

        let zero = kernel::monotonic_ns();
        let (finished, drained) = oneshot::channel();
        let setup =
            drain::Setup { store: store.clone(), level: cli.level, stacks: !cli.no_stack, zero };
        let shared = progress.clone();
        std::thread::Builder::new()
            .name("ingero-drain".into())
            .spawn(move || finished.send(drain::run(feed, inbox, setup, &shared)))?;

        let mut job = None;
        if scope == Scope::Job {
            let mut command = Job::command(&cli.command, environment);
            engine.prepare(&mut command)?;
            sampler.wait_until_started();
            job = Some(Job::start(command, owner, &signals)?);
        }
        engine.begin(job.as_ref().map(Job::pid));
        store.replace_old();
        if job.is_none() && !cli.quiet {
            let what = cli.pid.map_or("the whole node".into(), |pid| format!("process {pid}"));
            status::say(format_args!(
                "recording {what} to {}; Ctrl-C stops",
                store.path().display()
            ));
        }
        Ok(Self { cli, signals, engine, sampler, mailbox, progress, drained, job })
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
        let (signals, wakeups) = (readable(&self.signals.fd)?, readable(&self.engine.wakeups())?);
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
                    if self.engine.handle_wakeups() {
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
                    self.engine.tick(progress.lost);
                    if shows_status {
                        status::show_live(progress, began.elapsed());
                    }
                }
                () = &mut deadline, if self.cli.duration.is_some() => return Ok(None),
                outcome = &mut self.drained => return Ok(Some(outcome.unwrap_or(Err(writer_died())))),
            }
            if self.cli.pid.is_some() && !self.engine.follows_any() {
                return Ok(None);
            }
        }
    }

    fn ends_recording(&mut self, received: &siginfo) -> io::Result<bool> {
        let Some(job) = &mut self.job else {
            return Ok(job::ends_recording(received));
        };
        // Once the job has been waited for, its pid may be another process's.
        if let Some(status) = job.status()? {
            // After a stall both wait at once, and only the wakeups tell what was missed.
            self.engine.handle_wakeups();
            self.engine.job_ended(status);
            return Ok(true);
        }
        job::forward(job.pid(), received);
        Ok(false)
    }
}
