//! Reduces a moment's segments to a bounded number of cells.
//!
//! Only neighbours that are each too small to see are joined, so large holes keep their exact size
//! and a small tensor between two of them keeps its own stack.

use crate::state::{Segment, State};
use crate::timeline::{BlockView, Moment, SegmentView};

/// What a tile and a joined cell take of the page, counted in cells of one block.
const TILE_COST: usize = 1;
const JOINED_COST: usize = 2;

/// A segment, or several small ones together.
#[derive(Debug)]
pub(super) struct Tile {
    pub first: Segment,
    pub small: bool,
    pub segments: usize,
    pub pinned: u64,
    pub cells: Vec<Cell>,
}

/// A block, or a run of small ones.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cell {
    pub bytes: u64,
    pub blocks: u64,
    pub idle: u64,
    pub largest_hole: u64,
    pub largest_used: Option<BlockView>,
}

pub(super) fn tiles(moment: &Moment, most_cells: usize) -> Vec<Tile> {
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

/// Joins what is smaller than `grain`. Small segments with pinned bytes are kept apart from others.
fn at_grain(segments: &[&SegmentView], grain: u64) -> Vec<Tile> {
    let mut tiles: Vec<Tile> = Vec::new();
    let mut open: [Option<usize>; 2] = [None; 2];
    for view in segments {
        let tile = Tile {
            first: view.segment,
            small: view.kind.small,
            segments: 1,
            pinned: view.pinned,
            cells: cells(&view.blocks, grain),
        };
        if view.segment.size >= grain {
            tiles.push(tile);
            continue;
        }
        let slot = &mut open[usize::from(view.pinned > 0)];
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

fn cells(blocks: &[BlockView], grain: u64) -> Vec<Cell> {
    let mut cells: Vec<Cell> = Vec::new();
    for block in blocks {
        let largest_used = (block.state != State::Free).then_some(*block);
        let idle = if largest_used.is_some() { 0 } else { block.size };
        let cell = Cell { bytes: block.size, blocks: 1, idle, largest_hole: idle, largest_used };
        match cells.last_mut() {
            Some(last) if last.bytes < grain && cell.bytes < grain => last.join(&cell),
            _ => cells.push(cell),
        }
    }
    cells
}

impl Cell {
    fn join(&mut self, next: &Self) {
        self.bytes += next.bytes;
        self.blocks += next.blocks;
        self.idle += next.idle;
        self.largest_hole = self.largest_hole.max(next.largest_hole);
        let size = |cell: &Self| cell.largest_used.map(|block| block.size);
        if size(next) > size(self) {
            self.largest_used = next.largest_used;
        }
    }
}

impl Tile {
    fn cost(&self) -> usize {
        let cost = |cell: &Cell| if cell.blocks == 1 { 1 } else { JOINED_COST };
        TILE_COST + self.cells.iter().map(cost).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::Tensor;
    use ingcap::StackId;

    #[test]
    fn a_small_tensor_between_large_holes_stays_itself() {
        let block = |size, state, stack| {
            let tensor = Tensor { stack: StackId(stack), ..Tensor::default() };
            BlockView { address: 0, size, state, tensor }
        };
        let hole = block(1 << 30, State::Free, 0);
        let mut blocks = vec![block(512, State::Live, 1); 10_000];
        blocks.extend([hole, block(512, State::Live, 2), hole]);
        let stack = |cell: &Cell| cell.largest_used.map(|block| block.tensor.stack.0);
        let found: Vec<_> = (cells(&blocks, 16 << 20).iter())
            .map(|cell| (cell.bytes, cell.blocks, cell.idle, stack(cell)))
            .collect();
        let hole = (1 << 30, 1, 1 << 30, None);
        assert_eq!(found, [(5_120_000, 10_000, 0, Some(1)), hole, (512, 1, 0, Some(2)), hole]);
    }
}
