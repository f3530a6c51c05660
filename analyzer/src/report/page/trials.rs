//! What replay made of each setting, with the curve of each.

use super::Chosen;
use super::table::{Table, cell};
use crate::report::explain::Report;
use crate::whatif::{self, WhatIf};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Trials {
    unavailable: Option<String>,
    allocations: u64,
    matched: u64,
    limit: Option<u64>,
    runs: Vec<Trial>,
    /// Those that the report does not already give.
    caveats: Vec<String>,
}

#[derive(Serialize)]
struct Trial {
    conf: String,
    change: Option<&'static str>,
    recorded: bool,
    outcome: &'static str,
    reason: Option<String>,
    peak_reserved: u64,
    headroom: Option<i64>,
    retries: u64,
    driver_calls: u64,
    curve: Table,
}

pub(super) fn trials(chosen: &Chosen, report: &Report) -> Option<Trials> {
    let (_, what_if) = report.replays.iter().find(|(index, _)| *index == chosen.index)?;
    Some(table(what_if, report))
}

fn table(what_if: &WhatIf, report: &Report) -> Trials {
    let trial = |run: &whatif::Trial| Trial {
        conf: run.conf.clone(),
        change: run.change.map(|change| change.advice()),
        recorded: run.recorded,
        outcome: run.outcome.name(),
        reason: run.reason.map(|reason| reason.to_string()),
        peak_reserved: run.peak_reserved,
        headroom: run.headroom,
        retries: run.retries,
        driver_calls: run.driver_calls,
        curve: Table::new(
            ["event", "allocated", "reserved"],
            run.curve
                .iter()
                .map(|point| [point.at.events, point.allocated, point.reserved].map(cell)),
        ),
    };
    let mut runs: Vec<_> = what_if.runs.iter().chain(&what_if.changes).collect();
    runs.sort_by_key(|run| run.outcome);
    Trials {
        unavailable: what_if.unavailable.map(|why| why.to_string()),
        allocations: what_if.fidelity.allocations,
        matched: what_if.fidelity.matched,
        limit: what_if.limit,
        runs: runs.into_iter().map(trial).collect(),
        caveats: (what_if.caveats.iter().map(ToString::to_string))
            .filter(|caveat| !report.caveats.contains(caveat))
            .collect(),
    }
}
