//! `diff`: what changed between two runs.

use super::reports::{Format, analyse};
use super::{Status, open};
use crate::timeline::Filter;
use crate::{render, report};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ingero-analyze diff before.ingcap after.ingcap")]
pub(super) struct Args {
    /// The run before the change
    before: PathBuf,
    /// The run after it
    after: PathBuf,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let (before, after, all) = (open(&[args.before])?, open(&[args.after])?, Filter::default());
    let before = analyse(&before.recordings, &all, |analysis| {
        Ok(report::explain::without_replay(analysis))
    })?;
    let diff = analyse(&after.recordings, &all, |analysis| report::diff::diff(&before, analysis))?;
    args.format.print(&diff, || render::diff::diff(&diff))
}
