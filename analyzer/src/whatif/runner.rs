//! Makes replays of a recording side by side, and keeps their figures.

use super::Change;
use super::baseline::{Baseline, Platform};
use super::replay::{Figures, Origin, Replay, Room};
use super::requests::Contents;
use super::scenario::Scenario;
use super::tape::Tape;
use crate::allocator::settings::Settings;
use crate::simulator::Simulator;
use rayon::prelude::*;
use std::sync::Arc;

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

    fn start(&self, baseline: &Baseline) -> Replay {
        let history = baseline.allocator;
        let (settings, later_settings) = match self.from_recorded_layout {
            true => baseline.settings_over_time(),
            false => (self.settings.clone(), Vec::new()),
        };
        let total =
            if let Room::Card(size) = self.room { size } else { self.platform.device_total };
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
        Replay::new(allocator, self.room, origin)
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
        let mut new: Vec<&Plan> = Vec::new();
        for plan in plans {
            if self.figures(plan).is_none() && !new.contains(&plan) {
                new.push(plan);
            }
        }
        if !new.is_empty() {
            self.run_together(baseline, &new);
        }
        plans.iter().filter_map(|plan| self.figures(plan)).collect()
    }

    fn run_together(&mut self, baseline: &Baseline, plans: &[&Plan]) {
        let mut replays: Vec<_> = plans.iter().map(|plan| (*plan, plan.start(baseline))).collect();
        self.tape(baseline).play(baseline, |requests| {
            replays.par_iter_mut().with_max_len(1).for_each(|(plan, replay)| match plan.change {
                Some(change) => replay.run(&change.apply(requests)),
                None => replay.run(requests),
            });
            replays.iter().any(|(_, replay)| !replay.has_stopped())
        });
        let finished = replays.into_iter();
        self.done.extend(finished.map(|(plan, replay)| (plan.clone(), Arc::new(replay.finish()))));
    }

    fn figures(&self, plan: &Plan) -> Option<Arc<Figures>> {
        self.done.iter().find(|(done, _)| done == plan).map(|(_, figures)| figures.clone())
    }

    fn tape(&mut self, baseline: &Baseline) -> &mut Tape {
        self.tape.get_or_insert_with(|| Tape::new(baseline))
    }
}
