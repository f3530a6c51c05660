//! Follows processes, and attaches probes to the libraries that they really load.

pub mod cuda;
mod elf;
mod inspect;
pub mod procfs;
pub mod python;
mod torch;
mod x86;

pub use torch::View;

use crate::cli::Level;
use crate::drain::{Mailbox, Message};
use crate::kernel::pause::{self, DeadManSwitch};
use crate::kernel::{self, Probes, monotonic_ns};
use anyhow::{Context, Result, bail};
use ingero_probes as abi;
use inspect::{Inspection, Target};
use rustc_hash::FxHashMap;

/// How many of PyTorch's running totals are recorded before their probe is taken off again.
const TOTALS_A_ROUND: u32 = 1000;
/// Blocks from before the recording have unknown sizes, so the totals of such a process are renewed.
const TICKS_BETWEEN_ROUNDS: u64 = 10;

pub fn entry_offset(file: &std::fs::File) -> Result<u64> {
    elf::Elf::open(file)?.program_entry().context("the program has no entry point")
}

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
    switches: FxHashMap<u32, DeadManSwitch>,
    ticks: u64,
    lost_events: u64,
}

fn has_gpu_library(pid: u32) -> bool {
    let is_gpu = |name: &str| cuda::is_library(name) || inspect::is_allocator(name);
    procfs::mappings(pid).is_ok_and(|mappings| mappings.iter().any(|it| is_gpu(it.name())))
}

impl Watcher {
    pub fn new(probes: Probes, options: Options, mailbox: Mailbox) -> Self {
        let (targets, switches) = Default::default();
        Self { probes, options, mailbox, targets, switches, ticks: 0, lost_events: 0 }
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
        const ONLY_IF_NEW: u64 = 1;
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
                abi::WAKE_LIBRARY => self.inspect(wakeup.pid, wakeup.paused != 0),
                abi::WAKE_EXEC => self.allow_pausing(wakeup.pid),
                abi::WAKE_EXIT => self.forget(wakeup.pid),
                abi::WAKE_TOTALS_DONE => self.rest_totals(wakeup.pid),
                _ => shortage = true,
            }
            if wakeup.paused != 0 {
                pause::resume(wakeup.pid);
            }
        }
        shortage
    }

    fn next_wakeup(&mut self) -> Option<abi::Wakeup> {
        self.probes.wakeups.next().map(|record| bytemuck::pod_read_unaligned(&record))
    }

    /// Covers a process that may have left the job's process group, as torchrun's workers do.
    fn allow_pausing(&mut self, pid: u32) {
        if self.options.may_pause
            && !self.switches.contains_key(&pid)
            && let Ok(switch) = DeadManSwitch::aimed_at(pid as i32)
            && self.probes.pausable.insert(pid, 1, 0).is_ok()
        {
            self.switches.insert(pid, switch);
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
        let _ = self.probes.pausable.remove(&pid);
        self.switches.remove(&pid);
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
            // Lets a probe that had read the old setting finish.
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        while let Some(wakeup) = self.next_wakeup() {
            if wakeup.paused != 0 {
                pause::resume(wakeup.pid);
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
