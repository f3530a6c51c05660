//! Where to probe PyTorch's allocator, in libc10_cuda.so and libc10.so.

use super::elf::{Elf, Symbol};
use super::{procfs, x86};
use crate::kernel::Point;
use anyhow::Result;
use ingero_probes as abi;
use std::fs::File;

// Parts of mangled names that have held from PyTorch 2.4 to 2.16.
pub const DEVICE: &str = "_ZN3c104cuda20CUDACachingAllocator6Native22DeviceCachingAllocator";
pub const NATIVE: &str = "_ZN3c104cuda20CUDACachingAllocator6Native22NativeCachingAllocator";
pub const ASYNC: &str =
    "_ZN3c104cuda20CUDACachingAllocator15CudaMallocAsync24CudaMallocAsyncAllocator";
pub const TRACE_ARGUMENTS: &str = "ActionEmmP11CUstream_sta";
pub const POOL_ID: &str = "St4pairIyyE";
pub const PARSE_ARGS: &str = "AllocatorConfig9parseArgsE";
pub const USAGE: &str = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
pub const USAGE_OOM: &str = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE";
pub const INIT: &str = "4initEi";
pub const RECORD_TRACE: &str = "12record_traceE";
pub const SET_FRACTION: &str = "17setMemoryFractionEda";
pub const NATIVE_CALLS: [(&str, u32); 5] = [
    ("10emptyCacheE", abi::PROBE_EMPTY_CACHE),
    ("19beginAllocateToPoolEaSt4pairIyyE", abi::PROBE_POOL_HOLD),
    ("18createOrIncrefPoolEaSt4pairIyyE", abi::PROBE_POOL_HOLD),
    ("25ensureExistsAndIncrefPoolEaSt4pairIyyE", abi::PROBE_POOL_HOLD),
    ("11releasePoolEaSt4pairIyyE", abi::PROBE_POOL_RELEASE),
];
/// How the parameter of `parseArgs` begins.
pub const SETTINGS_FORMS: [(&str, u32); 4] = [
    ("PKc", abi::SETTINGS_CHARS),
    ("RKSs", abi::SETTINGS_STRING),
    ("RKNSt7__cxx1112basic_string", abi::SETTINGS_STRING),
    ("RKSt8optionalINSt7__cxx11", abi::SETTINGS_OPTIONAL),
];
/// How the name of the allocator's library begins.
pub const ALLOCATOR_FILES: [&str; 2] = ["libc10_cuda.so", "libc10_cuda-"];
pub const STRIPPED: &str = "is stripped of symbols";

/// The allocator has under a megabyte of code, which calls `record_trace` in about a dozen places.
/// Far beyond that it is not the code that we know, and reading it would prolong a pause.
const MAX_CODE_BYTES: u64 = 8 << 20;
const MAX_CALL_SITES: usize = 64;
/// A function puts its arguments on the stack in its first instructions, or not at all.
const PROLOGUE_BYTES: u64 = 256;
/// `version.py` is a few lines, and a version with its commit is under 40 characters.
const MAX_VERSION_FILE_BYTES: u64 = 4096;
const MAX_VERSION_BYTES: usize = 64;

/// The probes for libc10_cuda.so.
#[derive(Debug)]
pub struct Allocator {
    /// For the events of the native allocator. Empty in a build without symbols.
    pub trace: Vec<Point>,
    /// For settings, the memory fraction and the backend.
    pub setup: Vec<Point>,
    /// Whether it obeys the settings that libc10.so parses. PyTorch 2.9 has that parser, and its
    /// CUDA allocator ignores it.
    pub shares_settings: bool,
    pub view: View,
}

/// How much a build of PyTorch lets the probes see.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum View {
    #[default]
    Complete,
    /// Before 2.8, events do not say which pool they belong to.
    WithoutPools,
    /// There are only the profiler's hooks.
    Stripped,
}

/// The probes for libc10.so.
#[derive(Debug)]
pub struct Core {
    pub setup: Vec<Point>,
    pub usage: Option<u64>,
    pub usage_oom: Option<u64>,
}

pub fn is_allocator(name: &str) -> bool {
    ALLOCATOR_FILES.iter().any(|start| name.starts_with(start))
}

/// The note for [`View::Stripped`].
pub fn seen_through_profiler(cause: &str) -> String {
    format!(
        "This PyTorch build {cause}. Tensors were seen through the profiler's hooks and segments \
         through CUDA calls, so requested sizes, streams, pools, pending frees and the memory \
         fraction are unknown."
    )
}

/// The compiler may change the arguments of a copy, such as `name.isra.0`, so copies are left out.
fn method<'a>(elf: &'a Elf, class: &str, name: &str) -> Option<&'a Symbol> {
    elf.symbols.iter().find(|symbol| {
        let is_named = symbol.name.strip_prefix(class).is_some_and(|rest| rest.starts_with(name));
        is_named && symbol.is_function && !symbol.name.contains('.')
    })
}

fn at_entry(elf: &Elf, symbol: Option<&Symbol>, probe: u32, detail: u32) -> Option<Point> {
    Some(Point { offset: elf.entry(symbol?.address)?, probe, detail })
}

pub fn allocator(file: &File) -> Result<Allocator> {
    let mut elf = Elf::exporting(file, |name| name.contains(PARSE_ARGS))?;
    // A symbol table that cannot be read is as good as none.
    let _ = elf.read_local_symbols(|name| name.contains("CachingAllocator"));

    let mut setup = Vec::from_iter(settings(&elf));
    // Until the two were joined, its own parser took an environment variable that might be unset.
    let shares_settings = setup.iter().all(|parser| parser.detail == abi::SETTINGS_STRING);
    setup.extend(at_entry(&elf, method(&elf, ASYNC, INIT), abi::PROBE_ASYNC_BACKEND, 0));
    setup.extend([NATIVE, ASYNC].into_iter().filter_map(|class| fraction(&elf, class)));

    let record_trace = method(&elf, DEVICE, RECORD_TRACE);
    let Some(record_trace) = record_trace.filter(|it| it.name.contains(TRACE_ARGUMENTS)) else {
        return Ok(Allocator { trace: Vec::new(), setup, shares_settings, view: View::Stripped });
    };
    let has_pool_ids = record_trace.name.contains(&format!("{TRACE_ARGUMENTS}{POOL_ID}"));
    let pool = |place| if has_pool_ids { place } else { 0 };
    let mut trace = call_sites(&elf, record_trace, pool(abi::POOL_AT_CALL)).unwrap_or_else(|| {
        Vec::from_iter(at_entry(
            &elf,
            Some(record_trace),
            abi::PROBE_TRACE,
            pool(abi::POOL_AT_ENTRY),
        ))
    });
    for (name, probe) in NATIVE_CALLS {
        trace.extend(at_entry(&elf, method(&elf, NATIVE, name), probe, 0));
    }
    Ok(Allocator {
        trace,
        setup,
        shares_settings,
        view: if has_pool_ids { View::Complete } else { View::WithoutPools },
    })
}

/// Probes each call of `record_trace` but the one for "free requested", which saves one hit of a
/// tensor's three. A request that does not complete at once goes through `insert_events` instead.
/// None unless the code has just that shape.
fn call_sites(elf: &Elf, record_trace: &Symbol, pool: u32) -> Option<Vec<Point>> {
    if !cfg!(target_arch = "x86_64") {
        return None;
    }
    let insert_events = method(elf, DEVICE, "13insert_eventsE")?;
    let free = method(elf, DEVICE, "11free_lockedE").or_else(|| method(elf, DEVICE, "4freeE"))?;
    let free_block = method(elf, DEVICE, "10free_blockE")?;
    let calls_in = |function: &Symbol, target: &Symbol| {
        let code = elf.bytes(function.address, function.size)?;
        x86::calls_to(&code, function.address, target.address)
    };
    let [requested] = calls_in(free, record_trace)?[..] else { return None };
    if calls_in(free, insert_events)?.is_empty() || calls_in(free_block, record_trace)?.len() != 1 {
        return None;
    }

    let functions = || elf.symbols.iter().filter(|symbol| symbol.is_function && symbol.size > 0);
    if functions().try_fold(0u64, |sum, function| sum.checked_add(function.size))? > MAX_CODE_BYTES
    {
        return None;
    }
    let mut sites = Vec::new();
    for function in functions() {
        sites.extend(calls_in(function, record_trace)?);
    }
    sites.sort_unstable();
    sites.dedup();
    sites.retain(|&site| site != requested);
    if sites.len() > MAX_CALL_SITES {
        return None;
    }
    let trace = |site| {
        Some(Point { offset: elf.code_offset(site)?, probe: abi::PROBE_TRACE, detail: pool })
    };
    let deferred = at_entry(elf, Some(insert_events), abi::PROBE_DEFERRED, 0);
    sites.into_iter().map(trace).chain([deferred]).collect()
}

fn fraction(elf: &Elf, class: &str) -> Option<Point> {
    let function = method(elf, class, SET_FRACTION)?;
    let spilled = || {
        let code = elf.bytes(function.address, function.size.min(PROLOGUE_BYTES))?;
        let spill = x86::first_float_spill(&code, function.address)?;
        let base = if spill.from_frame_pointer { abi::FRACTION_AT_FP } else { abi::FRACTION_AT_SP };
        let detail = base | u32::from(spill.displacement as u16);
        Some(Point { offset: elf.code_offset(spill.next)?, probe: abi::PROBE_FRACTION, detail })
    };
    let spilled = cfg!(target_arch = "x86_64").then(spilled).flatten();
    spilled.or_else(|| at_entry(elf, Some(function), abi::PROBE_FRACTION, 0))
}

fn settings(elf: &Elf) -> Option<Point> {
    let is_parser =
        |it: &&Symbol| it.is_function && it.name.starts_with("_ZN3c10") && !it.name.contains('.');
    elf.symbols.iter().filter(is_parser).find_map(|symbol| {
        let (_, parameter) = symbol.name.split_once(PARSE_ARGS)?;
        let (_, form) =
            SETTINGS_FORMS.into_iter().find(|(start, _)| parameter.starts_with(start))?;
        at_entry(elf, Some(symbol), abi::PROBE_SETTINGS, form)
    })
}

pub fn core(file: &File) -> Result<Core> {
    let elf = Elf::exporting(file, |name| {
        name.contains(PARSE_ARGS) || name == USAGE || name == USAGE_OOM
    })?;
    let entry = |name| elf.entry(elf.symbol(name)?.address);
    Ok(Core {
        setup: Vec::from_iter(settings(&elf)),
        usage: entry(USAGE),
        usage_oom: entry(USAGE_OOM),
    })
}

/// The version in the `version.py` that belongs to a process's libc10_cuda.so.
pub fn version(pid: u32, library: &str, python_minor: Option<u8>) -> Option<String> {
    let (folder, _) = library.rsplit_once('/')?;
    // A wheel has torch/lib/libc10_cuda.so. conda-forge puts it in the environment's lib.
    let conda = python_minor.map(|minor| format!("{folder}/python3.{minor}/site-packages/torch"));
    let wheel = folder.rsplit_once('/').map(|(package, _)| package.to_owned());
    wheel.into_iter().chain(conda).find_map(|package| {
        let text = procfs::read_text(
            procfs::open_inside(pid, &format!("{package}/version.py")),
            MAX_VERSION_FILE_BYTES,
        )
        .ok()?;
        let value = text.lines().find_map(|line| line.strip_prefix("__version__ = "))?;
        let version = value.trim().trim_matches(['\'', '"']);
        let is_plain = version.chars().all(|c| c.is_ascii_alphanumeric() || ".+-_".contains(c));
        (is_plain && version.len() <= MAX_VERSION_BYTES).then(|| version.into())
    })
}
