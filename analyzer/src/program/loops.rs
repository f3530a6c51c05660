//! What stacks show of a loop whatever it does: how often it turns, and where each turn begins.

use super::Window;
use super::roles::Activity;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// Two of anything may be chance.
const FEWEST_TURNS: usize = 3;
/// A line with less than one part in this many of a loop's bytes may be its occasional logging.
const INCIDENTAL: u64 = 100;

#[derive(Default)]
struct Recurrence {
    at: Vec<usize>,
    bytes: u64,
}

/// One allocation from each turn of the outermost loop that was still running near the end.
pub(super) fn turns(window: &Window) -> Vec<Range<usize>> {
    let mut by_role: FxHashMap<u32, Recurrence> = FxHashMap::default();
    for index in window.inherited..window.lives.len() {
        if window.role(index).activity == Activity::Plain {
            let recurrence = by_role.entry(window.lives[index].role).or_default();
            recurrence.at.push(index);
            recurrence.bytes = recurrence.bytes.saturating_add(window.lives[index].size);
        }
    }
    let runs_to_the_end = |recurrence: &&Recurrence| {
        let (at, end) = (&recurrence.at, window.lives.len());
        at.len() >= FEWEST_TURNS && end - at[at.len() - 1] <= (end - at[0]) / 2
    };
    let candidates: Vec<&Recurrence> = by_role.values().filter(runs_to_the_end).collect();
    let bytes = candidates.iter().map(|candidate| candidate.bytes).fold(0, u64::saturating_add);
    let span = |candidate: &Recurrence| candidate.at[candidate.at.len() - 1] - candidate.at[0];
    let longest = candidates.iter().map(|candidate| span(candidate)).max().unwrap_or(0);
    let weighty =
        || candidates.iter().filter(|c| c.bytes >= bytes / INCIDENTAL && span(c) >= longest / 2);
    let fewest = weighty().map(|candidate| candidate.at.len()).min().unwrap_or(0);
    let anchor = weighty().filter(|c| c.at.len() <= fewest + 1).min_by_key(|c| c.at[0]);
    let Some(Recurrence { at, .. }) = anchor else { return Vec::new() };

    // A loop that frees nothing is only filling a list, as a loader of weights does.
    let last = at[at.len() - 1];
    let frees = window.lives[at[0]..last].iter().any(|life| life.freed() <= last);
    at.iter().filter(|_| frees).map(|&index| index..index + 1).collect()
}

/// Where each turn begins, given a part of each that is known. That is where control jumps back
/// furthest out, and for the first turn it is at the first line that later turns run too.
pub(super) fn starts(window: &Window, bodies: &[Range<usize>]) -> Vec<usize> {
    let mut starts: Vec<usize> = Vec::new();
    for pair in bodies.windows(2) {
        let jump = |index: usize| {
            let depth = window.role(index - 1).jumps_back_to(window.role(index))?;
            Some((depth, std::cmp::Reverse(index)))
        };
        let outermost = (pair[0].end..=pair[1].start).filter_map(jump).min();
        starts.push(outermost.map_or(pair[1].start, |(_, index)| index.0));
    }
    if let Some(first) = bodies.first() {
        let lead_ins = starts.iter().zip(&bodies[1..]).flat_map(|(&start, body)| start..body.start);
        let repeated: FxHashSet<u32> = lead_ins.map(|index| window.lives[index].role).collect();
        let belongs = |index: &usize| {
            let role = window.role(*index);
            role.activity == Activity::Plain
                && (repeated.contains(&window.lives[*index].role)
                    || role.shares_a_line_with(window.role(first.start)))
        };
        let earliest = (window.inherited..first.start).rev().take_while(belongs).last();
        starts.insert(0, earliest.unwrap_or(first.start));
    }
    starts
}
