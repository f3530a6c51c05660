//! Loads the probes, attaches them, and hands out their maps.

mod feed;
mod hooks;
mod multi;
pub mod pause;
mod trial;
pub mod watchdog;

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, HashMap, MapData, RingBuf};
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachLocation, UProbeAttachPoint, UProbeLink, UProbeScope};
use aya::{Btf, Ebpf, EbpfLoader};
use ingero_probes as abi;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::{ClockId, clock_gettime};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, RwLock};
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
        self.probe == abi::PROBE_CALL
    }
}

/// Attached probes. Dropping it detaches them, which takes the kernel tens of milliseconds.
#[expect(dead_code, reason = "held only to be dropped")]
pub enum Link {
    Multi(OwnedFd),
    Perf(UProbeLink),
}

/// The kernel takes perf events off one by one, about 70 ms each, under the lock that attaching
/// needs too. So an attachment, for which a job may be paused, holds this to go first.
static ATTACHING: RwLock<()> = RwLock::new(());
/// Keeps the queue for the kernel's lock to one.
static DETACHING: Mutex<()> = Mutex::new(());

pub fn detach_in_background(links: Vec<Link>) {
    /// It only closes descriptors, and a node may have one for each of many processes.
    const STACK_BYTES: usize = 64 << 10;
    let detach = |link: Link| {
        let _turn = matches!(link, Link::Perf(_)).then(|| (DETACHING.lock(), ATTACHING.read()));
        drop(link);
    };
    if !links.is_empty() {
        // If no thread can be had, the links are dropped here.
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let _ = thread.spawn(move || links.into_iter().for_each(detach));
    }
}

type Table<K, V> = HashMap<MapData, K, V>;

/// Flags of an insertion into a table.
pub const ONLY_IF_NEW: u64 = 1;
const ONLY_IF_PRESENT: u64 = 2;

/// The end of the ring that is kept for vital records is this part of it,
const VITAL_SHARE: u32 = 4;
/// and at most this. It holds an OOM with the deepest stack, all of whose functions are new.
const MOST_VITAL_BYTES: u32 = 1 << 20;
/// A verifier's log runs to megabytes, and its end has the reason.
const LOG_BYTES_SHOWN: usize = 1500;

/// The maps of the thread that attaches.
pub struct Probes {
    ebpf: Ebpf,
    multi: Option<multi::Programs>,
    hooks: hooks::Hooks,
    /// False until a trial has shown it.
    pub return_probes_survive_seccomp: bool,
    pub wakeups: RingBuf<MapData>,
    pub processes: Table<u32, abi::Process>,
    pub pauses: Table<u32, u64>,
    pub interpreters: Table<u32, abi::Interpreter>,
    pub totals_wanted: Table<u32, u32>,
    config: Array<MapData, abi::Config>,
}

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
            let text = format!("{error:#}");
            let end = &text[text.ceil_char_boundary(text.len().saturating_sub(LOG_BYTES_SHOWN))..];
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
        let hooks = hooks::Hooks::load(&mut ebpf, &btf)?;
        let feed = feed::Maps::take_from(&mut ebpf)?;
        let mut probes = Self {
            wakeups: take(&mut ebpf, "wakeups")?,
            processes: take(&mut ebpf, "processes")?,
            pauses: take(&mut ebpf, "pauses")?,
            interpreters: take(&mut ebpf, "interpreters")?,
            totals_wanted: take(&mut ebpf, "totals_wanted")?,
            config: take(&mut ebpf, "config")?,
            return_probes_survive_seccomp: false,
            hooks,
            multi,
            ebpf,
        };
        let vital_bytes = (buffer_bytes / VITAL_SHARE).min(MOST_VITAL_BYTES);
        probes.configure(|config| config.ordinary_bytes = buffer_bytes - vital_bytes)?;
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
        let (mut links, _first_in_line) = (Vec::new(), ATTACHING.write());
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

    /// Proves on a throwaway child that probes attach, and learns what they would harm.
    pub fn try_attaching(&mut self) -> Result<()> {
        self.return_probes_survive_seccomp = trial::run(self)?;
        Ok(())
    }

    /// Attaches the hooks that cost every process on the node something.
    pub fn watch(&mut self) -> Result<()> {
        self.hooks.watch(&mut self.ebpf)
    }

    /// Takes those hooks off. A process that loads a GPU library still brings a wakeup.
    pub fn rest(&mut self) {
        self.hooks.rest(&mut self.ebpf);
    }

    /// Whether the watchdog had to resume the process.
    pub fn pause_was_abandoned(&self, pid: u32) -> bool {
        self.pauses.get(&pid, 0).is_ok_and(|began| began == u64::from(abi::PAUSE_ABANDONED))
    }

    /// Whether each probe is a link of its own, and so is slow to take off.
    pub fn attaches_singly(&self) -> bool {
        self.multi.is_none()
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
    fn reads_the_releases_of_distributions() {
        assert_eq!(Release::parse("6.11.0-19-generic"), Release(6, 11, 0));
        assert_eq!(Release::parse("6.14"), Release(6, 14, 0));
        assert!(Release::parse("5.15.0-91") > Release::parse("5.4.280"));
    }
}
