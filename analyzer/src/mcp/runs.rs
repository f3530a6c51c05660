//! The tools about whole runs: which there are, how two differ, and their steps.

use super::answers::{MOST_ROWS, Question, Scope, warned};
use super::bounds::bounded;
use super::inputs::Inputs;
use crate::program::{Program, Step, StepKind};
use crate::report::{self, Analysis};
use crate::timeline::Filter;
use anyhow::{Context, Result, bail};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};

const USUAL_STEPS: usize = 20;

#[derive(Debug)]
pub(super) struct List;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Diff {
    /// The run before the change: a name that `inputs` lists, or one of its folders. If the server
    /// was given just two paths, both arguments may be left out.
    before: Option<String>,
    /// The run after the change.
    after: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Steps {
    /// How many of the last steps to list: 20 by default, 100 at most.
    last: Option<usize>,
    #[serde(flatten)]
    scope: Scope,
}

impl Question for List {
    fn answer(self, inputs: &Inputs) -> Result<Value> {
        let input = inputs.all()?;
        let each = input.recordings.iter().map(|recording| {
            let (first_ns, last_ns) = recording.time_ns();
            let events: u64 = recording.headers().map(crate::input::recording::new_events).sum();
            let (name, finished) = (&recording.name, recording.is_closed());
            json!({ "name": name, "events": events, "first_ns": first_ns, "last_ns": last_ns, "finished": finished })
        });
        Ok(bounded(json!({ "inputs": Vec::from_iter(each), "warnings": input.warnings }), &[]))
    }
}

impl Question for Diff {
    fn answer(self, inputs: &Inputs) -> Result<Value> {
        let [before, after] = match (self.before, self.after) {
            (Some(before), Some(after)) => [before, after],
            (None, None) => inputs.obvious_pair()?,
            _ => bail!("give both `before` and `after`"),
        };
        let (before, after) = (inputs.named(Some(&before))?, inputs.named(Some(&after))?);
        let first = Analysis::new(&before.recordings, &Filter::default(), &|_| {})?;
        let second = Analysis::new(&after.recordings, &Filter::default(), &|_| {})?;
        let diff = report::diff::diff(&first, &second, None)?;
        let mut answer = serde_json::to_value(diff)?;
        let warnings =
            [before.warnings.clone(), first.losses(), after.warnings.clone(), second.losses()];
        answer["warnings"] = warnings.concat().into();
        Ok(bounded(answer, &[]))
    }
}

impl Question for Steps {
    fn answer(self, inputs: &Inputs) -> Result<Value> {
        let input = self.scope.open(inputs)?;
        let analysis = self.scope.analyse(&input)?;
        let all = analysis.parts.iter().flat_map(|(recording, timeline)| {
            timeline.allocators.iter().map(move |history| (*recording, timeline, history))
        });
        let (recording, timeline, history) = all
            .max_by_key(|(.., h)| (h.fatal().is_some(), h.peak_allocated.counters.allocated))
            .context("no process used GPU memory")?;
        let program = Program::read(recording, timeline, history);
        let steps = program.all_steps(recording, timeline, history);
        let listed = self.last.unwrap_or(USUAL_STEPS).min(MOST_ROWS);
        let mark = history.fatal_or_peak();
        let moment = timeline.moments(recording, &[(history, mark.at)]).remove(0);
        let answer = json!({
            "allocator": analysis.who(timeline, history),
            "allocators_not_shown": analysis.allocators().count() - 1,
            "at": if history.fatal().is_some() { "oom" } else { "peak" },
            "categories": program.split(&moment),
            "count": steps.len(),
            "highest": steps.iter().max_by_key(|step| step.peak).map(step),
            "steps": Vec::from_iter(steps[steps.len().saturating_sub(listed)..].iter().map(step)),
        });
        Ok(warned(answer, &input, &analysis, &[]))
    }
}

fn step(step: &Step) -> Value {
    let mut phases: Vec<_> = step.passes.iter().map(|pass| pass.phase).collect();
    phases.dedup();
    json!({
        "number": step.number,
        "kind": match step.kind {
            StepKind::Training => "training",
            StepKind::Undecided => "undecided",
            StepKind::Inference => "inference",
            StepKind::Decoding => "decoding",
            StepKind::Loop => "loop",
        },
        "start_ns": step.start.time_ns,
        "end_ns": step.end.time_ns,
        "peak_allocated_bytes": step.peak,
        "least_allocated_bytes": step.floor,
        "phases": phases,
    })
}
