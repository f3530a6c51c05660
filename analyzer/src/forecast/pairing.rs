//! Pairs the allocations of two runs of the same code. They differ in size, and a library may take a
//! workspace in one and none in the other.

use crate::program::Program;
use std::ops::Range;

/// How far the two may drift apart, beyond the difference in their lengths.
const DRIFT: usize = 96;
/// Bounds the table of the search. Beyond it, allocations are paired in order.
const MOST_CELLS: usize = 1 << 26;

#[derive(Clone, Copy)]
pub(super) struct Item {
    fingerprint: u64,
    pub size: u64,
    /// How many allocations it lived for, if it died within its stretch.
    lifetime: Option<usize>,
}

pub(super) fn items(program: &Program, lives: Range<usize>) -> Vec<Item> {
    let item = |index: usize| {
        let life = &program.lives()[index];
        let lifetime = (life.freed() < lives.end).then(|| life.freed() - index);
        Item { fingerprint: program.role(index).fingerprint, size: life.size, lifetime }
    };
    lives.clone().map(item).collect()
}

/// For each of `these`, the index of its partner in `those`. `likeness` rates two sizes from 0 to
/// 4. If `these` were `cut` short, the rest of `those` needs no partners.
pub(super) fn pair(
    these: &[Item],
    those: &[Item],
    cut: bool,
    likeness: impl Fn(u64, u64) -> u32,
) -> Vec<Option<usize>> {
    let in_order = || {
        let partner = |(index, this): (usize, &Item)| {
            those.get(index).filter(|that| that.fingerprint == this.fingerprint).map(|_| index)
        };
        these.iter().enumerate().map(partner).collect()
    };
    let agree = |(this, that): (&Item, &Item)| {
        this.fingerprint == that.fingerprint
            && (this.lifetime == that.lifetime || (cut && this.lifetime.is_none()))
    };
    let same_length = these.len() == those.len() || (cut && these.len() < those.len());
    let reach = DRIFT + if cut { 0 } else { these.len().abs_diff(those.len()) };
    let width = 2 * reach + 1;
    if (same_length && these.iter().zip(those).all(agree))
        || these.len().saturating_mul(width) > MOST_CELLS
    {
        return in_order();
    }

    #[derive(Clone, Copy)]
    enum Move {
        SkipThis,
        SkipThat,
        Pair,
    }
    // Row `i` and column `c` hold the best score for `i` of these and `i + c - reach` of those.
    let mut moves = vec![Move::SkipThis; (these.len() + 1) * width];
    let (mut above, mut row) = (vec![0u32; width + 1], vec![0u32; width + 1]);
    for (i, this) in (1..).zip(these) {
        for column in 0..width {
            let that = (i + column).checked_sub(reach + 1).and_then(|j| those.get(j));
            let mut best = (above[column + 1], Move::SkipThis);
            if column > 0 && row[column - 1] >= best.0 {
                best = (row[column - 1], Move::SkipThat);
            }
            if let Some(that) = that.filter(|that| that.fingerprint == this.fingerprint) {
                let alike =
                    u32::from(this.lifetime == that.lifetime) + likeness(this.size, that.size);
                if above[column] + 1 + alike > best.0 {
                    best = (above[column] + 1 + alike, Move::Pair);
                }
            }
            (row[column], moves[i * width + column]) = best;
        }
        std::mem::swap(&mut above, &mut row);
    }
    let mut partners = vec![None; these.len()];
    let (mut i, mut column) = (these.len(), width - 1);
    while i > 0 && column < width {
        match moves[i * width + column] {
            Move::SkipThat => column -= 1,
            Move::SkipThis => (i, column) = (i - 1, column + 1),
            Move::Pair => {
                partners[i - 1] = Some(i + column - reach - 1);
                i -= 1;
            }
        }
    }
    partners
}
