//! `plan`: the largest batch that fits.

use super::reports::{Format, Scope};
use super::{Status, open};
use crate::forecast::plan::Assumed;
use crate::input::Input;
use crate::render;
use crate::report::Analysis;
use crate::report::plan::{Question, plan};
use crate::whatif::Capacity;
use anyhow::Result;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze plan batch4.ingcap batch8.ingcap --sizes 4,8
  ingero-analyze plan batch4.ingcap batch8.ingcap --sizes 4,8 --at 64 --change checkpointing
  ingero-analyze plan capture.ingcap --sizes 16 --capacity 24GB")]
pub(super) struct Args {
    /// Captures, folders of them, or PyTorch snapshots: one for each size of the same job
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The batch size, or the sequence length, of each input in order
    #[arg(long, value_delimiter = ',', value_name = "N,N")]
    sizes: Vec<u64>,
    /// Describe this size, and not the largest that fits
    #[arg(long, value_name = "N")]
    at: Option<u64>,
    /// Assume a change to the code. May be repeated
    #[arg(long, value_enum, value_name = "NAME")]
    change: Vec<Assumed>,
    /// Assume this value of PYTORCH_CUDA_ALLOC_CONF
    #[arg(long, value_name = "SETTINGS")]
    conf: Option<String>,
    /// Plan for another card: a model such as H100, the size that it is sold as, such as 24GB, or
    /// an exact size such as 40GiB
    #[arg(long, value_name = "CARD")]
    capacity: Option<Capacity>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let inputs = args.inputs.iter().map(|path| open(std::slice::from_ref(path)));
    let Args { sizes, at, change: changes, conf, capacity, scope, format, .. } = &args;
    let (sizes, changes, conf) = (sizes.clone(), changes.clone(), conf.clone());
    let question = Question { sizes, at: *at, changes, conf, capacity: *capacity };
    answer(&inputs.collect::<Result<Vec<_>>>()?, &question, scope, format)
}

pub(super) fn answer(
    inputs: &[Input],
    question: &Question,
    scope: &Scope,
    format: &Format,
) -> Result<Status> {
    let analyses =
        inputs.iter().map(|input| Analysis::new(&input.recordings, &scope.filter(), &|_| {}));
    let plan = plan(&analyses.collect::<Result<Vec<_>>>()?, question)?;
    format.print(&plan, || render::plan::plan(&plan))
}
