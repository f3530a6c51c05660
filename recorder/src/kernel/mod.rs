//! Loads the probes, attaches them, and hands out their maps.

mod feed;
mod multi;
pub mod pause;

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya::programs::uprobe::{UProbeAttachLocation, UProbeAttachPoint, UProbeLink, UProbeScope};
use aya::programs::{BtfTracePoint, UProbe};
use aya::{Btf, Ebpf, EbpfLoader};
use ingero_probes as abi;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::{ClockId, clock_gettime};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

/// The clock of the probes' timestamps.
pub fn monotonic_ns() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |now| Duration::from(now).as_nanos() as u64)
}

pub fn release_name() -> String {
    nix::sys::utsname::uname()
        .map(|name| name.release().to_string_lossy().into())
        .unwrap_or_default()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32, pub u32);

impl Release {
    pub fn parse(name: &str) -> Self {
        let mut numbers = name.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
        let mut next = || numbers.next().unwrap_or(0);
        Self(next(), next(), next())
    }

    pub fn running() -> Self {
        Self::parse(&release_name())
    }

    /// From 6.11 a return probe on x86-64 makes a system call, and a seccomp filter that refuses
    /// it crashes the process. "seccomp: passthrough uretprobe systemcall without filtering" ended
    /// that in 6.12.14, 6.13.3 and 6.14.
    pub fn seccomp_breaks_return_probes(self) -> bool {
        cfg!(target_arch = "x86_64")
            && ((Self(6, 11, 0)..Self(6, 12, 14)).contains(&self)
                || (Self(6, 13, 0)..Self(6, 13, 3)).contains(&self))
    }

    /// Before 6.11 a return probe changed the return address and not its copy on the shadow stack.
    pub fn shadow_stacks_break_return_probes(self) -> bool {
        self < Self(6, 11, 0)
    }
}

/// A place in a file to probe.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Point {
    pub offset: u64,
    pub probe: u32,
    pub detail: u32,
}

impl Point {
    /// Only C functions, which cannot throw, are probed at their return.
    pub fn needs_return(&self) -> bool {
        matches!(self.probe, abi::PROBE_CALL | abi::PROBE_NEW_CONTEXT)
    }
}

/// Attached probes. Dropping it detaches them, which takes the kernel tens of milliseconds.
#[expect(dead_code, reason = "held only to be dropped")]
pub enum Link {
    Multi(OwnedFd),
    Perf(UProbeLink),
}

/// Detaches on other threads, side by side.
pub fn detach_in_background(mut links: Vec<Link>) {
    let share = links.len().div_ceil(8);
    while !links.is_empty() {
        let batch = links.split_off(links.len().saturating_sub(share));
        // If no thread can be had, the batch is dropped here.
        let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || drop(batch));
    }
}

type Table<K, V> = HashMap<MapData, K, V>;

/// The maps of the thread that attaches.
pub struct Probes {
    ebpf: Ebpf,
    multi: Option<multi::Programs>,
    pub wakeups: RingBuf<MapData>,
    pub processes: Table<u32, abi::Process>,
    pub pausable: Table<u32, u32>,
    pub interpreters: Table<u32, abi::Interpreter>,
    pub totals_wanted: Table<u32, u32>,
    config: Array<MapData, abi::Config>,
}

const TRACEPOINTS: [(&str, &str); 6] = [
    ("on_exit", "sched_process_exit"),
    ("on_exec", "sched_process_exec"),
    ("on_fork", "sched_process_fork"),
    ("on_syscall", "sys_exit"),
    ("on_switch", "sched_switch"),
    ("on_wakeup", "sched_wakeup"),
];

fn take<M: TryFrom<aya::maps::Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<M> {
    Ok(ebpf.take_map(name).with_context(|| format!("the probes have no map {name}"))?.try_into()?)
}

fn uprobe<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(ebpf.program_mut(name).with_context(|| format!("there is no probe {name}"))?.try_into()?)
}

impl Probes {
    /// Nothing is followed until [`Probes::configure`] says what.
    pub fn load(buffer_bytes: u32) -> Result<(Self, feed::Maps)> {
        Self::load_unexplained(buffer_bytes).map_err(|error| {
            // A verifier's log runs to megabytes, and its end has the reason.
            let text = format!("{error:#}");
            let end = &text[text.ceil_char_boundary(text.len().saturating_sub(1500))..];
            let advice = if text.contains("os error 1)") && !text.contains("processed ") {
                "\nA seccomp profile, a user namespace or kernel lockdown may forbid eBPF here"
            } else {
                ""
            };
            anyhow!("the kernel refused the probes: {end}{advice}")
        })
    }

    fn load_unexplained(buffer_bytes: u32) -> Result<(Self, feed::Maps)> {
        let btf = Btf::from_sys_fs()?;
        let mut ebpf = EbpfLoader::new()
            .btf(Some(&btf))
            .map_max_entries("records", buffer_bytes)
            .load(abi::object())?;
        let multi = multi::Programs::load(&ebpf, &btf)?;
        if multi.is_none() {
            uprobe(&mut ebpf, "on_enter")?.load()?;
            uprobe(&mut ebpf, "on_return")?.load()?;
        }
        for (name, tracepoint) in TRACEPOINTS {
            let program: &mut BtfTracePoint =
                ebpf.program_mut(name).context("a tracepoint is missing")?.try_into()?;
            program.load(tracepoint, &btf).context(tracepoint)?;
            program.attach().context(tracepoint)?;
        }
        let feed = feed::Maps::take_from(&mut ebpf)?;
        let probes = Self {
            wakeups: take(&mut ebpf, "wakeups")?,
            processes: take(&mut ebpf, "processes")?,
            pausable: take(&mut ebpf, "pausable")?,
            interpreters: take(&mut ebpf, "interpreters")?,
            totals_wanted: take(&mut ebpf, "totals_wanted")?,
            config: take(&mut ebpf, "config")?,
            multi,
            ebpf,
        };
        Ok((probes, feed))
    }

    pub fn configure(&mut self, change: impl FnOnce(&mut abi::Config)) -> Result<()> {
        let mut config = self.config.get(&0, 0)?;
        config.recorder = std::process::id();
        config.pid_namespace = std::fs::metadata("/proc/self/ns/pid")?.ino() as u32;
        change(&mut config);
        Ok(self.config.set(0, config, 0)?)
    }

    /// Attaches to one process only, so that others that map the same file pay nothing.
    pub fn attach(&mut self, pid: u32, file: &File, points: &[Point]) -> Result<Vec<Link>> {
        // The open file is the one that was parsed, whatever its path leads to by now.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let scope = UProbeScope::OneProcess(pid.try_into()?);
        let mut links = Vec::new();
        // Returns come first: one without its entry is ignored, and the reverse would look nested.
        for (name, at_return) in [("on_return", true), ("on_enter", false)] {
            let (offsets, cookies): (Vec<_>, Vec<_>) = points
                .iter()
                .filter(|point| !at_return || point.needs_return())
                .map(|point| (point.offset, abi::cookie(pid, point.probe, point.detail)))
                .unzip();
            if offsets.is_empty() {
                continue;
            }
            if let Some(multi) = &self.multi {
                links.push(Link::Multi(multi.attach(pid, &path, &offsets, &cookies, at_return)?));
                continue;
            }
            let program = uprobe(&mut self.ebpf, name)?;
            for (offset, cookie) in offsets.into_iter().zip(cookies) {
                let location = UProbeAttachLocation::AbsoluteOffset(offset);
                let point = UProbeAttachPoint { location, cookie: Some(cookie) };
                let id = program.attach(point, &path, scope).map_err(explain_perf_error)?;
                links.push(Link::Perf(program.take_link(id)?));
            }
        }
        Ok(links)
    }

    /// Attaches to the recorder's own entry point, which will not run again.
    pub fn try_attaching(&mut self) -> Result<()> {
        let file = File::open("/proc/self/exe")?;
        let point = Point { offset: crate::discover::entry_offset(&file)?, probe: 0, detail: 0 };
        let links = self.attach(std::process::id(), &file, &[point])?;
        detach_in_background(links);
        Ok(())
    }

    pub fn attachment_name(&self) -> &'static str {
        if self.multi.is_some() { "multi-uprobe links" } else { "perf events" }
    }
}

fn explain_perf_error(error: aya::programs::ProgramError) -> anyhow::Error {
    let refused = matches!(&error, aya::programs::ProgramError::SyscallError(failure)
        if failure.io_error.kind() == std::io::ErrorKind::PermissionDenied);
    if !refused {
        return error.into();
    }
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    anyhow!(
        "perf_event_open was refused (kernel.perf_event_paranoid is {}). On this kernel, \
         attaching needs CAP_SYS_ADMIN too",
        level.trim()
    )
}

/// Each probe may take two descriptors. Call it after the job has inherited the usual limit.
pub fn raise_file_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

#[cfg(test)]
mod tests {
    use super::Release;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn knows_which_kernels_break_return_probes_under_seccomp() {
        let breaks = |name| Release::parse(name).seccomp_breaks_return_probes();
        assert!(["6.11.0-19-generic", "6.12.13", "6.13.2-arch1"].into_iter().all(breaks));
        assert!(!["5.15.0-91", "6.10.14", "6.12.14", "6.13.3", "6.14"].into_iter().any(breaks));
    }
}
