//! `share`: a file that GitHub accepts, and the summary to paste beside it.

use super::reports::analyse;
use super::{Status, open, output, print, warn};
use crate::render::{self, plain::plain};
use crate::report::Analysis;
use crate::report::explain::{Report, explain, without_replay};
use crate::share::{Shared, prepare};
use crate::timeline::Filter;
use crate::units::{bytes, parse_bytes};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::io::{self, Cursor, Write};
use std::path::{Path, PathBuf};

/// The name inside a zip file, and in the summary. The input's own name may be private.
const CAPTURE_NAME: &str = "shared.ingcap";
/// Names are listed up to this many of each kind.
const LISTED: usize = 40;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze share capture.ingcap
  ingero-analyze share oom.pickle -o issue.zip > summary.md")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The .gz or .zip file to write [default: shared.ingcap.gz]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Cut the capture to the window around the incident if it is larger than this
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes, default_value = "25MB")]
    max_size: u64,
    /// Keep host names, user names, command arguments and folder names
    #[arg(long)]
    keep_names: bool,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let path = args.output.unwrap_or_else(unused_name);
    ensure!(path != Path::new("-"), "the summary goes to standard output, so -o must name a file");
    let ends_in = |ending: &str| path.extension().is_some_and(|e| e.eq_ignore_ascii_case(ending));
    let input = open(&args.inputs)?;

    // The archive adds its own headers, and a few bytes to each block that it cannot shrink.
    let limit = args.max_size.saturating_sub(256 + args.max_size / 1000);
    let (shared, causes_before) = analyse(&input.recordings, &Filter::default(), |analysis| {
        let parts = analysis.parts.iter().map(|(recording, timeline)| (*recording, timeline));
        let shared = prepare(parts, limit, args.keep_names)?;
        Ok((shared, causes(&without_replay(analysis))))
    })?;
    let copy = crate::input::open_bytes(CAPTURE_NAME, shared.capture.clone())?;
    let mut report = explain(&Analysis::new(&copy.recordings, &Filter::default(), &|_| {})?, false);
    report.add_unread(&copy.warnings);

    let archive = if ends_in("zip") { zip(&shared.capture) } else { gzip(&shared.capture) }?;
    output::write(&path, &args.inputs, |out| Ok(out.write_all(&archive)?))?;
    tell(&format!("Wrote {} ({}).", path.display(), bytes(archive.len() as u64)));
    shared.cuts.iter().for_each(|cut| tell(cut));
    list_remains(&shared, args.keep_names);
    if !ends_in("zip") && !ends_in("gz") {
        warn("GitHub accepts this file only under a name that ends in .gz.");
    }
    if causes(&report) != causes_before {
        warn("the shared file's findings differ from the original's; compare `explain` on both.");
    }
    print(&render::explain::explain(&report, false).to_markdown())
}

fn causes(report: &Report) -> Vec<impl PartialEq + use<>> {
    report.findings.iter().map(|found| (found.finding.kind, found.finding.severity)).collect()
}

fn unused_name() -> PathBuf {
    let numbered = (2..1000).map(|number| format!("shared-{number}.ingcap.gz"));
    let first = format!("{CAPTURE_NAME}.gz");
    let mut names = std::iter::once(first.clone()).chain(numbered);
    names.find(|name| !Path::new(name).exists()).unwrap_or(first).into()
}

fn list_remains(shared: &Shared, keep_names: bool) {
    if keep_names {
        return tell("Nothing was removed: it holds host names, command lines and whole paths.");
    }
    tell(
        "Removed: host names, user names, command arguments, folder names, and job, container and GPU ids.",
    );
    tell("What remains:");
    let list = |label: &str, names: &BTreeSet<String>| {
        let listed: Vec<&str> = names.iter().take(LISTED).map(String::as_str).collect();
        match names.len() {
            0 => {}
            1..=LISTED => tell(&format!("  {label}: {}", listed.join(", "))),
            all => tell(&format!("  {label}: {} and {} more", listed.join(", "), all - LISTED)),
        }
    };
    list("file names", &shared.files);
    list("packages, with the paths inside them", &shared.packages);
    list("process names", &shared.programs);
    list("variables", &shared.variables);
    tell("  function names and line numbers (`ingero-analyze sql FILE 'SELECT * FROM frames'`)");
    tell("  software versions, allocator settings, GPU models, pids, times, sizes and addresses");
}

/// Standard output is kept for the summary.
fn tell(line: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(line));
}

fn gzip(capture: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(capture)?;
    Ok(encoder.finish()?)
}

fn zip(capture: &[u8]) -> Result<Vec<u8>> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    writer.start_file(CAPTURE_NAME, zip::write::SimpleFileOptions::default())?;
    writer.write_all(capture)?;
    Ok(writer.finish()?.into_inner())
}
