//! One table that adds up to the GPU: what the tensors were for, and what else held memory.

use crate::program::{Category, Split};
use crate::render::document::{Document, Tone};
use crate::render::table::Table;
use crate::report::allocator::AllocatorReport;
use crate::units::{bytes, duration, percent, ratio};

const BAR_WIDTH: f64 = 20.0;
/// Rows under this share of the tensors, or of the GPU, would print as nothing and only add lines.
const NEGLIGIBLE: f64 = 0.0005;
/// Healthy jobs keep less than this share of their cache pinned.
const FRAGMENTED: f64 = 0.05;

pub(super) fn memory(doc: &mut Document, allocator: &AllocatorReport) {
    let at_end = allocator.ledger_at_end.as_ref();
    let ledger = at_end.unwrap_or(&allocator.ledger);
    let moment = match (&allocator.failed_request, allocator.situation.phrase()) {
        _ if at_end.is_some() => "the end".into(),
        (Some(_), _) if allocator.timed => format!("the OOM, {} in", duration(ledger.time_ns)),
        (Some(_), _) => "the OOM".into(),
        (None, Some(phrase)) => format!("the peak, {phrase}"),
        (None, None) if allocator.timed => format!("the peak, {} in", duration(ledger.time_ns)),
        (None, None) => "the peak".into(),
    };
    let gpu = allocator.gpu.as_ref().map_or(String::new(), |name| format!(", {name}"));
    let whose = format!("{}{gpu}", allocator.who.label);
    doc.heading(Tone::Plain, format!("Where the memory was at {moment} ({whose})"));

    let known = ledger.rows.iter().filter_map(|row| row.bytes).fold(0, u64::saturating_add);
    // Bars share out what was in use, so that a small job has some too.
    let free = ledger.rows.iter().find(|row| row.name == "free").and_then(|row| row.bytes);
    let used = known.saturating_sub(free.unwrap_or(0));
    let cells = |label: String, amount: u64, barred: bool, note: String| {
        let width = if barred { (ratio(amount, used) * BAR_WIDTH).round() as usize } else { 0 };
        [label, bytes(amount), percent(amount, known), "█".repeat(width), note]
    };
    let plain =
        |label: &str, amount: String| [label.into(), amount, "".into(), "".into(), "".into()];
    let split =
        allocator.categories.filter(|it| at_end.is_none() && it.total() > it.of(Category::Other));
    let mut table = Table::new(&["", ">", ">", "", ""]);
    for row in ledger.rows.iter().filter(|row| row.off_gpu_bytes.is_none()) {
        match (row.name, row.bytes, split) {
            (_, None, _) => table.row(plain(row.label, "unknown".into())),
            ("live", Some(amount), Some(split)) => {
                table.row(cells(row.label.into(), amount, false, fixed_and_not(&split)));
                let shown = |&(_, part): &(Category, u64)| ratio(part, amount) >= NEGLIGIBLE;
                for (category, part) in split.iter().filter(shown) {
                    let label = format!("  {}", category.label());
                    table.row(cells(label, part, true, note(allocator, category)));
                }
            }
            (name @ ("live" | "free"), Some(amount), _) => {
                table.row(cells(row.label.into(), amount, name == "live", String::new()));
            }
            (_, Some(amount), _) if ratio(amount, known) < NEGLIGIBLE => {}
            (_, Some(amount), _) => table.row(cells(row.label.into(), amount, true, String::new())),
        }
    }
    let (label, total) =
        ledger.total_bytes.map_or(("Total of what is known", known), |total| ("GPU total", total));
    table.row(plain(label, bytes(total)));
    for (label, amount) in
        ledger.rows.iter().filter_map(|row| Some((row.label, row.off_gpu_bytes?)))
    {
        table.row(plain(label, bytes(amount)));
    }
    doc.table(table);
}

pub(super) fn room_left(doc: &mut Document, allocator: &AllocatorReport) {
    let Some(left) = allocator.room_left_bytes else { return };
    let runs_a_model = allocator.steps.is_some() && allocator.situation.phase.is_some();
    let hint = " at the peak. The command plan gives the largest batch that fits.";
    doc.field("Room left", bytes(left) + if runs_a_model { hint } else { " at the peak." });
}

fn is_fixed(category: Category) -> bool {
    category.is_state() || matches!(category, Category::Communication | Category::Workspace)
}

fn fixed_and_not(split: &Split) -> String {
    match (split.sum(is_fixed), split.sum(Category::comes_with_step)) {
        (fixed, each) if ratio(fixed.min(each), split.total()) < NEGLIGIBLE => String::new(),
        (fixed, each) => format!("{} fixed, {} each step", bytes(fixed), bytes(each)),
    }
}

fn note(allocator: &AllocatorReport, category: Category) -> String {
    let by_layer = matches!(category, Category::Activations | Category::KvCache);
    match allocator.situation.layer_cost().filter(|_| by_layer) {
        Some(cost) => format!("each step, {cost}"),
        None if category.comes_with_step() => "each step".into(),
        None if is_fixed(category) => "fixed".into(),
        None => String::new(),
    }
}

/// How the idle cache was laid out, where there was enough of it to matter.
pub(super) fn layout(doc: &mut Document, allocator: &AllocatorReport) {
    let Some(fragmentation) = allocator.fragmentation.as_ref().filter(|it| it.share >= FRAGMENTED)
    else {
        return;
    };
    let usable =
        allocator.failed_request.as_ref().and_then(|request| request.largest_usable_block_bytes);
    let hole = match (usable, allocator.ledger.largest_free_block_bytes) {
        (Some(usable), Some(any)) if any > usable => Some(format!(
            "{} usable by the request; {} in another stream or pool",
            bytes(usable),
            bytes(any)
        )),
        (Some(usable), _) => Some(format!("{} usable by the request", bytes(usable))),
        (None, any) => any.map(bytes),
    };
    hole.into_iter().for_each(|hole| doc.field("Largest hole", hole));
    let onset = (fragmentation.onset_ns.filter(|_| allocator.timed))
        .map_or(String::new(), |onset| format!("; it began to rise at {}", duration(onset)));
    let share = 100.0 * fragmentation.share;
    doc.field("Fragmented", format!("{share:.0}% of reserved memory is idle but pinned{onset}"));
    let shares = || fragmentation.over_time.iter().map(|(_, share)| *share);
    let (most, levels) =
        (shares().fold(FRAGMENTED, f64::max), ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█']);
    let line: String =
        shares().map(|share| levels[(share / most * 7.0).round() as usize]).collect();
    doc.field("", format!("{line} over the run, 0 to {:.0}%", 100.0 * most));
}
