//! How far a recording's replays can be trusted.

use super::baseline::Baseline;
use super::requests::Contents;
use super::verdict::Judge;
use super::{Fidelity, Options};
use crate::allocator::version::Version;
use ingcap::Missing;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caveat {
    PoorMatch(Fidelity),
    /// The replay gets past the OOM even under the recorded settings.
    ControlSurvives,
    BeginsMidRun,
    LostEvents,
    /// All that is known is that the job got this many bytes.
    UnknownCapacity {
        proven: u64,
    },
    /// Nothing shows what lay outside the allocator, so it gets the whole of another card.
    UnknownOutside,
    /// Other processes held up to this many bytes, and stay behind on the recorded card.
    NeighboursLeftBehind(u64),
    UnknownFraction,
    CaughtOoms(u64),
    DeferredFrees,
    UnknownPools,
    SettingsChange,
    UncheckedVersion(Version),
}

pub(super) fn list(
    baseline: &Baseline,
    contents: &Contents,
    judge: &Judge,
    options: &Options,
) -> Vec<Caveat> {
    use Caveat::*;
    let Baseline { allocator, timeline, process, .. } = baseline;
    let died_of_last = allocator.ooms.kept.last().is_some_and(|oom| !oom.survived);
    let caught = allocator.ooms.count - u64::from(died_of_last);
    let settings_differ = process.settings.windows(2).any(|pair| pair[0].1 != pair[1].1);
    let elsewhere = options.capacity.is_some() || options.smallest_capacity;
    let checked = Version::OLDEST..=Version::NEWEST;
    let caveats = [
        judge.matches_poorly().then_some(PoorMatch(judge.fidelity)),
        (baseline.fatal.is_some() && !judge.reproduces_the_end()).then_some(ControlSurvives),
        (baseline.began_late() || baseline.partial).then_some(BeginsMidRun),
        baseline.lost_events().then_some(LostEvents),
        (!baseline.knows_capacity && options.capacity.is_none())
            .then(|| UnknownCapacity { proven: baseline.proven() }),
        (allocator.total.is_none() && options.capacity.is_some()).then_some(UnknownOutside),
        (contents.neighbours > 0 && elsewhere && !options.with_neighbours)
            .then_some(NeighboursLeftBehind(contents.neighbours)),
        baseline.hidden_cap.map(|_| UnknownFraction),
        (caught > 0).then_some(CaughtOoms(caught)),
        contents.defers.then_some(DeferredFrees),
        timeline.lacks(allocator, Missing::Pools).then_some(UnknownPools),
        (baseline.sets_own_settings() || settings_differ).then_some(SettingsChange),
        baseline.torch.filter(|torch| !checked.contains(torch)).map(UncheckedVersion),
    ];
    caveats.into_iter().flatten().collect()
}
