//! `report`: one HTML file that works offline.

use super::reports::{Scope, analyse};
use super::{Status, open, output};
use crate::render::html::html;
use crate::render::plain::plain;
use crate::report::{explain::explain, page::page};
use crate::units::bytes;
use anyhow::Result;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze report capture.ingcap -o report.html
  ingero-analyze report captures/ --since 10m --pid 4242")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The file to write; - is standard output
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
    #[command(flatten)]
    scope: Scope,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let input = open(&args.inputs)?;
    let text = analyse(&input.recordings, &args.scope.filter(), |analysis| {
        let mut report = explain(analysis, false);
        report.add_unread(&input.warnings);
        Ok(html(&page(analysis, &report), &report)?)
    })?;
    output::write(&args.output, &args.inputs, |out| Ok(out.write_all(text.as_bytes())?))?;
    if args.output.as_os_str() != "-" {
        let (name, size) = (args.output.to_string_lossy(), bytes(text.len() as u64));
        let _ = writeln!(io::stderr(), "Wrote {} ({size}). Open it in a browser.", plain(&name));
    }
    Ok(Status::Reported)
}
