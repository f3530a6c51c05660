//! Chooses the part of a recording that fits a size.

use crate::input::recording::Recording;
use std::ops::Range;

/// The chunks around `incident_ns` that take at most `budget` bytes, beginning at a checkpoint.
/// What led up to an incident says more than what came after, so it gets most of the room.
pub(super) fn choose(recording: &Recording, incident_ns: u64, budget: u64) -> Option<Range<usize>> {
    let mut offsets = vec![0];
    for index in recording.whole() {
        offsets.push(offsets[index] + recording.stored(index).len() as u64);
    }
    let end = recording.whole().end;
    let reached = recording.whole().rfind(|&index| recording.header(index).first_ns <= incident_ns);
    let through = reached.unwrap_or(0) + 1;

    // How the job went on tells a fatal OOM from one that was caught.
    let aftermath = (offsets[end] - offsets[through]).min(budget / 4);
    let starts = || recording.spans().into_iter().map(|span| span.start).filter(|&i| i < through);
    let fitting = |reserve| starts().find(|&i| offsets[through] - offsets[i] + reserve <= budget);
    let start = fitting(aftermath).or_else(|| fitting(0))?;
    let stop = (through..=end).rfind(|&stop| offsets[stop] - offsets[start] <= budget)?;
    Some(start..stop)
}

/// Divides `total` evenly, except that small recordings leave what they do not need to the others.
pub(super) fn budgets(recordings: &[&Recording], mut total: u64) -> Vec<u64> {
    let size = |r: &&Recording| r.whole().map(|index| r.stored(index).len() as u64).sum::<u64>();
    let mut budgets: Vec<u64> = recordings.iter().map(size).collect();
    let mut ascending: Vec<&mut u64> = budgets.iter_mut().collect();
    ascending.sort();
    for (budget, left) in ascending.into_iter().zip((1..=recordings.len() as u64).rev()) {
        *budget = (total / left).min(*budget);
        total -= *budget;
    }
    budgets
}
