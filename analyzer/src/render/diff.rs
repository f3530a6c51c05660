//! Two runs, side by side.

use super::document::{Document, Tone};
use super::table::Table;
use super::wording::diff::signed;
use crate::findings::Kind;
use crate::report::budget::Budget;
use crate::report::diff::{Change, Diff, Outcome};
use crate::report::explain::Status;
use crate::units::{bytes, count};

pub(crate) fn diff(diff: &Diff) -> Document {
    let mut doc = Document::default();
    let (before, after) = (&diff.before, &diff.after);
    let tone = match diff.verdict.outcome {
        _ if after.status == Status::Oom => Tone::Bad,
        Outcome::Neither if diff.verdict.grew() => Tone::Warning,
        Outcome::Gone => Tone::Good,
        _ => Tone::Plain,
    };
    doc.heading(tone, diff.verdict.to_string());
    diff.reason.iter().for_each(|reason| doc.text(reason.to_string()));
    doc.field("Before", before.place());
    doc.field("After", after.place());
    for (label, kinds) in
        [("Resolved", &diff.resolved), ("Remaining", &diff.remaining), ("New", &diff.new)]
    {
        if !kinds.is_empty() {
            doc.field(
                label,
                kinds.iter().map(|&kind: &Kind| kind.into()).collect::<Vec<&str>>().join(", "),
            );
        }
    }
    diff.budget.iter().for_each(|each| budget(&mut doc, each));

    let table = |rows: Vec<[String; 4]>| {
        let mut table = Table::new(&["", ">Before", ">After", ">Change"]);
        rows.into_iter().for_each(|row| table.row(row));
        table
    };
    let rows = |changes: &[Change]| {
        changes.iter().map(|c| row(&c.what, c.before_bytes, c.after_bytes)).collect()
    };
    if !diff.categories.is_empty() {
        let each = diff.categories.iter();
        let each =
            each.map(|c| row(&c.category.label(), Some(c.before_bytes), Some(c.after_bytes)));
        doc.heading(Tone::Plain, "What the tensors were for");
        doc.table(table(each.collect()));
    }
    if !diff.sites.is_empty() {
        doc.heading(Tone::Plain, "Live memory by line, where it changed");
        doc.table(table(rows(&diff.sites)));
    }
    doc.heading(Tone::Plain, "Where the memory was");
    doc.table(table(rows(&diff.ledger)));

    let mut totals = vec![
        row("Peak allocated", before.peak_allocated_bytes, after.peak_allocated_bytes),
        row("Peak reserved", Some(before.peak_reserved_bytes), Some(after.peak_reserved_bytes)),
    ];
    if before.step_peak_bytes.or(after.step_peak_bytes).is_some() {
        totals.push(row("Peak of a typical step", before.step_peak_bytes, after.step_peak_bytes));
    }
    let counts = [
        ("Steps", before.steps.zip(after.steps)),
        ("Allocations", Some((before.allocations, after.allocations))),
        ("Retries", Some((before.retries, after.retries))),
        ("OOMs", Some((before.ooms, after.ooms))),
    ];
    totals.extend(counts.into_iter().filter_map(|(what, pair)| {
        pair.map(|(old, new)| [what.into(), count(old), count(new), signed(old, new, count)])
    }));
    doc.heading(Tone::Plain, "The whole runs");
    doc.table(table(totals));
    doc
}

pub(crate) fn budget(doc: &mut Document, budget: &Budget) {
    doc.heading(if budget.broken { Tone::Bad } else { Tone::Good }, budget.to_string());
}

fn row(what: &str, before: Option<u64>, after: Option<u64>) -> [String; 4] {
    let show = |amount: Option<u64>| amount.map_or("unknown".into(), bytes);
    [
        what.into(),
        show(before),
        show(after),
        before.zip(after).map_or(String::new(), |(old, new)| signed(old, new, bytes)),
    ]
}
