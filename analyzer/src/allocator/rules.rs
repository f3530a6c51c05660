//! How the caching allocator sizes blocks and segments.
//!
//! These follow `round_size`, `should_split` and `get_allocation_size` in PyTorch's
//! `c10/cuda/CUDACachingAllocator.cpp`. Sizes saturate, since a request may be garbage.

use super::settings::Settings;
use crate::units::MIB;

/// Every block is at least this big.
/// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L121-L128>
pub(crate) const MIN_BLOCK: u64 = 512;
/// The largest block of the small pool.
pub(crate) const SMALL_LIMIT: u64 = MIB;
/// The size of a small-pool segment, and the driver's granularity.
pub(crate) const SMALL_SEGMENT: u64 = 2 * MIB;
/// From this size on, a request gets a segment of its own size.
pub(crate) const OWN_SEGMENT: u64 = 10 * MIB;

/// Rounds up to a multiple of `unit`, saturating.
pub(crate) fn round_up(size: u64, unit: u64) -> u64 {
    size.div_ceil(unit).saturating_mul(unit)
}

/// The size that the allocator looks for when asked for `requested` bytes.
/// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2043-L2074>
#[inline]
pub(crate) fn round_size(requested: u64, settings: &Settings) -> u64 {
    if requested <= MIN_BLOCK {
        return MIN_BLOCK;
    }
    let divisions = settings.divisions_for(requested);
    let step = if divisions > 1 && requested > MIN_BLOCK.saturating_mul(divisions) {
        1 << (requested.ilog2() - divisions.ilog2())
    } else {
        MIN_BLOCK
    };
    requested.saturating_add(step - 1) & !(step - 1)
}

/// Whether a rounded size is served by the small pool.
/// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2507-L2530>
pub(crate) fn is_small(rounded: u64) -> bool {
    rounded <= SMALL_LIMIT
}

/// Whether the `rest` of a free block is split off, or stays on the block as padding.
/// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2540-L2548>
#[inline]
pub(crate) fn should_split(rounded: u64, rest: u64, expandable: bool, settings: &Settings) -> bool {
    if is_small(rounded) || expandable {
        rest >= MIN_BLOCK
    } else {
        rounded < settings.max_split_size && rest > SMALL_LIMIT
    }
}

/// The segment that the driver is asked for when no free block serves a rounded size.
/// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2550-L2558>
pub(crate) fn segment_size(rounded: u64, settings: &Settings) -> u64 {
    if is_small(rounded) {
        SMALL_SEGMENT
    } else if rounded < OWN_SEGMENT {
        settings.large_segment_size
    } else {
        round_up(rounded, SMALL_SEGMENT)
    }
}

/// The unit in which an expandable segment is mapped and unmapped.
/// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDACachingAllocator.cpp#L2239-L2293>
pub(crate) fn page_size(small: bool, settings: &Settings) -> u64 {
    if small { SMALL_SEGMENT } else { settings.large_segment_size }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::allocator::version::Version;

    fn settings(text: &str) -> Settings {
        Settings::parse(text, Version::NEWEST).unwrap()
    }

    #[test]
    fn requests_round_to_512_bytes_or_to_a_division() {
        let plain = settings("");
        assert_eq!([0, 512, 513].map(|size| round_size(size, &plain)), [512, 512, 1024]);
        assert!(round_size(u64::MAX, &plain) > u64::MAX / 2);
        // Between 1024 and 2048 MiB, four divisions lie 256 MiB apart.
        let quarters = settings("roundup_power2_divisions:4");
        assert_eq!(round_size(1200 * MIB, &quarters), 1280 * MIB);
        assert_eq!(round_size(1024 * MIB, &quarters), 1024 * MIB);
        assert_eq!(round_size(1200, &quarters), 1536);
    }

    #[test]
    fn segments_come_in_three_sizes() {
        let sizes = [MIB, MIB + 512, 10 * MIB, 11 * MIB];
        assert_eq!(sizes.map(|size| segment_size(size, &settings("")) / MIB), [2, 20, 10, 12]);
    }

    #[test]
    fn a_large_block_keeps_a_remainder_of_up_to_one_mib() {
        assert!(!should_split(11 * MIB, MIB, false, &settings("")));
        assert!(should_split(11 * MIB, MIB + 512, false, &settings("")));
        assert!(should_split(11 * MIB, MIB, true, &settings("")));
        assert!(!should_split(64 * MIB, 16 * MIB, false, &settings("max_split_size_mb:64")));
    }
}
