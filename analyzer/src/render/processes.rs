//! CUDA calls by process, and call sites.

use super::document::{Document, Tone};
use super::explain::stack;
use super::table::Table;
use crate::report::callers::{Caller, Callers, Group, Order};
use crate::report::processes::ProcessReport;
use crate::units::{bytes, count, duration, percent};

fn amount(value: u64) -> String {
    if value == 0 { "-".into() } else { bytes(value) }
}

pub(super) fn processes(doc: &mut Document, reports: &[ProcessReport]) {
    if reports.is_empty() {
        doc.heading(Tone::Plain, "CUDA calls");
        doc.text("The capture holds none.");
    }
    for report in reports {
        let rank = report.rank.map_or(String::new(), |rank| format!(", rank {rank}"));
        doc.heading(
            Tone::Plain,
            format!("CUDA calls of {} (pid {}{rank})", report.name, report.pid),
        );
        let mut table = Table::new(&[
            "Call",
            ">Count",
            ">p50",
            ">p99",
            ">Allocated",
            ">Freed",
            ">Failures",
            "",
        ]);
        for row in &report.calls {
            table.row([
                row.op.into(),
                count(row.count),
                duration(row.p50_ns),
                duration(row.p99_ns),
                amount(row.allocated_bytes),
                amount(row.freed_bytes),
                count(row.failures),
                if row.nested > 0 {
                    format!("{} inside runtime calls", count(row.nested))
                } else {
                    String::new()
                },
            ]);
        }
        doc.table(table);
        report.warnings.iter().for_each(|warning| doc.field("Warning", warning.to_string()));
        if let Some(trend) = &report.trend {
            let mut table =
                Table::new(&[">From", &format!(">{} calls", trend.op), ">Mean", ">Max", ">Bytes"]);
            for window in &trend.windows {
                let start =
                    if window.start_ns == 0 { "0".into() } else { duration(window.start_ns) };
                table.row([
                    start,
                    count(window.calls),
                    duration(window.mean_ns),
                    duration(window.max_ns),
                    amount(window.bytes),
                ]);
            }
            doc.table(table);
        }
    }
}

pub(crate) fn callers(callers: &Callers, stacks: bool) -> Document {
    if let Some(rows) = &callers.categories {
        let named = rows.iter().map(|row| (row.category.name().into(), &row.group));
        return groups("category", named.collect(), usize::MAX, stacks);
    }
    if let Some(rows) = &callers.layers {
        let name =
            |layer: Option<usize>| layer.map_or("in no layer".into(), |n| format!("layer {n}"));
        // Layers repeat one another, so one line of each says enough.
        return groups(
            "layer",
            rows.iter().map(|row| (name(row.layer), &row.group)).collect(),
            1,
            stacks,
        );
    }
    let mut doc = Document::default();
    let by = |has_time| match callers.by {
        Order::Calls => "count",
        Order::Time if has_time => "time",
        Order::Time | Order::Bytes => "bytes allocated",
        Order::Peak | Order::Category | Order::Layer => "bytes live at the peak",
    };
    doc.heading(Tone::Plain, format!("Tensors, by {}", by(false)));
    let mut table = Table::new(&[">Count", ">Allocated", ">Live at peak", "Line"]);
    for row in &callers.tensors {
        table.row([
            count(row.calls),
            amount(row.site.bytes),
            amount(row.live_at_peak_bytes),
            row.site.location(),
        ]);
    }
    list(&mut doc, table, &callers.tensors, stacks);

    doc.heading(Tone::Plain, format!("CUDA calls, by {}", by(true)));
    let mut table = Table::new(&["Call", ">Count", ">Time", ">Allocated", ">Live at peak", "Line"]);
    for row in &callers.cuda_calls {
        let mark = match (row.bypasses_runtime, row.caused_by_empty_cache) {
            (true, _) => " [bypasses the runtime]",
            (_, true) => " [caused by empty_cache()]",
            _ => "",
        };
        let time = duration(row.time_ns.unwrap_or(0));
        table.row([
            row.op.into(),
            count(row.calls),
            time,
            amount(row.site.bytes),
            amount(row.live_at_peak_bytes),
            row.site.location() + mark,
        ]);
    }
    list(&mut doc, table, &callers.cuda_calls, stacks);
    doc
}

/// A line that holds less than one part in this many of all live tensors is left to the JSON.
const NEGLIGIBLE: u64 = 1000;

fn groups(by: &str, groups: Vec<(String, &Group)>, most_lines: usize, stacks: bool) -> Document {
    let mut doc = Document::default();
    doc.heading(Tone::Plain, format!("Live tensors at the OOM, or else at the peak, by {by}"));
    if groups.is_empty() {
        doc.text("The capture holds none.");
        return doc;
    }
    let total = groups.iter().map(|(_, group)| group.bytes).fold(0, u64::saturating_add);
    let (mut table, mut shown) =
        (Table::new(&["", ">Live", ">Share", ">Tensors", ">Of that", "Line"]), Vec::new());
    for (name, group) in groups {
        let mut head = [name, bytes(group.bytes), percent(group.bytes, total), count(group.count)];
        if group.lines.is_empty() {
            table.row(head.clone());
        }
        let lines = group.lines.iter().take(most_lines).enumerate();
        for (_, line) in lines.filter(|(i, line)| *i == 0 || line.bytes >= total / NEGLIGIBLE) {
            table.row(
                std::mem::take(&mut head).into_iter().chain([bytes(line.bytes), line.location()]),
            );
            shown.push(line);
        }
    }
    doc.table(table);
    for line in shown.into_iter().filter(|line| stacks && !line.stack.is_empty()) {
        doc.lines([format!("{}:", line.location())].into_iter().chain(stack(line)).collect());
    }
    doc
}

fn list(doc: &mut Document, table: Table, rows: &[Caller], stacks: bool) {
    if rows.is_empty() {
        return doc.text("The capture holds none.");
    }
    doc.table(table);
    for row in rows.iter().filter(|row| stacks && !row.site.stack.is_empty()) {
        doc.lines(
            [format!("{}:", row.site.location())].into_iter().chain(stack(&row.site)).collect(),
        );
    }
}
