//! Several processes or devices: the first to fail, those that stand out, and the rest as a group.

use crate::render::document::{Document, Tone};
use crate::render::table::Table;
use crate::report::allocator::AllocatorReport;
use crate::report::explain::Report;
use crate::report::ranks::Ranks;
use crate::units::{bytes, count, duration};

/// Up to one node's worth, each has a row of its own.
const ALL_LISTED: usize = 8;
/// Of more, this many do.
const LISTED: usize = 5;

pub(super) fn first_to_fail(doc: &mut Document, ranks: &Ranks) {
    doc.heading(Tone::Plain, format!("First to fail: {}", ranks.first.label));
    let (peers, too) = (count(ranks.peers as u64), ranks.failed - 1);
    let others = match (ranks.next_failure_after_ns.map(duration), ranks.peers) {
        (None, 1) => "Its one peer did not run out of memory.".into(),
        (None, _) => format!("None of its {peers} peers ran out of memory."),
        (Some(after), 1) => {
            format!("Its one peer failed too, {after} later by the nodes' own clocks.")
        }
        (Some(after), _) => format!(
            "{} of its {peers} peers failed too, {}{after} later by the nodes' own clocks.",
            count(too as u64),
            if too > 1 { "the next one " } else { "" },
        ),
    };
    if ranks.differences.is_empty() {
        let theirs = if ranks.peers == 1 { "its peer's" } else { "theirs" };
        return doc.text(format!("{others} Its memory looks like {theirs}."));
    }
    doc.text(others);
    let peers = if ranks.peers == 1 { ">Its peer" } else { ">Median of peers" };
    let title = match ranks.peers_at_same_step == ranks.peers {
        true => "Where it differs in that step",
        false => "Where it differs from their OOM or peak",
    };
    let mut table = Table::new(&[title, ">It", peers]);
    for each in &ranks.differences {
        table.row([each.what.clone(), bytes(each.bytes), bytes(each.peers_median_bytes)]);
    }
    doc.table(table);
}

pub(super) fn overview(doc: &mut Document, report: &Report) {
    let all = &report.allocators;
    let mut listed: Vec<usize> = (0..all.len()).collect();
    if all.len() > ALL_LISTED {
        let outliers = report.outliers.iter().copied().filter(|&i| Some(i) != report.subject);
        listed = report.subject.into_iter().chain(outliers).take(LISTED).collect();
        doc.heading(Tone::Plain, format!("{} processes and devices (--json has each)", all.len()));
    } else {
        doc.heading(Tone::Plain, "All processes and devices");
    }
    let mut table =
        Table::new(&["", "Process", ">Peak allocated", ">Peak reserved", ">Retries", ">OOMs", ""]);
    for allocator in listed.iter().map(|&index| &all[index]) {
        table.row(row(allocator.who.label.clone(), &[allocator]));
    }
    let rest: Vec<_> = (0..all.len()).filter(|i| !listed.contains(i)).map(|i| &all[i]).collect();
    if !rest.is_empty() {
        table.row(row(format!("The other {}", rest.len()), &rest));
    }
    doc.table(table);
}

fn row(label: String, group: &[&AllocatorReport]) -> [String; 7] {
    let range = |of: fn(&AllocatorReport) -> Option<u64>| {
        let values = || group.iter().filter_map(|allocator| of(allocator));
        match values().min().map(bytes).zip(values().max().map(bytes)) {
            Some((least, most)) if least == most => most,
            Some((least, most)) => format!("{least} to {most}"),
            None => "unknown".into(),
        }
    };
    let alike = group.iter().all(|allocator| allocator.process == group[0].process);
    [
        label,
        if alike { group[0].process.clone() } else { String::new() },
        range(|allocator| allocator.peak_allocated_bytes),
        range(|allocator| Some(allocator.peak_reserved_bytes)),
        count(group.iter().map(|allocator| allocator.retries).sum()),
        count(group.iter().map(|allocator| allocator.ooms).sum()),
        match group.iter().filter(|allocator| allocator.failed_request.is_some()).count() {
            0 => String::new(),
            _ if group.len() == 1 => "failed".into(),
            failed => format!("{failed} failed"),
        },
    ]
}
