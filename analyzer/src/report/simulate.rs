//! The report of `simulate`: the trials of each allocator.

use super::{Analysis, SCHEMA_VERSION};
use crate::whatif::{
    self, Caveat, Change, Options, Outcome, Reason, SideEffect, Trial, Unavailable, WhatIf,
};
use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub(crate) struct Report {
    schema_version: u32,
    runs: Vec<Row>,
    code_changes: Vec<Row>,
    fidelity: Vec<Fidelity>,
    /// Allocators that cannot be replayed.
    skipped: Vec<Skipped>,
    /// One for each allocator, which the lists above put into rows.
    #[serde(skip)]
    pub searches: Vec<WhatIf>,
}

#[derive(Debug, Serialize)]
struct Row {
    pid: u32,
    device: u8,
    conf: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    change: Option<Change>,
    recorded: bool,
    outcome: Outcome,
    reason: Option<Reason>,
    peak_allocated_bytes: u64,
    peak_reserved_bytes: u64,
    headroom_bytes: Option<i64>,
    spare_at_oom_bytes: Option<u64>,
    larger_step_percent: Option<u64>,
    retries: u64,
    caught_ooms: u64,
    driver_calls: u64,
    smallest_capacity_bytes: Option<u64>,
    side_effects: Vec<SideEffect>,
}

#[derive(Debug, Serialize)]
struct Fidelity {
    pid: u32,
    device: u8,
    allocations: u64,
    matched_allocations: u64,
    /// The size that `--capacity` was taken to mean.
    card_bytes: Option<u64>,
    capacity_bytes: Option<u64>,
    caveats: Vec<Caveat>,
}

#[derive(Debug, Serialize)]
struct Skipped {
    pid: u32,
    device: u8,
    reason: Unavailable,
}

/// With more allocators than `most`, those that died go first.
pub(crate) fn simulate(analysis: &Analysis, options: &Options, most: usize) -> Result<Report> {
    let mut all: Vec<_> = (analysis.parts.iter())
        .flat_map(|part| part.1.allocators.iter().map(move |allocator| (part, allocator)))
        .collect();
    if all.len() > most {
        all.sort_by_key(|(_, allocator)| allocator.fatal().is_none());
        all.truncate(most);
    }
    let searches = all.par_iter().map(|((recording, timeline), allocator)| {
        whatif::search(recording, timeline, allocator, options)
    });
    let mut report = Report { schema_version: SCHEMA_VERSION, ..Report::default() };
    searches.collect::<Result<Vec<_>>>()?.into_iter().for_each(|search| report.add(search));
    Ok(report)
}

impl Report {
    fn add(&mut self, search: WhatIf) {
        let WhatIf { pid, device, .. } = search;
        if let Some(reason) = search.unavailable {
            self.skipped.push(Skipped { pid, device, reason });
        } else {
            self.runs.extend(search.runs.iter().map(|trial| row(&search, trial)));
            self.code_changes.extend(search.changes.iter().map(|trial| row(&search, trial)));
            self.fidelity.push(Fidelity {
                pid,
                device,
                allocations: search.fidelity.allocations,
                matched_allocations: search.fidelity.matched,
                card_bytes: search.card.map(|card| card.bytes),
                capacity_bytes: search.limit,
                caveats: search.caveats.clone(),
            });
        }
        self.searches.push(search);
    }
}

fn row(search: &WhatIf, trial: &Trial) -> Row {
    Row {
        pid: search.pid,
        device: search.device,
        conf: trial.conf.clone(),
        change: trial.change,
        recorded: trial.recorded,
        outcome: trial.outcome,
        reason: trial.reason,
        peak_allocated_bytes: trial.peak_allocated,
        peak_reserved_bytes: trial.peak_reserved,
        headroom_bytes: trial.headroom,
        spare_at_oom_bytes: trial.spare_at_oom,
        larger_step_percent: trial.room_for_larger_step,
        retries: trial.retries,
        caught_ooms: trial.caught_ooms,
        driver_calls: trial.driver_calls,
        smallest_capacity_bytes: trial.smallest_capacity,
        side_effects: trial.side_effects.clone(),
    }
}
