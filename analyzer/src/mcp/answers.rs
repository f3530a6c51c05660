//! Each tool's arguments, and the library calls that answer it. The doc comments on fields are
//! what the model reads.

use super::bounds::{bounded, shorten_stacks};
use super::inputs::Inputs;
use crate::allocator::version::Version;
use crate::input::Input;
use crate::report::callers::Order;
use crate::report::{self, Analysis};
use crate::sql;
use crate::timeline::Filter;
use crate::units::parse_duration;
use crate::whatif::{self, Options};
use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use rmcp::schemars::{self, JsonSchema};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::Arc;
use std::time::Duration;

pub(super) const MOST_ROWS: usize = 100;
const MOST_SQL_ROWS: usize = 1_000;
const MOST_CONFS: usize = 16;
/// Replays hold memory, and their tables would not fit in an answer anyway.
const MOST_REPLAYED: usize = 8;

/// Its `Debug` form tells one question from another.
pub(super) trait Question: std::fmt::Debug + Send + 'static {
    fn answer(self, inputs: &Inputs) -> Result<Value>;
}

#[derive(Debug, Deserialize, JsonSchema)]
pub(super) struct Scope {
    /// Only this input: a name that `inputs` lists, or one of its folders. By default all together.
    input: Option<String>,
    /// Only the last part of the capture, such as "300s" or "10m".
    since: Option<String>,
    /// Only this process.
    pid: Option<u32>,
    /// Only this device, by the process's own numbering.
    device: Option<u8>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Explain {
    /// Add each process's CUDA calls: counts, latency and trend.
    #[serde(default)]
    per_process: bool,
    /// Give whole stacks, and not only the lines of the user's own code.
    #[serde(default)]
    stacks: bool,
    #[serde(flatten)]
    scope: Scope,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Callers {
    /// Rank by "peak" (bytes live at the peak, the default), "bytes", "calls" or "time". Or
    /// group by "category" (what the tensors are for) or by "layer".
    by: Option<String>,
    /// How many lines to list: 15 by default, 100 at most.
    top: Option<usize>,
    /// Give whole stacks, and not only the lines of the user's own code.
    #[serde(default)]
    stacks: bool,
    #[serde(flatten)]
    scope: Scope,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Layout {
    /// "oom", "peak", "end", or a time since the capture began such as "90s". By default the OOM,
    /// else the peak.
    at: Option<String>,
    /// How many segments to list: 20 by default, 100 at most.
    segments: Option<usize>,
    #[serde(flatten)]
    scope: Scope,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Simulate {
    /// Whole values of PYTORCH_CUDA_ALLOC_CONF to try, 16 at most; "" is the default settings.
    /// With none, a set of settings and code changes is searched.
    #[serde(default)]
    conf: Vec<String>,
    /// Replay on another card, such as "H100", "24GB" or "40GiB".
    capacity: Option<String>,
    /// Also search for the smallest card that would do, which takes several times as long.
    #[serde(default)]
    smallest_capacity: bool,
    #[serde(flatten)]
    scope: Scope,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Sql {
    /// One SELECT statement. A condition on `timestamp` makes it read less of the capture.
    query: String,
    /// The most rows to give: 100 by default, 1000 at most.
    limit: Option<usize>,
    /// Only this input: a name that `inputs` lists, or one of its folders. By default all together.
    input: Option<String>,
}

impl Question for Explain {
    fn answer(self, inputs: &Inputs) -> Result<Value> {
        let input = &*self.scope.open(inputs)?;
        let mut report = report::explain::explain(&self.scope.analyse(input)?, self.per_process);
        report.add_unread(&input.warnings);
        // The verdict's allocator must outlast any cut.
        if let Some(subject) = report.subject {
            report.allocators[..=subject].rotate_right(1);
        }
        let limits = [("allocators", 4), ("processes", 8), ("findings", 8), ("live_sites", 5)];
        Ok(bounded(with_stacks(&report, self.stacks)?, &limits))
    }
}

impl Question for Callers {
    fn answer(self, inputs: &Inputs) -> Result<Value> {
        let input = &*self.scope.open(inputs)?;
        let order = |text: &str| {
            Order::from_str(text, true)
                .map_err(|_| "expected peak, bytes, calls, time, category or layer".into())
        };
        let by = parse("by", &self.by, order)?.unwrap_or_default();
        let analysis = self.scope.analyse(input)?;
        let callers =
            report::callers::callers(&analysis, by, self.top.unwrap_or(15).min(MOST_ROWS));
        Ok(warned(with_stacks(&callers, self.stacks)?, input, &analysis, &[]))
    }
}

impl Question for Layout {
    fn answer(self, inputs: &Inputs) -> Result<Value> {
        let input = &*self.scope.open(inputs)?;
        let at = parse("at", &self.at, str::parse)?.unwrap_or_default();
        let analysis = self.scope.analyse(input)?;
        let mut layouts = report::layout::layouts(&analysis, at)?;
        layouts.layouts.sort_by_key(|layout| layout.failed_request_bytes.is_none());
        let segments = self.segments.unwrap_or(20).min(MOST_ROWS);
        // Cut before it is serialised, which with many processes would be most of the work.
        for layout in layouts.layouts.iter_mut().skip(4) {
            layout.segments.clear();
        }
        let limits = [("layouts", 4), ("segments", segments), ("blocks", 24)];
        Ok(warned(serde_json::to_value(layouts)?, input, &analysis, &limits))
    }
}

impl Question for Simulate {
    fn answer(self, inputs: &Inputs) -> Result<Value> {
        let input = &*self.scope.open(inputs)?;
        ensure!(self.conf.len() <= MOST_CONFS, "conf: give at most {MOST_CONFS} values");
        for conf in &self.conf {
            whatif::check_conf(conf, Version::NEWEST)?;
        }
        let options = Options {
            capacity: parse("capacity", &self.capacity, str::parse)?,
            smallest_capacity: self.smallest_capacity,
            ..Options::trying(self.conf)
        };
        let analysis = self.scope.analyse(input)?;
        let allocators = analysis.allocators().count();
        ensure!(allocators > 0, "nothing to replay: no process used GPU memory");
        let report = report::simulate::simulate(&analysis, &options, MOST_REPLAYED)?;
        let mut answer = serde_json::to_value(&report)?;
        answer["allocators_not_replayed"] = (allocators - report.searches.len()).into();
        Ok(warned(answer, input, &analysis, &[]))
    }
}

impl Sql {
    pub fn answer(self, inputs: &Inputs, time: Duration) -> Result<Value> {
        let input = inputs.named(self.input.as_deref())?;
        let rows = self.limit.unwrap_or(MOST_ROWS).min(MOST_SQL_ROWS);
        let mut answer = sql::query(&input.recordings, &self.query, sql::Bounds { rows, time })?;
        answer.warnings.splice(0..0, input.warnings.iter().take(MOST_ROWS).cloned());
        Ok(serde_json::to_value(answer)?)
    }
}

impl Scope {
    pub fn open(&self, inputs: &Inputs) -> Result<Arc<Input>> {
        inputs.named(self.input.as_deref())
    }

    pub fn analyse<'a>(&self, input: &'a Input) -> Result<Analysis<'a>> {
        let since_ns = parse("since", &self.since, parse_duration)?;
        let filter = Filter { since_ns, pid: self.pid, device: self.device };
        Analysis::new(&input.recordings, &filter, &|_| {})
    }
}

pub(super) fn parse<T>(
    name: &str,
    text: &Option<String>,
    parser: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    text.as_deref().map(parser).transpose().map_err(|why| anyhow!("{name}: {why}"))
}

fn with_stacks(report: &impl Serialize, whole: bool) -> Result<Value> {
    let mut value = serde_json::to_value(report)?;
    if !whole {
        shorten_stacks(&mut value);
    }
    Ok(value)
}

/// Adds what the command line would say on standard error, which a model never sees.
pub(super) fn warned(
    mut answer: Value,
    input: &Input,
    analysis: &Analysis,
    limits: &[(&str, usize)],
) -> Value {
    answer["warnings"] = input.warnings.iter().cloned().chain(analysis.losses()).collect();
    bounded(answer, limits)
}
