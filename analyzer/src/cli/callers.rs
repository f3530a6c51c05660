//! `callers`: the lines that allocate most.

use super::reports::{Format, Scope, analyse};
use super::{Status, open};
use crate::report::callers::Order;
use crate::{render, report};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze callers capture.ingcap
  ingero-analyze callers capture.ingcap --by category
  ingero-analyze callers capture.ingcap --by time --top 5 --stacks")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// What to rank by
    #[arg(long, value_enum, default_value_t)]
    by: Order,
    /// How many lines to list
    #[arg(long, default_value_t = 15)]
    top: usize,
    /// Show whole stacks
    #[arg(long)]
    stacks: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let callers = analyse(&open(&args.inputs)?.recordings, &args.scope.filter(), |analysis| {
        Ok(report::callers::callers(analysis, args.by, args.top))
    })?;
    args.format.print(&callers, || render::processes::callers(&callers, args.stacks))
}
