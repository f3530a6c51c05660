//! A text map of segments.

use super::document::{Document, Tone};
use super::table::Table;
use crate::report::layout::{Layout, Layouts, Segment};
use crate::units::{bytes, counted, duration, ratio};
use std::ops::RangeInclusive;

const MAP_CELLS: RangeInclusive<usize> = 12..=48;
/// What the other columns need of a terminal.
const BESIDE_MAP: usize = 54;

/// Shows at most `rows` kinds of segment for each allocator.
pub(crate) fn layouts(layouts: &Layouts, rows: usize, columns: Option<usize>) -> Document {
    let room = columns.unwrap_or(usize::MAX).saturating_sub(BESIDE_MAP);
    let width = room.clamp(*MAP_CELLS.start(), *MAP_CELLS.end());
    let mut doc = Document::default();
    if layouts.layouts.is_empty() {
        doc.text("The capture shows no use of GPU memory.");
    }
    layouts.layouts.iter().for_each(|each| layout(&mut doc, each, rows, width));
    doc
}

fn layout(doc: &mut Document, layout: &Layout, rows: usize, width: usize) {
    let moment = match layout.at {
        "oom" => "the OOM, ".into(),
        "time" => String::new(),
        other => format!("the {other}, "),
    };
    doc.heading(
        Tone::Plain,
        format!("Segments of {} at {moment}{} in", layout.who.label, duration(layout.time_ns)),
    );
    let unknown = match layout.unknown_bytes {
        0 => String::new(),
        unknown => format!(" The layout of {} is not in the capture.", bytes(unknown)),
    };
    let asleep = match layout.asleep_bytes {
        0 => String::new(),
        asleep => format!(" Another {} is asleep, and off the GPU.", bytes(asleep)),
    };
    let segments = counted(layout.segments.len() as u64, "segment");
    doc.text(format!(
        "{} allocated of {} reserved, in {segments}.{unknown}{asleep}",
        bytes(layout.allocated_bytes),
        bytes(layout.reserved_bytes)
    ));
    let Some(largest) = layout.segments.iter().map(|segment| segment.bytes).max() else { return };

    let scale =
        largest.max(layout.failed_request_bytes.unwrap_or(0).min(largest.saturating_mul(2)));
    let cells = |size: u64| ((ratio(size, scale) * width as f64).ceil() as usize).clamp(1, width);
    let mut table = Table::new(&[">Count", ">Size", "Map", ">Largest hole", ""]);
    if let Some(request) = layout.failed_request_bytes {
        table.row([
            String::new(),
            bytes(request),
            "▒".repeat(cells(request)),
            String::new(),
            "the failed request".into(),
        ]);
    }
    let streams = layout.segments.iter().any(|segment| segment.stream != layout.segments[0].stream);
    let described: Vec<_> = (layout.segments.iter())
        .map(|segment| {
            let hole = Some(segment.largest_free_block_bytes)
                .filter(|&hole| hole > 0)
                .map_or("-".into(), bytes);
            (
                [
                    bytes(segment.bytes),
                    map(segment, cells(segment.bytes)),
                    hole,
                    remarks(segment, streams),
                ],
                segment.bytes,
            )
        })
        .collect();
    let mut kinds: Vec<_> = described.chunk_by(|a, b| a.0 == b.0).collect();
    // The segments that strand most come first; after them, those that hold most.
    let idle = |kind: &&[([String; 4], u64)]| kind[0].0[1].contains('·');
    kinds.sort_by_key(|kind| {
        if idle(kind) && kind[0].1 >= scale / width as u64 {
            0
        } else {
            u64::MAX - kind[0].1 * kind.len() as u64
        }
    });
    for kind in kinds.iter().take(rows) {
        table.row([kind.len().to_string()].into_iter().chain(kind[0].0.clone()));
    }
    doc.table(table);
    let rest: Vec<u64> =
        kinds.iter().skip(rows).flat_map(|kind| kind.iter().map(|(_, size)| *size)).collect();
    let more = match rest.len() {
        0 => String::new(),
        more => format!(
            " Not shown: {} ({}); --rows shows more.",
            counted(more as u64, "segment"),
            bytes(rest.iter().sum())
        ),
    };
    doc.text(format!(
        "█ live  ▌ partly live  ▓ pending  · idle. One cell is about {}.{more}",
        bytes(scale / width as u64)
    ));
}

fn map(segment: &Segment, cells: usize) -> String {
    // For each cell, whether it touches a live, a pending and a free block.
    let mut touched = vec![[false; 3]; cells];
    let cell =
        |offset: u64| (u128::from(offset) * cells as u128 / u128::from(segment.bytes)) as usize;
    let mut offset = 0;
    for block in &segment.blocks {
        let state = ["live", "pending"].iter().position(|&state| state == block.state).unwrap_or(2);
        touched[cell(offset)..=cell(offset + block.bytes - 1)]
            .iter_mut()
            .for_each(|cell| cell[state] = true);
        offset += block.bytes;
    }
    let symbol = |cell: &[bool; 3]| match cell {
        [true, _, false] => '█',
        [true, _, true] => '▌',
        [false, true, _] => '▓',
        [false, false, _] => '·',
    };
    touched.iter().map(symbol).collect()
}

fn remarks(segment: &Segment, streams: bool) -> String {
    let remarks = [
        segment.pinned_by.as_ref().map(|line| format!("pinned by {line}")),
        streams.then(|| format!("stream {:#x}", segment.stream)),
        (segment.pool != 0)
            .then(|| format!("pool ({}, {})", segment.pool >> 32, segment.pool as u32)),
        segment.expandable.then(|| "expandable".to_owned()),
    ];
    remarks.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
