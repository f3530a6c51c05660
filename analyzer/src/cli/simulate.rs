//! `simulate`: replays a capture under other allocator settings.

use super::reports::{Scope, analyse};
use super::{Status, columns, open, print, warn};
use crate::allocator::version::Version;
use crate::render::{plain, simulate};
use crate::report;
use crate::whatif::{self, Capacity, Options};
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze simulate capture.ingcap
  ingero-analyze simulate capture.ingcap --conf '' --conf expandable_segments:True
  ingero-analyze simulate snapshot.pickle --capacity 40GiB")]
pub(super) struct Args {
    /// A capture, a folder of them, or a PyTorch snapshot
    #[arg(required = true)]
    input: Vec<PathBuf>,
    /// A whole value of PYTORCH_CUDA_ALLOC_CONF to try; '' is the default. May be repeated.
    /// Without it, a set of settings and code changes is searched
    #[arg(long, value_name = "SETTINGS")]
    conf: Vec<String>,
    /// Replay on another card: a model such as H100, the size that it is sold as, such as 24GB,
    /// or an exact size such as 40GiB
    #[arg(long, value_name = "CARD")]
    capacity: Option<Capacity>,
    /// Keep room on another card for the other processes that shared the recorded one
    #[arg(long, alias = "with-neighbors")]
    with_neighbours: bool,
    /// Skip the search for the smallest capacity, which takes most of the time
    #[arg(long)]
    quick: bool,
    #[command(flatten)]
    scope: Scope,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print Markdown, to paste into an issue
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub(super) fn run(args: Args) -> Result<Status> {
    // The newest parser accepts the most, so what it refuses need not wait for the capture.
    for conf in &args.conf {
        whatif::check_conf(conf, Version::NEWEST)?;
    }
    let input = open(&args.input)?;
    let options = Options {
        capacity: args.capacity,
        with_neighbours: args.with_neighbours,
        smallest_capacity: !args.quick,
        ..Options::trying(args.conf)
    };
    let report = analyse(&input.recordings, &args.scope.filter(), |analysis| {
        report::simulate::simulate(analysis, &options, usize::MAX)
    })?;
    if !args.json {
        let document = simulate::document(&report);
        return print(&if args.markdown {
            document.to_markdown()
        } else {
            document.to_terminal(columns())
        });
    }
    if let Some(why) = simulate::why_empty(&report) {
        warn(&why);
    }
    print(&plain::json(&report)?)
}
