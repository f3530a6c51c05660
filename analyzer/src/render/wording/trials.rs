//! The words for what replays found.

use crate::allocator::version::Version;
use crate::units::{bytes, count, counted};
use crate::whatif::{
    Card, CardBasis, Caveat, Change, FailurePoint, Reason, SideEffect, Trial, Unavailable,
};
use serde::{Serialize, Serializer};
use std::fmt::{self, Display, Formatter};

impl Change {
    /// What to do, as a short phrase.
    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::NoFraction => "remove the memory fraction",
            Self::NoEmptyCache => "stop calling empty_cache()",
            Self::OneStream => "use one stream",
            Self::SharedPool => "share one private pool",
            Self::NoDeferral => "do without record_stream()",
            Self::EmptyCacheFirst => "call empty_cache() before the refused call",
        }
    }

    fn cost(self) -> &'static str {
        match self {
            Self::NoFraction => {
                "The job may then take memory that the fraction was leaving for others."
            }
            Self::NoEmptyCache => {
                "Other libraries and processes may depend on the memory that empty_cache() gives back."
            }
            Self::OneStream => "Work on one stream does not overlap.",
            Self::SharedPool => {
                "Graphs that share a pool must not run at the same time, and may overwrite each other's outputs."
            }
            Self::NoDeferral => {
                "The job must then make the streams wait for each other before a tensor is freed."
            }
            Self::EmptyCacheFirst => {
                "Each empty_cache() waits for the GPU, and the cache must then be built again."
            }
        }
    }
}

impl Trial {
    /// The one margin that is ever quoted, as a phrase such as "2.10 GiB to spare at ...".
    pub(crate) fn margin(&self) -> Option<String> {
        let headroom = u64::try_from(self.headroom?).ok()?;
        Some(margin(headroom, self.room_for_larger_step))
    }

    /// Why it must not be advised, in whole sentences.
    pub(crate) fn harm(&self) -> String {
        let harmful = self.side_effects.iter().filter(|effect| effect.is_harmful());
        harmful.map(ToString::to_string).collect::<Vec<_>>().join(" ")
    }
}

/// A clause.
impl Display for Reason {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&match *self {
            Self::JobDied { request: 0 } => "the job died when a CUDA call found no memory".into(),
            Self::JobDied { request } => format!("the job died on a request for {}", bytes(request)),
            Self::Fails(point) => point.to_string(),
            Self::FailsAfterLoss(point) => format!("{point}, but lost events may be the cause"),
            Self::ControlFailsToo(point) => {
                format!("{point}, but the replay also fails under the settings that ran")
            }
            Self::UnseenLayout => "part of the memory was laid out before recording began".into(),
            Self::LostEvents => "events were lost, so the replay may lack tensors".into(),
            Self::PoorMatch => "the replay matches the recording poorly".into(),
            Self::ControlSurvivesToo => {
                "the replay also gets past the OOM under the settings that died".into()
            }
            Self::TidyStart => "the job filled the GPU, and the replay starts mid-run from a tidier layout than it would have had".into(),
            Self::UnknownFraction => {
                "the job seems to have a memory fraction, whose value was not recorded".into()
            }
            Self::UnknownRoomForCall => {
                "it leaves more for the call that failed, but the capacity is unknown".into()
            }
            Self::UnknownCapacity { needed, proven } => format!(
                "it needs about {}, the job was only seen to get {}, and the capacity is unknown",
                bytes(needed),
                bytes(proven)
            ),
            Self::Crowding(held) => format!(
                "its cache holds {} that something outside the allocator went on to take",
                bytes(held)
            ),
            Self::TooClose { headroom } => format!(
                "it leaves {} to spare at the tightest moment, which is within the error of a replay",
                bytes(headroom)
            ),
            Self::SteadyRise(rise) => format!(
                "memory in use keeps growing, by {} over the second half of the recording, so a longer run would use up the room",
                bytes(rise)
            ),
            Self::StepsVary(0) => "the job's steps vary in size, and there is no room for one larger than the largest recorded".into(),
            Self::StepsVary(percent) => format!(
                "the job's steps vary in size, and there is room only for one about {percent}% larger than the largest recorded"
            ),
            Self::LittleToSpare { headroom } => format!(
                "it gets past the failed request with {} to spare, and the rest of that step, which was never recorded, may need more",
                bytes(headroom)
            ),
            Self::ClimbCutShort(climb) => format!(
                "the job was still taking more when it died, {} more than at any time in the first half of the run, and the recording does not show where that ends",
                bytes(climb)
            ),
            Self::StrandsMore(stranded) => format!(
                "up to {} is still lost in gaps between tensors, and a longer run may lose more than there is room for",
                bytes(stranded)
            ),
            Self::PoolRejectsExpandable => "the job has a MemPool with its own allocator, as vLLM's sleep mode does, and up to PyTorch 2.9 that cannot be used with expandable segments".into(),
            Self::PoolCannotExpand => "the job has a MemPool with its own allocator, as vLLM's sleep mode does, and that pool cannot expand as it does in the replay".into(),
        })
    }
}

/// A clause.
impl Display for FailurePoint {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match *self {
            Self::SameRequest => f.write_str("it fails on the same request"),
            Self::CrowdedOut => {
                f.write_str("what PyTorch holds leaves too little for the GPU's other users")
            }
            Self::Allocation { number, size } => {
                write!(f, "it fails at allocation {}, of {}", count(number), bytes(size))
            }
        }
    }
}

/// A sentence.
impl Display for SideEffect {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&match *self {
            Self::OfChange(change) => change.cost().into(),
            Self::SharingNeedsPidfd => "With expandable segments, sharing CUDA tensors between processes fails in containers that forbid pidfd_getfd.".into(),
            Self::SharingFails => "With expandable segments, this PyTorch cannot share CUDA tensors between processes.".into(),
            Self::OtherShapesMayNeedMore => "With max_split_size_mb, a big cached block serves only requests of nearly its size, so other shapes than those recorded may need more memory.".into(),
            Self::NeedsNewerTorch => "max_non_split_rounding_mb needs PyTorch 2.6 or later.".into(),
            Self::PadsTensors => "roundup_power2_divisions pads every tensor, which can itself run a job out of memory.".into(),
            Self::CollectionIsIdle => "garbage_collection_threshold does nothing unless the job also sets a memory fraction.".into(),
            Self::PoolMayRejectExpandable => "If one of the job's pools is a MemPool with its own allocator, as in vLLM's sleep mode, PyTorch up to 2.9 throws an error under expandable segments.".into(),
            Self::TakesMore { peak, recorded } => format!(
                "It takes {} of the GPU where the job took {}.",
                bytes(peak),
                bytes(recorded)
            ),
            Self::StartsRetrying(retries) => format!(
                "It fills the GPU, which the job never did, and stalls {} to release its cache.",
                counted(retries, "time")
            ),
            Self::MoreCaughtOoms { ooms, recorded } => format!(
                "The job would have to catch {}, where it caught {}.",
                counted(ooms, "OOM"),
                count(recorded)
            ),
            Self::MoreDriverCalls { calls, recorded } => format!(
                "It goes to the driver {} times where the job went {} times, which costs time.",
                count(calls),
                count(recorded)
            ),
        })
    }
}

/// Whole sentences.
impl Display for Caveat {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&match *self {
            Self::PoorMatch(fidelity) => format!(
                "Under the recorded settings the replay put only {} of {} allocations at their recorded addresses, so its predictions are rough and none is called a fit.",
                count(fidelity.matched),
                count(fidelity.allocations)
            ),
            Self::ControlSurvives => "The replay gets past the OOM even under the recorded settings, so it cannot show that another setting is what helps.".into(),
            Self::BeginsMidRun => "The recording begins mid-run. For other settings, the tensors alive then are laid out afresh, without the fragmentation that came before, so the figures are optimistic. Record from the job's start to remove this doubt.".into(),
            Self::LostEvents => "Events were lost, so the replay may lack some tensors and keep others for too long.".into(),
            Self::UnknownCapacity { proven } => format!(
                "The recording does not show how much memory was available, only that the job got {}. Pass --capacity to test against a card's size.",
                bytes(proven)
            ),
            Self::UnknownOutside => "The recording does not show what lay outside PyTorch's allocator, so all of --capacity goes to it. CUDA's context alone takes 0.5 GiB or more of a card.".into(),
            Self::NeighboursLeftBehind(held) => format!(
                "Other processes held up to {} of the recorded card. On any other card they are left out, unless you pass --with-neighbours.",
                bytes(held)
            ),
            Self::UnknownFraction => "The job ran out of memory while the GPU had room, which points to a memory fraction. Its value was not recorded, so the replay takes the highest that would have refused.".into(),
            Self::CaughtOoms(caught) => format!(
                "The job caught {} and went on. A replay may fail on those too; where it does not, the real job would take another path than the one recorded.",
                counted(caught, "OOM")
            ),
            Self::DeferredFrees => "Frees that waited for another stream complete when they did in the recording. Another run's timing may differ.".into(),
            Self::UnknownPools => "The recording does not name the private pool of every request, so some may be replayed in the wrong one.".into(),
            Self::SettingsChange => "The job changes allocator settings as it runs, which overrides the environment. Other settings are replayed as if it did not.".into(),
            Self::UncheckedVersion(torch) => format!(
                "The job ran PyTorch {torch}, and the simulator is checked against {} to {}.",
                Version::OLDEST,
                Version::NEWEST
            ),
        })
    }
}

/// Whole sentences.
impl Display for Unavailable {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::AsyncBackend => "The job used the cudaMallocAsync backend, which leaves placement to the driver and cannot be replayed.",
            Self::TooBig => "The recording has more tensors alive at once, or more streams and pools, than can be replayed.",
            Self::NoTensorEvents => "The capture holds no events of PyTorch's allocator, so there is nothing to replay. Record at --level tensor.",
            Self::NoRequests => "The recording holds a state and no requests, so there is nothing to replay.",
        })
    }
}

/// Whole sentences.
impl Display for Card {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let size = bytes(self.bytes);
        f.write_str(&match self.basis {
            CardBasis::Given => format!("The card is taken to have {size}."),
            CardBasis::Recorded => {
                format!("The card is taken to have {size}, like the one that the job ran on.")
            }
            CardBasis::Model { name, sold_as } => {
                format!("The card is taken to have {size}, like the {name} with {sold_as} GB.")
            }
            CardBasis::Smallest { name, sold_as } => format!(
                "The card is taken to have {size}, like the {name}, which has the least of those sold as {sold_as} GB. Name the model to be exact."
            ),
        })
    }
}

/// In JSON, these are their words.
macro_rules! serialize_as_words {
    ($($kind:ty),*) => {$(
        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}

serialize_as_words!(Reason, SideEffect, Caveat, Unavailable);

/// `larger_step` is by what percent the largest step could grow, where steps vary.
pub(super) fn margin(headroom: u64, larger_step: Option<u64>) -> String {
    let larger = match larger_step {
        Some(percent @ 1..100) => {
            format!(", room for a step about {percent}% larger than the largest recorded")
        }
        Some(percent @ 100..) => format!(
            ", room for a step about {:.1} times the largest recorded",
            1.0 + (percent / 10) as f64 / 10.0
        ),
        _ => String::new(),
    };
    format!("{} to spare at the tightest moment{larger}", bytes(headroom))
}
