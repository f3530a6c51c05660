//! `mcp`: serves captures to an assistant, on standard input and output.

use super::{Status, open};
use crate::units::parse_duration;
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
#[command(after_help = "Example, for Claude Code:
  claude mcp add ingero -- ingero-analyze mcp /data/capture.ingcap")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The longest that a tool may take to answer
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "20s")]
    timeout: u64,
}

pub(super) fn run(args: Args) -> Result<Status> {
    ensure!(
        !args.inputs.iter().any(|path| path.as_os_str() == "-" || path.as_os_str() == "/dev/stdin"),
        "standard input carries the protocol, so name the capture's file"
    );
    ensure!(args.timeout > 0, "--timeout must be more than zero");
    crate::mcp::serve(open(&args.inputs)?, Duration::from_nanos(args.timeout))?;
    Ok(Status::Reported)
}
