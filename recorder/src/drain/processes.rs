//! What is known of each process, from its start to its exit.

use super::capture::{Capture, text};
use super::libraries::Libraries;
use crate::discover::View;
use crate::discover::procfs::{self, Mapping, Memory};
use crate::discover::python::Layout;
use ingcap::{Event, Exit, Missing, Note, Process, Settings};
use ingero_probes as abi;
use rustc_hash::FxHashMap;
use std::io;

/// Enough to cover those that end during one look at a process, whose findings then come too late.
const MAX_ENDED: usize = 256;

/// Where a process's variables are to be had as they stand at its first event.
#[derive(Default)]
pub enum Environ {
    #[default]
    Unknown,
    /// The address of its `environ`.
    At(u64),
    Copied(Vec<(String, String)>),
}

/// What a look at a process found.
pub struct Details {
    pub process: Process,
    /// Its pid in the kernel's own namespace, or 0.
    pub host_pid: u32,
    pub gpu_minors: Vec<u32>,
    pub environ: Environ,
    pub layout: Option<Layout>,
    pub view: View,
    pub mappings: Vec<Mapping>,
}

#[derive(Default)]
pub struct Tracked {
    pub note: Process,
    pub host_pid: u32,
    pub gpu_minors: Vec<u32>,
    /// As of its first event.
    pub open_gpu_minors: Vec<u32>,
    pub layout: Option<Layout>,
    pub view: View,
    pub libraries: Libraries,
    pub has_events: bool,
    pub has_unseen_pending_frees: bool,
    /// When each device was first given memory.
    pub devices_used: FxHashMap<u8, u64>,
    /// How many holders each private pool has.
    pub pool_holders: FxHashMap<u64, u32>,
    /// In a stripped build: the sizes of its segments, the reserved bytes last written, and the
    /// free bytes that it was last told of.
    pub segment_sizes: FxHashMap<u64, u64>,
    pub reserved: Option<u64>,
    pub free_bytes: u64,
    pub settings: Option<String>,
    pub held: super::held::Devices,
    environ: Environ,
}

impl Tracked {
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.note.environment.iter().find(|(it, _)| it == name).map(|(_, value)| value.as_str())
    }

    fn settings_in_environment(&self) -> &str {
        // PyTorch 2.9 brought the second name, but its CUDA allocator reads it only from 2.10.
        let minor = self
            .note
            .torch
            .strip_prefix("2.")
            .and_then(|rest| rest.split('.').next()?.parse().ok());
        let newer = self
            .variable("PYTORCH_ALLOC_CONF")
            .filter(|_| minor.is_none_or(|minor: u32| minor >= 10));
        self.variable("PYTORCH_CUDA_ALLOC_CONF").or(newer).unwrap_or_default()
    }
}

impl Capture {
    /// Writes a process's note again if `change` made it differ.
    pub(super) fn update(
        &mut self,
        time: u64,
        pid: u32,
        change: impl FnOnce(&mut Tracked),
    ) -> io::Result<()> {
        let process = self.processes.entry(pid).or_default();
        let before = process.note.clone();
        process.note.pid = pid;
        change(process);
        if process.note == before {
            return Ok(());
        }
        let note = Note::Process(process.note.clone());
        self.note(time, note)
    }

    pub(super) fn start_record(&mut self, record: &abi::ProcessRecord) -> io::Result<()> {
        let abi::ProcessRecord { header, identity, parent, .. } = *record;
        // The job is a copy of the recorder until its exec, which has a record of its own.
        if parent == std::process::id() && text(&record.name) == procfs::name(parent) {
            return Ok(());
        }
        let known = self.processes.get(&header.pid);
        if known.is_some_and(|process| process.note.identity >= identity) {
            return Ok(());
        }
        let container =
            self.processes.get(&parent).map(|it| it.note.container.clone()).unwrap_or_default();
        self.update(header.time, header.pid, |process| {
            let name = text(&record.name);
            let note = Process {
                pid: header.pid,
                parent,
                identity,
                name,
                container,
                ..Process::default()
            };
            *process = Tracked { note, ..Tracked::default() };
        })
    }

    pub fn describe(&mut self, time: u64, details: Details) -> io::Result<()> {
        let Details { process: mut note, host_pid, gpu_minors, environ, layout, view, mappings } =
            details;
        let pid = note.pid;
        // The process may have ended, or called exec, while it was looked at.
        if mappings.is_empty() && note.command.is_empty()
            || self.ended.contains(&note.identity)
            || self.processes.get(&pid).is_some_and(|known| known.note.identity > note.identity)
        {
            return Ok(());
        }
        self.update(time, pid, |process| {
            if process.note.identity != note.identity {
                *process = Tracked::default();
            }
            if process.has_events {
                note.environment = std::mem::take(&mut process.note.environment);
            }
            if !process.note.backend.is_empty() {
                note.backend = std::mem::take(&mut process.note.backend);
            }
            note.devices = std::mem::take(&mut process.note.devices);
            (process.note, process.host_pid, process.gpu_minors) = (note, host_pid, gpu_minors);
            (process.environ, process.layout, process.view) = (environ, layout, view);
            process.libraries.learn(mappings);
        })
    }

    /// By now the script has set its variables, and CUDA has read them.
    pub(super) fn before_first_event(&mut self, event: &Event) -> io::Result<()> {
        let (pid, time) = (event.pid, self.zero + event.time_ns);
        self.progress.processes += 1;
        let gpus = self.gpus.clone();
        let at_launch = self.processes.get(&pid).filter(|process| !process.note.backend.is_empty());
        let at_launch = at_launch.map(|process| process.settings_in_environment().to_owned());
        self.update(time, pid, |process| {
            process.has_events = true;
            let current = match std::mem::take(&mut process.environ) {
                Environ::Unknown => None,
                Environ::At(address) => Memory::open(pid).and_then(|it| it.environment(address)),
                Environ::Copied(variables) => Some(variables),
            };
            if let Some(current) = current {
                process.note.environment = current;
            }
            if process.note.name.is_empty() {
                process.note.name = procfs::name(pid);
            }
            process.open_gpu_minors = procfs::open_gpu_minors(pid);
            process.note.devices = super::devices::visible(process, &gpus);
        })?;
        if at_launch.is_some_and(|before| before != self.processes[&pid].settings_in_environment())
        {
            let detail = "The job sets the allocator's environment variable itself, and may \
                          overwrite a value that you export. Change it in the code.";
            self.coverage(pid, Missing::Other, detail)?;
        }
        let process = &self.processes[&pid];
        if process.settings.is_none() && !process.note.backend.is_empty() {
            self.settings(time, pid, process.settings_in_environment().into())?;
        }
        Ok(())
    }

    pub(super) fn settings(&mut self, time: u64, pid: u32, text: String) -> io::Result<()> {
        let Some(process) = self.processes.get_mut(&pid) else { return Ok(()) };
        // From PyTorch 2.10 two parsers each get the string.
        if process.settings.replace(text.clone()).is_some_and(|before| before == text) {
            return Ok(());
        }
        // The backend is chosen once, from the environment.
        let is_async = process.settings_in_environment().contains("cudaMallocAsync");
        self.note(time, Note::Settings(Settings { pid, text }))?;
        if is_async { self.async_backend(pid) } else { Ok(()) }
    }

    pub(super) fn async_backend(&mut self, pid: u32) -> io::Result<()> {
        const NAME: &str = "cudaMallocAsync";
        if self.processes.get(&pid).is_none_or(|process| process.note.backend == NAME) {
            return Ok(());
        }
        self.update(0, pid, |process| process.note.backend = NAME.into())?;
        let detail = "PyTorch used its cudaMallocAsync backend, so each tensor is a CUDA call and \
                      the layout of the driver's pool cannot be seen.";
        self.coverage(pid, Missing::Tensors, detail)
    }

    /// Only at a process's end is it certain that it will not load these after all.
    pub(super) fn say_what_it_lacked(&mut self, pid: u32) -> io::Result<()> {
        let Some(process) = self.processes.get(&pid).filter(|it| it.has_events) else {
            return Ok(());
        };
        let (lacks_torch, lacks_python) =
            (process.note.backend.is_empty(), process.note.python.is_empty());
        if lacks_torch {
            let detail = "This process did not load PyTorch, so only its CUDA calls are shown.";
            self.coverage(pid, Missing::Tensors, detail)?;
        }
        if lacks_python && self.wants_stacks {
            let detail = "No CPython was found in this process, so its events have no stacks.";
            self.coverage(pid, Missing::Stacks, detail)?;
        }
        Ok(())
    }

    pub(super) fn exit_record(&mut self, record: &abi::ProcessRecord) -> io::Result<()> {
        let status = record.status as i32;
        let signal = libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status));
        let exit = Exit {
            pid: record.header.pid,
            code: signal.is_none().then(|| libc::WEXITSTATUS(status)),
            signal,
            host_oom_kill: u32::from(record.header.flags) & abi::FLAG_OOM_KILL != 0,
        };
        self.exit(record.header.time, exit)
    }

    pub fn exit(&mut self, time: u64, exit: Exit) -> io::Result<()> {
        self.say_what_it_lacked(exit.pid)?;
        let Some(process) = self.processes.remove(&exit.pid) else { return Ok(()) };
        self.ended.truncate(MAX_ENDED - 1);
        self.ended.push_front(process.note.identity);
        if exit.host_oom_kill {
            self.incident();
        }
        self.note(time, Note::Exit(exit))
    }
}
