//! `diff`: what changed between two runs.

use super::reports::{Format, analyse};
use super::{Status, open};
use crate::findings::Severity;
use crate::report::budget::Increase;
use crate::timeline::Filter;
use crate::{render, report};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze diff before.ingcap after.ingcap
  ingero-analyze diff main.ingcap change.ingcap --max-increase 5% --markdown")]
pub(super) struct Args {
    /// The run before the change
    before: PathBuf,
    /// The run after it
    after: PathBuf,
    /// Exit with 1 on a new OOM, or if peak allocated memory grew by more than this, such as 5% or 1GiB
    #[arg(long, value_name = "AMOUNT")]
    max_increase: Option<Increase>,
    /// Exit with 1 if a finding that is new, or has got worse, is at least this severe
    #[arg(long, value_name = "SEVERITY")]
    fail_on: Option<Severity>,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let (before, after, all) = (open(&[args.before])?, open(&[args.after])?, Filter::default());
    let diff = analyse(&before.recordings, &all, |first| {
        analyse(&after.recordings, &all, |second| {
            report::diff::diff(first, second, args.max_increase)
        })
    })?;
    args.format.print(&diff, || render::diff::diff(&diff))?;
    let met = args.fail_on.is_some_and(|limit| diff.worsened >= Some(limit));
    Ok(Status::failing_if(met || diff.budget.is_some_and(|budget| budget.broken)))
}
