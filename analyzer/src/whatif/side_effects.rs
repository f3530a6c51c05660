//! What a fix costs, or may make worse.

use super::baseline::Baseline;
use super::requests::Contents;
use super::scenario::Scenario;
use super::{Change, Trial};
use crate::allocator::version::Version;
use crate::units::MIB;

/// A fix goes to the driver noticeably more often beyond this many times the job's calls...
const MORE_CALLS_FACTOR: u64 = 2;
/// ...and this many more, which together take a fraction of a second.
const HARMLESS_CALLS: u64 = 100;
/// A peak that is higher by one part in this many is worth a mention.
const NOTABLE_RISE: u64 = 10;
/// A peak that is higher by one part in this many outweighs any time that the fix saves.
const HARMFUL_RISE: u64 = 2;
/// A rise under this matters on no card.
const HARMLESS_BYTES: u64 = 256 * MIB;
/// The last release in which a pool with its own allocator throws under expandable segments.
pub(super) const LAST_TO_THROW: Version = Version::v2(9);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SideEffect {
    /// What this change to the code always costs.
    OfChange(Change),
    /// Sharing tensors of expandable segments between processes needs `pidfd_getfd`.
    SharingNeedsPidfd,
    /// Before 2.5, tensors of expandable segments cannot be shared at all.
    SharingFails,
    /// The job makes private pools, and one with its own allocator would throw.
    PoolMayRejectExpandable,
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
    /// In bytes reserved at the peak.
    TakesMore {
        peak: u64,
        recorded: u64,
    },
    /// The job never filled the GPU, and would now have to release its cache this many times.
    StartsRetrying(u64),
    MoreCaughtOoms {
        ooms: u64,
        recorded: u64,
    },
}

impl SideEffect {
    pub fn is_harmful(self) -> bool {
        match self {
            Self::TakesMore { peak, recorded } => peak > recorded + recorded / HARMFUL_RISE,
            Self::StartsRetrying(_) => true,
            _ => false,
        }
    }
}

/// What a trial that reached the end did worse than the job did on the same card.
pub(super) fn measured(trial: &Trial, fact: &Trial, job_died: bool) -> Vec<SideEffect> {
    use SideEffect::*;
    let (calls, peak, ooms) = (trial.driver_calls, trial.peak_reserved, trial.caught_ooms);
    let tolerated = (fact.peak_reserved / NOTABLE_RISE).max(HARMLESS_BYTES);
    // Getting past an OOM is worth any memory that it takes.
    let effects = [
        (!job_died && peak > fact.peak_reserved + tolerated)
            .then_some(TakesMore { peak, recorded: fact.peak_reserved }),
        (!job_died && fact.retries == 0 && trial.retries > 0)
            .then_some(StartsRetrying(trial.retries)),
        (ooms > fact.caught_ooms).then_some(MoreCaughtOoms { ooms, recorded: fact.caught_ooms }),
        (calls > MORE_CALLS_FACTOR * fact.driver_calls + HARMLESS_CALLS)
            .then_some(MoreDriverCalls { calls, recorded: fact.driver_calls }),
    ];
    effects.into_iter().flatten().collect()
}

/// What is known to come with a scenario's differences from the recorded run.
pub(super) fn known(
    baseline: &Baseline,
    contents: &Contents,
    scenario: &Scenario,
) -> Vec<SideEffect> {
    use SideEffect::*;
    let (new, old) = (&scenario.settings, &baseline.settings);
    let sharing =
        if baseline.parser() >= Version::v2(5) { SharingNeedsPidfd } else { SharingFails };
    let expands = scenario.adds_expandable(baseline);
    let may_throw = baseline.torch.is_none_or(|torch| torch <= LAST_TO_THROW);
    let has_fraction = new.memory_fraction.is_some() || baseline.has_fraction();
    let effects = [
        scenario.change.map(OfChange),
        expands.then_some(sharing),
        (expands && contents.makes_pools && may_throw).then_some(PoolMayRejectExpandable),
        (new.max_split_size < old.max_split_size).then_some(OtherShapesMayNeedMore),
        (new.max_non_split_rounding != old.max_non_split_rounding && baseline.torch.is_none())
            .then_some(NeedsNewerTorch),
        (new.rounds_up() && !old.rounds_up()).then_some(PadsTensors),
        (new.garbage_collection_threshold > 0.0 && !has_fraction).then_some(CollectionIsIdle),
    ];
    effects.into_iter().flatten().collect()
}
