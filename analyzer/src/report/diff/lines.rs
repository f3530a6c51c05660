//! Pairs the lines of two runs, whose code may differ.

use super::Change;
use crate::findings::Culprit;
use std::collections::BTreeMap;

const LISTED: usize = 10;

/// A fix moves line numbers, so two sites in the same functions with equal bytes count as one.
pub(super) fn changes(old: &[Culprit], new: &[Culprit]) -> Vec<Change> {
    let mut groups: BTreeMap<Vec<&str>, BTreeMap<String, [u64; 2]>> = BTreeMap::new();
    for (side, site) in old.iter().map(|site| (0, site)).chain(new.iter().map(|site| (1, site))) {
        let functions = site.lines().take(2).map(|place| place.function.as_str()).collect();
        let total =
            &mut groups.entry(functions).or_default().entry(site.location()).or_default()[side];
        *total = total.saturating_add(site.bytes);
    }
    let mut changes = Vec::new();
    for group in groups.into_values() {
        let mut changed: Vec<(String, [u64; 2])> = Vec::new();
        for (what, [before, after]) in
            group.into_iter().filter(|(_, [before, after])| before != after)
        {
            match changed
                .iter()
                .position(|(_, other)| *other == [after, before] && before.min(after) == 0)
            {
                Some(moved) => drop(changed.remove(moved)),
                None => changed.push((what, [before, after])),
            }
        }
        changes.extend(changed);
    }
    changes.sort_by_key(|(_, [before, after])| std::cmp::Reverse(before.abs_diff(*after)));
    let change = |(what, [before, after]): (String, [u64; 2])| Change {
        what,
        before_bytes: Some(before),
        after_bytes: Some(after),
    };
    changes.into_iter().take(LISTED).map(change).collect()
}
