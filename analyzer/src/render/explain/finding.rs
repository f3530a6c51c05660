//! A finding in full or in a line, and its fixes.

use crate::findings::{Culprit, Fix, Severity};
use crate::render::document::{Document, Tone};
use crate::render::table::Table;
use crate::report::explain::Reported;
use crate::units::{bytes, count};

const LISTED_CULPRITS: usize = 3;
const LISTED_RELATED: usize = 2;

/// What a report leaves out or adds.
#[derive(Clone, Copy)]
pub(super) struct Detail {
    /// There are several allocators, so each finding says whom it concerns.
    pub who: bool,
    pub stacks: bool,
}

fn concerned(reported: &Reported) -> String {
    match reported.also.as_slice() {
        [] => reported.label.clone(),
        [other] => format!("{} and {}", reported.label, other.label),
        others => format!("{} and {} others", reported.label, others.len()),
    }
}

pub(super) fn brief(reported: &Reported, detail: Detail) -> String {
    let finding = &reported.finding;
    let at = finding.line().map_or(String::new(), |line| format!(" See {line}."));
    let who = if detail.who { format!(", {}", concerned(reported)) } else { String::new() };
    format!("{} ({}{who}).{at}", finding.title(), <&str>::from(finding.kind))
}

/// With `given`, its title and that many of its fixes are already on the first screen.
pub(super) fn full(doc: &mut Document, reported: &Reported, detail: Detail, given: Option<usize>) {
    let finding = &reported.finding;
    let tone = match finding.severity {
        Severity::High => Tone::Bad,
        Severity::Medium => Tone::Warning,
        Severity::Low => Tone::Plain,
    };
    let (severity, kind) = (<&str>::from(finding.severity), <&str>::from(finding.kind));
    let title = if given.is_some() { "the evidence".into() } else { finding.title() };
    doc.heading(tone, format!("{} {kind}: {title}", severity.to_uppercase()));
    if detail.who {
        doc.field("In", concerned(reported));
    }
    doc.field("Root", finding.root());
    doc.field("Effect", finding.effect());
    for (index, text) in finding.compounding().iter().enumerate() {
        doc.field(if index == 0 { "Compounding" } else { "" }, text);
    }
    fixes(doc, &finding.fixes, given.unwrap_or(0)..finding.fixes.len());

    let culprits = || finding.culprits.iter().chain(&finding.related);
    if culprits().next().is_some() {
        let listed = finding.culprits.iter().take(LISTED_CULPRITS);
        doc.table(lines(listed.chain(finding.related.iter().take(LISTED_RELATED))));
    }
    for culprit in culprits().take(if detail.stacks { usize::MAX } else { 1 }) {
        show_stack(doc, &format!("Stack of {}", culprit.location()), culprit, detail);
    }
}

fn lines<'a>(culprits: impl Iterator<Item = &'a Culprit>) -> Table {
    let amount = |amount| if amount == 0 { String::new() } else { bytes(amount) };
    let mut table = Table::new(&[">", "", "", ""]);
    for (index, culprit) in culprits.enumerate() {
        let (role, times) = (culprit.role.name().into(), format!("×{}", count(culprit.count)));
        table.row([amount(culprit.bytes), role, times, culprit.location()]);
        for line in culprit.library_lines.iter().filter(|line| index == 0 && line.bytes > 0) {
            let place = format!("  of that, in {}", line.place.short());
            table.row([amount(line.bytes), String::new(), String::new(), place]);
        }
    }
    table
}

/// A terminal shows it only when asked, and Markdown folds it away.
pub(super) fn show_stack(doc: &mut Document, title: &str, culprit: &Culprit, detail: Detail) {
    let summary = format!("{title}, innermost first");
    match detail.stacks {
        _ if culprit.stack.is_empty() => {}
        true => doc.lines([summary + ":"].into_iter().chain(stack(culprit)).collect()),
        false => doc.folded(summary, stack(culprit).collect()),
    }
}

pub(crate) fn stack(culprit: &Culprit) -> impl Iterator<Item = String> {
    let mark = |index| if Some(index) == culprit.blamed { ">" } else { " " };
    culprit.stack.iter().enumerate().map(move |(index, place)| format!("{} {place}", mark(index)))
}

pub(super) fn fixes(doc: &mut Document, all: &[Fix], shown: std::ops::Range<usize>) {
    for (index, fix) in shown.clone().zip(&all[shown]) {
        let label = if index == 0 { "Fix" } else { "Or" };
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
        let notes: Vec<String> = result.into_iter().chain(fix.side_effects()).collect();
        if !notes.is_empty() {
            doc.field("", notes.join(" "));
        }
    }
}
