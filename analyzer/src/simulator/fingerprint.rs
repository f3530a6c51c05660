//! Tells cheaply whether the allocator is back in a state that it was in before.
//!
//! While the segments stay as they are, the blocks in use decide all the rest: what lies between
//! them is free. So the fingerprint is a sum over those blocks, kept up as they come and go.

use super::cache::Ties;
use super::{Key, Simulator};
use crate::allocator::blocks::BlockId;

/// Digits of pi, as constants with nothing to hide.
const SALTS: [u64; 4] =
    [0x243f_6a88_85a3_08d3, 0x1319_8a2e_0370_7344, 0xa409_3822_299f_31d0, 0x082e_fa98_ec4e_6c89];

impl Simulator {
    /// Within one [`era`](Self::era), equal fingerprints mean equal answers to all later requests.
    pub(crate) fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// Changes whenever something does that the fingerprint leaves out, but for what the caller
    /// sets. There is none where the answers depend on the age of free blocks.
    pub(crate) fn era(&self) -> Option<u64> {
        let stats = &self.stats;
        let ageless = Ties::of(self.version) != Ties::OldestBlock && !self.collects_garbage();
        ageless.then_some(stats.device_allocs + stats.device_frees + stats.retries + stats.ooms)
    }

    /// A block's part in the fingerprint.
    #[inline]
    pub(super) fn imprint(&self, key: Key, id: BlockId) -> u64 {
        let block = &self.cache[id];
        let owner = u64::from(block.data.segment) << 32 | u64::from(key);
        mix(mix(block.address ^ SALTS[0], owner ^ SALTS[1]) ^ SALTS[2], block.size ^ SALTS[3])
    }
}

/// The part of the same block once its free is deferred.
pub(super) fn deferred(imprint: u64) -> u64 {
    mix(imprint ^ SALTS[0], SALTS[3])
}

#[inline]
fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    (product >> 64) as u64 ^ product as u64
}
