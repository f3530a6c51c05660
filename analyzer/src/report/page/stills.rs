//! What was held at a few moments of the summarised stretches, for the map and the flame graph.

use super::Chosen;
use super::places::Place;
use super::tiles::{Tile, tiles};
use super::trace::{Holder, Trace};
use crate::state::{Position, Tensor, resident};
use crate::timeline::Moment;
use ingcap::StackId;
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A share packs into about as much of the page as this many cells do.
const CELLS_PER_SHARE: usize = 2;

pub(super) struct Still {
    pub event: u64,
    pub tiles: Vec<Tile>,
    pub shares: Vec<(Origin, Amount)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Origin {
    pub holder: Holder,
    /// `None` for all the smaller stacks together.
    pub stack: Option<StackId>,
    pub layer: Option<usize>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Amount {
    pub bytes: u64,
    pub blocks: u64,
}

/// The places that lack full detail, and then points spread evenly over the rest.
pub(super) fn stills(chosen: &Chosen, trace: &Trace, places: &[Place]) -> Vec<Still> {
    let is_exact = |event| trace.exact.iter().any(|&(from, to)| (from..=to).contains(&event));
    let is_place = |event| places.iter().any(|place| place.event == event);
    let positions = trace.points.iter().map(|point| point.mark.at);
    // Without any full detail, the first point must do for a run that has no other.
    let summarised: Vec<Position> = positions
        .skip(usize::from(!trace.exact.is_empty()))
        .filter(|at| !is_exact(at.events))
        .collect();
    let stride = summarised.len().div_ceil(chosen.detail.stills.max(1)).max(1);
    let wanted: Vec<_> = (summarised.iter().enumerate())
        .filter(|(index, at)| index % stride == stride / 2 || is_place(at.events))
        .map(|(_, &at)| (chosen.history, at))
        .collect();
    chosen.timeline.map_moments(chosen.recording, &wanted, |moment| {
        let (event, detail) = (moment.at.events, chosen.detail);
        let cells = if is_place(event) { detail.key_cells } else { detail.cells };
        let shares = shares(chosen, &moment, cells / CELLS_PER_SHARE);
        Still { event, tiles: tiles(&moment, cells), shares }
    })
}

fn shares(chosen: &Chosen, moment: &Moment, most: usize) -> Vec<(Origin, Amount)> {
    let of_tensor = |tensor: &Tensor| Origin {
        holder: Holder::Tensor(chosen.program.category(tensor)),
        stack: Some(tensor.stack),
        layer: chosen.program.layer(tensor),
    };
    let tensors = moment.live().map(|block| (of_tensor(&block.tensor), block.tensor.requested));
    let calls = (moment.direct.iter()).map(|call| {
        (Origin { holder: Holder::Outside, stack: Some(call.stack), layer: None }, resident(call))
    });
    let mut all =
        added(tensors.chain(calls).map(|(origin, bytes)| (origin, Amount { bytes, blocks: 1 })));
    if all.len() > most {
        all = added(
            all.into_iter().map(|(origin, amount)| (Origin { layer: None, ..origin }, amount)),
        );
    }
    all.sort_by_key(|(_, amount)| Reverse(amount.bytes));
    all.iter_mut().skip(most).for_each(|(origin, _)| origin.stack = None);
    added(all.into_iter())
}

fn added(shares: impl Iterator<Item = (Origin, Amount)>) -> Vec<(Origin, Amount)> {
    let mut totals: BTreeMap<Origin, Amount> = BTreeMap::new();
    for (origin, amount) in shares {
        let total = totals.entry(origin).or_default();
        total.bytes = total.bytes.saturating_add(amount.bytes);
        total.blocks += amount.blocks;
    }
    totals.into_iter().collect()
}
