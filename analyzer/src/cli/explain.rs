//! `explain`: the verdict, the line and the fix.

use super::reports::{Format, Scope, analyse};
use super::{Status, open};
use crate::findings::Severity;
use crate::{render, report};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze explain capture.ingcap
  ingero-analyze explain captures/ --since 300s --per-process
  ingero-analyze explain node*.ingcap --markdown
  ingero-analyze explain snapshot.pickle --fail-on medium")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    options: ExplainOptions,
}

#[derive(clap::Args)]
pub(super) struct ExplainOptions {
    /// Add each process's CUDA calls: counts, latency and trend
    #[arg(long)]
    per_process: bool,
    /// Show every finding in full, with whole stacks
    #[arg(long)]
    stacks: bool,
    /// Exit with 1 if a finding is at least this severe
    #[arg(long, value_name = "SEVERITY")]
    fail_on: Option<Severity>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let input = open(&args.inputs)?;
    explain_input(&input, &args.options)
}

pub(super) fn explain_input(
    input: &crate::input::Input,
    options: &ExplainOptions,
) -> Result<Status> {
    let mut report = analyse(&input.recordings, &options.scope.filter(), |analysis| {
        Ok(report::explain::explain(analysis, options.per_process))
    })?;
    report.add_unread(&input.warnings);
    options.format.print(&report, || render::explain::explain(&report, options.stacks))?;
    let met = options.fail_on.is_some_and(|limit| report.worst() >= Some(limit));
    Ok(if met { Status::Failed } else { Status::Reported })
}
