//! Reduces a moment's segments to a bounded number of cells.
//!
//! Only neighbours that are each too small to see are joined, so large holes keep their exact size
//! and a small tensor between two of them keeps its own stack.

use crate::timeline::{BlockView, Moment, SegmentView, State};
use ingcap::StackId;
use serde::{Serialize, Serializer};

/// What a tile takes of the page, counted in cells of one block.
const TILE_COST: usize = 5;
const JOINED_COST: usize = 3;

/// A segment, or several small ones together. `S` names a stack.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Tile<S> {
    segments: usize,
    /// Of the first segment, as are the stream and the pool.
    creator: S,
    stream: u64,
    pool: u64,
    pinned: u64,
    /// Its blocks in use keep at least their own size idle.
    pinning: bool,
    cells: Vec<Cell<S>>,
}

/// A block, or a run of small ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Cell<S> {
    bytes: u64,
    blocks: u64,
    idle: u64,
    largest_hole: u64,
    /// The largest block in use: its size, whether its free is pending, and its stack.
    largest_used: u64,
    pending: bool,
    stack: S,
}

pub(super) fn tiles(moment: &Moment, most_cells: usize) -> Vec<Tile<StackId>> {
    let mut segments: Vec<&SegmentView> = moment.segments.iter().collect();
    // Oldest first, so that a segment keeps its place as others arrive.
    segments.sort_by_key(|view| (view.segment.time_ns, view.segment.address));
    let reserved: u64 = segments.iter().map(|view| view.segment.size).sum();
    let mut grain = 0;
    loop {
        let tiles = at_grain(&segments, grain);
        if tiles.iter().map(Tile::cost).sum::<usize>() <= most_cells || grain > reserved {
            return tiles;
        }
        grain = (grain * 2).max(reserved / (16 * most_cells as u64).max(1) + 1);
    }
}

/// Joins what is smaller than `grain`. Small segments that pin are kept apart from the others.
fn at_grain(segments: &[&SegmentView], grain: u64) -> Vec<Tile<StackId>> {
    let mut tiles: Vec<Tile<StackId>> = Vec::new();
    let mut open: [Option<usize>; 3] = [None; 3];
    for view in segments {
        let used: u64 = view.used().map(|block| block.size).sum();
        let pinning = used > 0 && view.pinned >= used && !view.kind.private;
        let tile = Tile {
            segments: 1,
            creator: view.segment.stack,
            stream: view.segment.stream,
            pool: view.segment.pool,
            pinned: view.pinned,
            pinning,
            cells: cells(&view.blocks, grain),
        };
        if view.segment.size >= grain {
            tiles.push(tile);
            continue;
        }
        let slot = &mut open[usize::from(pinning) + usize::from(view.pinned > 0)];
        match slot.map(|index| &mut tiles[index]) {
            Some(group) if group.cells[0].bytes < 4 * grain => {
                group.segments += 1;
                group.pinned += tile.pinned;
                tile.cells.iter().for_each(|cell| group.cells[0].join(cell));
            }
            _ => {
                *slot = Some(tiles.len());
                tiles.push(tile);
            }
        }
    }
    tiles
}

fn cells(blocks: &[BlockView], grain: u64) -> Vec<Cell<StackId>> {
    let mut cells: Vec<Cell<StackId>> = Vec::new();
    for block in blocks {
        let idle = if block.state == State::Free { block.size } else { 0 };
        let cell = Cell {
            bytes: block.size,
            blocks: 1,
            idle,
            largest_hole: idle,
            largest_used: block.size - idle,
            pending: block.state == State::Pending,
            stack: if idle > 0 { StackId::NONE } else { block.tensor.stack },
        };
        match cells.last_mut() {
            Some(last) if last.bytes < grain && cell.bytes < grain => last.join(&cell),
            _ => cells.push(cell),
        }
    }
    cells
}

impl Cell<StackId> {
    fn join(&mut self, next: &Self) {
        self.bytes += next.bytes;
        self.blocks += next.blocks;
        self.idle += next.idle;
        self.largest_hole = self.largest_hole.max(next.largest_hole);
        if next.largest_used > self.largest_used {
            (self.largest_used, self.pending, self.stack) =
                (next.largest_used, next.pending, next.stack);
        }
    }
}

impl Tile<StackId> {
    fn cost(&self) -> usize {
        let cost = |cell: &Cell<_>| if cell.blocks == 1 { 1 } else { JOINED_COST };
        TILE_COST + self.cells.iter().map(cost).sum::<usize>()
    }

    pub fn restack<S>(self, mut name: impl FnMut(StackId) -> S) -> Tile<S> {
        let cells = self.cells.into_iter().map(|cell| {
            let Cell { bytes, blocks, idle, largest_hole, largest_used, pending, stack } = cell;
            Cell { bytes, blocks, idle, largest_hole, largest_used, pending, stack: name(stack) }
        });
        let Tile { segments, stream, pool, pinned, pinning, .. } = self;
        let cells = cells.collect();
        Tile { segments, creator: name(self.creator), stream, pool, pinned, pinning, cells }
    }
}

/// As arrays, since names would be most of the page. Streams and pools go as text, because
/// JavaScript's numbers would round them.
impl<S: Serialize> Serialize for Tile<S> {
    fn serialize<Z: Serializer>(&self, serializer: Z) -> Result<Z::Ok, Z::Error> {
        let (stream, pool) = (format!("{:x}", self.stream), format!("{:x}", self.pool));
        let pinning = u8::from(self.pinning);
        (self.segments, &self.creator, stream, pool, self.pinned, pinning, &self.cells)
            .serialize(serializer)
    }
}

/// `[bytes]` is a hole, `[bytes, stack, pending]` a block in use, and a run adds its totals.
impl<S: Serialize> Serialize for Cell<S> {
    fn serialize<Z: Serializer>(&self, serializer: Z) -> Result<Z::Ok, Z::Error> {
        let Self { bytes, blocks, idle, largest_hole, stack, .. } = self;
        let pending = u8::from(self.pending);
        match (blocks, idle) {
            (1, 0) => (bytes, stack, pending).serialize(serializer),
            (1, _) => [bytes].serialize(serializer),
            _ => (bytes, stack, pending, blocks, idle, largest_hole).serialize(serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::Tensor;

    #[test]
    fn a_small_tensor_between_large_holes_stays_itself() {
        let block = |size, state, stack| {
            let tensor = Tensor { stack: StackId(stack), ..Tensor::default() };
            BlockView { address: 0, size, state, tensor }
        };
        let hole = block(1 << 30, State::Free, 0);
        let mut blocks = vec![block(512, State::Live, 1); 10_000];
        blocks.extend([hole, block(512, State::Live, 2), hole]);
        let found: Vec<_> = (cells(&blocks, 16 << 20).iter())
            .map(|cell| (cell.bytes, cell.blocks, cell.idle, cell.stack.0))
            .collect();
        let hole = (1 << 30, 1, 1 << 30, 0);
        assert_eq!(found, [(5_120_000, 10_000, 0, 1), hole, (512, 1, 0, 2), hole]);
    }
}
