//! Finds a model's repeated layers: one line that calls module after module, each running the same code.

use super::Window;
use super::roles::PathId;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// One call of a repeated layer in a forward pass.
#[derive(Debug, Clone)]
pub(crate) struct Layer {
    pub lives: Range<usize>,
}

/// The outermost repetitions among the allocations of one pass, in order.
pub(super) fn find(window: &Window, pass: Range<usize>) -> Vec<Layer> {
    let mut layers = Vec::new();
    descend(window, pass, 0, &mut layers);
    layers
}

fn descend(window: &Window, range: Range<usize>, depth: usize, layers: &mut Vec<Layer>) {
    for (_, under_one_line) in visits(window, range, depth) {
        let visits = visits(window, under_one_line.clone(), depth + 1);
        let calls = repetitions(&visits);
        if calls.is_empty() && !visits.is_empty() {
            descend(window, under_one_line, depth + 1, layers);
        }
        layers.extend(calls.into_iter().map(|lives| Layer { lives }));
    }
}

/// The stretches spent on each line of the `forward` at a depth. Hooks between two allocations on
/// one line do not end the stretch.
pub(super) fn visits(
    window: &Window,
    range: Range<usize>,
    depth: usize,
) -> Vec<(PathId, Range<usize>)> {
    let mut visits: Vec<(PathId, Range<usize>)> = Vec::new();
    for index in range {
        match (window.role(index).forwards.get(depth), visits.last_mut()) {
            (Some(line), Some((last, lives))) if line == last => lives.end = index + 1,
            (Some(&line), _) => visits.push((line, index..index + 1)),
            (None, _) => {}
        }
    }
    visits
}

/// Cuts visits into calls. Most lines run once a call, so the median count of visits is the count
/// of calls, or one fewer if the last was cut short.
fn repetitions(visits: &[(PathId, Range<usize>)]) -> Vec<Range<usize>> {
    let mut counts: FxHashMap<PathId, usize> = FxHashMap::default();
    visits.iter().for_each(|(line, _)| *counts.entry(*line).or_default() += 1);
    let mut sorted: Vec<usize> = counts.values().copied().collect();
    sorted.sort_unstable();
    let median = sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(0);
    let opening = visits.iter().find(|(line, _)| (median..=median + 1).contains(&counts[line]));
    let Some((opening, _)) = opening.filter(|_| median >= 2) else { return Vec::new() };

    let mut calls: Vec<Range<usize>> = Vec::new();
    for (line, lives) in visits {
        match calls.last_mut() {
            _ if line == opening => calls.push(lives.clone()),
            Some(call) if counts[line] >= 2 => call.end = lives.end,
            _ => {}
        }
    }
    calls
}
