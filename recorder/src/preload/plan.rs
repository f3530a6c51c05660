//! What the library is told to look for. The names and layouts are those that the eBPF engine uses.

use super::shared::{self, KnownPython, Plan, Wanted};
use crate::cli::Level;
use crate::discover::python::{DEBUG_THREADS_HEAD, Layout};
use crate::discover::{Options, cuda, procfs, torch};
use anyhow::{Context, Result};
use bytemuck::Zeroable;
use ingero_probes as abi;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;

fn wanted(place: u32, pattern: &str, probe: u32, detail: u32) -> Wanted {
    let mut wanted = Wanted { place, probe, detail, ..Wanted::zeroed() };
    assert!(pattern.len() < wanted.pattern.len(), "{pattern} is too long");
    wanted.pattern[..pattern.len()].copy_from_slice(pattern.as_bytes());
    wanted
}

fn method(class: &str, name: &str, probe: u32, detail: u32) -> Wanted {
    wanted(shared::IN_ALLOCATOR_SYMBOLS, &format!("{class}{name}*"), probe, detail)
}

fn calls() -> impl Iterator<Item = Wanted> {
    let lookups =
        ["cuGetProcAddress", "cuGetProcAddress_v2"].map(|it| (it, shared::HOOK_LOOKUP, 0));
    let all = cuda::wanted().into_iter().chain(lookups);
    all.map(|(name, probe, detail)| wanted(shared::IN_IMPORTS, name, probe, detail))
}

/// Settings, the memory fraction and the backend, which every level records.
fn setup() -> Vec<Wanted> {
    let mut all = vec![method(torch::ASYNC, torch::INIT, abi::PROBE_ASYNC_BACKEND, 0)];
    for class in [torch::NATIVE, torch::ASYNC] {
        all.push(method(class, torch::SET_FRACTION, abi::PROBE_FRACTION, 0));
        let vtable = format!("_ZTV{}E", class.trim_start_matches("_Z"));
        all.push(wanted(shared::IN_ALLOCATOR_SYMBOLS, &vtable, shared::HOOK_VTABLE, 0));
    }
    // Whatever the CUDA allocator obeys goes through its own parser, in every release.
    for (parameter, form) in torch::SETTINGS_FORMS {
        let pattern = format!("_ZN3c104cuda*{}{parameter}*", torch::PARSE_ARGS);
        all.push(wanted(shared::IN_IMPORTS, &pattern, abi::PROBE_SETTINGS, form));
    }
    for name in torch::ALLOCATOR_FILES {
        all.push(wanted(shared::IN_FILE_NAMES, &format!("{name}*"), 0, 0));
    }
    all
}

fn tensors() -> Vec<Wanted> {
    let trace = format!("{}*{}", torch::RECORD_TRACE, torch::TRACE_ARGUMENTS);
    let with_pools = format!("{trace}{}", torch::POOL_ID);
    // The parameter is libstdc++'s std::function<void(const TraceEntry &)>.
    let add_tracker = "27attachAllocatorTraceTrackerESt8functionIFvRK*10TraceEntryE";
    let mut all = vec![
        method(torch::DEVICE, &with_pools, abi::PROBE_TRACE, shared::VIEW_COMPLETE),
        method(torch::DEVICE, &trace, abi::PROBE_TRACE, shared::VIEW_WITHOUT_POOLS),
        method(torch::NATIVE, torch::INIT, shared::HOOK_NATIVE_INIT, 0),
        method(torch::NATIVE, add_tracker, shared::HOOK_ADD_TRACKER, 0),
        wanted(shared::IN_ALLOCATOR_IMPORTS, torch::USAGE, abi::PROBE_USAGE, 0),
        wanted(shared::IN_ALLOCATOR_IMPORTS, torch::USAGE_OOM, abi::PROBE_USAGE_OOM, 0),
    ];
    all.extend(torch::NATIVE_CALLS.map(|(name, probe)| method(torch::NATIVE, name, probe, 0)));
    all
}

fn python(layout: Layout) -> KnownPython {
    KnownPython {
        minor: layout.minor.into(),
        threads_head_stated_at: if layout.minor >= 13 { DEBUG_THREADS_HEAD as u32 } else { 0 },
        layout: layout.for_probes(0, 0),
    }
}

fn fill<T: Copy>(room: &mut [T], items: &[T]) -> u32 {
    room[..items.len()].copy_from_slice(items);
    items.len() as u32
}

pub fn new(options: Options, ring_bytes: u32) -> Result<Box<Plan>> {
    let mut plan = Box::new(Plan::zeroed());
    plan.token = RandomState::new().hash_one(0);
    plan.pid_namespace =
        std::fs::metadata("/proc/self/ns/pid").context("cannot read /proc/self/ns/pid")?.ino();
    plan.ring_bytes = ring_bytes.into();
    plan.wants_tensors = (options.level == Level::Tensor).into();
    plan.wants_stacks = options.stacks.into();

    let mut names = Vec::from_iter(calls().chain(setup()));
    if options.level == Level::Tensor {
        names.extend(tensors());
    }
    // The first match counts, so the order is otherwise kept.
    names.sort_by_key(|it| (it.place, it.pattern[0]));
    plan.wanted_count = fill(&mut plan.wanted, &names);
    let pythons = Vec::from_iter((0..=u8::MAX).filter_map(Layout::of).map(python));
    plan.python_count = fill(&mut plan.pythons, &pythons);
    let variables = procfs::ALLOWED_VARIABLES.join("\0") + "\0\0";
    fill(&mut plan.variables, variables.as_bytes());
    Ok(plan)
}
