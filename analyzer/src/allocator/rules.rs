//! How PyTorch sizes blocks.

use super::settings::Settings;
use crate::units::MIB;

/// The size of the block that a request asks for.
pub(crate) fn round_size(requested: u64, _settings: &Settings) -> u64 {
    requested.max(1).next_multiple_of(512)
}

/// Whether a rounded size is served from the small pool.
pub(crate) fn is_small(rounded: u64) -> bool {
    rounded <= MIB
}

/// Whether the `remaining` bytes of a free block are split off from a rounded request.
pub(crate) fn should_split(
    rounded: u64,
    remaining: u64,
    expandable: bool,
    settings: &Settings,
) -> bool {
    if is_small(rounded) || expandable {
        remaining >= 512
    } else {
        settings.max_split_size.is_none_or(|limit| rounded < limit) && remaining > MIB
    }
}

/// The unit in which an expandable segment is mapped.
pub(crate) fn page_size(small: bool, _settings: &Settings) -> u64 {
    if small { 2 * MIB } else { 20 * MIB }
}
