//! One small detector for each cause. Each reads the [`Evidence`] and gives at most one finding:
//! figures, culprits and fixes, and no sentences.

pub(crate) mod cache_starves_driver;
pub(crate) mod capacity;
pub(crate) mod churn;
mod culprits;
mod edits;
mod ending;
mod evidence;
pub(crate) mod fixes;
pub(crate) mod fraction_cap;
pub(crate) mod fragmentation;
pub(crate) mod growth;
pub(crate) mod host_contention;
pub(crate) mod leak;
pub(crate) mod log;
pub(crate) mod other_processes;
pub(crate) mod outside_allocator;
pub(crate) mod pending_frees;
mod piles;
pub(crate) mod private_pools;
mod provoked;
mod regrown;
pub(crate) mod sawtooth;
mod shortfall;
pub(crate) mod situation;
pub(crate) mod stale;
pub(crate) mod stream_pools;
#[cfg(test)]
mod tests;
mod weigh;

pub(crate) use culprits::{Culprit, Location, Place, Role, Share, by_line, live_sites};
pub(crate) use evidence::{Consequence, Evidence};
pub(crate) use fixes::Fix;
pub(crate) use shortfall::Shortfall;
pub(crate) use weigh::detect;

use serde::Serialize;

/// Lists each cause once: its module, and the type of the figures that the module's `detect` gives.
macro_rules! causes {
    ($($module:ident::$cause:ident),* $(,)?) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
        #[serde(into = "&str")]
        pub(crate) enum Kind {
            $($cause),*
        }

        /// A kind, with the figures that show it.
        #[derive(Debug, Clone)]
        pub(crate) enum Cause {
            $($cause($module::$cause)),*
        }

        const DETECTORS: &[fn(&Evidence) -> Option<Finding>] = &[$($module::detect),*];

        impl Cause {
            fn kind(&self) -> Kind {
                match self {
                    $(Self::$cause(_) => Kind::$cause),*
                }
            }
        }

        impl From<Kind> for &'static str {
            fn from(kind: Kind) -> Self {
                match kind {
                    $(Kind::$cause => stringify!($module)),*
                }
            }
        }

        $(impl From<$module::$cause> for Cause {
            fn from(figures: $module::$cause) -> Self {
                Self::$cause(figures)
            }
        })*
    };
}

causes! {
    fragmentation::Fragmentation,
    stream_pools::StreamPools,
    pending_frees::PendingFrees,
    private_pools::PrivatePools,
    leak::Leak,
    sawtooth::Sawtooth,
    capacity::Capacity,
    fraction_cap::FractionCap,
    outside_allocator::OutsideAllocator,
    cache_starves_driver::CacheStarvesDriver,
    other_processes::OtherProcesses,
    churn::Churn,
    host_contention::HostContention,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, clap::ValueEnum)]
#[serde(into = "&str")]
pub(crate) enum Severity {
    /// Worth knowing
    Low,
    /// Slowed the job, or brought it near to failing
    Medium,
    /// Stopped the job
    High,
}

impl From<Severity> for &'static str {
    fn from(severity: Severity) -> Self {
        match severity {
            Severity::Low => "low",
            Severity::Medium => "medium",
            Severity::High => "high",
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Finding {
    pub kind: Kind,
    pub cause: Cause,
    pub severity: Severity,
    /// The memory that the cause accounts for. It orders findings of one severity.
    pub bytes: u64,
    pub since_ns: Option<u64>,
    /// Whether times are real, and not just an order.
    pub timed: bool,
    pub consequence: Consequence,
    /// The other causes that made this one worse.
    pub compounded_by: Vec<Finding>,
    pub host_memory_stalls: Option<host_contention::Stalls>,
    pub culprits: Vec<Culprit>,
    /// Lines that took part without being to blame, such as those that created pinned segments.
    pub related: Vec<Culprit>,
    pub fixes: Vec<Fix>,
    /// No request was seen to fail. The job ended with an error, and this is the likely reason.
    pub suspected: bool,
    /// The memory piles up, so it would have used up any room.
    grows: bool,
}

impl Finding {
    fn new(evidence: &Evidence, cause: impl Into<Cause>, severity: Severity, bytes: u64) -> Self {
        Self {
            timed: evidence.is_timed(),
            consequence: evidence.consequence(),
            ..Self::bare(cause.into(), severity, bytes)
        }
    }

    fn suspect(evidence: &Evidence, cause: impl Into<Cause>, bytes: u64) -> Self {
        Self { suspected: true, ..Self::new(evidence, cause, Severity::Medium, bytes) }
    }

    /// A finding that concerns no allocator.
    fn bare(cause: Cause, severity: Severity, bytes: u64) -> Self {
        Self {
            kind: cause.kind(),
            cause,
            severity,
            bytes,
            since_ns: None,
            timed: true,
            consequence: Consequence::Nothing,
            compounded_by: Vec::new(),
            host_memory_stalls: None,
            culprits: Vec::new(),
            related: Vec::new(),
            fixes: Vec::new(),
            suspected: false,
            grows: false,
        }
    }

    /// Where the first culprit is.
    pub fn line(&self) -> Option<Location> {
        self.culprits.first().map(Culprit::site)
    }

    /// Or else it costs time, or concerns the host.
    fn takes_memory(&self) -> bool {
        !matches!(self.kind, Kind::Churn | Kind::HostContention)
    }

    pub fn is_serious(&self) -> bool {
        self.severity > Severity::Low
    }
}
