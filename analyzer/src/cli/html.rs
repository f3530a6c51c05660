//! `report`: one HTML file that works offline.

use super::reports::{Scope, analyse};
use super::{Status, open, output};
use crate::input::{Input, recording::Recording};
use crate::render::html::html;
use crate::render::plain::plain;
use crate::render::plan::headline;
use crate::report::explain::explored;
use crate::report::page::{Difference, Sizes, page};
use crate::report::plan::{Question, plan};
use crate::report::{Analysis, diff::diff};
use crate::timeline::{Filter, Timeline};
use crate::units::bytes;
use anyhow::Result;
use ingcap::Source;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze report capture.ingcap -o report.html
  ingero-analyze report captures/ --since 10m --pid 4242
  ingero-analyze report before.ingcap after.ingcap
  ingero-analyze report batch4.ingcap batch8.ingcap --sizes 4,8")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots. Two runs of one job are compared
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The file to write; - is standard output
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
    /// The batch size or length of each input, in order. The peak is then drawn against it
    #[arg(long, value_delimiter = ',', value_name = "N,N")]
    sizes: Vec<u64>,
    #[command(flatten)]
    scope: Scope,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let filter = args.scope.filter();
    // With sizes, each input is a run of its own. Without, they may be the files of one.
    let each = if args.sizes.is_empty() { args.inputs.len() } else { 1 };
    let inputs = args.inputs.chunks(each).map(open).collect::<Result<Vec<_>>>()?;
    let sizes =
        (!args.sizes.is_empty()).then(|| sizes(&inputs, &args.sizes, &filter)).transpose()?;
    let recordings: Vec<_> = inputs.iter().flat_map(|input| input.recordings.clone()).collect();
    let text = analyse(&recordings, &filter, |analysis| {
        let (mut report, evidence) = explored(analysis);
        inputs.iter().for_each(|input| report.add_unread(&input.warnings));
        let mut page = page(analysis, &evidence, &report);
        if let ([_, _], [(before, first), (after, second)]) =
            (&args.inputs[..], &analysis.parts[..])
            && sizes.is_none()
            && are_separate_runs(first, second)
        {
            page.difference = Some(difference(before, after, &filter)?);
        }
        page.sizes = sizes;
        Ok(html(&page, &report)?)
    })?;
    output::write(&args.output, &args.inputs, |out| Ok(out.write_all(text.as_bytes())?))?;
    if args.output.as_os_str() != "-" {
        let (name, size) = (args.output.to_string_lossy(), bytes(text.len() as u64));
        let _ = writeln!(io::stderr(), "Wrote {} ({size}). Open it in a browser.", plain(&name));
    }
    Ok(Status::Reported)
}

/// Two files may also be parts of one job: its ranks, or the snapshots that they dumped.
fn are_separate_runs(first: &Timeline, second: &Timeline) -> bool {
    let ranks = |timeline: &Timeline| -> Vec<u32> {
        timeline.gpu_processes().filter_map(|(_, process)| process.info.rank()).collect()
    };
    let on_the_clock = |timeline: &Timeline| {
        let started = timeline.capture.as_ref().map_or(0, |capture| capture.started_unix_ns);
        started.saturating_add(timeline.start_ns)..=started.saturating_add(timeline.end_ns)
    };
    let (ours, theirs) = (ranks(first), ranks(second));
    let are_peers = match (ours.is_empty() || theirs.is_empty(), first.source()) {
        (false, _) => !ours.iter().any(|rank| theirs.contains(rank)),
        (true, Source::Snapshot) => {
            let (one, other) = (on_the_clock(first), on_the_clock(second));
            one.start() <= other.end() && other.start() <= one.end()
        }
        (true, _) => false,
    };
    !are_peers && !first.allocators.is_empty() && !second.allocators.is_empty()
}

fn difference(before: &Recording, after: &Recording, filter: &Filter) -> Result<Difference> {
    let alone = |recording| Analysis::new(std::slice::from_ref(recording), filter, &|_| {});
    let (before, after) = (alone(before)?, alone(after)?);
    Ok(Difference::new(diff(&before, &after, None)?, &before, &after))
}

fn sizes(inputs: &[Input], sizes: &[u64], filter: &Filter) -> Result<Sizes> {
    let runs = inputs.iter().map(|input| Analysis::new(&input.recordings, filter, &|_| {}));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let plan = plan(&runs, &Question { sizes: sizes.to_vec(), ..Question::default() })?;
    Ok(Sizes::new(headline(&plan), plan, &runs))
}
