//! `mcp`: serves captures to an assistant, on standard input and output.

use super::{Status, warn};
use crate::mcp;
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
    // A folder may well be empty until the assistant has run the job.
    let may_be_empty = args.inputs.iter().all(|path| path.is_dir());
    let inputs = mcp::Inputs::new(args.inputs);
    match inputs.all() {
        Ok(input) => input.warnings.iter().for_each(|warning| warn(warning)),
        Err(error) if may_be_empty => warn(&format!("{error:#}")),
        Err(error) => return Err(error),
    }
    mcp::serve(inputs, Duration::from_nanos(args.timeout))?;
    Ok(Status::Reported)
}
