//! The results of `simulate`, as a ranked table and as JSON.

use super::plain::plain;
use super::table::Table;
use crate::units::{bytes, count};
use crate::whatif::{Outcome, Run, WhatIf};
use serde::Serialize;

const WIDTH: usize = 100;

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
        driver_calls: run.driver_calls,
        smallest_capacity_bytes: run.smallest_capacity,
        side_effects: &run.side_effects,
    }
}

pub(crate) fn text(results: &[WhatIf]) -> String {
    results.iter().map(section).collect::<Vec<_>>().join("\n")
}

fn section(result: &WhatIf) -> String {
    // A snapshot has no pid.
    let mut out = match result.pid {
        0 => format!("Device {}", result.device),
        pid => format!("Process {pid}, device {}", result.device),
    };
    if let Some(reason) = &result.unavailable {
        return format!("{out}\n{}", paragraph(reason, ""));
    }
    out += &result.limit.map_or(": capacity unknown".to_owned(), |limit| {
        format!(": {} for PyTorch's allocator", bytes(limit))
    });
    out += &format!(
        "\nUnder the recorded settings, replay puts {} of {} allocations at their recorded addresses.\n\n",
        count(result.fidelity.matched),
        count(result.fidelity.allocations)
    );

    let mut table = Table::new(&[
        "Outcome",
        ">Peak reserved",
        ">Headroom",
        ">Retries",
        ">Driver calls",
        ">Smallest capacity",
        "Settings",
    ]);
    for run in result.runs.iter().chain(&result.changes) {
        let headroom = |left: i64| {
            format!("{}{}", if left < 0 { "-" } else { "" }, bytes(left.unsigned_abs()))
        };
        table.row([
            run.outcome.name().to_owned(),
            bytes(run.peak_reserved),
            run.headroom.map_or("unknown".to_owned(), headroom),
            count(run.retries),
            count(run.driver_calls),
            run.smallest_capacity.map_or("-".to_owned(), bytes),
            label(result, run),
        ]);
    }
    out += &table.to_text("  ");
    out += "\n";
    out += &conclusion(result);
    out += &marginal_reasons(result);
    let cut_short = "The recording ends where the job died, so the smallest capacity covers only the requests up to there.";
    let sized = result.died && result.runs.iter().any(|run| run.smallest_capacity.is_some());
    let notes: Vec<_> =
        result.caveats.iter().map(String::as_str).chain(sized.then_some(cut_short)).collect();
    if !notes.is_empty() {
        out += "\nHow far to trust this:\n";
        out.extend(notes.iter().map(|note| paragraph(note, "  - ")));
    }
    out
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

fn conclusion(result: &WhatIf) -> String {
    let fits = |run: &&Run| run.outcome == Outcome::Fits;
    if result.runs.iter().filter(fits).any(|run| run.recorded) {
        return "The recorded requests fit with the job's own settings.\n".to_owned();
    }
    let setting = result.runs.iter().find(fits);
    let mut out = match (setting, result.runs.first().map(|run| run.outcome)) {
        (Some(_), _) => String::new(),
        (None, Some(Outcome::Marginal)) => "No setting tried is sure to help.\n".to_owned(),
        (None, _) => "No setting tried helps.\n".to_owned(),
    };
    let Some(best) = setting.or(result.changes.iter().find(fits)) else { return out };
    let spare = best
        .spare_at_oom
        .map(|spare| format!(", and gets past the OOM with {} to spare", bytes(spare)));
    let what =
        best.change.map_or("This".to_owned(), |change| format!("If you {}, it", change.advice()));
    out += &format!("{what} fits in replay{}", spare.unwrap_or_default());
    if best.change.is_some() && best.conf == result.recorded_conf {
        out += ".\n";
    } else {
        let quoted = plain(&best.conf).replace('\'', r"'\''");
        out += &format!(":\n\n  export PYTORCH_CUDA_ALLOC_CONF='{quoted}'\n");
    }
    if !best.side_effects.is_empty() {
        out += "\n";
        out += &paragraph(&best.side_effects.join(" "), "");
    }
    out
}

/// Runs that share a reason share a line.
fn marginal_reasons(result: &WhatIf) -> String {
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
        1 | 2 => paragraph(&format!("{}: {reason}.", labels.join(" and ")), "  - "),
        all => paragraph(&format!("{} and {} more: {reason}.", labels[0], all - 1), "  - "),
    };
    let lines: String = groups.iter().map(line).collect();
    if lines.is_empty() { lines } else { format!("\nWhy marginal:\n{lines}") }
}

fn paragraph(text: &str, bullet: &str) -> String {
    let indent = " ".repeat(bullet.len());
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(bullet)
        .subsequent_indent(&indent)
        .word_separator(textwrap::WordSeparator::AsciiSpace)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .break_words(false);
    textwrap::fill(&plain(text), options) + "\n"
}
