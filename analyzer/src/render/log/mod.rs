//! The report on a log, for people and as JSON.

mod json;

pub(crate) use json::json;

use super::document::{Document, Tone};
use super::table::Table;
use super::wording::log as words;
use crate::findings::log::Hint;
use crate::input::log::Library;
use crate::report::log::{Failure, LogReport};
use crate::units::{bytes, count, percent, ratio};

const BAR_WIDTH: f64 = 30.0;
/// More failures than this would not fit on a screen with the rest.
const LISTED: usize = 8;

/// With `stacks`, the whole traceback is shown.
pub(crate) fn document(report: &LogReport, stacks: bool) -> Document {
    let (mut doc, failure) = (Document::default(), &report.failures[0]);
    doc.heading(Tone::Bad, words::headline(report));
    doc.text(words::reason(failure));
    let has_stack = !failure.site.stack.is_empty();
    if has_stack {
        doc.field("Failed at", failure.site.location());
    }
    let causes = &failure.reading.causes;
    for &(cause, amount) in causes.iter().skip(1) {
        doc.field("Also", format!("{}.", capital(words::title(failure, cause, amount))));
    }
    let offers_setting = offers_setting(failure);
    if offers_setting {
        doc.command("Try", words::EXPANDABLE);
    }
    let advice = words::advice(failure, causes.first().map(|&(cause, _)| cause));
    doc.field(if offers_setting { "Or" } else { "Try" }, advice);

    ledger(&mut doc, failure);
    if let Some(hint) = words::hint(failure) {
        doc.heading(Tone::Plain, "Would expandable segments help?");
        doc.text(hint);
    }
    if report.failures.len() > 1 {
        overview(&mut doc, report);
    }
    if has_stack {
        let (summary, stack) = ("Traceback, innermost first", super::explain::stack(&failure.site));
        match stacks {
            true => doc.lines([format!("{summary}:")].into_iter().chain(stack).collect()),
            false => doc.folded(summary, stack.collect()),
        }
    }
    if failure.library != Library::Host {
        doc.heading(Tone::Plain, "To find out more, record the job");
        doc.command("Run", words::RECORD);
        doc.command("Then", "ingero-analyze explain capture.ingcap");
        doc.field("", words::WHY_RECORD);
    }
    doc.heading(Tone::Plain, "How far to trust this");
    doc.bullets(&words::caveats(report));
    doc
}

fn offers_setting(failure: &Failure) -> bool {
    failure.reading.hint == Some(Hint::WorthTrying) && !failure.figures.before_expandable
}

fn capital(mut clause: String) -> String {
    clause.get_mut(..1).map(str::make_ascii_uppercase);
    clause
}

fn ledger(doc: &mut Document, failure: &Failure) {
    let rows = words::rows(failure);
    let Some(total) = failure.figures.total.filter(|_| !rows.is_empty()) else { return };
    doc.heading(
        Tone::Plain,
        format!("Where the memory was at the OOM ({})", words::label(failure)),
    );
    let mut table = Table::new(&["", ">", ">", ""]);
    for (_, label, amount) in rows {
        let bar = |amount| "█".repeat((ratio(amount, total).min(1.0) * BAR_WIDTH).round() as usize);
        table.row(match amount {
            Some(amount) => [label.into(), bytes(amount), percent(amount, total), bar(amount)],
            None => [label.into(), "unknown".into(), String::new(), String::new()],
        });
    }
    table.row(["GPU total".into(), bytes(total), String::new(), String::new()]);
    doc.table(table);
}

fn overview(doc: &mut Document, report: &LogReport) {
    let title = match report.failures.len() {
        ..=LISTED => "All failures".into(),
        all => format!("The first {LISTED} of {all} failures (--json has all)"),
    };
    doc.heading(Tone::Plain, title);
    let mut table = Table::new(&["", "In", ">Request", ">Live tensors", ">Messages", "Log line"]);
    for failure in report.failures.iter().take(LISTED) {
        let show = |amount: Option<u64>| amount.map_or("unknown".into(), bytes);
        let file = if report.logs > 1 { format!("{}:", failure.file) } else { String::new() };
        table.row([
            words::label(failure),
            words::name(failure.library).into(),
            show(failure.figures.request),
            show(failure.figures.allocated),
            count(failure.messages),
            format!("{file}{}", failure.line),
        ]);
    }
    doc.table(table);
}
