//! What was live at one moment, by stack.

use super::Chosen;
use super::stacks::{Stack, Stacks};
use crate::findings::Share;
use crate::timeline::{Moment, Position};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

#[derive(Serialize)]
pub(super) struct Flame {
    /// `oom` or `peak`.
    at: &'static str,
    /// Bytes and count for each stack, largest first.
    tensors: Vec<(Stack, u64, u64)>,
    /// The same for CUDA allocations made outside PyTorch's allocator.
    direct: Vec<(Stack, u64, u64)>,
    /// Allocated before recording began.
    unseen_bytes: u64,
}

/// A flame graph whose stacks are still the capture's.
pub(super) struct Live {
    at: Position,
    tensors: Vec<Share>,
    direct: Vec<Share>,
    unseen_bytes: u64,
}

impl Live {
    pub fn new(moment: &Moment) -> Self {
        Self {
            at: moment.at,
            tensors: by_stack(moment.live().map(Share::from)),
            direct: by_stack(moment.direct.iter().map(Share::from)),
            unseen_bytes: moment.unseen_bytes,
        }
    }

    /// `None` if nothing was live.
    pub fn into_flame(self, chosen: &Chosen, stacks: &mut Stacks) -> Option<Flame> {
        let mut list = |shares: &[Share], most: usize| {
            let (shown, rest) = shares.split_at(shares.len().min(most));
            let mut rows: Vec<_> =
                shown.iter().map(|s| (stacks.of(chosen, s.stack), s.bytes, s.count)).collect();
            let rest = rest.iter().copied().reduce(sum);
            rows.extend(rest.map(|rest| (Stack::LEFT_OUT, rest.bytes, rest.count)));
            rows
        };
        let failed = chosen.allocator.fatal().is_some_and(|failure| failure.mark.at == self.at);
        let flame = Flame {
            at: if failed { "oom" } else { "peak" },
            tensors: list(&self.tensors, chosen.detail.stacks),
            direct: list(&self.direct, chosen.detail.stacks / 4),
            unseen_bytes: self.unseen_bytes,
        };
        (flame.tensors.len() + flame.direct.len() > 0 || flame.unseen_bytes > 0).then_some(flame)
    }
}

fn by_stack(shares: impl Iterator<Item = Share>) -> Vec<Share> {
    let mut totals = BTreeMap::new();
    for share in shares {
        totals.entry(share.stack).and_modify(|total| *total = sum(*total, share)).or_insert(share);
    }
    let mut shares: Vec<Share> = totals.into_values().collect();
    shares.sort_by_key(|share| Reverse(share.bytes));
    shares
}

fn sum(a: Share, b: Share) -> Share {
    Share { bytes: a.bytes.saturating_add(b.bytes), count: a.count + b.count, ..a }
}
