//! The command line.

use clap::error::{ContextKind, ContextValue};
use clap::{Parser, Subcommand, ValueEnum};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  Run a job and record it:
    ingero-record -o capture.ingcap -- python train.py
  The same through eBPF, which loads nothing into the job. It runs as you, with your environment:
    sudo \"$(which ingero-record)\" -o capture.ingcap -- python train.py
  Attach to a running job for ten minutes:
    sudo ingero-record --pid 4242 --duration 10m
  Keep the last gibibyte of every job on the node:
    sudo ingero-record -o /var/lib/ingero/ --max-size 1GiB
  Then, on any machine:
    ingero-analyze explain capture.ingcap";

/// Records the GPU memory events of an unmodified job.
///
/// With COMMAND it records that command and its children, and exits as the command did. With
/// --pid it records a running process and its children. With neither it records the whole node
/// until Ctrl-C or SIGTERM. Those two need eBPF, and so root.
#[derive(Debug, Parser)]
#[command(name = "ingero-record", version, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
#[command(subcommand_value_name = "ACTION", subcommand_help_heading = "Actions")]
pub struct Cli {
    #[command(subcommand)]
    pub action: Option<Action>,

    /// The capture file, a folder of them, or - for standard output [default: ingero-DATE-TIME.ingcap]
    #[arg(short, long, value_name = "FILE|DIR")]
    pub output: Option<PathBuf>,

    /// Attach to a running process
    #[arg(short, long, conflicts_with = "command")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: Option<u32>,

    /// How to watch the job
    #[arg(long, value_enum, default_value_t = EngineChoice::Auto)]
    pub engine: EngineChoice,

    /// What to record
    #[arg(long, value_enum, default_value_t = Level::Tensor)]
    pub level: Level,

    /// Leave out Python stacks
    #[arg(long)]
    pub no_stack: bool,

    /// Stop recording after this long, such as 90s or 10m. The job carries on
    #[arg(long, value_parser = parse_duration)]
    pub duration: Option<Duration>,

    /// A file stops at this size. A folder keeps to it by deleting its oldest files, and those
    /// around an out-of-memory error last
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_size: Option<u64>,

    /// Replace the capture file if it exists
    #[arg(short, long)]
    pub force: bool,

    /// Who runs COMMAND and owns the capture [default: whoever called sudo]
    #[arg(long, value_name = "NAME|UID")]
    pub user: Option<String>,

    /// Never pause COMMAND while eBPF probes are attached to a library that it has just loaded. Its
    /// first events may then be missed
    #[arg(long)]
    pub no_pause: bool,

    /// The buffer for events. Raise it if events are lost
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = parse_buffer)]
    pub buffer: u32,

    /// The NVML library, where the system does not find it
    #[arg(long, value_name = "PATH")]
    pub nvml: Option<PathBuf>,

    /// Show the live status line even beside COMMAND's output, or without a terminal
    #[arg(long, conflicts_with = "quiet")]
    pub status: bool,

    /// Print only warnings and errors
    #[arg(short, long)]
    pub quiet: bool,

    /// The job to run
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

#[derive(Debug, Subcommand)]
pub enum Action {
    /// Say whether this node can record, and if not, what to do
    Check {
        /// The engine that has to work
        #[arg(long, value_enum, default_value_t = EngineChoice::Auto)]
        engine: EngineChoice,

        /// The NVML library, where the system does not find it
        #[arg(long, value_name = "PATH")]
        nvml: Option<PathBuf>,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum EngineChoice {
    /// eBPF where it is allowed, and otherwise preload
    Auto,
    /// From the kernel. It needs root, and loads nothing into the job
    Ebpf,
    /// Through a small library in the job. It needs no privilege, but only records a COMMAND
    Preload,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Level {
    /// Every tensor of PyTorch's allocator, and CUDA calls
    Tensor,
    /// Only CUDA calls: cheaper, but fragmentation cannot be seen
    Driver,
}

impl Cli {
    pub fn parse_or_exit() -> Self {
        Self::try_parse().unwrap_or_else(|mut error| {
            // Most likely the `--` before a job was forgotten.
            let stray = [ContextKind::InvalidSubcommand, ContextKind::InvalidArg];
            let word = stray.into_iter().find_map(|kind| Some(error.get(kind)?.to_string()));
            if let Some(word) = word.filter(|word| !word.starts_with('-')) {
                let tip =
                    format!("to record a job, put '--' before it: ingero-record -- {word} ...");
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            }
            error.exit()
        })
    }
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    match ingcap::units::parse_duration(text) {
        Some(duration) if !duration.is_zero() => Ok(duration.min(CENTURY)),
        _ => Err("expected a time above zero, such as 90s, 10m or 2h".into()),
    }
}

fn parse_size(text: &str) -> Result<u64, String> {
    match ingcap::units::parse_size(text) {
        Some(bytes) if bytes >= 4096 => Ok(bytes),
        Some(_) => Err("the least size is 4KiB".into()),
        None => Err("expected a size such as 500MiB or 1GiB, or plain bytes".into()),
    }
}

fn parse_buffer(text: &str) -> Result<u32, String> {
    match parse_size(text)? {
        bytes @ 0x4_0000..=0x4000_0000 => Ok(bytes.next_power_of_two() as u32),
        _ => Err("expected a size from 256KiB to 1GiB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        let sizes = ["1GiB", "1.5M", "2 MB", "65536"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [1 << 30, 3 << 19, 2_000_000, 65536]);
        for bad in ["", "GiB", "-1GiB", "0", "3 parsecs", "nan"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn durations_take_units_or_seconds() {
        assert_eq!(parse_duration("10m"), Ok(Duration::from_secs(600)));
        assert_eq!(parse_duration("1.5"), Ok(Duration::from_millis(1500)));
        assert!(parse_duration("0s").is_err() && parse_duration("-3").is_err());
    }

    #[test]
    fn a_job_keeps_its_own_options_and_may_be_named_check() {
        let cli = Cli::parse_from(["ingero-record", "-o", "x", "--", "check", "--pid", "3"]);
        assert_eq!(cli.command, ["check", "--pid", "3"]);
        assert!(cli.action.is_none() && cli.pid.is_none());
    }
}
