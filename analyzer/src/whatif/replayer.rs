//! Runs the trials of one allocator, and remembers them: no replay is made twice.

use super::baseline::{Baseline, GUESSED_VERSIONS, Platform};
use super::replay::{Figures, Room};
use super::requests::Contents;
use super::runner::{Plan, Runner};
use super::scenario::{self, Scenario, check_conf};
use super::variation::Variation;
use super::verdict::Judge;
use super::{Breadth, Change, Fidelity, Options, Outcome, Trial, Unavailable, WhatIf};
use super::{caveats, ranking, smallest};
use crate::input::recording::Recording;
use crate::program::Step;
use crate::timeline::{History, Timeline};
use crate::units::MIB;
use anyhow::Result;
use std::cmp::Reverse;
use std::sync::Arc;

/// A snapshot's device is first taken to have 0.5 GiB outside the allocator. Other guesses add
/// this much at a time...
const TOTAL_GUESS_STEP: u64 = 16 * MIB;
/// ...up to 1 GiB.
const TOTAL_GUESSES: u64 = 32;

pub(crate) struct Replayer<'a> {
    baseline: Baseline<'a>,
    runner: Runner,
    platform: Platform,
    platform_is_checked: bool,
}

impl<'a> Replayer<'a> {
    pub fn new(recording: &'a Recording, timeline: &'a Timeline, allocator: &'a History) -> Self {
        let baseline = Baseline::new(recording, timeline, allocator);
        let platform = baseline.presumed_platform();
        Self { baseline, runner: Runner::default(), platform, platform_is_checked: false }
    }

    /// Where the job's `steps` vary, trials then say how much larger one could be.
    pub fn with_steps(mut self, steps: &[Step]) -> Self {
        self.baseline.variation = Variation::of(steps);
        self
    }

    /// Fails only if one of `options.confs` is wrong for the job's PyTorch.
    pub fn search(&mut self, options: &Options) -> Result<WhatIf> {
        for conf in &options.confs {
            check_conf(conf, self.baseline.parser())?;
        }
        Ok(self.search_checked(options))
    }

    /// Tries `changes`, and with `settings` the likeliest settings. Settings only win back what
    /// the allocator wastes, so the others follow only if it was `wasteful`, and if they
    /// could do better than those.
    pub fn fixes(&mut self, changes: &[Change], settings: bool, wasteful: bool) -> WhatIf {
        let breadth = if settings { Breadth::Likeliest } else { Breadth::Recorded };
        let options = Options { changes: changes.to_vec(), breadth, ..Options::default() };
        let result = self.search_checked(&options);
        let unbeatable =
            |trial: &Trial| trial.outcome == Outcome::Fits || (result.died && trial.wastes_nothing);
        let found = result.improvements().any(unbeatable);
        if settings && wasteful && !found && !self.tensors_alone_overflow() {
            return self.search_checked(&Options { breadth: Breadth::All, ..options });
        }
        result
    }

    /// Whether the job died wanting more for its tensors than the card had left, as no setting helps.
    fn tensors_alone_overflow(&self) -> bool {
        self.baseline.fatal.filter(|fatal| !fatal.request().is_call()).is_some_and(|fatal| {
            let ledger = self.baseline.allocator.ledger(&fatal.mark);
            let most = ledger.free.map(|free| free + ledger.reserved());
            most.is_some_and(|most| ledger.live.saturating_add(fatal.request().size) > most)
        })
    }

    fn search_checked(&mut self, options: &Options) -> WhatIf {
        let result = self.search_on_platform(options);
        // Other guesses cost replays, so they wait until the first one is refuted.
        if result.fidelity.matched < result.fidelity.allocations && !self.platform_is_checked {
            self.platform_is_checked = true;
            self.platform = self.likeliest_platform();
            return self.search_on_platform(options);
        }
        result
    }

    fn search_on_platform(&mut self, options: &Options) -> WhatIf {
        let Self { baseline, runner, platform, .. } = self;
        let card = options.capacity.map(|capacity| capacity.card(baseline.allocator));
        let mut result = WhatIf {
            pid: baseline.allocator.pid,
            device: baseline.allocator.device,
            unavailable: baseline.unavailable(),
            recorded_conf: baseline.conf.clone(),
            sets_own_settings: baseline.sets_own_settings(),
            died: baseline.fatal.is_some(),
            card,
            ..WhatIf::default()
        };
        if result.unavailable.is_some() {
            return result;
        }
        let applies = |scenario: &Scenario, contents: Option<&Contents>| {
            scenario.change.is_none_or(|change| change.applies(baseline, contents))
        };
        let mut scenarios = scenario::list(baseline, options);
        scenarios.retain(|scenario| applies(scenario, runner.contents(baseline)));

        // The guided replay checks the model, and the control that a free-running replay ends as
        // the job did. Without another card, the first also stands for the recorded settings.
        let own = Scenario::recorded(baseline);
        let guided = Plan::new(&own, Room::Guided, *platform);
        let control = Plan { from_recorded_layout: false, room: Room::Recorded, ..guided.clone() };
        let plan = |scenario: &Scenario| match card {
            None if scenario.recorded => guided.clone(),
            None => Plan::new(scenario, Room::Recorded, *platform),
            Some(card) => Plan::new(scenario, options.room_on(card.bytes), *platform),
        };
        let plans: Vec<Plan> =
            [guided.clone(), control].into_iter().chain(scenarios.iter().map(plan)).collect();
        let figures = runner.run(baseline, &plans);
        let contents = runner.contents(baseline).cloned().unwrap_or_default();
        if contents.overflowed {
            return WhatIf { unavailable: Some(Unavailable::TooBig), ..result };
        }

        result.fidelity =
            Fidelity { allocations: contents.allocations, matched: figures[0].matched };
        let judge = Judge::new(baseline, &contents, result.fidelity, &figures[0], &figures[1]);
        result.limit = match card {
            Some(_) => figures.get(2).and_then(|first| first.whole_limit),
            None => judge.recorded_limit(),
        };
        result.caveats = caveats::list(baseline, &contents, &judge, options);
        let mut tried: Vec<(&Scenario, Trial)> = (scenarios.iter().zip(&figures[2..]))
            .filter(|(scenario, _)| applies(scenario, Some(&contents)))
            .filter(|(scenario, _)| !(options.confs.is_empty() && judge.pool_throws(scenario)))
            .map(|(scenario, figures)| (scenario, judge.trial(scenario, figures)))
            .collect();
        if options.smallest_capacity {
            smallest::fill(baseline, runner, *platform, options, &mut tried);
        }

        let trials = tried.into_iter().map(|(_, trial)| trial);
        (result.changes, result.runs) = trials.partition(|trial| trial.change.is_some());
        ranking::arrange(&mut result);
        result
    }

    /// A snapshot names neither its PyTorch nor its device's size. Both show in where blocks went:
    /// versions break ties differently, and the size limits an expandable segment.
    fn likeliest_platform(&mut self) -> Platform {
        let Self { baseline, runner, .. } = self;
        let own = Scenario::recorded(baseline);
        let mut best = |guesses: Vec<Platform>| {
            let plans: Vec<_> =
                guesses.iter().map(|&guess| Plan::new(&own, Room::Guided, guess)).collect();
            let figures: Vec<Arc<Figures>> = runner.run(baseline, &plans);
            let scores = figures.iter().map(|figures| figures.matched).zip(guesses);
            scores.min_by_key(|(matched, _)| Reverse(*matched))
        };
        let (mut matched, mut platform) = (0, self.platform);
        if baseline.torch.is_none() {
            let versions = GUESSED_VERSIONS.map(|version| Platform { version, ..platform });
            (matched, platform) = best(versions.to_vec()).unwrap_or((matched, platform));
        }
        let size_matters = baseline.settings.expandable_segments && baseline.was_full();
        let History { total, allocations, .. } = *baseline.allocator;
        if size_matters && total.is_none() && matched < allocations {
            let totals =
                (0..TOTAL_GUESSES).map(|step| platform.device_total + step * TOTAL_GUESS_STEP);
            let guesses = totals.map(|device_total| Platform { device_total, ..platform });
            platform = best(guesses.collect()).map_or(platform, |(_, platform)| platform);
        }
        platform
    }
}
