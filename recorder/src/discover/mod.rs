//! Follows processes, and attaches probes to the libraries that they really load.

pub mod cuda;
mod elf;
mod inspect;
pub mod procfs;
pub mod python;
pub mod torch;
mod x86;

pub use torch::View;

use crate::cli::Level;
use crate::drain::{Mailbox, Message};
use crate::kernel::pause;
use crate::kernel::{self, ONLY_IF_NEW, Probes, monotonic_ns};
use crate::status;
use anyhow::{Context, Result, bail};
use ingcap::{Coverage, Missing, Note};
use ingero_probes as abi;
use inspect::{Inspection, Target};
use rustc_hash::FxHashMap;
use std::time::Duration;

/// How many of PyTorch's running totals are recorded before their probe is taken off again.
/// That spans a step of most jobs, so each device in use is heard from.
const TOTALS_A_ROUND: u32 = 1000;
/// Blocks from before the recording have unknown sizes, so the totals of such a process are renewed.
const TICKS_BETWEEN_ROUNDS: u64 = 10;
/// A hook takes microseconds and cannot be preempted. After this none still acts on an old setting.
const LONGEST_PROBE: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub level: Level,
    pub stacks: bool,
    pub may_pause: bool,
}

pub struct Watcher {
    pub probes: Probes,
    options: Options,
    mailbox: Mailbox,
    targets: FxHashMap<u32, Target>,
    ticks: u64,
    lost_events: u64,
}

fn has_gpu_library(pid: u32) -> bool {
    let is_gpu = |name: &str| cuda::is_library(name) || torch::is_allocator(name);
    procfs::mappings(pid).is_ok_and(|mappings| mappings.iter().any(|it| is_gpu(it.name())))
}

impl Watcher {
    pub fn new(probes: Probes, options: Options, mailbox: Mailbox) -> Self {
        Self { probes, options, mailbox, targets: FxHashMap::default(), ticks: 0, lost_events: 0 }
    }

    /// Starts on every process that is using a GPU already.
    pub fn adopt_node(&mut self) {
        for pid in procfs::pids() {
            if pid != std::process::id() && has_gpu_library(pid) {
                self.adopt(pid);
            }
        }
    }

    /// Starts on a running process and its descendants.
    pub fn adopt_family(&mut self, root: u32) {
        self.adopt(root);
        let parents: Vec<_> =
            procfs::pids().into_iter().map(|pid| (pid, procfs::parent(pid))).collect();
        let mut waiting = vec![root];
        while let Some(next) = waiting.pop() {
            for &(pid, parent) in &parents {
                if parent == Some(next) && pid != std::process::id() && pid != root {
                    self.adopt(pid);
                    waiting.push(pid);
                }
            }
        }
    }

    fn adopt(&mut self, pid: u32) {
        let late = abi::PROCESS_LATE | abi::PROCESS_HAS_LIBRARIES;
        let flags = if has_gpu_library(pid) { late } else { 0 };
        let process = abi::Process { identity: monotonic_ns(), flags, host_pid: 0 };
        if self.probes.processes.insert(pid, process, ONLY_IF_NEW).is_err() {
            return;
        }
        // An exit from here on is seen by the probes. One just before was not.
        if procfs::status_field(pid, "State").is_none_or(|state| state.starts_with('Z')) {
            let _ = self.probes.processes.remove(&pid);
        }
        self.inspect(pid, false);
    }

    pub fn follows_any(&self) -> bool {
        self.probes.processes.keys().next().is_some()
    }

    /// Acts on what the probes have reported. Gives whether some process ran short of GPU memory.
    pub fn handle_wakeups(&mut self) -> bool {
        let mut shortage = false;
        while let Some(wakeup) = self.next_wakeup() {
            match wakeup.reason {
                abi::WAKE_LIBRARY => self.library_loaded(wakeup),
                abi::WAKE_RESUME => pause::resume(wakeup.pid),
                abi::WAKE_EXIT => self.forget(wakeup.pid),
                abi::WAKE_TOTALS_DONE => self.rest_totals(wakeup.pid),
                _ => shortage = true,
            }
        }
        shortage
    }

    fn next_wakeup(&mut self) -> Option<abi::Wakeup> {
        self.probes.wakeups.next().map(|record| bytemuck::pod_read_unaligned(&record))
    }

    /// Attaches to what a process has just loaded, and then ends its pause.
    fn library_loaded(&mut self, abi::Wakeup { pid, paused, .. }: abi::Wakeup) {
        if let Err(error) = self.probes.watch() {
            status::say(format_args!("cannot follow process {pid}: {error:#}"));
        }
        self.inspect(pid, paused != 0);
        if paused == 0 {
            return;
        }
        if self.probes.pause_was_abandoned(pid) {
            self.want_totals(pid);
            let detail = "The recorder was stopped or stalled while a process loaded a GPU library. \
                          The process ran on without probes, so what it did meanwhile is missing.";
            let gap = Coverage { pid: 0, missing: Missing::Other, detail: detail.into() };
            self.mailbox.send(Message::Note(Note::Coverage(gap)));
        }
        self.end_pause(pid);
    }

    fn end_pause(&mut self, pid: u32) {
        let was_resumed = self.probes.pause_was_abandoned(pid);
        if self.probes.pauses.remove(&pid).is_ok() && !was_resumed {
            pause::resume(pid);
        }
    }

    pub fn inspect(&mut self, pid: u32, paused: bool) {
        let Ok(process) = self.probes.processes.get(&pid, 0) else { return };
        let target = self.targets.entry(pid).or_default();
        let (probes, mailbox) = (&mut self.probes, &self.mailbox);
        Inspection {
            pid,
            process,
            target,
            probes,
            mailbox,
            options: self.options,
            is_paused: paused,
        }
        .run();
        if !paused {
            self.want_totals(pid);
        }
    }

    fn forget(&mut self, pid: u32) {
        if let Some(target) = self.targets.remove(&pid) {
            kernel::detach_in_background(target.into_links());
        }
        if self.probes.processes.get(&pid, 0).is_err() {
            self.mailbox.send(Message::Gone(pid));
        }
    }

    fn want_totals(&mut self, pid: u32) {
        if let Some(totals) = self.targets.get_mut(&pid).and_then(|target| target.totals.as_mut())
            && self.probes.totals_wanted.insert(pid, TOTALS_A_ROUND, 0).is_ok()
            && totals.links.is_empty()
        {
            totals.links =
                self.probes.attach(pid, &totals.file, &[totals.point]).unwrap_or_default();
        }
    }

    fn rest_totals(&mut self, pid: u32) {
        if let Some(totals) = self.targets.get_mut(&pid).and_then(|target| target.totals.as_mut()) {
            kernel::detach_in_background(std::mem::take(&mut totals.links));
        }
    }

    /// Called every second.
    pub fn tick(&mut self, lost_events: u64) {
        self.ticks += 1;
        let newly_lost = std::mem::replace(&mut self.lost_events, lost_events) != lost_events;
        for pid in Vec::from_iter(self.targets.keys().copied()) {
            let Ok(process) = self.probes.processes.get(&pid, 0) else {
                self.forget(pid);
                continue;
            };
            if self.targets[&pid].wants_another_look() {
                self.inspect(pid, true);
            }
            let incomplete = process.flags & abi::PROCESS_LATE != 0 || lost_events > 0;
            if newly_lost || (incomplete && self.ticks.is_multiple_of(TICKS_BETWEEN_ROUNDS)) {
                self.want_totals(pid);
            }
        }
    }

    /// Detaches everything, and leaves no process paused.
    pub fn stop(mut self) {
        let _ = self.probes.configure(|config| config.may_pause = 0);
        if self.options.may_pause {
            std::thread::sleep(LONGEST_PROBE);
        }
        while let Some(wakeup) = self.next_wakeup() {
            match wakeup.reason {
                abi::WAKE_LIBRARY => self.end_pause(wakeup.pid),
                abi::WAKE_RESUME => pause::resume(wakeup.pid),
                _ => {}
            }
        }
        kernel::detach_in_background(
            self.targets.into_values().flat_map(Target::into_links).collect(),
        );
    }
}

/// Fails unless `pid` is a process that the recorder may look into.
pub fn require_process(pid: u32) -> Result<()> {
    let Some(leader) = procfs::status_field(pid, "Tgid") else {
        bail!("there is no process {pid}. In a container, pids are those of its own namespace");
    };
    if leader != pid.to_string() {
        bail!("{pid} is a thread. Its process is {leader}");
    }
    procfs::mappings(pid).map(drop).with_context(|| {
        format!(
            "cannot look into process {pid}, which needs CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
        )
    })
}
