//! The engine that watches from the kernel.

use super::{Engine, Feed, Scope};
use crate::check::Capability;
use crate::discover::{Options, Watcher};
use crate::drain::Mailbox;
use crate::kernel::pause::DeadManSwitch;
use crate::kernel::watchdog::Watchdog;
use crate::kernel::{self, Probes};
use crate::status;
use anyhow::Result;
use ingero_probes as abi;
use nix::unistd::{Uid, getpgrp, getsid};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;

struct Ebpf {
    scope: Scope,
    watcher: Watcher,
    /// None if nothing is ever paused. After the watcher, to outlive the probes' power to pause.
    safeguards: Option<Safeguards>,
}

/// What keeps a pause from harming the job.
struct Safeguards {
    watchdog: Watchdog,
    switches: Vec<DeadManSwitch>,
}

impl Safeguards {
    fn set_up(probes: &Probes) -> Result<Self> {
        // A process group is not orphaned while the recorder adopts those who lose their parent.
        nix::sys::prctl::set_child_subreaper(true)?;
        // A group that began outside this PID namespace has no number here.
        let group = Some(getpgrp().as_raw()).filter(|&group| group > 0);
        let switches = Vec::from_iter(group.map(DeadManSwitch::for_group_of).transpose()?);
        Ok(Self { watchdog: Watchdog::start(&probes.pauses)?, switches })
    }
}

pub fn start(
    scope: Scope,
    options: Options,
    buffer_bytes: u32,
    mailbox: Mailbox,
) -> Result<(Box<dyn Engine>, Box<dyn Feed>)> {
    let (mut probes, feed) = Probes::load(buffer_bytes)?;
    // Better to fail now than to run a job for hours and record nothing.
    probes.try_attaching()?;

    let safeguards = options.may_pause.then(|| Safeguards::set_up(&probes)).transpose();
    let safeguards = safeguards.unwrap_or_else(|error| {
        status::say(format_args!("the job will not be paused, and may lose first events: {error}"));
        None
    });
    probes.configure(|config| {
        config.follow_recorder = (scope == Scope::Job).into();
        config.whole_node = (scope == Scope::Node).into();
        config.may_pause = safeguards.is_some().into();
        config.watchdog = safeguards.as_ref().map_or(0, |it| it.watchdog.pid());
        config.session = getsid(None).map_or(0, |session| session.as_raw() as u32);
        let user = Uid::effective();
        let signals_anyone = user.is_root() && Capability::Kill.is_held();
        config.pausable_user = if signals_anyone { abi::ANY_USER } else { user.as_raw() };
    })?;
    let watcher = Watcher::new(probes, options, mailbox);
    Ok((Box::new(Ebpf { scope, watcher, safeguards }), Box::new(feed)))
}

impl Engine for Ebpf {
    fn prepare(&mut self, _: &mut Command) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, job: Option<u32>) {
        kernel::raise_file_limit();
        match (job, self.scope) {
            (Some(job), _) => {
                // For a command that makes a group of its own, as `timeout` does.
                if let Some(safeguards) = &mut self.safeguards {
                    safeguards.switches.extend(DeadManSwitch::for_group_of(job as i32));
                }
                self.watcher.inspect(job, true);
            }
            (None, Scope::Family(root)) => self.watcher.adopt_family(root),
            (None, _) => self.watcher.adopt_node(),
        }
    }

    fn wakeups(&self) -> BorrowedFd<'_> {
        self.watcher.probes.wakeups.as_fd()
    }

    fn handle_wakeups(&mut self) -> bool {
        self.watcher.handle_wakeups()
    }

    fn tick(&mut self, lost_events: u64) {
        self.watcher.tick(lost_events);
        if self.scope == Scope::Node && !self.watcher.follows_any() {
            self.watcher.probes.rest();
        }
    }

    fn follows_any(&self) -> bool {
        self.watcher.follows_any()
    }

    fn stop(self: Box<Self>) {
        self.watcher.stop();
    }
}
