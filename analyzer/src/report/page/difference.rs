//! Two runs of one job: what `diff` says of them, and a curve of each.

use super::summary::file_name;
use super::table::{Table, cell};
use crate::report::Analysis;
use crate::report::diff::Diff;
use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct Difference {
    diff: Diff,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Run {
    name: String,
    total: Option<u64>,
    /// By the count of allocations, which two runs share however their speeds differ.
    curve: Table,
}

impl Difference {
    pub fn new(diff: Diff, before: &Analysis, after: &Analysis) -> Self {
        let sides = [(before, diff.before.allocator), (after, diff.after.allocator)];
        let runs = sides.into_iter().filter_map(|(analysis, index)| run(analysis, index)).collect();
        Self { diff, runs }
    }
}

fn run(analysis: &Analysis, index: usize) -> Option<Run> {
    let (_, history) = analysis.allocators().nth(index)?;
    let worked = history.series.iter().filter(|sample| sample.allocations > 0);
    let points = worked.scan(0, |allocations, sample| {
        *allocations += sample.allocations;
        Some([*allocations, sample.peak.allocated, sample.max_reserved].map(cell))
    });
    let curve = Table::new(["allocations", "allocated", "reserved"], points);
    Some(Run { name: file_name(analysis).to_owned(), total: history.total, curve })
}
