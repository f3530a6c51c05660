//! `demo`: generates a synthetic capture, and explains it as any other.

use super::explain::{ExplainOptions, explain_input};
use super::{Status, columns, output, print};
use crate::demo::DEMOS;
use crate::input;
use crate::render::table::Table;
use anyhow::{Context, Result};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze demo
  ingero-analyze demo incident --per-process
  ingero-analyze demo leak -o leak.ingcap")]
pub(super) struct Args {
    /// Which demo. With none, they are listed
    name: Option<String>,
    /// Write the capture to this file instead, to try other commands on it
    #[arg(short, long, value_name = "FILE", requires = "name")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: ExplainOptions,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let Some(name) = args.name else {
        let mut table = Table::new(&["", ""]);
        DEMOS.iter().for_each(|demo| table.row([demo.name.into(), demo.summary.into()]));
        return print(&format!(
            "Synthetic captures. Start with: ingero-analyze demo incident\n\n{}",
            table.to_terminal("  ", columns())
        ));
    };
    let demo =
        DEMOS.iter().find(|demo| demo.name == name.replace('-', "_")).with_context(|| {
            let names: Vec<_> = DEMOS.iter().map(|demo| demo.name).collect();
            format!("there is no demo named \"{name}\"; choose from {}", names.join(", "))
        })?;
    let capture = demo.generate()?;
    match args.output {
        Some(path) => {
            output::write(&path, &[], |out| Ok(out.write_all(&capture)?)).map(|()| Status::Reported)
        }
        None => explain_input(&input::open_bytes(demo.name, capture)?, &args.options),
    }
}
