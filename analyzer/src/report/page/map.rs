//! An allocator's segments and blocks at a series of moments.

use super::Chosen;
use super::flame::Live;
use super::stacks::{Interned, Stack, Stacks};
use super::tiles::{self, Tile};
use crate::report::Analysis;
use crate::timeline::{Counters, History, Moment, Position};
use ingcap::StackId;
use serde::Serialize;
use std::collections::BTreeMap;

/// How many of a moment's largest holes are listed.
const HOLES: usize = 5;

#[derive(Default, Serialize)]
pub(super) struct Map {
    /// Most segments do not change from one frame to the next.
    tiles: Interned<Tile<Stack>>,
    /// In order of time.
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct Frame {
    /// `oom`, `peak`, `retry`, `onset` or `end`, for the moments that have a name.
    at: Option<&'static str>,
    time_ns: u64,
    events: u64,
    allocated: u64,
    reserved: u64,
    pinned: u64,
    /// The largest holes, and whether each lies in the failed request's stream, pool and size class.
    holes: Vec<(u64, bool)>,
    tiles: Vec<usize>,
}

/// One moment, reduced to what will be drawn of it.
pub(super) struct Picture {
    position: Position,
    counters: Counters,
    /// The largest few of each stream, pool and size class.
    holes: BTreeMap<(u64, u64, bool), Vec<u64>>,
    tiles: Vec<Tile<StackId>>,
    /// At the OOM and the peak.
    pub live: Option<Live>,
}

impl Map {
    pub fn add(&mut self, chosen: &Chosen, picture: Picture, stacks: &mut Stacks) {
        let (allocator, position) = (chosen.allocator, picture.position);
        if !allocator.has_tensors {
            return;
        }
        let fatal = allocator.fatal();
        let names = [
            ("oom", fatal.map(|failure| failure.mark.at)),
            ("peak", Some(allocator.peak_allocated.at)),
            ("retry", fullest_retry(allocator)),
            ("onset", chosen.onset()),
            ("end", Some(allocator.end.at)),
        ];
        // No hole can serve a call that was made outside the allocator.
        let wanted = fatal.map(|failure| &failure.event).filter(|e| !e.op.is_call());
        let wanted = wanted.map(|e| (e.stream, e.pool, crate::allocator::rules::is_small(e.size)));
        let mut holes: Vec<(u64, bool)> = (picture.holes.iter())
            .flat_map(|(class, sizes)| sizes.iter().map(|&size| (size, wanted == Some(*class))))
            .collect();
        holes.sort_unstable_by(|a, b| b.cmp(a));
        let best_usable = holes.iter().skip(HOLES).find(|hole| hole.1).copied();
        holes.truncate(HOLES);
        if let Some(hole) = best_usable.filter(|_| !holes.iter().any(|hole| hole.1)) {
            holes[HOLES - 1] = hole;
        }

        let tiles = picture.tiles.into_iter().map(|tile| tile.restack(|id| stacks.of(chosen, id)));
        let frame = Frame {
            at: names.into_iter().find(|(_, at)| *at == Some(position)).map(|(name, _)| name),
            time_ns: position.time_ns,
            events: position.events,
            allocated: picture.counters.allocated,
            reserved: picture.counters.reserved,
            pinned: picture.counters.pinned,
            holes,
            tiles: tiles.map(|tile| self.tiles.add(tile)).collect(),
        };
        let key = |frame: &Frame| (frame.events, frame.time_ns);
        self.frames.insert(self.frames.partition_point(|other| key(other) <= key(&frame)), frame);
    }
}

/// The pictures of each chosen allocator. Those with equal detail share a pass over the capture.
pub(super) fn gather(analysis: &Analysis, chosen: &[Chosen]) -> Vec<Vec<Picture>> {
    let mut passes: BTreeMap<_, Vec<(usize, Position)>> = BTreeMap::new();
    for (owner, each) in chosen.iter().enumerate() {
        let (key, others) = positions(each);
        for (is_key, cells, positions) in
            [(true, each.detail.key_cells, key), (false, each.detail.cells, others)]
        {
            let pass = passes.entry((each.part, is_key, cells)).or_default();
            pass.extend(positions.into_iter().map(|at| (owner, at)));
        }
    }
    let mut pictures: Vec<Vec<Picture>> = chosen.iter().map(|_| Vec::new()).collect();
    for ((part, is_key, cells), pass) in passes {
        let (recording, timeline) = &analysis.parts[part];
        let wanted: Vec<_> =
            pass.iter().map(|&(owner, at)| (chosen[owner].allocator, at)).collect();
        let taken = timeline.map_moments(recording, &wanted, |m| picture(&m, cells, is_key));
        pass.iter().zip(taken).for_each(|(&(owner, _), picture)| pictures[owner].push(picture));
    }
    pictures
}

/// The OOM and the peak, and then the other moments: evenly spaced, and any that stand out.
fn positions(chosen: &Chosen) -> (Vec<Position>, Vec<Position>) {
    let allocator = chosen.allocator;
    let mut key = vec![allocator.fatal_or_peak().at];
    if !allocator.has_tensors {
        return (key, Vec::new());
    }
    key.push(allocator.peak_allocated.at);
    key.dedup();

    // Of two at the same event the first stays, so those with names come first.
    let mut others: Vec<_> = fullest_retry(allocator).into_iter().chain(chosen.onset()).collect();
    others.extend([allocator.end.at, allocator.peak_reserved.at]);
    let even = chosen.detail.frames.saturating_sub(others.len()).max(1);
    let step = allocator.series.len().div_ceil(even).max(1);
    others.extend(allocator.series.iter().skip(step / 2).step_by(step).map(|sample| sample.start));
    others.retain(|at| key.iter().all(|key| key.events != at.events));
    others.sort_by_key(|at| at.events);
    others.dedup_by_key(|at| at.events);
    (key, others)
}

/// Where the job did not die, this is the moment that shows what was in the way.
fn fullest_retry(allocator: &History) -> Option<Position> {
    let retries = allocator.retries.kept.iter().filter(|_| allocator.fatal().is_none());
    retries.max_by_key(|retry| retry.mark.counters.active()).map(|retry| retry.mark.at)
}

fn picture(moment: &Moment, cells: usize, is_key: bool) -> Picture {
    let mut holes: BTreeMap<_, Vec<u64>> = BTreeMap::new();
    for view in &moment.segments {
        let class = (view.segment.stream, view.segment.pool, view.kind.small);
        let sizes = holes.entry(class).or_default();
        sizes.extend(view.holes().map(|hole| hole.size));
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        sizes.truncate(HOLES);
    }
    Picture {
        position: moment.at,
        counters: moment.counters,
        holes,
        tiles: tiles::tiles(moment, cells),
        live: is_key.then(|| Live::new(moment)),
    }
}
