//! How much a replay may promise. A capture ends where the job died, so getting to its end is not
//! enough for `fits`.

use super::candidates::{Change, Trial, side_effects};
use super::replay::{Replay, Room, Stop};
use super::subject::Subject;
use super::{Fidelity, Outcome, Run};
use crate::timeline::Failure;
use crate::units::{bytes, count};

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
const WASTE_HORIZON: u64 = 8;
/// Below this share of matched addresses, the model does not describe the job's allocator.
const LEAST_FIDELITY: f64 = 0.95;

pub(super) struct Judge<'a> {
    subject: &'a Subject<'a>,
    fidelity: Fidelity,
    guided: &'a Replay<'a>,
    /// The recorded settings, replayed in the same way as every other trial.
    control: &'a Replay<'a>,
}

impl<'a> Judge<'a> {
    pub fn new(
        subject: &'a Subject,
        fidelity: Fidelity,
        guided: &'a Replay,
        control: &'a Replay,
    ) -> Self {
        Self { subject, fidelity, guided, control }
    }

    pub fn recorded_limit(&self) -> Option<u64> {
        self.control.limit().and(self.guided.whole_limit())
    }

    pub fn matches_poorly(&self) -> bool {
        (self.fidelity.matched as f64) < LEAST_FIDELITY * self.fidelity.allocations as f64
    }

    /// Whether the control dies if the job did, and only then.
    pub fn reproduces_the_end(&self) -> bool {
        self.control.stop.is_some() == self.subject.fatal.is_some()
    }

    fn loss_matters(&self) -> bool {
        self.subject.lost_events() && self.fidelity.matched < self.fidelity.allocations
    }

    /// The recorded settings on the recorded card: what happened needs no prediction.
    pub fn fact(&self, trial: &Trial) -> Run {
        let run = self.figures(trial, self.guided);
        let peak_reserved = self.subject.proven();
        let Some(fatal) = self.subject.fatal else {
            let headroom = self.recorded_limit().and(run.headroom).map(|left| left.max(0));
            return Run { peak_reserved, headroom, ..run };
        };
        let same_stop = self.control.stop.filter(|stop| stop.as_recorded && stop.short_by > 0);
        Run {
            outcome: Outcome::Fails,
            reason: Some(format!("the job died on a request for {}", bytes(fatal.event.size))),
            headroom: self.recorded_limit().and(same_stop).map(shortfall),
            spare_at_oom: None,
            peak_reserved,
            ..run
        }
    }

    pub fn run(&self, trial: &Trial, replay: &Replay) -> Run {
        let (outcome, reason) = match replay.stop {
            Some(stop) if stop.as_recorded && self.frees_an_unknown_share(replay) => (
                Outcome::Marginal,
                Some("it leaves more for the call that failed, but the capacity is unknown".into()),
            ),
            Some(stop) => self.failure(stop),
            None => match self.distrust(trial).or_else(|| self.risk(replay)) {
                Some(reason) => (Outcome::Marginal, Some(reason)),
                None => (Outcome::Fits, None),
            },
        };
        Run { outcome, reason, ..self.figures(trial, replay) }
    }

    fn figures(&self, trial: &Trial, replay: &Replay) -> Run {
        let headroom = replay.stop.map_or(replay.headroom, shortfall);
        // Counts compare only where both replays got equally far.
        let recorded_calls = replay.stop.is_none().then(|| self.guided.driver_calls());
        Run {
            conf: trial.conf.clone(),
            change: trial.change,
            recorded: trial.recorded,
            outcome: Outcome::Fits,
            reason: None,
            peak_reserved: replay.peak_reserved,
            headroom: replay.limit().map(|_| headroom).filter(|&left| left != i64::MAX),
            spare_at_oom: replay.limit().and(replay.spare_at_oom),
            retries: replay.allocator.stats().retries,
            caught_ooms: replay.caught_ooms,
            driver_calls: replay.driver_calls(),
            smallest_capacity: None,
            side_effects: side_effects(self.subject, trial, replay.driver_calls(), recorded_calls),
        }
    }

    /// Whether the job died outside the allocator, at a point where this replay holds less, with
    /// no reading to say whether that is enough.
    fn frees_an_unknown_share(&self, replay: &Replay) -> bool {
        let holds_less = |fatal: &Failure| {
            fatal.event.op.is_call()
                && replay.allocator.stats().reserved < fatal.mark.counters.reserved
        };
        replay.room == Room::Recorded
            && !self.subject.knows_capacity
            && self.subject.fatal.is_some_and(holds_less)
    }

    fn failure(&self, stop: Stop) -> (Outcome, Option<String>) {
        let what = match stop {
            Stop { as_recorded: true, .. } => "it fails on the same request".to_owned(),
            Stop { size: 0, .. } => {
                "what is in use does not fit beside the rest of the GPU's users".to_owned()
            }
            _ => {
                format!("it fails at allocation {}, of {}", count(stop.after + 1), bytes(stop.size))
            }
        };
        if self.loss_matters() {
            (Outcome::Marginal, Some(format!("{what}, but lost events may be the cause")))
        } else if !self.reproduces_the_end() && self.subject.fatal.is_none() {
            (
                Outcome::Marginal,
                Some(format!("{what}, but the replay also fails under the settings that ran")),
            )
        } else {
            (Outcome::Fails, Some(what))
        }
    }

    /// Why no replay of this recording can promise a fit.
    fn distrust(&self, trial: &Trial) -> Option<String> {
        let reason = if self.subject.partial {
            "part of the memory was laid out before recording began"
        } else if self.loss_matters() {
            "events were lost, so the replay may lack tensors"
        } else if self.matches_poorly() {
            "the replay matches the recording poorly"
        } else if !self.reproduces_the_end() && self.subject.fatal.is_some() {
            "the replay also gets past the OOM under the settings that died"
        } else if self.subject.began_late()
            && self.subject.was_full()
            && self.subject.fatal.is_none()
            && !trial.recorded
        {
            "the job filled the GPU, and the replay starts mid-run from a tidier layout than it would have had"
        } else if self.subject.hidden_cap.is_some() && trial.change != Some(Change::NoFraction) {
            "the job seems to have a memory fraction, whose value was not recorded"
        } else {
            return None;
        };
        Some(reason.to_owned())
    }

    /// Why a replay that got to the end may not be what the real job would do.
    fn risk(&self, replay: &Replay) -> Option<String> {
        let proven = self.subject.proven();
        if replay.room == Room::Recorded && !self.subject.knows_capacity {
            let needed = if self.subject.was_full() {
                replay.peak_needed + proven / PEAK_ERROR
            } else {
                replay.peak_needed
            };
            return (needed > proven || replay.stretch > 0).then(|| {
                let needed = needed.max(proven + replay.stretch);
                format!("it needs about {}, the job was only seen to get {}, and the capacity is unknown", bytes(needed), bytes(proven))
            });
        }
        let limit = replay.limit()?;
        if replay.crowding > 0 {
            return Some(format!(
                "its cache holds {} that something outside the allocator went on to take",
                bytes(replay.crowding)
            ));
        }
        if let Some(reason) = self.risk_after_oom(replay, limit) {
            return Some(reason);
        }
        let headroom = replay.headroom.max(0) as u64;
        if headroom < limit / PEAK_ERROR {
            return Some(format!(
                "only {} is left at the tightest moment, which is too close to call",
                bytes(headroom)
            ));
        }
        let rise = replay.trend.rise();
        (!self.subject.finished()
            && rise.saturating_mul(RISE_HORIZON) > replay.spare_at_oom.unwrap_or(headroom))
        .then(|| {
            format!(
                "memory in use is still climbing, by {} over the second half of the recording",
                bytes(rise)
            )
        })
    }

    fn risk_after_oom(&self, replay: &Replay, limit: u64) -> Option<String> {
        let (spare, request) = (replay.spare_at_oom?, self.subject.fatal?.event.size);
        let (waste, growth) = replay.waste.high();
        let at_worst = replay.allocator.stats().peak_allocated
            + waste as u64
            + (WASTE_HORIZON * growth).max(waste as u64);
        if spare < (limit / LEAST_SPARE).max(request) {
            Some(format!(
                "it gets past the failed request with only {} to spare, and the recording ends there",
                bytes(spare)
            ))
        } else if replay.trend.overshoot().saturating_mul(OVERSHOOT_HORIZON) > spare {
            Some("memory in use was climbing to a new high when the job died, and the recording does not show how far".to_owned())
        } else if at_worst > limit {
            Some(format!(
                "it still strands up to {}, and a longer run may strand more than there is room for",
                bytes(waste as u64)
            ))
        } else {
            None
        }
    }
}

fn shortfall(stop: Stop) -> i64 {
    -(stop.short_by.min(i64::MAX as u64) as i64)
}
