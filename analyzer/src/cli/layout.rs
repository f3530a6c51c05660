//! `layout`: the allocator's segments at one moment.

use super::reports::{Format, Scope, analyse};
use super::{Status, columns, open};
use crate::report::layout::At;
use crate::{render, report};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze layout capture.ingcap
  ingero-analyze layout capture.ingcap --at 90s --pid 4242")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// oom, peak, end, or a time since the capture began [default: the OOM, else the peak]
    #[arg(long, value_name = "MOMENT")]
    at: Option<At>,
    /// How many rows of segments to show
    #[arg(long, default_value_t = 24)]
    rows: usize,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let at = args.at.unwrap_or_default();
    let layouts = analyse(&open(&args.inputs)?.recordings, &args.scope.filter(), |analysis| {
        report::layout::layouts(analysis, at)
    })?;
    args.format.print(&layouts, || render::layout::layouts(&layouts, args.rows, columns()))
}
