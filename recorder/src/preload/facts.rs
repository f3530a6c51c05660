//! Turns what a process says of itself into what the drain knows of it.

use super::shared::{self, FactsRecord};
use crate::discover::python::{self, Layout};
use crate::discover::{View, procfs, torch};
use crate::drain::{Details, Environ};
use ingcap::Missing;

pub struct Facts {
    pub details: Details,
    pub gaps: Vec<(Missing, String)>,
}

fn why_no_stacks(state: u32) -> Option<&'static str> {
    match state {
        shared::PYTHON_UNKNOWN_VERSION => Some(python::UNKNOWN_VERSION),
        shared::PYTHON_FREE_THREADED => Some(python::FREE_THREADED),
        shared::PYTHON_TRACES_REFERENCES => Some(python::TRACES_REFERENCES),
        shared::PYTHON_ODD_LAYOUT => Some(python::ODD_LAYOUT),
        _ => None,
    }
}

fn gaps(record: &FactsRecord, python: &str) -> Vec<(Missing, String)> {
    let mut gaps = Vec::new();
    if let Some(reason) = why_no_stacks(record.python) {
        gaps.push((Missing::Stacks, python::without_stacks(python, reason)));
    }
    if record.view == shared::VIEW_PROFILER {
        let is_unknown = record.gaps & shared::GAP_UNKNOWN_ALLOCATOR != 0;
        let cause = if is_unknown { "has an allocator that is not known" } else { torch::STRIPPED };
        gaps.push((Missing::Pools, torch::seen_through_profiler(cause)));
    }
    if record.view == shared::VIEW_NOTHING {
        let detail = "PyTorch's tensors were not recorded: this build offers neither a known \
                      allocator nor the profiler's hooks.";
        gaps.push((Missing::Tensors, detail.into()));
    }
    if record.gaps & shared::GAP_UNHOOKED_CALLS != 0 {
        let detail = "Some CUDA calls could not be followed safely and were not recorded. \
                      Setting LD_BIND_NOW=1 for the job may help.";
        gaps.push((Missing::Calls, detail.into()));
    }
    gaps
}

pub fn read(record: &FactsRecord, text: &[u8]) -> Facts {
    let text = &text[..text.len().min(record.text_bytes as usize)];
    let all = |kind: u32| {
        let facts = text.split(|&byte| byte == 0);
        facts.filter_map(move |fact| {
            Some(String::from_utf8_lossy(fact.strip_prefix(&[kind as u8])?))
        })
    };
    let one = |kind| all(kind).next().unwrap_or_default().into_owned();
    let variables = |kind| Vec::from_iter(all(kind).filter_map(|entry| procfs::allowed(&entry)));

    let pid = record.process.header.pid;
    // A process that has gone had the recorder's own view of the machine, unless it changed that.
    let viewer = if procfs::has_ended(pid) { std::process::id() } else { pid };
    let python = one(shared::FACT_PYTHON_VERSION);
    let minor = python.split('.').nth(1).and_then(|minor| minor.parse().ok());
    let has_torch = record.view != shared::VIEW_NO_TORCH;
    let gaps = gaps(record, &python);
    let process = ingcap::Process {
        pid,
        parent: record.process.parent,
        identity: record.process.identity,
        name: crate::drain::text(&record.process.name),
        command: all(shared::FACT_COMMAND_WORD)
            .take(procfs::MAX_ARGUMENTS)
            .map(String::from)
            .collect(),
        environment: variables(shared::FACT_FIRST_VARIABLE),
        container: procfs::container(viewer),
        torch: torch::version(viewer, &one(shared::FACT_ALLOCATOR_PATH), minor).unwrap_or_default(),
        python,
        backend: if has_torch { "native".into() } else { String::new() },
        devices: Vec::new(),
    };
    let details = Details {
        process,
        host_pid: 0,
        gpu_minors: procfs::gpu_minors(viewer),
        environ: Environ::Copied(variables(shared::FACT_VARIABLE)),
        layout: minor.and_then(Layout::of).filter(|_| record.python == shared::PYTHON_WALKED),
        view: match record.view {
            shared::VIEW_WITHOUT_POOLS => View::WithoutPools,
            shared::VIEW_PROFILER | shared::VIEW_NOTHING => View::Stripped,
            _ => View::Complete,
        },
        mappings: procfs::mappings(pid).unwrap_or_default(),
    };
    Facts { details, gaps }
}
