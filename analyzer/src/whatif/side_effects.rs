//! What a fix costs, or may make worse.

use super::Change;
use super::baseline::Baseline;
use super::scenario::Scenario;
use crate::allocator::version::Version;

/// A fix goes to the driver noticeably more often beyond this many times the job's calls...
const MORE_CALLS_FACTOR: u64 = 2;
/// ...and this many more, which together take a fraction of a second.
const HARMLESS_CALLS: u64 = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SideEffect {
    /// What this change to the code always costs.
    OfChange(Change),
    /// Sharing tensors of expandable segments between processes needs `pidfd_getfd`.
    SharingNeedsPidfd,
    /// Before 2.5, tensors of expandable segments cannot be shared at all.
    SharingFails,
    /// `max_split_size_mb` suits the recorded shapes, and perhaps no others.
    OtherShapesMayNeedMore,
    /// `max_non_split_rounding_mb` needs 2.6, and the version was not recorded.
    NeedsNewerTorch,
    PadsTensors,
    /// `garbage_collection_threshold` does nothing without a memory fraction.
    CollectionIsIdle,
    MoreDriverCalls {
        calls: u64,
        recorded: u64,
    },
}

/// `recorded_calls` is `None` where the two counts do not compare.
pub(super) fn list(
    baseline: &Baseline,
    scenario: &Scenario,
    calls: u64,
    recorded_calls: Option<u64>,
) -> Vec<SideEffect> {
    use SideEffect::*;
    let (new, old) = (&scenario.settings, &baseline.settings);
    let sharing =
        if baseline.parser() >= Version::v2(5) { SharingNeedsPidfd } else { SharingFails };
    let has_fraction = new.memory_fraction.is_some() || baseline.has_fraction();
    let effects = [
        scenario.change.map(OfChange),
        (new.expandable_segments && !old.expandable_segments).then_some(sharing),
        (new.max_split_size < old.max_split_size).then_some(OtherShapesMayNeedMore),
        (new.max_non_split_rounding != old.max_non_split_rounding && baseline.torch.is_none())
            .then_some(NeedsNewerTorch),
        (new.rounds_up() && !old.rounds_up()).then_some(PadsTensors),
        (new.garbage_collection_threshold > 0.0 && !has_fraction).then_some(CollectionIsIdle),
        recorded_calls
            .filter(|&recorded| calls > MORE_CALLS_FACTOR * recorded + HARMLESS_CALLS)
            .map(|recorded| MoreDriverCalls { calls, recorded }),
    ];
    effects.into_iter().flatten().collect()
}
