//! What would have happened under other settings, on another card, or with a change to the code.
//!
//! | File | Its part |
//! | --- | --- |
//! | `baseline` | What the timeline knows of the recorded run |
//! | `translate`, `tape` | The recording, as [`Request`]s |
//! | `passage`, `player` | Which of them repeat, and need not be simulated again |
//! | `scenario`, `change` | What to try: settings, and functions from requests to requests |
//! | `replay`, `runner` | One simulator's run through requests, and many side by side |
//! | `verdict` | What a replay may promise, as a [`Trial`] |
//! | `replayer` | Runs and remembers the trials of one allocator |
//! | `projection` | The same for requests that were made up |

mod baseline;
mod card;
mod caveats;
mod change;
mod curve;
mod gauge;
mod keys;
mod passage;
mod player;
mod projection;
mod ranking;
mod replay;
mod replayer;
mod requests;
mod runner;
mod scenario;
mod side_effects;
mod smallest;
mod surroundings;
mod tape;
#[cfg(test)]
mod tests;
mod translate;
mod trend;
mod trial;
mod variation;
mod verdict;

pub(crate) use projection::{Machine, project};
pub(crate) use {
    card::{Capacity, Card, CardBasis},
    caveats::Caveat,
    change::Change,
    curve::CurvePoint,
    replayer::Replayer,
    requests::Request,
    scenario::{check_conf, with_expandable},
    side_effects::SideEffect,
    trial::{FailurePoint, Outcome, Reason, Trial},
};

#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    /// Each replaces the job's settings. With none, a sensible set is searched.
    pub confs: Vec<String>,
    pub breadth: Breadth,
    /// Changes to the job's code to try as well. Those that would change nothing are left out.
    pub changes: Vec<Change>,
    /// Another card. What the job held outside the allocator still takes its share.
    pub capacity: Option<Capacity>,
    /// The other processes on the recorded card come along to another.
    pub with_neighbours: bool,
    /// Costs about seven more replays for each trial.
    pub smallest_capacity: bool,
}

impl Options {
    fn room_on(&self, card: u64) -> replay::Room {
        if self.with_neighbours { replay::Room::SharedCard(card) } else { replay::Room::Card(card) }
    }

    /// The given settings, or with none every setting and change that we know.
    pub fn trying(confs: Vec<String>) -> Self {
        let changes = if confs.is_empty() { Change::ALL.to_vec() } else { Vec::new() };
        Self { confs, changes, ..Self::default() }
    }
}

/// How many settings a search tries. Each costs a replay.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Breadth {
    /// Only the job's own.
    Recorded,
    /// One of each family that cures fragmentation.
    Likeliest,
    #[default]
    All,
}

/// The result of a search on one allocator.
#[derive(Debug, Clone, Default)]
pub(crate) struct WhatIf {
    pub pid: u32,
    pub device: u8,
    /// Why nothing could be replayed. There are then no trials.
    pub unavailable: Option<Unavailable>,
    pub recorded_conf: String,
    /// The job applies settings as it runs, which would override those of a fix.
    pub sets_own_settings: bool,
    /// Whether the recording ends at a request that the job did not get past.
    pub died: bool,
    /// The card that [`Options::capacity`] was taken to mean.
    pub card: Option<Card>,
    /// The most that the allocator could hold at the end, where that is known.
    pub limit: Option<u64>,
    /// Settings, best first.
    pub runs: Vec<Trial>,
    /// Changes to the code, best first. One that is not enough alone is also tried with
    /// expandable segments.
    pub changes: Vec<Trial>,
    pub fidelity: Fidelity,
    pub caveats: Vec<Caveat>,
}

impl WhatIf {
    /// The settings that do better than the job's own, best first.
    pub fn improvements(&self) -> impl Iterator<Item = &Trial> {
        let own = self.runs.iter().find(|trial| trial.recorded).filter(|_| !self.died);
        let others = self.runs.iter().filter(|trial| !trial.recorded);
        others.filter(move |trial| {
            trial.outcome != Outcome::Fails && own.is_none_or(|own| trial.improves_on(own))
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unavailable {
    /// The `cudaMallocAsync` backend leaves placement to the driver.
    AsyncBackend,
    /// More live tensors, or more streams and pools, than a replay may hold.
    TooBig,
    NoTensorEvents,
    /// The recording holds a state and no requests.
    NoRequests,
}

/// How many allocations a replay under the recorded settings put at their recorded addresses.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Fidelity {
    pub allocations: u64,
    pub matched: u64,
}

/// A search whose trials are not kept. See [`Replayer::search`].
pub(crate) fn search(
    recording: &crate::input::recording::Recording,
    timeline: &crate::timeline::Timeline,
    allocator: &crate::timeline::History,
    options: &Options,
) -> anyhow::Result<WhatIf> {
    let program = crate::program::Program::read(recording, timeline, allocator);
    Replayer::new(recording, timeline, allocator).with_steps(program.steps()).search(options)
}
