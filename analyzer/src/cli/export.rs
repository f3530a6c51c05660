//! `export`: a capture in another tool's format.

use super::reports::analyse;
use super::{Status, open, output, warn};
use crate::export::{parquet, perfetto, torch};
use crate::input::recording::Recording;
use crate::report::Analysis;
use crate::tables::{Data, TABLES};
use crate::timeline::{Filter, History};
use crate::units::{count, parse_duration};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze export oom.pickle --to ingcap -o oom.ingcap
  ingero-analyze export job.ingcap --to torch -o job.pickle
  ingero-analyze export job.ingcap --to perfetto --since 5m -o job.json
  ingero-analyze export node7/ --to parquet -o fleet/node7")]
pub(super) struct Args {
    /// Captures, snapshots or folders; - reads standard input
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The format to write
    #[arg(long, value_name = "FORMAT")]
    to: Format,
    /// The file to write, or - for standard output; for parquet, a folder
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// For torch and perfetto: only this much time before the capture's end
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    since: Option<u64>,
    /// For torch: the process to export [default: one that ran out of memory, else the largest]
    #[arg(long)]
    pid: Option<u32>,
    /// For torch: the process to export, by its rank
    #[arg(long, conflicts_with = "pid")]
    rank: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// One capture file, from a snapshot, an archive or rotated files
    Ingcap,
    /// A snapshot for PyTorch's memory viewer
    Torch,
    /// Counters and slices for ui.perfetto.dev
    Perfetto,
    /// The SQL tables, a file each
    Parquet,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let windowed = matches!(args.to, Format::Torch | Format::Perfetto);
    ensure!(windowed || args.since.is_none(), "--since goes with --to torch or --to perfetto");
    ensure!(args.to == Format::Torch || args.pid.is_none(), "--pid goes with --to torch");
    ensure!(args.to == Format::Torch || args.rank.is_none(), "--rank goes with --to torch");
    let recordings = open(&args.inputs)?.recordings;
    if args.to == Format::Parquet {
        return to_parquet(&recordings, &args);
    }
    let filter = Filter { since_ns: args.since, pid: args.pid, device: None };
    // Building the timelines is also what finds and reports damage.
    analyse(&recordings, &filter, |analysis| {
        let snapshot =
            (args.to == Format::Torch).then(|| to_torch(analysis, args.rank)).transpose()?;
        output::write(&args.output, &args.inputs, |out| match (snapshot, args.to) {
            (Some(snapshot), _) => Ok(out.write_all(&snapshot)?),
            (_, Format::Perfetto) => perfetto::trace(analysis, out),
            _ => {
                let mut chunks =
                    recordings.iter().flat_map(|r| r.whole().map(|index| r.stored(index)));
                Ok(chunks.try_for_each(|chunk| out.write_all(chunk))?)
            }
        })
    })?;
    Ok(Status::Reported)
}

fn to_parquet(recordings: &[Recording], args: &Args) -> Result<Status> {
    let folder = &args.output;
    ensure!(
        folder.as_os_str() != "-" && !folder.is_file(),
        "--to parquet writes a file for each table, so -o must name a folder"
    );
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let data = Data::new(recordings, None);
    for table in TABLES {
        let path = folder.join(format!("{}.parquet", table.name()));
        output::write(&path, &args.inputs, |out| parquet::write(table, &data, out))?;
    }
    data.warnings().iter().for_each(|warning| warn(warning));
    Ok(Status::Reported)
}

fn to_torch(analysis: &Analysis, rank: Option<u32>) -> Result<Vec<u8>> {
    let rank_of = |index: usize, history: &History| {
        analysis.parts[index].1.processes[history.process].info.rank()
    };
    let candidates = || {
        let all = analysis.parts.iter().map(|(_, timeline)| timeline).enumerate();
        all.flat_map(|(i, t)| t.allocators.iter().filter(|a| a.has_tensors).map(move |a| (i, a)))
            .filter(|(i, a)| rank.is_none() || rank_of(*i, a) == rank)
    };
    let (index, main) = candidates()
        .rev()
        .max_by_key(|(_, a)| (a.fatal().is_some(), a.peak_reserved.counters.reserved))
        .with_context(|| match rank {
            Some(rank) => format!("no process of rank {rank} has tensors there"),
            None => "no tensors were recorded there, so PyTorch's viewer would show nothing".into(),
        })?;
    let (recording, timeline) = &analysis.parts[index];
    if candidates().any(|(i, other)| (i, other.process) != (index, main.process)) {
        let (flag, number) = rank_of(index, main).map_or(("pid", main.pid), |rank| ("rank", rank));
        let name = &recording.name;
        warn(&format!(
            "a snapshot holds one process. This is {flag} {number} of {name}; see --{flag}."
        ));
    }
    if main.driver_pool {
        warn(
            "the job used the cudaMallocAsync backend, so the snapshot has a trace and no segments.",
        );
    } else if main.fatal_or_end().counters.partial {
        warn(
            "the snapshot lacks the segments that were made before recording began, and the tensors in them.",
        );
    }
    let snapshot = torch::snapshot(recording, timeline, main)?;
    if snapshot.clipped {
        warn(&format!("the trace holds the last {} events.", count(torch::MAX_EVENTS as u64)));
    }
    Ok(snapshot.pickle)
}
