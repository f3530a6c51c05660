//! `simulate`: replays a capture under other allocator settings.

use super::reports::{Scope, analyse};
use super::{Status, open, print, warn};
use crate::allocator::version::Version;
use crate::render::{plain, simulate};
use crate::units::parse_bytes;
use crate::whatif::{self, Change, Options};
use anyhow::Result;
use rayon::prelude::*;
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
    /// Replay on a card of this size, such as 40GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    capacity: Option<u64>,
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
        breadth: crate::whatif::Breadth::All,
        changes: if args.conf.is_empty() { Change::ALL.to_vec() } else { Vec::new() },
        confs: args.conf,
        capacity: args.capacity,
        smallest_capacity: !args.quick,
    };

    let results = analyse(&input.recordings, &args.scope.filter(), |analysis| {
        let mut results = Vec::new();
        for (recording, timeline) in &analysis.parts {
            let search = |allocator| whatif::search(recording, timeline, allocator, &options);
            results.extend(timeline.allocators.par_iter().map(search).collect::<Result<Vec<_>>>()?);
        }
        Ok(results)
    })?;
    if !args.json {
        let document = simulate::document(&results);
        return print(&if args.markdown { document.to_markdown() } else { document.to_text() });
    }
    if results.iter().all(|result| result.unavailable.is_some()) {
        warn(
            results
                .first()
                .and_then(|result| result.unavailable.as_deref())
                .unwrap_or(simulate::NOTHING),
        );
    }
    print(&plain::json(&simulate::json(&results))?)
}
