//! The engine that watches from the kernel.

use super::{Engine, Feed, Scope};
use crate::check::Capability;
use crate::discover::{Options, Watcher};
use crate::drain::Mailbox;
use crate::kernel::pause::DeadManSwitch;
use crate::kernel::{self, Probes};
use anyhow::Result;
use ingero_probes as abi;
use nix::unistd::{Uid, getpgrp, getpid};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

struct Ebpf {
    scope: Scope,
    watcher: Watcher,
    /// After the watcher, since they must outlive the probes' power to pause.
    switches: Vec<DeadManSwitch>,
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

    // A group that began outside this PID namespace has no number here.
    let group = getpgrp().as_raw();
    let for_group = (options.may_pause && group > 0).then(|| DeadManSwitch::aimed_at(-group));
    let switches = Vec::from_iter(for_group.transpose()?);
    probes.configure(|config| {
        config.follow_recorder = (scope == Scope::Job).into();
        config.whole_node = (scope == Scope::Node).into();
        config.may_pause = options.may_pause.into();
        config.pausable_group = group as u32;
        let user = Uid::effective();
        let signals_anyone = user.is_root() && Capability::Kill.is_held();
        config.pausable_user = if signals_anyone { abi::ANY_USER } else { user.as_raw() };
    })?;
    let watcher = Watcher::new(probes, options, mailbox);
    Ok((Box::new(Ebpf { scope, watcher, switches }), Box::new(feed)))
}

impl Engine for Ebpf {
    /// Aims a switch at the job before its first instruction.
    fn prepare(&mut self, command: &mut Command) -> Result<()> {
        let switch = DeadManSwitch::new()?;
        let ends = switch.ends();
        // SAFETY: the hook only makes system calls. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(move || DeadManSwitch::aim(ends, getpid().as_raw())) };
        self.switches.push(switch);
        Ok(())
    }

    fn begin(&mut self, job: Option<u32>) {
        kernel::raise_file_limit();
        match (job, self.scope) {
            (Some(job), _) => self.watcher.inspect(job, true),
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
    }

    fn follows_any(&self) -> bool {
        self.watcher.follows_any()
    }

    fn stop(self: Box<Self>) {
        self.watcher.stop();
    }
}
