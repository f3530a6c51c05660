//! Two runs, side by side.

use super::document::{Document, Tone};
use super::table::Table;
use crate::findings::Kind;
use crate::report::diff::{Change, Diff};
use crate::report::explain::Status;
use crate::units::{bytes, count};

pub(crate) fn diff(diff: &Diff) -> Document {
    let mut doc = Document::default();
    let (before, after) = (&diff.before, &diff.after);
    doc.heading(if after.status == Status::Oom { Tone::Bad } else { Tone::Plain }, &diff.verdict);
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
    let mut table = Table::new(&["", ">Before", ">After", ">Change"]);
    table.row(row("Peak allocated", before.peak_allocated_bytes, after.peak_allocated_bytes));
    table.row(row(
        "Peak reserved",
        Some(before.peak_reserved_bytes),
        Some(after.peak_reserved_bytes),
    ));
    for (what, old, new) in [
        ("Allocations", before.allocations, after.allocations),
        ("Retries", before.retries, after.retries),
        ("OOMs", before.ooms, after.ooms),
    ] {
        table.row([what.into(), count(old), count(new), signed(old, new, count)]);
    }
    doc.table(table);

    let moment = |at| if at == "oom" { "OOM" } else { at };
    let titles = [
        format!(">Before, at the {}", moment(before.at)),
        format!(">After, at the {}", moment(after.at)),
    ];
    let table = |changes: &[Change]| {
        let mut table = Table::new(&["", &titles[0], &titles[1], ">Change"]);
        changes.iter().for_each(|change| {
            table.row(row(&change.what, change.before_bytes, change.after_bytes))
        });
        table
    };
    doc.heading(Tone::Plain, "Where the memory was");
    doc.table(table(&diff.ledger));
    if !diff.sites.is_empty() {
        doc.heading(Tone::Plain, "Live memory by line, where it changed");
        doc.table(table(&diff.sites));
    }
    doc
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

fn signed(old: u64, new: u64, show: fn(u64) -> String) -> String {
    match new.cmp(&old) {
        std::cmp::Ordering::Equal => String::new(),
        std::cmp::Ordering::Greater => format!("+{}", show(new - old)),
        std::cmp::Ordering::Less => format!("-{}", show(old - new)),
    }
}
