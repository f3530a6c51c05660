//! The result of trying one scenario.

use super::{Change, CurvePoint, SideEffect};
use serde::Serialize;

/// A job that runs is not worth changing to save less than one part in this many of its peak.
const LEAST_SAVING: u64 = 20;
/// Fewer retries are no gain if driver calls grow by more than one part in this many.
const TOLERATED_CALLS: u64 = 4;

#[derive(Debug, Clone)]
pub(crate) struct Trial {
    /// The whole value of `PYTORCH_CUDA_ALLOC_CONF`.
    pub conf: String,
    pub change: Option<Change>,
    /// These are the job's own settings, with no change.
    pub recorded: bool,
    pub outcome: Outcome,
    /// Why it is marginal or fails.
    pub reason: Option<Reason>,
    /// Both peaks are those before the failure, if it fails.
    pub peak_allocated: u64,
    pub peak_reserved: u64,
    /// The margin: what was left at the tightest moment, counting cache that could be given back. Negative
    /// for what a failed request lacked, and `None` if the capacity is unknown.
    pub headroom: Option<i64>,
    /// What was left, in the same sense, after serving the request that the job died on.
    /// It is no margin, since an earlier moment may be tighter.
    pub spare_at_oom: Option<u64>,
    /// Where steps vary: by how many percent the largest could grow into the headroom.
    pub room_for_larger_step: Option<u64>,
    /// It never strands more than the error of a replay, so no setting can do better for sure.
    pub wastes_nothing: bool,
    pub retries: u64,
    /// How many of the OOMs that the job caught still happen.
    pub caught_ooms: u64,
    /// Segments obtained and given back, and ranges mapped and unmapped.
    pub driver_calls: u64,
    /// The size of the smallest card that serves every recorded request.
    pub smallest_capacity: Option<u64>,
    pub side_effects: Vec<SideEffect>,
    pub curve: Vec<CurvePoint>,
}

impl Trial {
    /// Whether it does so much harm that it must not be advised.
    pub fn backfires(&self) -> bool {
        self.side_effects.iter().any(|effect| effect.is_harmful())
    }

    /// Whether it is worth taking in place of settings under which the job `ran`.
    pub(super) fn improves_on(&self, ran: &Trial) -> bool {
        let stalls_less = self.retries < ran.retries
            && self.driver_calls <= ran.driver_calls + ran.driver_calls / TOLERATED_CALLS;
        let takes_less = self.peak_reserved < ran.peak_reserved - ran.peak_reserved / LEAST_SAVING;
        self.outcome <= ran.outcome && !self.backfires() && (stalls_less || takes_less)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    Fits,
    /// The replay promises nothing either way.
    Marginal,
    Fails,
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

/// Why a trial is not a fit. Amounts are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason {
    /// No prediction: this is what happened.
    JobDied {
        request: u64,
    },
    Fails(FailurePoint),
    /// Up to 2.9, PyTorch throws where expandable segments meet a pool with its own allocator.
    PoolRejectsExpandable,
    /// Lost events may be the cause of the failure.
    FailsAfterLoss(FailurePoint),
    /// The replay fails under the settings that ran, too.
    ControlFailsToo(FailurePoint),

    /// Some memory lies in segments that the capture never saw.
    UnseenLayout,
    LostEvents,
    PoorMatch,
    /// The replay gets past the OOM under the settings that died, too.
    ControlSurvivesToo,
    /// The job filled the GPU, and the replay starts mid-run without its fragmentation.
    TidyStart,
    UnknownFraction,
    /// A pool with its own allocator cannot expand, as it does in the replay.
    PoolCannotExpand,

    /// It leaves more for the call that failed, and no reading says whether that is enough.
    UnknownRoomForCall,
    /// It needs more than the job was seen to get.
    UnknownCapacity {
        needed: u64,
        proven: u64,
    },
    /// Its cache holds this much that something outside the allocator went on to take.
    Crowding(u64),
    /// The headroom is within the error of a predicted peak.
    TooClose {
        headroom: u64,
    },
    /// Memory in use rose by this much over the second half of the recording.
    SteadyRise(u64),
    /// Steps vary, and one that is over this many percent larger than any recorded would not fit.
    StepsVary(u64),
    /// It gets past the OOM with too little for the rest of the step, which was never seen.
    LittleToSpare {
        headroom: u64,
    },
    /// When the job died, memory in use was this far above anything in the first half of the run.
    ClimbCutShort(u64),
    /// It strands up to this much, and a longer run may strand more than there is room for.
    StrandsMore(u64),
}

/// Where a replay ran out of memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum FailurePoint {
    /// On the request that the job died on.
    SameRequest,
    /// When others took memory that it held.
    CrowdedOut,
    /// `number` counts from 1.
    Allocation { number: u64, size: u64 },
}

impl Reason {
    pub fn outcome(self) -> Outcome {
        match self {
            Self::JobDied { .. } | Self::Fails(_) | Self::PoolRejectsExpandable => Outcome::Fails,
            _ => Outcome::Marginal,
        }
    }
}
