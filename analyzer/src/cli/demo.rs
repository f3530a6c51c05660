//! `demo`: generates a synthetic capture, and explains it as any other.

use super::explain::{ExplainOptions, explain_input};
use super::{Status, columns, output, plan, print};
use crate::demo::finetune::finetune;
use crate::demo::{self, DEMOS};
use crate::input;
use crate::render::table::Table;
use crate::report::plan::Question;
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

const PLAN: &str = "plan";
const PLANNED_FROM: [u64; 2] = [1, 2];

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
        table
            .row([PLAN.into(), "The largest batch for that fine-tune, from two small runs".into()]);
        return print(&format!(
            "Synthetic captures. Start with: ingero-analyze demo finetune\n\n{}",
            table.to_terminal("  ", columns())
        ));
    };
    if name == PLAN {
        ensure!(
            args.output.is_none(),
            "this demo has two captures, so it cannot be written to one file"
        );
        let inputs = PLANNED_FROM.iter().map(|&batch| {
            let capture = demo::tell(batch, 1, |job| finetune(job, batch))?;
            input::open_bytes(&format!("batch {batch}"), capture)
        });
        let question = Question { sizes: PLANNED_FROM.into(), ..Question::default() };
        let ExplainOptions { scope, format, .. } = &args.options;
        return plan::answer(&inputs.collect::<Result<Vec<_>>>()?, &question, scope, format);
    }
    let demo =
        DEMOS.iter().find(|demo| demo.name == name.replace('-', "_")).with_context(|| {
            let names: Vec<_> = DEMOS.iter().map(|demo| demo.name).chain([PLAN]).collect();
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
