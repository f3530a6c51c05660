//! What `plan` projects from runs at several sizes, and the peaks that those runs had.

use crate::report::Analysis;
use crate::report::plan::Plan;
use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct Sizes {
    headline: String,
    recorded: Vec<Recorded>,
    plan: Plan,
}

#[derive(Serialize)]
struct Recorded {
    size: u64,
    peak: u64,
}

impl Sizes {
    /// `runs` are those that the plan was made from. One that died never showed its peak.
    pub fn new(headline: String, plan: Plan, runs: &[Analysis]) -> Self {
        let recorded = runs.iter().zip(&plan.sizes).filter_map(|(run, &size)| {
            let (_, history) = (run.allocators()).max_by_key(|(_, it)| {
                (it.fatal().is_some(), it.peak_allocated.counters.allocated)
            })?;
            let peak = history.peak_allocated.counters.allocated;
            history.fatal().is_none().then_some(Recorded { size, peak })
        });
        Self { headline, recorded: recorded.collect(), plan }
    }
}
