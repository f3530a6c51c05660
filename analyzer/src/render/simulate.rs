//! The results of `simulate`, as a ranked table and as JSON.

use super::document::{Document, Tone};
use super::table::Table;
use super::wording::fixes::{OWN_SETTINGS, export};
use crate::units::{bytes, count};
use crate::whatif::{Outcome, Run, WhatIf};
use serde::Serialize;

pub(crate) const NOTHING: &str =
    "No process in the input used GPU memory, so there is nothing to replay.";

#[derive(Serialize)]
pub(crate) struct Json<'a> {
    schema_version: u32,
    runs: Vec<JsonRun<'a>>,
    code_changes: Vec<JsonRun<'a>>,
    fidelity: Vec<JsonFidelity<'a>>,
    /// Allocators that cannot be replayed.
    skipped: Vec<JsonSkipped<'a>>,
}

#[derive(Serialize)]
struct JsonRun<'a> {
    pid: u32,
    device: u8,
    conf: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    change: Option<&'static str>,
    recorded: bool,
    outcome: &'static str,
    reason: Option<&'a str>,
    peak_reserved_bytes: u64,
    headroom_bytes: Option<i64>,
    spare_at_oom_bytes: Option<u64>,
    retries: u64,
    caught_ooms: u64,
    driver_calls: u64,
    smallest_capacity_bytes: Option<u64>,
    side_effects: &'a [String],
}

#[derive(Serialize)]
struct JsonFidelity<'a> {
    pid: u32,
    device: u8,
    allocations: u64,
    matched_allocations: u64,
    capacity_bytes: Option<u64>,
    caveats: &'a [String],
}

#[derive(Serialize)]
struct JsonSkipped<'a> {
    pid: u32,
    device: u8,
    reason: &'a str,
}

pub(crate) fn json(results: &[WhatIf]) -> Json<'_> {
    let mut json = Json {
        schema_version: 1,
        runs: Vec::new(),
        code_changes: Vec::new(),
        fidelity: Vec::new(),
        skipped: Vec::new(),
    };
    for result in results {
        let WhatIf { pid, device, .. } = *result;
        if let Some(reason) = &result.unavailable {
            json.skipped.push(JsonSkipped { pid, device, reason });
            continue;
        }
        json.runs.extend(result.runs.iter().map(|run| json_run(result, run)));
        json.code_changes.extend(result.changes.iter().map(|run| json_run(result, run)));
        json.fidelity.push(JsonFidelity {
            pid,
            device,
            allocations: result.fidelity.allocations,
            matched_allocations: result.fidelity.matched,
            capacity_bytes: result.limit,
            caveats: &result.caveats,
        });
    }
    json
}

fn json_run<'a>(result: &WhatIf, run: &'a Run) -> JsonRun<'a> {
    JsonRun {
        pid: result.pid,
        device: result.device,
        conf: &run.conf,
        change: run.change.map(|change| change.name()),
        recorded: run.recorded,
        outcome: run.outcome.name(),
        reason: run.reason.as_deref(),
        peak_reserved_bytes: run.peak_reserved,
        headroom_bytes: run.headroom,
        spare_at_oom_bytes: run.spare_at_oom,
        retries: run.retries,
        caught_ooms: run.caught_ooms,
        driver_calls: run.driver_calls,
        smallest_capacity_bytes: run.smallest_capacity,
        side_effects: &run.side_effects,
    }
}

pub(crate) fn document(results: &[WhatIf]) -> Document {
    let mut document = Document::default();
    if results.is_empty() {
        document.text(NOTHING);
    }
    results.iter().for_each(|result| section(&mut document, result));
    document
}

fn section(document: &mut Document, result: &WhatIf) {
    // A snapshot has no pid.
    let who = match result.pid {
        0 => format!("Device {}", result.device),
        pid => format!("Process {pid}, device {}", result.device),
    };
    if let Some(reason) = &result.unavailable {
        document.heading(Tone::Plain, who);
        return document.text(reason);
    }
    let room = result.limit.map(|limit| format!("PyTorch's allocator may hold {}", bytes(limit)));
    document
        .heading(Tone::Plain, format!("{who}: {}", room.as_deref().unwrap_or("capacity unknown")));
    document.text(format!(
        "Under the recorded settings, replay puts {} of {} allocations at their recorded addresses.",
        count(result.fidelity.matched),
        count(result.fidelity.allocations)
    ));
    document.table(table(result));
    conclude(document, result);

    let cut_short = (result.died && result.runs.iter().any(|run| run.smallest_capacity.is_some()))
        .then(|| "The recording ends where the job died, so a smallest capacity covers only the requests up to there.".to_owned());
    let caveats = result.caveats.iter().cloned().chain(cut_short).collect();
    for (title, lines) in
        [("Why marginal", marginal_reasons(result)), ("How far to trust this", caveats)]
    {
        if !lines.is_empty() {
            document.heading(Tone::Plain, title);
            document.bullets(&lines);
        }
    }
}

fn table(result: &WhatIf) -> Table {
    let mut table = Table::new(&[
        "Outcome",
        ">Peak reserved",
        ">Headroom",
        ">Retries",
        ">Driver calls",
        ">Smallest capacity",
        "Settings",
    ]);
    let signed =
        |left: i64| format!("{}{}", if left < 0 { "-" } else { "" }, bytes(left.unsigned_abs()));
    for run in result.runs.iter().chain(&result.changes) {
        table.row([
            run.outcome.name().to_owned(),
            bytes(run.peak_reserved),
            run.headroom.map_or("unknown".to_owned(), signed),
            count(run.retries),
            count(run.driver_calls),
            run.smallest_capacity.map_or("-".to_owned(), bytes),
            label(result, run),
        ]);
    }
    table
}

fn label(result: &WhatIf, run: &Run) -> String {
    let conf = if run.conf.is_empty() { "defaults" } else { &run.conf };
    match run.change {
        None if run.recorded => format!("{conf} (as recorded)"),
        None => conf.to_owned(),
        Some(change) if run.conf == result.recorded_conf => format!("code: {}", change.advice()),
        Some(change) => format!("code: {}, with {conf}", change.advice()),
    }
}

fn conclude(document: &mut Document, result: &WhatIf) {
    let fits = |run: &&Run| run.outcome == Outcome::Fits;
    let setting = result.runs.iter().find(fits);
    let as_good =
        |own: &Run| own.recorded && setting.is_some_and(|best| best.caught_ooms == own.caught_ooms);
    if result.runs.iter().filter(fits).any(as_good) {
        return document
            .heading(Tone::Good, "The recorded requests fit with the job's own settings.");
    }
    match result.runs.first().map(|run| run.outcome) {
        Some(Outcome::Fits) => {}
        Some(Outcome::Marginal) => {
            document.heading(Tone::Warning, "No setting tried is sure to help.")
        }
        _ => document.heading(Tone::Bad, "No setting tried helps."),
    }
    let Some(best) = setting.or(result.changes.iter().find(fits)) else { return };
    let spare = best
        .spare_at_oom
        .map(|spare| format!(", and gets past the OOM with {} to spare", bytes(spare)));
    document.heading(Tone::Good, format!("This fits in replay{}.", spare.unwrap_or_default()));
    if let Some(change) = best.change {
        document.field("In the code", change.advice());
    }
    if best.conf != result.recorded_conf {
        if result.sets_own_settings {
            document.field("First", OWN_SETTINGS);
        }
        document.command("Set", export(&best.conf));
    }
    if !best.side_effects.is_empty() {
        document.field("Mind", best.side_effects.join(" "));
    }
}

/// Runs that share a reason share a line.
fn marginal_reasons(result: &WhatIf) -> Vec<String> {
    let mut groups: Vec<(&str, Vec<String>)> = Vec::new();
    for run in
        result.runs.iter().chain(&result.changes).filter(|run| run.outcome == Outcome::Marginal)
    {
        let reason = run.reason.as_deref().unwrap_or_default();
        match groups.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, labels)) => labels.push(label(result, run)),
            None => groups.push((reason, vec![label(result, run)])),
        }
    }
    let line = |(reason, labels): &(&str, Vec<String>)| match labels.len() {
        1 | 2 => format!("{}: {reason}.", labels.join(" and ")),
        all => format!("{} and {} more: {reason}.", labels[0], all - 1),
    };
    groups.iter().map(line).collect()
}
