//! The results of `simulate`, as a ranked table.

use super::document::{Document, Tone};
use super::table::Table;
use super::wording::fixes::{OWN_SETTINGS, export};
use crate::report::simulate::Report;
use crate::units::{bytes, count};
use crate::whatif::{Outcome, Trial, WhatIf};

const NOTHING: &str = "No process in the input used GPU memory, so there is nothing to replay.";

pub(crate) fn document(report: &Report) -> Document {
    let mut document = Document::default();
    if report.searches.is_empty() {
        document.text(NOTHING);
    }
    report.searches.iter().for_each(|search| section(&mut document, search));
    document
}

/// Why there are no trials, if there are none.
pub(crate) fn why_empty(report: &Report) -> Option<String> {
    let reasons: Option<Vec<_>> = report.searches.iter().map(|search| search.unavailable).collect();
    Some(reasons?.first().map_or(NOTHING.to_owned(), ToString::to_string))
}

fn section(document: &mut Document, result: &WhatIf) {
    // A snapshot has no pid.
    let who = match result.pid {
        0 => format!("Device {}", result.device),
        pid => format!("Process {pid}, device {}", result.device),
    };
    if let Some(reason) = &result.unavailable {
        document.heading(Tone::Plain, who);
        return document.text(reason.to_string());
    }
    let room = result.limit.map(|limit| format!("PyTorch's allocator may hold {}", bytes(limit)));
    document
        .heading(Tone::Plain, format!("{who}: {}", room.as_deref().unwrap_or("capacity unknown")));
    if let Some(card) = result.card {
        document.text(card.to_string());
    }
    document.text(format!(
        "Under the recorded settings, replay puts {} of {} allocations at their recorded addresses.",
        count(result.fidelity.matched),
        count(result.fidelity.allocations)
    ));
    document.table(table(result));
    conclude(document, result);

    let cut_short = (result.died && result.runs.iter().any(|trial| trial.smallest_capacity.is_some()))
        .then(|| "The recording ends where the job died, so a smallest capacity covers only the requests up to there.".to_owned());
    let caveats = result.caveats.iter().map(ToString::to_string).chain(cut_short).collect();
    for (title, lines) in [
        ("Why marginal", marginal_reasons(result)),
        ("Do not use", harms(result)),
        ("How far to trust this", caveats),
    ] {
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
    for trial in result.runs.iter().chain(&result.changes) {
        table.row([
            trial.outcome.name().to_owned(),
            bytes(trial.peak_reserved),
            trial.headroom.map_or("unknown".to_owned(), signed),
            count(trial.retries),
            count(trial.driver_calls),
            trial.smallest_capacity.map_or("-".to_owned(), bytes),
            label(result, trial),
        ]);
    }
    table
}

fn label(result: &WhatIf, trial: &Trial) -> String {
    let conf = if trial.conf.is_empty() { "defaults" } else { &trial.conf };
    match trial.change {
        None if trial.recorded => format!("{conf} (as recorded)"),
        None => conf.to_owned(),
        Some(change) if trial.conf == result.recorded_conf => format!("code: {}", change.advice()),
        Some(change) => format!("code: {}, with {conf}", change.advice()),
    }
}

fn conclude(document: &mut Document, result: &WhatIf) {
    let fits = |trial: &&Trial| trial.outcome == Outcome::Fits && !trial.backfires();
    let setting = result.runs.iter().find(fits);
    let as_good = |own: &Trial| {
        own.recorded && setting.is_some_and(|best| best.caught_ooms == own.caught_ooms)
    };
    if result.runs.iter().filter(fits).any(as_good) {
        let own = result.runs.iter().find(|trial| trial.recorded).and_then(Trial::margin);
        let spare = own.map(|margin| format!(", with {margin}")).unwrap_or_default();
        return document.heading(Tone::Good, format!("The job's own settings fit{spare}."));
    }
    match result.runs.first().map(|trial| trial.outcome) {
        Some(Outcome::Fits) => {}
        Some(Outcome::Marginal) => {
            document.heading(Tone::Warning, "No setting tried is sure to help.")
        }
        _ => document.heading(Tone::Bad, "No setting tried helps."),
    }
    let Some(best) = setting.or(result.changes.iter().find(fits)) else { return };
    let spare = best.margin().map(|margin| format!(", with {margin}"));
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
        let effects: Vec<_> = best.side_effects.iter().map(ToString::to_string).collect();
        document.field("Mind", effects.join(" "));
    }
}

fn harms(result: &WhatIf) -> Vec<String> {
    let harmful = result.runs.iter().chain(&result.changes).filter(|trial| trial.backfires());
    harmful.map(|trial| format!("{}. {}", label(result, trial), trial.harm())).collect()
}

/// Trials that share a reason share a line.
fn marginal_reasons(result: &WhatIf) -> Vec<String> {
    let mut groups: Vec<(String, Vec<String>)> = Vec::new();
    for trial in
        result.runs.iter().chain(&result.changes).filter(|trial| trial.outcome == Outcome::Marginal)
    {
        let reason = trial.reason.map(|reason| reason.to_string()).unwrap_or_default();
        match groups.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, labels)) => labels.push(label(result, trial)),
            None => groups.push((reason, vec![label(result, trial)])),
        }
    }
    let line = |(reason, labels): &(String, Vec<String>)| match labels.len() {
        1 | 2 => format!("{}: {reason}.", labels.join(" and ")),
        all => format!("{} and {} more: {reason}.", labels[0], all - 1),
    };
    groups.iter().map(line).collect()
}
