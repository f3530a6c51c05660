//! Whether this node can record, and what to do if it cannot.

use crate::discover::procfs;
use crate::kernel::{self, Probes, Release};
use crate::{gpus, status};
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

/// Fails with the first thing that rules recording out.
pub fn require() -> Result<()> {
    REQUIREMENTS.iter().try_for_each(|requirement| requirement().map(drop))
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

/// The `check` command.
pub fn report(nvml: Option<&Path>) -> ExitCode {
    let mut required =
        REQUIREMENTS.map(|requirement| requirement()).into_iter().collect::<Vec<_>>();
    let mut under_seccomp = None;
    if required.iter().all(Result::is_ok) {
        required.push(tried_probes().map(|probes| {
            under_seccomp = Some(return_probes_are_safe(probes.return_probes_survive_seccomp));
            format!("the probes load, and attach through {}", probes.attachment_name())
        }));
    }
    let can_record = required.iter().all(Result::is_ok);
    let optional = [sees_other_users(), sees_whole_node()].into_iter().chain(under_seccomp);
    let optional = optional.chain([has_pressure(), has_nvml(nvml)]);

    let colour = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut text = String::new();
    let required = required.into_iter().map(|outcome| (outcome, ("FAIL", 31)));
    for (outcome, failure) in required.chain(optional.map(|outcome| (outcome, ("note", 33)))) {
        let (label, code) = if outcome.is_ok() { ("ok  ", 32) } else { failure };
        let label = if colour { format!("\x1b[{code}m{label}\x1b[0m") } else { label.into() };
        let detail = outcome.unwrap_or_else(|error| format!("{error:#}"));
        text += &format!("{label}  {}\n", detail.replace('\n', "\n      "));
    }
    text +=
        if can_record { "\nThis node can record.\n" } else { "\nThis node cannot record yet.\n" };
    let _ = std::io::stdout().write_all(text.as_bytes());
    if can_record { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
