//! The report of `explain`, for people: the verdict, the line and the fix, then the evidence.

use super::document::{Document, Tone};
use super::processes;
use super::table::Table;
use crate::findings::{Culprit, Fix, Kind, Role, Severity};
use crate::report::allocator::AllocatorReport;
use crate::report::explain::{Report, Reported, Status};
use crate::report::ranks::Ranks;
use crate::units::{bytes, count, counted, duration, percent, ratio};

const BAR_WIDTH: f64 = 30.0;
/// Beyond this many allocators, only those in trouble or nearest to it are listed.
const LISTED: usize = 16;

/// With `stacks`, each culprit's whole stack is shown.
pub(crate) fn explain(report: &Report, stacks: bool) -> Document {
    let mut doc = Document::default();
    let tone = match report.verdict.status {
        Status::Oom => Tone::Bad,
        Status::Warning => Tone::Warning,
        Status::Healthy => Tone::Good,
        Status::Empty => Tone::Plain,
    };
    doc.heading(tone, report.verdict.headline());
    doc.text(report.verdict.reason());
    let (serious, minor): (Vec<_>, Vec<_>) =
        report.findings.iter().partition(|r| r.finding.severity > Severity::Low);
    let subject = report.subject.map(|index| &report.allocators[index]);
    if let Some(request) = subject.and_then(|allocator| allocator.failed_request.as_ref()) {
        doc.field("Failed at", request.site.location());
    }
    if let Some(first) = serious.first().map(|reported| &reported.finding) {
        let is_named = |culprit: &&Culprit| !culprit.stack.is_empty() || culprit.library.is_some();
        if let Some(culprit) = first.culprits.first().filter(is_named) {
            let only_holds = matches!(first.kind, Kind::Capacity | Kind::FractionCap)
                && culprit.role == Role::Live;
            doc.field(if only_holds { "Holds most" } else { "Look at" }, culprit.location());
        }
        first.fixes.iter().take(1).for_each(|first| fix(&mut doc, "Fix", first, false));
    }

    if let Some(allocator) = subject {
        ledger(&mut doc, allocator, !serious.is_empty());
    }
    if let Some(comparison) = &report.ranks {
        ranks(&mut doc, comparison);
    }
    if report.allocators.len() > 1 {
        overview(&mut doc, &report.allocators);
    }
    for reported in &serious {
        finding(&mut doc, reported, report.allocators.len() > 1, stacks);
    }
    if stacks {
        minor
            .iter()
            .for_each(|reported| finding(&mut doc, reported, report.allocators.len() > 1, true));
    } else if !minor.is_empty() {
        doc.heading(Tone::Plain, "Worth knowing");
        doc.bullets(
            &minor
                .iter()
                .map(|reported| brief(reported, report.allocators.len() > 1))
                .collect::<Vec<_>>(),
        );
    }
    if let Some(reports) = &report.processes {
        processes::processes(&mut doc, reports);
    }
    if !report.caveats.is_empty() || report.synthetic {
        doc.heading(Tone::Plain, "How far to trust this");
        if report.synthetic {
            doc.bullets(&[
                "This capture is synthetic: a generator wrote it, and no job ran.".into()
            ]);
        }
        doc.bullets(&report.caveats);
    }
    doc
}

fn ledger(doc: &mut Document, allocator: &AllocatorReport, troubled: bool) {
    let ledger = &allocator.ledger;
    let moment = if ledger.at == "oom" { "the OOM" } else { "the peak" };
    let time =
        if allocator.timed { format!(", {} in", duration(ledger.time_ns)) } else { String::new() };
    let gpu = allocator.gpu.as_ref().map_or(String::new(), |name| format!(", {name}"));
    doc.heading(
        Tone::Plain,
        format!("Where the memory was at {moment}{time} ({}{gpu})", allocator.who.label),
    );
    let known = ledger.rows.iter().filter_map(|row| row.bytes).fold(0, u64::saturating_add);
    let mut table = Table::new(&["", ">", ">", ""]);
    for row in ledger.rows.iter().filter(|row| row.off_gpu_bytes.is_none()) {
        table.row(match row.bytes {
            Some(amount) => {
                let bar = "█".repeat((ratio(amount, known) * BAR_WIDTH).round() as usize);
                [row.label.into(), bytes(amount), percent(amount, known), bar]
            }
            None => [row.label.into(), "unknown".into(), String::new(), String::new()],
        });
    }
    let total =
        ledger.total_bytes.map_or(("Total of what is known", known), |total| ("GPU total", total));
    table.row([total.0.into(), bytes(total.1), String::new(), String::new()]);
    for (label, amount) in
        ledger.rows.iter().filter_map(|row| Some((row.label, row.off_gpu_bytes?)))
    {
        table.row([label.into(), bytes(amount), String::new(), String::new()]);
    }
    doc.table(table);

    let usable =
        allocator.failed_request.as_ref().and_then(|request| request.largest_usable_block_bytes);
    match (usable, ledger.largest_free_block_bytes) {
        (Some(usable), Some(any)) if any > usable => {
            doc.field(
                "Largest hole",
                format!(
                    "{} usable by the request; {} in another stream or pool",
                    bytes(usable),
                    bytes(any)
                ),
            );
        }
        (Some(usable), _) => {
            doc.field("Largest hole", format!("{} usable by the request", bytes(usable)))
        }
        (None, Some(any)) => doc.field("Largest hole", bytes(any)),
        (None, None) => {}
    }
    if let Some(fragmentation) = &allocator.fragmentation {
        let onset = fragmentation.onset_ns.filter(|_| allocator.timed && troubled);
        let onset = onset
            .map_or(String::new(), |onset| format!("; it began to rise at {}", duration(onset)));
        doc.field(
            "Fragmented",
            format!(
                "{:.0}% of reserved memory is idle but pinned{onset}",
                100.0 * fragmentation.share
            ),
        );
        let most = fragmentation.over_time.iter().map(|(_, share)| *share).fold(0.0, f64::max);
        if troubled && most >= 0.05 {
            let levels: Vec<char> = "▁▂▃▄▅▆▇█".chars().collect();
            let line: String = fragmentation
                .over_time
                .iter()
                .map(|(_, share)| levels[(share / most * 7.0).round() as usize])
                .collect();
            doc.field("", format!("{line} over the run, 0 to {:.0}%", 100.0 * most));
        }
    }
}

fn ranks(doc: &mut Document, ranks: &Ranks) {
    doc.heading(Tone::Plain, format!("First to fail: {}", ranks.first.label));
    let peers = counted(ranks.peers as u64, "peer");
    let others = match ranks.next_failure_after_ns {
        Some(after) => format!(
            "{} of its {peers} failed too, the next one {} later by the nodes' own clocks.",
            ranks.failed - 1,
            duration(after)
        ),
        None => format!("None of its {peers} ran out of memory."),
    };
    let alike = if ranks.differences.is_empty() { " Its memory looks like theirs." } else { "" };
    doc.text(others + alike);
    if !ranks.differences.is_empty() {
        let mut table = Table::new(&["Where it differs", ">It", ">Median of peers"]);
        for difference in &ranks.differences {
            table.row([
                difference.what.clone(),
                bytes(difference.bytes),
                bytes(difference.peers_median_bytes),
            ]);
        }
        doc.table(table);
    }
}

fn overview(doc: &mut Document, allocators: &[AllocatorReport]) {
    let mut listed: Vec<_> = allocators.iter().collect();
    if listed.len() > LISTED {
        listed.sort_by_key(|a| {
            (
                a.failed_unix_ns.is_none(),
                a.failed_unix_ns,
                std::cmp::Reverse(a.peak_allocated_bytes),
            )
        });
        listed.truncate(LISTED / 2);
        doc.heading(
            Tone::Plain,
            format!(
                "The {} fullest of {} allocators (--json has all)",
                listed.len(),
                allocators.len()
            ),
        );
    } else {
        doc.heading(Tone::Plain, "All processes and devices");
    }
    let mut table =
        Table::new(&["", "Process", ">Peak allocated", ">Peak reserved", ">Retries", ">OOMs", ""]);
    for allocator in listed {
        table.row([
            allocator.who.label.clone(),
            allocator.process.clone(),
            allocator.peak_allocated_bytes.map_or("unknown".into(), bytes),
            bytes(allocator.peak_reserved_bytes),
            count(allocator.retries),
            count(allocator.ooms),
            if allocator.failed_request.is_some() { "failed" } else { "" }.into(),
        ]);
    }
    doc.table(table);
}

fn concerned(reported: &Reported) -> String {
    match reported.also.as_slice() {
        [] => reported.label.clone(),
        [other] => format!("{} and {}", reported.label, other.label),
        others => format!("{} and {} others", reported.label, others.len()),
    }
}

fn brief(reported: &Reported, name_who: bool) -> String {
    let finding = &reported.finding;
    let at = finding
        .culprits
        .first()
        .map_or(String::new(), |culprit| format!(" See {}.", culprit.location()));
    let who = if name_who { format!(", {}", concerned(reported)) } else { String::new() };
    format!("{} ({}{who}).{at}", finding.title(), <&str>::from(finding.kind))
}

fn finding(doc: &mut Document, reported: &Reported, name_who: bool, stacks: bool) {
    let finding = &reported.finding;
    let tone = match finding.severity {
        Severity::High => Tone::Bad,
        Severity::Medium => Tone::Warning,
        Severity::Low => Tone::Plain,
    };
    let (severity, kind) = (<&str>::from(finding.severity), <&str>::from(finding.kind));
    doc.heading(tone, format!("{} {kind}: {}", severity.to_uppercase(), finding.title()));
    if name_who {
        doc.field("In", concerned(reported));
    }
    doc.field("Root", finding.root());
    doc.field("Effect", finding.effect());
    for (index, text) in finding.compounding().iter().enumerate() {
        doc.field(if index == 0 { "Compounding" } else { "" }, text);
    }
    for (index, each) in finding.fixes.iter().enumerate() {
        fix(doc, if index == 0 { "Fix" } else { "Or" }, each, true);
    }
    let culprits = || finding.culprits.iter().chain(&finding.related);
    if culprits().next().is_some() {
        let mut table = Table::new(&[">", "", "", ""]);
        for culprit in finding.culprits.iter().take(3).chain(finding.related.iter().take(2)) {
            let amount = if culprit.bytes == 0 { String::new() } else { bytes(culprit.bytes) };
            table.row([
                amount,
                culprit.role.name().into(),
                format!("×{}", count(culprit.count)),
                culprit.location(),
            ]);
        }
        doc.table(table);
    }
    for culprit in culprits().filter(|culprit| !culprit.stack.is_empty()).take(if stacks {
        usize::MAX
    } else {
        1
    }) {
        let summary = format!("Stack of {}, innermost first", culprit.location());
        if stacks {
            doc.lines([summary + ":"].into_iter().chain(stack(culprit)).collect());
        } else {
            doc.folded(summary, stack(culprit).collect());
        }
    }
}

pub(super) fn stack(culprit: &Culprit) -> impl Iterator<Item = String> {
    let mark = |index| if Some(index) == culprit.blamed { ">" } else { " " };
    culprit.stack.iter().enumerate().map(move |(index, place)| format!("{} {place}", mark(index)))
}

fn fix(doc: &mut Document, label: &'static str, fix: &Fix, in_full: bool) {
    let result = fix.result();
    let untested = if result.is_none() { " (Not replayed.)" } else { "" };
    match fix.command() {
        Some(command) if fix.changes_only_settings() => doc.command(label, command),
        command => {
            let label = if fix.is_remark() { "Settings" } else { label };
            doc.field(label, format!("{}{untested}", fix.text()));
            command.iter().for_each(|command| doc.command("With", command));
        }
    }
    let side_effects = fix.side_effects().into_iter().filter(|_| in_full);
    let notes: Vec<String> = result.into_iter().chain(side_effects).collect();
    if !notes.is_empty() {
        doc.field("", notes.join(" "));
    }
}
