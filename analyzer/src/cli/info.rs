//! `info`: what is inside a capture, and whether it is whole.

use super::reports::{Format, analyse};
use super::{Status, open};
use crate::timeline::Filter;
use crate::{render, report};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ingero-analyze info capture.ingcap")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let input = open(&args.inputs)?;
    let info = analyse(&input.recordings, &Filter::default(), |analysis| {
        Ok(report::info::info(analysis, &input.warnings))
    })?;
    args.format.print(&info, || render::info::info(&info))
}
