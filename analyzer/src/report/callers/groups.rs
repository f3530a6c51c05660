//! Live tensors grouped by what they are for, or by the layer that made them, each with its lines.

use super::Analysis;
use crate::findings::{Culprit, Role, Share, by_line};
use crate::program::{Category, Program};
use crate::timeline::{Tensor, Timeline};
use ingcap::StackId;
use rayon::prelude::*;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Requested bytes at the ledger's moment, added up over all processes and devices.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Group {
    pub bytes: u64,
    pub count: u64,
    /// Largest first.
    pub lines: Vec<Culprit>,
}

#[derive(Debug, Serialize)]
pub(crate) struct CategoryGroup {
    pub category: Category,
    #[serde(flatten)]
    pub group: Group,
}

#[derive(Debug, Serialize)]
pub(crate) struct LayerGroup {
    /// From 1. Null for all that no layer's forward pass made.
    pub layer: Option<usize>,
    #[serde(flatten)]
    pub group: Group,
}

/// Largest first.
pub(super) fn categories(analysis: &Analysis, lines: usize) -> Vec<CategoryGroup> {
    let groups = groups(analysis, lines, Category::Other, Program::category);
    let mut all: Vec<_> =
        groups.into_iter().map(|(category, group)| CategoryGroup { category, group }).collect();
    all.sort_by_key(|row| Reverse(row.group.bytes));
    all
}

/// In the model's order, and then the rest.
pub(super) fn layers(analysis: &Analysis, lines: usize) -> Vec<LayerGroup> {
    let groups = groups(analysis, lines, None, Program::layer);
    let mut all: Vec<_> =
        groups.into_iter().map(|(layer, group)| LayerGroup { layer, group }).collect();
    all.sort_by_key(|row| row.layer.is_none());
    all
}

/// What was allocated before recording began goes under `unknown`, with no line.
fn groups<K: Ord + Copy + Send + Sync>(
    analysis: &Analysis,
    lines: usize,
    unknown: K,
    key: fn(&Program, &Tensor) -> K,
) -> BTreeMap<K, Group> {
    let mut groups: BTreeMap<K, Group> = BTreeMap::new();
    for (recording, timeline) in &analysis.parts {
        let histories = timeline.allocators.par_iter().filter(|history| history.has_tensors);
        let read = histories.map(|history| {
            let program = Program::read(recording, timeline, history);
            let wanted = [(history, history.fatal_or_peak().at)];
            timeline.map_moments(recording, &wanted, |moment| {
                let mut shares: BTreeMap<(K, StackId), Share> = BTreeMap::new();
                for tensor in moment.live().map(|block| &block.tensor) {
                    let none = Share { count: 0, ..Share::one(tensor.stack, 0) };
                    let share = shares.entry((key(&program, tensor), tensor.stack)).or_insert(none);
                    (share.bytes, share.count) = (share.bytes + tensor.requested, share.count + 1);
                }
                (shares, moment.unseen_bytes)
            })
        });
        let mut by_key: BTreeMap<K, Vec<Share>> = BTreeMap::new();
        for (shares, unseen) in read.flatten().collect::<Vec<_>>() {
            shares
                .into_iter()
                .for_each(|((key, _), share)| by_key.entry(key).or_default().push(share));
            if unseen > 0 {
                groups.entry(unknown).or_default().bytes += unseen;
            }
        }
        for (key, shares) in by_key {
            groups.entry(key).or_default().add(timeline, shares);
        }
    }
    for group in groups.values_mut() {
        group.lines.sort_by_key(|line| Reverse(line.bytes));
        group.lines.truncate(lines);
    }
    groups
}

impl Group {
    /// Several recordings of one job have the same lines.
    fn add(&mut self, timeline: &Timeline, shares: Vec<Share>) {
        let known: BTreeMap<_, usize> =
            self.lines.iter().map(|line| line.stack.clone()).zip(0..).collect();
        for line in by_line(timeline, Role::Live, shares, usize::MAX) {
            (self.bytes, self.count) =
                (self.bytes.saturating_add(line.bytes), self.count + line.count);
            match known.get(&line.stack).map(|&index| &mut self.lines[index]) {
                Some(same) => {
                    (same.bytes, same.count) =
                        (same.bytes.saturating_add(line.bytes), same.count + line.count)
                }
                None => self.lines.push(line),
            }
        }
    }
}
