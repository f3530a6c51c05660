//! Makes replays of a recording side by side, and keeps their figures.

use super::Change;
use super::baseline::{Baseline, Platform};
use super::player::Player;
use super::replay::{Figures, Origin, Replay, Room};
use super::requests::Contents;
use super::scenario::Scenario;
use super::tape::Tape;
use crate::allocator::rules;
use crate::allocator::settings::Settings;
use crate::simulator::Simulator;
use rayon::prelude::*;
use std::sync::Arc;

/// Replays that share one reading of the recording hold no more tensors than this between them,
/// in about 125 MiB.
const MOST_HELD: usize = 1 << 20;

/// All that a replay's figures depend on.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Plan {
    pub settings: Settings,
    pub change: Option<Change>,
    /// It starts from the recorded segments, and follows the job's own changes of settings.
    pub from_recorded_layout: bool,
    pub room: Room,
    pub platform: Platform,
}

impl Plan {
    pub fn new(scenario: &Scenario, room: Room, platform: Platform) -> Self {
        let &Scenario { change, recorded, .. } = scenario;
        let settings = scenario.settings.clone();
        Self { settings, change, from_recorded_layout: recorded, room, platform }
    }

    /// Without the settings that cannot come into play, since no block ever gets large enough.
    fn simplified(&self, contents: Option<&Contents>) -> Self {
        let mut plan = self.clone();
        let settings = &mut plan.settings;
        let largest_block = |has: &Contents| {
            let segment = rules::segment_size(rules::round_size(has.largest, settings), settings);
            segment.max(settings.large_segment_size)
        };
        if !self.from_recorded_layout
            && !settings.expandable_segments
            && contents.is_some_and(|has| largest_block(has) < settings.max_split_size)
        {
            settings.max_split_size = u64::MAX;
            settings.max_non_split_rounding = settings.large_segment_size;
        }
        plan
    }

    fn start(&self, baseline: &Baseline) -> Player {
        let history = baseline.allocator;
        let (settings, later_settings) = match self.from_recorded_layout {
            true => baseline.settings_over_time(),
            false => (self.settings.clone(), Vec::new()),
        };
        let total = self.room.card().unwrap_or(self.platform.device_total);
        let mut allocator = Simulator::new(settings, self.platform.version, total);
        if self.room == Room::Guided && history.total.is_none() {
            // A fraction of a guessed total would refuse where the driver did not.
            allocator.set_cap(None);
        }
        if self.from_recorded_layout {
            baseline.segments.iter().for_each(|segment| allocator.adopt(segment));
        }
        let origin = Origin {
            allocations: history.allocations,
            device_total: history.total,
            knows_capacity: baseline.knows_capacity,
            knows_cap: history.cap_bytes().is_some(),
            died: baseline.fatal.is_some(),
            later_settings,
        };
        Player::new(Replay::new(allocator, self.room, origin), self.change)
    }
}

#[derive(Default)]
pub(super) struct Runner {
    tape: Option<Tape>,
    done: Vec<(Plan, Arc<Figures>)>,
}

impl Runner {
    /// For a long recording it is known only after the first run.
    pub fn contents(&mut self, baseline: &Baseline) -> Option<&Contents> {
        self.tape(baseline).contents()
    }

    /// The figures of each plan.
    pub fn run(&mut self, baseline: &Baseline, plans: &[Plan]) -> Vec<Arc<Figures>> {
        let contents = self.contents(baseline);
        let plans: Vec<_> = plans.iter().map(|plan| plan.simplified(contents)).collect();
        let mut new: Vec<Plan> = Vec::new();
        for plan in &plans {
            if self.figures(plan).is_none() && !new.contains(plan) {
                new.push(plan.clone());
            }
        }
        let figures = replay(baseline, self.tape(baseline), &new);
        self.done.extend(new.into_iter().zip(figures.into_iter().map(Arc::new)));
        plans.iter().filter_map(|plan| self.figures(plan)).collect()
    }

    fn figures(&self, plan: &Plan) -> Option<Arc<Figures>> {
        self.done.iter().find(|(done, _)| done == plan).map(|(_, figures)| figures.clone())
    }

    fn tape(&mut self, baseline: &Baseline) -> &mut Tape {
        self.tape.get_or_insert_with(|| Tape::new(baseline))
    }
}

fn replay(baseline: &Baseline, tape: &mut Tape, plans: &[Plan]) -> Vec<Figures> {
    if let Some(passages) = tape.kept() {
        let play = |plan: &Plan| {
            let mut player = plan.start(baseline);
            player.play(passages);
            player.finish()
        };
        return plans.par_iter().with_max_len(1).map(play).collect();
    }
    let mut figures = Vec::new();
    for group in plans.chunks((MOST_HELD / tape.tensors()).max(1)) {
        let mut players: Vec<_> = group.iter().map(|plan| plan.start(baseline)).collect();
        tape.stream(baseline, |passages| {
            players.par_iter_mut().with_max_len(1).for_each(|player| player.play(passages));
            !players.iter().all(Player::has_stopped)
        });
        figures.extend(players.into_iter().map(Player::finish));
    }
    figures
}
