//! What would have happened: replays one allocator's recorded requests under other settings.
//!
//! `subject` gathers what the timeline knows, `translate` turns events into `steps`, `replay` feeds
//! them to one simulator for each trial, and `verdict` decides how much a replay may promise.

mod candidates;
mod caveats;
mod replay;
mod smallest;
mod steps;
mod subject;
#[cfg(test)]
mod tests;
mod translate;
mod trend;
mod verdict;

use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use crate::input::recording::Recording;
use crate::timeline::{History, Timeline};
use crate::units::MIB;
use anyhow::{Result, ensure};
pub(crate) use candidates::Change;
use candidates::Trial;
use replay::{Replay, Room};
use std::cmp::Reverse;
use subject::{Platform, Subject};
use verdict::Judge;

/// One version for each way of breaking ties, for a capture that names none.
const GUESSED_VERSIONS: [Version; 3] = [Version::v2(11), Version::NEWEST, Version::v2(12)];

#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    /// Each replaces the job's settings. With none, a sensible set is searched.
    pub confs: Vec<String>,
    pub breadth: Breadth,
    /// Changes to the job's code to try as well. Those that would change nothing are left out.
    pub changes: Vec<Change>,
    /// The size of another card. What was recorded outside the allocator still takes its share.
    pub capacity: Option<u64>,
    /// Costs about seven more passes over the recording.
    pub smallest_capacity: bool,
}

/// How many settings a search tries. Each costs a replay.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Breadth {
    /// Only the job's own.
    Recorded,
    /// One of each family that cures fragmentation.
    Likeliest,
    #[default]
    All,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct WhatIf {
    pub pid: u32,
    pub device: u8,
    /// Why nothing could be replayed, as a sentence. Everything below is then empty.
    pub unavailable: Option<String>,
    pub recorded_conf: String,
    /// The job applies settings as it runs, which would override those of a fix.
    pub sets_own_settings: bool,
    /// Whether the recording ends at a request that the job did not get past.
    pub died: bool,
    /// The most that the allocator could hold at the end, where that is known.
    pub limit: Option<u64>,
    /// Settings, best first.
    pub runs: Vec<Run>,
    /// Changes to the code, best first. One that is not enough alone is also tried with
    /// expandable segments.
    pub changes: Vec<Run>,
    pub fidelity: Fidelity,
    /// How far to trust the above, in whole sentences.
    pub caveats: Vec<String>,
}

/// How many allocations a replay under the recorded settings put at their recorded addresses.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Fidelity {
    pub allocations: u64,
    pub matched: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    Fits,
    /// The replay promises nothing either way.
    Marginal,
    Fails,
}

#[derive(Debug, Clone)]
pub(crate) struct Run {
    /// The whole value of `PYTORCH_CUDA_ALLOC_CONF`.
    pub conf: String,
    pub change: Option<Change>,
    /// These are the job's own settings, with no change.
    pub recorded: bool,
    pub outcome: Outcome,
    /// A clause that says why it is marginal or fails.
    pub reason: Option<String>,
    pub peak_reserved: u64,
    /// What was left at the tightest moment, counting cache that could be given back. Negative
    /// for what a failed request lacked, and `None` if the capacity is unknown.
    pub headroom: Option<i64>,
    /// What was left, in the same sense, after serving the request that the job died on.
    pub spare_at_oom: Option<u64>,
    pub retries: u64,
    /// How many of the OOMs that the job caught still happen.
    pub caught_ooms: u64,
    /// Segments obtained and given back, and ranges mapped and unmapped.
    pub driver_calls: u64,
    /// In the terms of [`Options::capacity`].
    pub smallest_capacity: Option<u64>,
    /// Whole sentences.
    pub side_effects: Vec<String>,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fits => "fits",
            Self::Marginal => "marginal",
            Self::Fails => "fails",
        }
    }
}

/// Fails only if one of `options.confs` is wrong for the job's PyTorch.
pub(crate) fn search(
    recording: &Recording,
    timeline: &Timeline,
    allocator: &History,
    options: &Options,
) -> Result<WhatIf> {
    let mut subject = Subject::new(recording, timeline, allocator);
    if subject.torch.is_none() {
        subject.platform.version = GUESSED_VERSIONS[0];
    }
    let result = search_as(&subject, options)?;
    // Other guesses cost passes over the recording, so they wait until the first one is refuted.
    if result.fidelity.matched < result.fidelity.allocations {
        let likelier = likeliest_platform(&subject);
        if std::mem::replace(&mut subject.platform, likelier) != likelier {
            return search_as(&subject, options);
        }
    }
    Ok(result)
}

fn search_as(subject: &Subject, options: &Options) -> Result<WhatIf> {
    let trials = candidates::trials(subject, options)?;
    let mut result = WhatIf {
        pid: subject.allocator.pid,
        device: subject.allocator.device,
        unavailable: subject.unavailable().map(str::to_owned),
        recorded_conf: subject.conf.clone(),
        sets_own_settings: subject.sets_own_settings(),
        died: subject.fatal.is_some(),
        ..WhatIf::default()
    };
    if result.unavailable.is_some() {
        return Ok(result);
    }

    // The first replay checks the model, and the second that a free-running replay ends as the
    // job did. Without another card, the first also stands for the recorded settings.
    let own = Trial::recorded(subject);
    let room = options.capacity.map_or(Room::Recorded, Room::Card);
    let is_fact = |trial: &Trial| trial.recorded && options.capacity.is_none();
    let mut replays = vec![
        Replay::new(subject, &own, Room::Guided),
        Replay::new(subject, &Trial { recorded: false, ..own.clone() }, Room::Recorded),
    ];
    replays.extend(trials.iter().filter(|t| !is_fact(t)).map(|t| Replay::new(subject, t, room)));
    let seen = replay::run_all(subject, &mut replays);

    if seen.overflowed {
        return Ok(WhatIf { unavailable: Some(subject::TOO_BIG.to_owned()), ..result });
    }
    let (guided, mut others) = (&replays[0], replays[2..].iter());
    result.fidelity = Fidelity { allocations: seen.allocations, matched: guided.matched };
    let judge = Judge::new(subject, result.fidelity, guided, &replays[1]);
    result.limit = options
        .capacity
        .map_or(judge.recorded_limit(), |_| others.clone().next().and_then(Replay::whole_limit));
    let (trials, mut runs): (Vec<_>, Vec<_>) = (trials.iter())
        .filter_map(|trial| {
            let run =
                if is_fact(trial) { judge.fact(trial) } else { judge.run(trial, others.next()?) };
            trial.change.is_none_or(|change| change.applies(subject, &seen)).then_some((trial, run))
        })
        .unzip();
    if options.smallest_capacity {
        smallest::fill(subject, &seen, options.capacity, &trials, &mut runs);
    }
    result.caveats = caveats::list(subject, &seen, result.fidelity, &judge, options);

    (result.changes, result.runs) = runs.into_iter().partition(|run| run.change.is_some());
    result.changes.dedup_by(|with_setting, alone| {
        with_setting.change == alone.change && alone.outcome <= with_setting.outcome
    });
    rank(&mut result.runs, result.limit);
    rank(&mut result.changes, result.limit);
    Ok(result)
}

/// Checks a settings string before any capture is read.
pub(crate) fn check_conf(conf: &str, version: Version) -> Result<Settings> {
    let settings = Settings::parse(conf, version)?;
    ensure!(
        !settings.async_backend,
        "allocator setting \"backend\" cannot be simulated: cudaMallocAsync replaces PyTorch's allocator with the driver's"
    );
    Ok(settings)
}

/// A snapshot names neither its PyTorch nor its device's size. Both show in where blocks went:
/// versions break ties differently, and the size limits an expandable segment.
fn likeliest_platform(subject: &Subject) -> Platform {
    let own = Trial::recorded(subject);
    let best = |guesses: Vec<Platform>| {
        let mut replays: Vec<_> =
            guesses.iter().map(|&guess| Replay::on(subject, &own, Room::Guided, guess)).collect();
        replay::run_all(subject, &mut replays);
        let scores = replays.iter().map(|replay| replay.matched).zip(guesses);
        scores.min_by_key(|(matched, _)| Reverse(*matched)).unwrap_or((0, subject.platform))
    };
    let (mut matched, mut platform) = (0, subject.platform);
    if subject.torch.is_none() {
        (matched, platform) =
            best(GUESSED_VERSIONS.map(|version| Platform { version, ..platform }).to_vec());
    }
    let size_matters = subject.settings.expandable_segments && subject.was_full();
    if size_matters && subject.allocator.total.is_none() && matched < subject.allocator.allocations
    {
        // The first guess allows 0.5 GiB outside the allocator. These go up to 1 GiB.
        let totals = (0..32).map(|step| platform.device_total + step * 16 * MIB);
        platform =
            best(totals.map(|device_total| Platform { device_total, ..platform }).collect()).1;
    }
    platform
}

/// Differences of under 2% are noise, and leave runs in the order in which they were tried.
fn rank(runs: &mut [Run], limit: Option<u64>) {
    let scale = limit.or(runs.iter().map(|run| run.peak_reserved).min()).unwrap_or(0);
    let room = |run: &Run| {
        run.spare_at_oom
            .map(|spare| spare as i64)
            .or(run.headroom)
            .unwrap_or(-(run.peak_reserved as i64))
    };
    let best = runs.iter().map(room).max().unwrap_or(0);
    runs.sort_by_key(|run| {
        (
            run.outcome,
            if run.outcome == Outcome::Fails { 0 } else { run.caught_ooms },
            best.abs_diff(room(run)) / (scale / 50).max(1),
        )
    });
}
