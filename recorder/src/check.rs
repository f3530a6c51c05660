//! Whether this node can record, and what to do if it cannot.

use crate::cli::EngineChoice;
use crate::discover::procfs;
use crate::kernel::{self, Probes, Release};
use crate::{gpus, preload, status};
use anyhow::{Result, anyhow, bail};
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::process::ExitCode;

#[derive(Clone, Copy)]
pub enum Capability {
    DacOverride = 1,
    DacReadSearch = 2,
    Kill = 5,
    SysPtrace = 19,
    SysAdmin = 21,
    Perfmon = 38,
    Bpf = 39,
}

impl Capability {
    pub fn is_held(self) -> bool {
        let effective = procfs::status_field(std::process::id(), "CapEff");
        let bits = effective.and_then(|hex| u64::from_str_radix(&hex, 16).ok());
        bits.is_some_and(|bits| bits >> self as u32 & 1 == 1)
    }
}

fn kernel_is_new_enough() -> Result<String> {
    let name = kernel::release_name();
    // Red Hat's 5.14 has the features of later kernels.
    if Release::parse(&name) < Release(5, 15, 0) && !name.contains(".el") {
        bail!("Linux {name} is too old: the probes need 5.15. Boot a newer kernel");
    }
    Ok(format!("Linux {name}"))
}

fn kernel_has_features() -> Result<String> {
    for (path, what, option) in [
        ("/sys/kernel/btf/vmlinux", "type information", "CONFIG_DEBUG_INFO_BTF"),
        ("/sys/bus/event_source/devices/uprobe", "uprobes", "CONFIG_UPROBE_EVENTS"),
    ] {
        if !Path::new(path).exists() {
            bail!(
                "the kernel offers no {what} ({path} is missing). Boot one built with {option}=y. \
                 In a container, mount /sys, and use a runtime that shares the host's kernel"
            );
        }
    }
    Ok("BTF and uprobes are present".into())
}

fn proc_is_ours() -> Result<String> {
    let own = std::fs::read_link("/proc/self").ok();
    if own.as_deref() != Some(Path::new(&std::process::id().to_string())) {
        bail!("/proc does not show this PID namespace. Mount it with: mount -t proc proc /proc");
    }
    Ok("/proc shows this PID namespace".into())
}

fn has_permission() -> Result<String> {
    let missing = [(Capability::Bpf, "CAP_BPF"), (Capability::Perfmon, "CAP_PERFMON")]
        .into_iter()
        .filter(|(capability, _)| !capability.is_held() && !Capability::SysAdmin.is_held())
        .map(|(_, name)| name)
        .collect::<Vec<_>>();
    if !missing.is_empty() {
        let program = std::env::current_exe().unwrap_or_else(|_| "ingero-record".into());
        bail!(
            "no permission to load eBPF probes: this process lacks {}. Run it as root:\n    \
             sudo {} ...\nA job started that way still runs as you, with your environment. In a \
             container, add the capabilities BPF, PERFMON, SYS_PTRACE and DAC_READ_SEARCH",
            missing.join(" and "),
            program.display()
        );
    }
    Ok("may load eBPF probes".into())
}

const REQUIREMENTS: [fn() -> Result<String>; 4] =
    [kernel_is_new_enough, kernel_has_features, proc_is_ours, has_permission];

/// Fails with the first thing that rules eBPF out.
pub fn require_ebpf() -> Result<()> {
    REQUIREMENTS.iter().try_for_each(|requirement| requirement().map(drop))
}

const WAY_OUT: &str =
    "Without privilege, a job can be recorded from its start: ingero-record -- COMMAND";

pub fn with_way_out(refusal: anyhow::Error) -> anyhow::Error {
    anyhow!("{refusal:#}\n{WAY_OUT}")
}

/// Fails with the first thing that rules out every engine that may be used.
pub fn require(engine: EngineChoice, runs_job: bool) -> Result<()> {
    match (engine, runs_job) {
        (EngineChoice::Preload, false) => {
            bail!("the preload engine cannot join a running process or watch a node.\n{WAY_OUT}")
        }
        (EngineChoice::Preload | EngineChoice::Auto, true) => proc_is_ours().map(drop),
        _ => require_ebpf().map_err(with_way_out),
    }
}

fn preload_works() -> Result<String> {
    proc_is_ours()?;
    let library = preload::try_starting()?;
    Ok(format!("a command can be recorded without privilege, through {}", library.display()))
}

/// Proves that probes load and attach, in a throwaway child.
fn tried_probes() -> Result<Probes> {
    let (mut probes, _) = Probes::load(256 << 10)?;
    probes.try_attaching()?;
    Ok(probes)
}

fn sees_other_users() -> Result<String> {
    let reads = Capability::DacReadSearch.is_held() || Capability::DacOverride.is_held();
    if !reads || !Capability::SysPtrace.is_held() {
        bail!(
            "other users' jobs cannot be recorded without CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH"
        );
    }
    Ok("may read other users' processes".into())
}

fn sees_whole_node() -> Result<String> {
    if !procfs::in_host_pid_namespace() {
        bail!(
            "only this PID namespace can be recorded. For the whole node, start the container \
             with --pid=host, or hostPID: true"
        );
    }
    Ok("sees every process on the node".into())
}

fn return_probes_are_safe(survive_seccomp: bool) -> Result<String> {
    if !survive_seccomp {
        bail!(
            "on this kernel a return probe can crash a process under seccomp, so such processes \
             (most containers) are recorded without CUDA calls. Linux 6.12.14 and 6.13.3 fix it"
        );
    }
    Ok("return probes are safe under seccomp".into())
}

fn has_pressure() -> Result<String> {
    std::fs::read("/proc/pressure/cpu")
        .map(|_| "CPU and memory pressure are reported".into())
        .map_err(|_| anyhow!("CPU and memory pressure will be left out. Boot with psi=1 for them"))
}

fn has_nvml(library: Option<&Path>) -> Result<String> {
    let found = gpus::list(library).map_err(|error| {
        anyhow!("{error}. GPU totals and other processes' memory will be unknown; see --nvml")
    })?;
    let names = found.iter().map(|gpu| format!("{} ({})", gpu.name, status::size(gpu.total_bytes)));
    Ok(format!("NVML lists {}", names.collect::<Vec<_>>().join(", ")))
}

/// What eBPF requires, and what it can do without.
fn ebpf_outcomes() -> (Vec<Result<String>>, Vec<Result<String>>) {
    let mut required = Vec::from_iter(REQUIREMENTS.map(|requirement| requirement()));
    let mut optional = Vec::new();
    if required.iter().all(Result::is_ok) {
        required.push(tried_probes().map(|probes| {
            let under_seccomp = return_probes_are_safe(probes.return_probes_survive_seccomp);
            optional = vec![sees_other_users(), sees_whole_node(), under_seccomp];
            format!("the probes load, and attach through {}", probes.attachment_name())
        }));
    }
    (required, optional)
}

fn line(outcome: Result<String>, is_required: bool) -> String {
    let (label, code) = match (&outcome, is_required) {
        (Ok(_), _) => ("ok  ", 32),
        (Err(_), true) => ("FAIL", 31),
        (Err(_), false) => ("note", 33),
    };
    let colour = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let label = if colour { format!("\x1b[{code}m{label}\x1b[0m") } else { label.into() };
    let detail = outcome.unwrap_or_else(|error| format!("{error:#}"));
    format!("{label}  {}\n", detail.replace('\n', "\n      "))
}

/// The `check` command.
pub fn report(engine: EngineChoice, nvml: Option<&Path>) -> ExitCode {
    let (ebpf, mut optional) =
        (engine != EngineChoice::Preload).then(ebpf_outcomes).unwrap_or_default();
    let preload = Vec::from_iter((engine != EngineChoice::Ebpf).then(preload_works));
    let works = |all: &[Result<String>]| !all.is_empty() && all.iter().all(Result::is_ok);
    let (has_ebpf, has_preload) = (works(&ebpf), works(&preload));
    let can_record = has_ebpf || has_preload;

    optional.extend([has_pressure(), has_nvml(nvml)]);
    let required = ebpf.into_iter().chain(preload).map(|outcome| line(outcome, !can_record));
    let mut text: String = required.chain(optional.into_iter().map(|it| line(it, false))).collect();
    text += match (has_ebpf, has_preload) {
        (true, _) => "\nThis node can record.\n",
        (false, true) => "\nThis node can record a command: ingero-record -- COMMAND\n",
        (false, false) => "\nThis node cannot record yet.\n",
    };
    let _ = std::io::stdout().write_all(text.as_bytes());
    if can_record { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
