//! How much a replay may promise. A capture ends where the job died, so getting to its end is not
//! enough for `fits`.

use super::baseline::Baseline;
use super::replay::{Figures, Room, Stop};
use super::requests::Contents;
use super::scenario::Scenario;
use super::side_effects::LAST_TO_THROW;
use super::{Change, FailurePoint, Fidelity, Outcome, Reason, Trial, side_effects};
use crate::timeline::Failure;

/// Predicted peaks are good to about one part in this many, so less headroom proves nothing.
const PEAK_ERROR: u64 = 100;
/// The rest of the fatal step is unseen, so at least one part in this many must be left for it.
const LEAST_SPARE: u64 = 20;
/// So must room for another request like the fatal one, unless one part in this many is left.
const AMPLE_SPARE: u64 = 10;
/// A steady rise must be able to go on for ten times the recording, which is this many halves.
const RISE_HORIZON: u64 = 20;
/// A climb that the OOM cut short must be able to go this many times further.
const OVERSHOOT_HORIZON: u64 = 4;
/// Fragmentation builds up. At the job's peak there must be room for it to double, and to add this
/// many times what it added in the second half.
const STRANDING_HORIZON: u64 = 8;
/// Where steps vary and one has killed the job, there must be room for one this many percent larger.
/// A fine-tune whose data was 22% longer than recorded died again four steps later.
const LARGER_STEP: u64 = 25;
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
            _ if self.pool_throws(scenario) => Some(Reason::PoolRejectsExpandable),
            Some(stop) if stop.as_recorded && self.frees_an_unknown_share(figures) => {
                Some(Reason::UnknownRoomForCall)
            }
            Some(stop) => Some(self.failure(stop)),
            None => self.distrust(scenario).or_else(|| self.risk(scenario, figures)),
        };
        let mut trial = self.with_reason(scenario, figures, reason);
        // Figures compare only where both runs got equally far, on one card.
        if figures.stop.is_none() && figures.room == Room::Recorded {
            let fact = self.fact(&Scenario::recorded(self.baseline));
            let worse = side_effects::measured(&trial, &fact, self.baseline.fatal.is_some());
            trial.side_effects.extend(worse);
        }
        trial
    }

    /// Whether the job would end in an exception, before memory came into it.
    pub fn pool_throws(&self, scenario: &Scenario) -> bool {
        let too_old = self.baseline.torch.is_some_and(|torch| torch <= LAST_TO_THROW);
        too_old && self.expands_foreign_pool(scenario)
    }

    fn expands_foreign_pool(&self, scenario: &Scenario) -> bool {
        self.contents.pool_has_own_allocator && scenario.adds_expandable(self.baseline)
    }

    /// Whether all before the fatal request is just as recorded. The job is then known to get that
    /// far, however tight it was.
    fn changes_only_the_end(&self, scenario: &Scenario, figures: &Figures) -> bool {
        scenario.change == Some(Change::EmptyCacheFirst)
            && scenario.settings == self.baseline.settings
            && figures.room == Room::Recorded
    }

    fn headroom(&self, scenario: &Scenario, figures: &Figures) -> Option<i64> {
        let spare = figures.spare_at_oom.filter(|_| self.changes_only_the_end(scenario, figures));
        // How much a call that names no size lacked is unknown.
        let known = figures.stop.is_none_or(|stop| !stop.as_recorded || stop.size > 0);
        figures.limit.filter(|_| known).and(spare.map(|spare| spare as i64).or(margin(figures)))
    }

    fn room_for_larger_step(&self, scenario: &Scenario, figures: &Figures) -> Option<u64> {
        let headroom = self.headroom(scenario, figures).filter(|_| figures.stop.is_none())?;
        self.baseline.variation?.room_to_grow(figures.gauge.peak_needed, headroom.max(0) as u64)
    }

    /// The recorded settings on the recorded card: what happened needs no prediction.
    fn fact(&self, scenario: &Scenario) -> Trial {
        let died =
            self.baseline.fatal.map(|fatal| Reason::JobDied { request: fatal.request().size });
        let trial = self.with_reason(scenario, self.guided, died);
        let headroom = match died {
            None => trial.headroom.map(|left| left.max(0)),
            Some(_) => self
                .control
                .stop
                .filter(|stop| stop.as_recorded && stop.short_by > 0 && stop.size > 0)
                .map(shortfall),
        };
        // The timeline leaves out memory that is asleep, which PyTorch and the replays count.
        let history = self.baseline.allocator;
        let (peak_allocated, peak_reserved) = match history.slept {
            true => (trial.peak_allocated, trial.peak_reserved),
            false => (history.peak_allocated.counters.allocated, self.baseline.proven()),
        };
        Trial {
            peak_allocated,
            peak_reserved,
            headroom: self.recorded_limit().and(headroom),
            spare_at_oom: None,
            room_for_larger_step: trial
                .room_for_larger_step
                .filter(|_| died.is_none() && self.recorded_limit().is_some()),
            ..trial
        }
    }

    fn with_reason(&self, scenario: &Scenario, figures: &Figures, reason: Option<Reason>) -> Trial {
        let Figures { limit, caught_ooms, driver_calls, .. } = *figures;
        Trial {
            conf: scenario.conf.clone(),
            change: scenario.change,
            recorded: scenario.recorded,
            outcome: reason.map_or(Outcome::Fits, Reason::outcome),
            reason,
            peak_allocated: figures.gauge.peak_allocated,
            peak_reserved: figures.gauge.peak_reserved,
            headroom: self.headroom(scenario, figures),
            spare_at_oom: limit.and(figures.spare_at_oom),
            room_for_larger_step: self.room_for_larger_step(scenario, figures),
            wastes_nothing: limit.is_some_and(|limit| !is_much(stranded(figures), limit)),
            retries: figures.stats.retries,
            caught_ooms,
            driver_calls,
            smallest_capacity: None,
            side_effects: side_effects::known(self.baseline, self.contents, scenario),
            curve: figures.gauge.curve.points(&self.contents.landmarks),
        }
    }

    /// Whether the job died outside the allocator, at a point where this replay holds less, with
    /// no reading to say whether that is enough.
    fn frees_an_unknown_share(&self, figures: &Figures) -> bool {
        let holds_less = |fatal: &Failure| {
            fatal.request().is_call() && figures.stats.reserved < fatal.mark.counters.reserved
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
            (self.expands_foreign_pool(scenario), Reason::PoolCannotExpand),
        ];
        first_that_holds(doubts)
    }

    /// Why a replay that got to the end may not be what the real job would do.
    fn risk(&self, scenario: &Scenario, figures: &Figures) -> Option<Reason> {
        let (proven, gauge) = (self.baseline.proven(), &figures.gauge);
        if figures.room == Room::Recorded && !self.baseline.knows_capacity {
            let error = if self.baseline.was_full() { proven / PEAK_ERROR } else { 0 };
            let needed = (gauge.peak_needed + error).max(proven + figures.raised_by);
            return (needed > proven).then_some(Reason::UnknownCapacity { needed, proven });
        }
        let limit = figures.limit?;
        let headroom = self.headroom(scenario, figures).unwrap_or(i64::MAX).max(0) as u64;
        let (spare, died) =
            (figures.spare_at_oom.unwrap_or(headroom), figures.spare_at_oom.is_some());
        let predicted = !self.changes_only_the_end(scenario, figures);
        let (climb, rise) = (gauge.fullness.overshoot(), gauge.fullness.rise());
        let (stranded, growth) = (stranded(figures), gauge.stranded.high().1);
        let at_worst =
            figures.stats.peak_allocated + stranded + (STRANDING_HORIZON * growth).max(stranded);
        let goes_on = !self.baseline.finished();
        let larger = self.room_for_larger_step(scenario, figures).unwrap_or(u64::MAX);
        let request = self.baseline.fatal.map_or(0, |fatal| fatal.request().size);
        let least_spare = request.clamp(limit / LEAST_SPARE, limit / AMPLE_SPARE);
        let risks = [
            (figures.crowding > 0, Reason::Crowding(figures.crowding)),
            (died && predicted && larger < LARGER_STEP, Reason::StepsVary(larger)),
            (died && spare < least_spare, Reason::LittleToSpare { headroom }),
            (died && climb.saturating_mul(OVERSHOOT_HORIZON) > spare, Reason::ClimbCutShort(climb)),
            (!is_much(headroom, limit), Reason::TooClose { headroom }),
            (died && predicted && at_worst > limit, Reason::StrandsMore(stranded)),
            (goes_on && rise.saturating_mul(RISE_HORIZON) > spare, Reason::SteadyRise(rise)),
        ];
        first_that_holds(risks)
    }
}

fn first_that_holds(reasons: impl IntoIterator<Item = (bool, Reason)>) -> Option<Reason> {
    reasons.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| reason)
}

/// Whether an amount stands out from the error of a replay.
fn is_much(bytes: u64, limit: u64) -> bool {
    bytes >= limit / PEAK_ERROR
}

pub(super) fn stranded(figures: &Figures) -> u64 {
    figures.gauge.stranded.high().0 as u64
}

pub(super) fn too_close(headroom: i64, limit: u64) -> Option<Reason> {
    let headroom = headroom.max(0) as u64;
    (!is_much(headroom, limit)).then_some(Reason::TooClose { headroom })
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
