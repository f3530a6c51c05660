//! Gives each live tensor the lowest key that is free.
//!
//! Keys then depend on which tensors are alive and not on the order in which others were freed, so
//! a step that repeats makes the very same requests.

use crate::simulator::Key;

const BITS: usize = u64::BITS as usize;

#[derive(Default)]
pub(super) struct Keys {
    /// By the slot that the live state gave the tensor.
    by_slot: Vec<Key>,
    /// A bit for each key that is free.
    free: Vec<u64>,
    /// A bit for each word of `free` that is not zero.
    words_with_free: Vec<u64>,
    count: Key,
}

impl Keys {
    /// The most that were in use at once.
    pub fn count(&self) -> usize {
        self.count as usize
    }

    #[inline]
    pub fn of(&self, slot: u32) -> Key {
        self.by_slot[slot as usize]
    }

    #[inline]
    pub fn bind(&mut self, slot: u32, key: Key) {
        if self.by_slot.len() <= slot as usize {
            self.by_slot.resize(slot as usize + 1, 0);
        }
        self.by_slot[slot as usize] = key;
    }

    #[inline]
    pub fn take(&mut self) -> Key {
        let Some(group) = self.words_with_free.iter().position(|&bits| bits != 0) else {
            self.count += 1;
            self.free.resize(self.count().div_ceil(BITS), 0);
            self.words_with_free.resize(self.free.len().div_ceil(BITS), 0);
            return self.count - 1;
        };
        let word = group * BITS + self.words_with_free[group].trailing_zeros() as usize;
        let bit = self.free[word].trailing_zeros() as usize;
        self.free[word] &= !(1 << bit);
        self.words_with_free[group] &= !(u64::from(self.free[word] == 0) << (word % BITS));
        (word * BITS + bit) as Key
    }

    #[inline]
    pub fn give_back(&mut self, key: Key) {
        let word = key as usize / BITS;
        self.free[word] |= 1 << (key as usize % BITS);
        self.words_with_free[word / BITS] |= 1 << (word % BITS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_free_key_comes_first() {
        let mut keys = Keys::default();
        assert!((0..10_000).all(|key| keys.take() == key));
        [9000, 63, 4096, 64, 0].into_iter().for_each(|key| keys.give_back(key));
        assert_eq!([(); 6].map(|()| keys.take()), [0, 63, 64, 4096, 9000, 10_000]);
    }
}
