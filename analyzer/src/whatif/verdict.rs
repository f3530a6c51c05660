//! How much a replay may promise. A capture ends where the job died, so getting to its end is not
//! enough for `fits`.

use super::baseline::Baseline;
use super::replay::{Figures, Room, Stop};
use super::requests::Contents;
use super::scenario::Scenario;
use super::{Change, FailurePoint, Fidelity, Outcome, Reason, Trial, side_effects};
use crate::timeline::Failure;

/// Predicted peaks are good to about one part in this many, so less headroom proves nothing.
const PEAK_ERROR: u64 = 100;
/// After the fatal request, at least one part in this many must be left.
const LEAST_SPARE: u64 = 20;
/// A steady rise must be able to go on for ten times the recording, which is this many halves.
const RISE_HORIZON: u64 = 20;
/// A climb that the OOM cut short must be able to go this many times further.
const OVERSHOOT_HORIZON: u64 = 4;
/// Fragmentation builds up. At the job's peak there must be room for it to double, and to add this
/// many times what it added in the second half.
const STRANDING_HORIZON: u64 = 8;
/// Below this share of matched addresses, the model does not describe the job's allocator.
const LEAST_FIDELITY: f64 = 0.95;

pub(super) struct Judge<'a> {
    baseline: &'a Baseline<'a>,
    contents: &'a Contents,
    pub fidelity: Fidelity,
    guided: &'a Figures,
    /// The recorded settings, replayed in the same way as every other scenario.
    control: &'a Figures,
}

impl<'a> Judge<'a> {
    pub fn new(
        baseline: &'a Baseline,
        contents: &'a Contents,
        fidelity: Fidelity,
        guided: &'a Figures,
        control: &'a Figures,
    ) -> Self {
        Self { baseline, contents, fidelity, guided, control }
    }

    pub fn recorded_limit(&self) -> Option<u64> {
        self.control.limit.and(self.guided.whole_limit)
    }

    pub fn matches_poorly(&self) -> bool {
        (self.fidelity.matched as f64) < LEAST_FIDELITY * self.fidelity.allocations as f64
    }

    /// Whether the control dies if the job did, and only then.
    pub fn reproduces_the_end(&self) -> bool {
        self.control.stop.is_some() == self.baseline.fatal.is_some()
    }

    fn loss_matters(&self) -> bool {
        self.baseline.lost_events() && self.fidelity.matched < self.fidelity.allocations
    }

    pub fn trial(&self, scenario: &Scenario, figures: &Figures) -> Trial {
        if figures.room == Room::Guided {
            return self.fact(scenario);
        }
        let reason = match figures.stop {
            Some(stop) if stop.as_recorded && self.frees_an_unknown_share(figures) => {
                Some(Reason::UnknownRoomForCall)
            }
            Some(stop) => Some(self.failure(stop)),
            None => self.distrust(scenario).or_else(|| self.risk(figures)),
        };
        self.with_reason(scenario, figures, reason)
    }

    /// The recorded settings on the recorded card: what happened needs no prediction.
    fn fact(&self, scenario: &Scenario) -> Trial {
        let died = self.baseline.fatal.map(|fatal| Reason::JobDied { request: fatal.event.size });
        let trial = self.with_reason(scenario, self.guided, died);
        let headroom = match died {
            None => trial.headroom.map(|left| left.max(0)),
            Some(_) => self
                .control
                .stop
                .filter(|stop| stop.as_recorded && stop.short_by > 0)
                .map(shortfall),
        };
        Trial {
            peak_allocated: self.baseline.allocator.peak_allocated.counters.allocated,
            peak_reserved: self.baseline.proven(),
            headroom: self.recorded_limit().and(headroom),
            spare_at_oom: None,
            ..trial
        }
    }

    fn with_reason(&self, scenario: &Scenario, figures: &Figures, reason: Option<Reason>) -> Trial {
        // Counts compare only where both replays got equally far.
        let recorded_calls = figures.stop.is_none().then_some(self.guided.driver_calls);
        let Figures { limit, caught_ooms, driver_calls, .. } = *figures;
        Trial {
            conf: scenario.conf.clone(),
            change: scenario.change,
            recorded: scenario.recorded,
            outcome: reason.map_or(Outcome::Fits, Reason::outcome),
            reason,
            peak_allocated: figures.gauge.peak_allocated,
            peak_reserved: figures.gauge.peak_reserved,
            headroom: limit.and(margin(figures)),
            spare_at_oom: limit.and(figures.spare_at_oom),
            retries: figures.stats.retries,
            caught_ooms,
            driver_calls,
            smallest_capacity: None,
            side_effects: side_effects::list(self.baseline, scenario, driver_calls, recorded_calls),
            curve: figures.gauge.curve.points(&self.contents.landmarks),
        }
    }

    /// Whether the job died outside the allocator, at a point where this replay holds less, with
    /// no reading to say whether that is enough.
    fn frees_an_unknown_share(&self, figures: &Figures) -> bool {
        let holds_less = |fatal: &Failure| {
            fatal.event.op.is_call() && figures.stats.reserved < fatal.mark.counters.reserved
        };
        figures.room == Room::Recorded
            && !self.baseline.knows_capacity
            && self.baseline.fatal.is_some_and(holds_less)
    }

    fn failure(&self, stop: Stop) -> Reason {
        let point = failure_point(stop);
        if self.loss_matters() {
            Reason::FailsAfterLoss(point)
        } else if !self.reproduces_the_end() && self.baseline.fatal.is_none() {
            Reason::ControlFailsToo(point)
        } else {
            Reason::Fails(point)
        }
    }

    /// Why no replay of this recording can promise a fit.
    fn distrust(&self, scenario: &Scenario) -> Option<Reason> {
        let baseline = self.baseline;
        let died = baseline.fatal.is_some();
        let starts_tidy = baseline.began_late() && baseline.was_full() && !scenario.recorded;
        let keeps_fraction = scenario.change != Some(Change::NoFraction);
        let doubts = [
            (baseline.partial, Reason::UnseenLayout),
            (self.loss_matters(), Reason::LostEvents),
            (self.matches_poorly(), Reason::PoorMatch),
            (died && !self.reproduces_the_end(), Reason::ControlSurvivesToo),
            (!died && starts_tidy, Reason::TidyStart),
            (baseline.hidden_cap.is_some() && keeps_fraction, Reason::UnknownFraction),
        ];
        doubts.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| reason)
    }

    /// Why a replay that got to the end may not be what the real job would do.
    fn risk(&self, figures: &Figures) -> Option<Reason> {
        let (proven, gauge) = (self.baseline.proven(), &figures.gauge);
        if figures.room == Room::Recorded && !self.baseline.knows_capacity {
            let error = if self.baseline.was_full() { proven / PEAK_ERROR } else { 0 };
            let needed = (gauge.peak_needed + error).max(proven + figures.raised_by);
            return (needed > proven).then_some(Reason::UnknownCapacity { needed, proven });
        }
        let limit = figures.limit?;
        if figures.crowding > 0 {
            return Some(Reason::Crowding(figures.crowding));
        }
        let (rise, left) =
            (gauge.fullness.rise(), figures.spare_at_oom.unwrap_or(gauge.headroom.max(0) as u64));
        let runs_out = !self.baseline.finished() && rise.saturating_mul(RISE_HORIZON) > left;
        (self.risk_after_oom(figures, limit))
            .or(too_close(gauge.headroom, limit))
            .or(runs_out.then_some(Reason::SteadyRise(rise)))
    }

    fn risk_after_oom(&self, figures: &Figures, limit: u64) -> Option<Reason> {
        let (spare, request) = (figures.spare_at_oom?, self.baseline.fatal?.event.size);
        let (stranded, growth) = figures.gauge.stranded.high();
        let stranded = stranded as u64;
        let at_worst =
            figures.stats.peak_allocated + stranded + (STRANDING_HORIZON * growth).max(stranded);
        if spare < (limit / LEAST_SPARE).max(request) {
            Some(Reason::LittleToSpare(spare))
        } else if figures.gauge.fullness.overshoot().saturating_mul(OVERSHOOT_HORIZON) > spare {
            Some(Reason::ClimbCutShort)
        } else {
            (at_worst > limit).then_some(Reason::StrandsMore(stranded))
        }
    }
}

pub(super) fn too_close(headroom: i64, limit: u64) -> Option<Reason> {
    let headroom = headroom.max(0) as u64;
    (headroom < limit / PEAK_ERROR).then_some(Reason::TooClose { headroom })
}

/// What was left at the tightest moment, or negated, what the failed request lacked.
pub(super) fn margin(figures: &Figures) -> Option<i64> {
    Some(figures.stop.map_or(figures.gauge.headroom, shortfall)).filter(|&left| left != i64::MAX)
}

pub(super) fn failure_point(stop: Stop) -> FailurePoint {
    match stop {
        Stop { as_recorded: true, .. } => FailurePoint::SameRequest,
        Stop { size: 0, .. } => FailurePoint::CrowdedOut,
        Stop { size, after, .. } => FailurePoint::Allocation { number: after + 1, size },
    }
}

fn shortfall(stop: Stop) -> i64 {
    -(stop.short_by.min(i64::MAX as u64) as i64)
}
