//! Ranges of addresses that do not overlap, and the subtraction of one range from them.

use crate::Event;
use std::collections::BTreeMap;
use std::ops::Range;

/// Something that covers a range of addresses.
pub trait Extent: Copy {
    /// Never empty.
    fn range(&self) -> Range<u64>;
    /// The same thing, over a part of its range.
    fn part(&self, range: Range<u64>) -> Self;
}

impl Extent for Event {
    fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size.max(1))
    }

    fn part(&self, range: Range<u64>) -> Self {
        Self { address: range.start, size: range.end - range.start, ..*self }
    }
}

/// Extents in order of address. The caller makes room before it inserts one.
#[derive(Debug, Clone)]
pub struct Ranges<T>(BTreeMap<u64, T>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Extent> Ranges<T> {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    /// The extent that begins at `address`.
    pub fn at(&self, address: u64) -> Option<&T> {
        self.0.get(&address)
    }

    /// As [`Ranges::at`]. Its range must stay as it is.
    pub fn at_mut(&mut self, address: u64) -> Option<&mut T> {
        self.0.get_mut(&address)
    }

    pub fn holding(&self, address: u64) -> Option<&T> {
        let (_, last) = self.0.range(..=address).next_back()?;
        (address < last.range().end).then_some(last)
    }

    /// The first extent that begins at `address` or above it.
    pub fn from(&self, address: u64) -> Option<&T> {
        self.0.range(address..).next().map(|(_, extent)| extent)
    }

    /// The extents that begin inside `range`.
    pub fn beginning_in(&self, range: Range<u64>) -> impl Iterator<Item = &T> {
        self.0.range(range).map(|(_, extent)| extent)
    }

    /// Replaces any extent that begins at the same address.
    pub fn insert(&mut self, extent: T) {
        self.0.insert(extent.range().start, extent);
    }

    /// Removes the extent that begins at `address`.
    pub fn remove(&mut self, address: u64) -> Option<T> {
        self.0.remove(&address)
    }

    /// The highest piece that subtracting `range` would remove. An extent that is not `divisible`
    /// goes whole, however little of it lies in the range.
    pub fn overlap(&self, range: &Range<u64>, divisible: impl Fn(&T) -> bool) -> Option<T> {
        let (_, last) = self.0.range(..range.end).next_back()?;
        let whole = last.range();
        let shared = whole.start.max(range.start)..whole.end.min(range.end);
        let cut = shared != whole && divisible(last);
        (!shared.is_empty()).then(|| if cut { last.part(shared) } else { *last })
    }

    /// Removes a piece that [`Ranges::overlap`] gave. What lies on either side of it stays.
    pub fn cut(&mut self, piece: &T) {
        let gone = piece.range();
        let Some(&old) = self.holding(gone.start) else { return };
        let whole = old.range();
        self.0.remove(&whole.start);
        for kept in [whole.start..gone.start, gone.end..whole.end] {
            if !kept.is_empty() {
                self.insert(old.part(kept));
            }
        }
    }

    /// Removes `range`, and tells `removed` of each piece, the highest first.
    pub fn subtract(
        &mut self,
        range: Range<u64>,
        divisible: impl Fn(&T) -> bool,
        mut removed: impl FnMut(T),
    ) {
        while let Some(piece) = self.overlap(&range, &divisible) {
            self.cut(&piece);
            removed(piece);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_subtracting(range: Range<u64>, divisible: bool) -> [Vec<Range<u64>>; 2] {
        let (mut ranges, mut removed) = (Ranges::default(), Vec::new());
        for address in [10, 20, 40] {
            ranges.insert(Event { address, size: 10, ..Event::default() });
        }
        ranges.subtract(range, |_| divisible, |piece| removed.push(piece.range()));
        [removed, ranges.iter().map(Extent::range).collect()]
    }

    #[test]
    fn divisible_extents_keep_what_lies_outside() {
        assert_eq!(
            after_subtracting(15..22, true),
            [vec![20..22, 15..20], vec![10..15, 22..30, 40..50]]
        );
        assert_eq!(after_subtracting(42..44, true)[1], [10..20, 20..30, 40..42, 44..50]);
    }

    #[test]
    fn other_extents_go_whole() {
        assert_eq!(after_subtracting(15..22, false)[0], [20..30, 10..20]);
    }

    #[test]
    fn a_range_that_only_touches_or_is_empty_removes_nothing() {
        for range in [30..40, 15..15] {
            assert_eq!(after_subtracting(range, false)[0], []);
        }
    }
}
