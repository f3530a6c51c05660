//! `simulate`: replays a capture under other allocator settings.

use super::{Status, open, print, warn};
use crate::allocator::version::Version;
use crate::render::{plain, simulate};
use crate::timeline::{Filter, Timeline};
use crate::units::{parse_bytes, parse_duration};
use crate::whatif::{self, Change, Options};
use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish};
use rayon::prelude::*;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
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
    /// Only the last part of the capture, such as 300s
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    since: Option<u64>,
    /// Only this process
    #[arg(long)]
    pid: Option<u32>,
    /// Only this device, as the process numbers it
    #[arg(long)]
    device: Option<u8>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args) -> Result<Status> {
    // The newest parser accepts the most, so what it refuses need not wait for the capture.
    for conf in &args.conf {
        whatif::check_conf(conf, Version::NEWEST)?;
    }
    let input = open(&args.input)?;
    let filter = Filter { since_ns: args.since, pid: args.pid, device: args.device };
    let options = Options {
        changes: if args.conf.is_empty() { Change::ALL.to_vec() } else { Vec::new() },
        confs: args.conf,
        capacity: args.capacity,
        smallest_capacity: !args.quick,
    };

    let spinner =
        ProgressBar::new_spinner().with_message("Replaying").with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(200));
    let mut results = Vec::new();
    for recording in &input.recordings {
        let timeline = Timeline::build(recording, &filter, &|_| {})?;
        let search = |allocator| whatif::search(recording, &timeline, allocator, &options);
        results.extend(timeline.allocators.par_iter().map(search).collect::<Result<Vec<_>>>()?);
    }
    drop(spinner);

    let filtered = args.pid.is_some() || args.device.is_some() || args.since.is_some();
    ensure!(
        !results.is_empty(),
        "nothing to replay: no process{} used GPU memory",
        if filtered { " that --pid, --device and --since select" } else { " in the input" }
    );
    if args.json && results.iter().all(|result| result.unavailable.is_some()) {
        results
            .iter()
            .flat_map(|result| &result.unavailable)
            .take(1)
            .for_each(|reason| warn(reason));
    }
    print(&if args.json {
        plain::json(&simulate::json(&results))?
    } else {
        simulate::text(&results)
    })
}
