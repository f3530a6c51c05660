//! The tool that finds the largest batch.

use super::answers::{Question, parse};
use super::bounds::bounded;
use super::inputs::Inputs;
use crate::forecast::plan::Assumed;
use crate::report::{self, Analysis};
use crate::timeline::Filter;
use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::Value;

/// Two or three sizes fix a trend, and each one more is read in full.
const MOST_RUNS: usize = 8;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Plan {
    /// One run of the same job for each size: names that `inputs` lists, or their folders. By
    /// default, each path that the server was given.
    #[serde(default)]
    inputs: Vec<String>,
    /// The batch size, or the sequence length, of each input in order.
    #[serde(default)]
    sizes: Vec<u64>,
    /// Describe this size, and not the largest that fits.
    at: Option<u64>,
    /// Changes to the code to assume, such as "checkpointing".
    #[serde(default)]
    change: Vec<String>,
    /// A whole value of PYTORCH_CUDA_ALLOC_CONF to assume.
    conf: Option<String>,
    /// Plan for another card, such as "H100", "24GB" or "40GiB".
    capacity: Option<String>,
}

impl Question for Plan {
    fn answer(self, inputs: &Inputs) -> Result<Value> {
        let question = report::plan::Question {
            changes: self.change.iter().map(|name| change(name)).collect::<Result<_>>()?,
            capacity: parse("capacity", &self.capacity, str::parse)?,
            sizes: self.sizes,
            at: self.at,
            conf: self.conf,
        };
        let names = if self.inputs.is_empty() { inputs.given() } else { self.inputs };
        ensure!(names.len() <= MOST_RUNS, "inputs: give at most {MOST_RUNS}");
        let runs = names.iter().map(|name| inputs.named(Some(name))).collect::<Result<Vec<_>>>()?;
        let analyses =
            runs.iter().map(|run| Analysis::new(&run.recordings, &Filter::default(), &|_| {}));
        let analyses = analyses.collect::<Result<Vec<_>>>()?;
        let mut answer = serde_json::to_value(report::plan::plan(&analyses, &question)?)?;
        let unread = runs.iter().flat_map(|run| run.warnings.clone());
        answer["warnings"] = unread.chain(analyses.iter().flat_map(Analysis::losses)).collect();
        Ok(bounded(answer, &[]))
    }
}

fn change(name: &str) -> Result<Assumed> {
    Assumed::from_str(name, true).map_err(|_| {
        let known = Assumed::value_variants().iter().filter_map(Assumed::to_possible_value);
        let known: Vec<_> = known.map(|value| value.get_name().to_owned()).collect();
        anyhow!("change: expected one of {}", known.join(", "))
    })
}
