//! What each change to the code would make of the run's last step.

use super::Chosen;
use super::table::{Table, cell, optional};
use crate::findings::Fix;
use crate::forecast::Conditions;
use crate::report::explain::Report;
use crate::whatif::Outcome;
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Changes {
    /// The events at which the step began, and at which it ended or the job died.
    from: u64,
    to: u64,
    limit: Option<u64>,
    remedies: Vec<Remedy>,
}

#[derive(Serialize)]
struct Remedy {
    text: String,
    outcome: Outcome,
    peak_allocated: u64,
    curve: Table,
}

pub(super) fn changes(chosen: &Chosen, report: &Report) -> Option<Changes> {
    let Chosen { timeline, history, program, index, .. } = *chosen;
    let own = report.findings.iter().filter(|reported| reported.allocator == Some(index));
    let fixes = own.flat_map(|reported| &reported.finding.fixes);
    let remedies: Vec<Remedy> = fixes.filter_map(remedy).collect();
    let step = program.steps().last().filter(|_| !remedies.is_empty())?;
    let conditions = Conditions::recorded(timeline, history);
    Some(Changes {
        from: step.start.events,
        to: history.fatal().map_or(step.end, |failure| failure.mark.at).events,
        limit: conditions.knows_capacity.then(|| conditions.capacity()),
        remedies,
    })
}

fn remedy(fix: &Fix) -> Option<Remedy> {
    let prospect = fix.edit().and(fix.prospect.as_ref())?;
    let levels =
        prospect.curve.iter().map(|level| [optional(level.time_ns), cell(level.allocated)]);
    Some(Remedy {
        text: fix.text(),
        outcome: prospect.outcome,
        peak_allocated: prospect.peak_allocated,
        curve: Table::new(["time_ns", "allocated"], levels),
    })
}
