//! The recorded run, from which every trial departs, as the timeline knows it.

use super::Unavailable;
use super::replay::READING_ERROR;
use super::variation::Variation;
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use crate::allocator::{conf, rules};
use crate::input::recording::Recording;
use crate::simulator::{AdoptedBlock, AdoptedSegment, Key, UNLIMITED};
use crate::timeline::{BlockView, Failure, History, Moment, Process, Timeline};
use crate::units::{GIB, MIB};
use ingcap::Source;

/// A driver may refuse a request although it reports this much more as free.
pub(super) const DRIVER_SLACK: u64 = 64 * MIB;

/// Every replay holds each live tensor, so this bounds memory.
pub(super) const MOST_TENSORS: usize = 1 << 20;

/// One version for each way of breaking ties, likeliest first, for a capture that names none.
pub(super) const GUESSED_VERSIONS: [Version; 3] =
    [Version::v2(11), Version::NEWEST, Version::v2(12)];
/// The least that a CUDA context has been seen to take.
const CONTEXT: u64 = GIB / 2;
/// More than any card has.
const PLENTY: u64 = 1024 * GIB;

/// What the simulator must be told, and a snapshot does not say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Platform {
    pub version: Version,
    /// Sets the address space of an expandable segment. A guess is never used as a capacity.
    pub device_total: u64,
}

pub(super) struct Baseline<'a> {
    pub recording: &'a Recording,
    pub timeline: &'a Timeline,
    pub allocator: &'a History,
    pub process: &'a Process,
    /// The recorded version of PyTorch.
    pub torch: Option<Version>,
    /// One string with the effect of all that the job applied.
    pub conf: String,
    pub settings: Settings,
    /// The request that the job did not get past. The replay ends with it.
    pub fatal: Option<&'a Failure>,
    /// Whether the capture shows how much the allocator could have got.
    pub knows_capacity: bool,
    /// Whether some memory lies in segments that the capture never saw.
    pub partial: bool,
    /// The highest that a memory fraction can have been, if an OOM shows one that was not recorded.
    pub hidden_cap: Option<u64>,
    /// The layout where the replay starts. Its blocks have keys from 0, in order of address.
    pub segments: Vec<AdoptedSegment>,
    /// What was in use there and never seen.
    pub unseen: u64,
    pub variation: Option<Variation>,
    too_big: bool,
}

impl<'a> Baseline<'a> {
    pub fn new(recording: &'a Recording, timeline: &'a Timeline, allocator: &'a History) -> Self {
        let process = &timeline.processes[allocator.process];
        let texts = || process.settings.iter().map(|(_, text)| text.as_str());
        let torch = Version::parse(&process.info.torch);
        let settings = Settings::recorded(texts(), &process.info.torch);
        let mut baseline = Self {
            recording,
            timeline,
            allocator,
            process,
            torch,
            conf: conf::merged(texts()),
            fatal: allocator.fatal(),
            knows_capacity: allocator.series.iter().any(|sample| sample.capacity.is_some()),
            partial: allocator
                .series
                .iter()
                .any(|sample| sample.peak.partial || sample.last.partial),
            hidden_cap: hidden_cap(allocator, &settings),
            settings,
            segments: Vec::new(),
            unseen: 0,
            variation: None,
            too_big: false,
        };
        if baseline.began_late() {
            let start = timeline.moments(recording, &[(allocator, allocator.start.at)]);

            match start.first() {
                Some(moment) if moment.used().count() + moment.segments.len() <= MOST_TENSORS => {
                    baseline.inherit(moment)
                }
                _ => baseline.too_big = true,
            }
        }
        baseline
    }

    pub fn unavailable(&self) -> Option<Unavailable> {
        if self.settings.async_backend || self.process.uses_driver_pool() {
            Some(Unavailable::AsyncBackend)
        } else if self.too_big {
            Some(Unavailable::TooBig)
        } else if !self.allocator.has_tensors {
            Some(Unavailable::NoTensorEvents)
        } else if self.allocator.allocations == 0 && self.allocator.ooms.count == 0 {
            Some(Unavailable::NoRequests)
        } else {
            None
        }
    }

    /// Whether the job applied settings that did not come from its environment.
    pub fn sets_own_settings(&self) -> bool {
        let inherited = |text: &str| {
            text.is_empty() || self.process.info.environment.iter().any(|(_, value)| value == text)
        };
        self.timeline.source() == Source::Recorder
            && !self.process.settings.iter().all(|(_, text)| inherited(text))
    }

    pub fn began_late(&self) -> bool {
        self.allocator.start.counters.reserved > 0
    }

    pub fn lost_events(&self) -> bool {
        self.timeline.lost_events > 0
            || self.timeline.lost_earlier
            || !self.timeline.gaps.is_empty()
    }

    /// Whether the allocator ever had to give back its cache to serve a request.
    pub fn was_full(&self) -> bool {
        self.allocator.retries.count > 0
    }

    /// Whether the job is known to have run to its end.
    pub fn finished(&self) -> bool {
        self.fatal.is_none() && self.process.succeeded()
    }

    /// What the allocator evidently could hold.
    pub fn proven(&self) -> u64 {
        self.allocator.peak_reserved.counters.reserved
    }

    /// What stands in for a capacity that was not recorded.
    pub fn presumed_capacity(&self) -> u64 {
        if self.was_full() { self.proven() + self.proven() / READING_ERROR } else { UNLIMITED }
    }

    pub fn presumed_platform(&self) -> Platform {
        let version = self.torch.unwrap_or(GUESSED_VERSIONS[0]);
        Platform { version, device_total: device_total(self.allocator) }
    }

    pub fn has_fraction(&self) -> bool {
        self.allocator.cap.is_some()
            || self.hidden_cap.is_some()
            || self.settings.memory_fraction.is_some_and(|fraction| fraction < 1.0)
    }

    /// The settings where the replay starts, and after each time that the job applied some.
    pub fn settings_over_time(&self) -> (Settings, Vec<Settings>) {
        let applied = &self.process.settings;
        if applied.len() <= 1 {
            return (self.settings.clone(), Vec::new());
        }
        let start_ns = self.allocator.start.at.time_ns;
        let earlier = applied.iter().take_while(|(time_ns, _)| *time_ns <= start_ns);
        let mut first =
            Settings::recorded(earlier.map(|(_, text)| text.as_str()), &self.process.info.torch);
        first.memory_fraction = self.settings.memory_fraction;
        let later = applied.iter().scan(first.clone(), |settings, (_, text)| {
            settings.apply_recorded(text, self.parser());
            Some(settings.clone())
        });
        (first, later.collect())
    }

    /// The version whose parser reads settings: the most permissive, if it was not recorded.
    pub fn parser(&self) -> Version {
        self.torch.unwrap_or(Version::NEWEST)
    }

    fn inherit(&mut self, moment: &Moment) {
        self.unseen = moment.unseen_bytes;
        let mut keys = 0..;
        let mut adopted = |block: &BlockView| {
            let key = keys.next().unwrap_or(Key::MAX);
            AdoptedBlock { key, address: block.address, size: block.size }
        };
        for view in &moment.segments {
            let segment = view.segment;
            self.segments.push(AdoptedSegment {
                address: segment.address,
                size: segment.size,
                stream: segment.stream,
                pool: segment.pool,
                small: view.kind.small,
                expandable: view.kind.is_expandable(),
                blocks: view.used().map(&mut adopted).collect(),
            });
        }
    }
}

/// Where it was not recorded: what filled the device and a CUDA context, or else plenty.
fn device_total(allocator: &History) -> u64 {
    let peak = allocator.peak_reserved.counters.reserved;
    let capacity = allocator.series.iter().filter_map(|sample| sample.capacity).max();
    let full = capacity.or((allocator.retries.count > 0).then_some(peak));
    allocator.total.or(full.map(|bytes| bytes + CONTEXT)).unwrap_or(peak.max(PLENTY))
}

/// An OOM while the device had room for the segment means that the job had limited itself.
fn hidden_cap(allocator: &History, settings: &Settings) -> Option<u64> {
    if allocator.cap_bytes().is_some()
        || (settings.memory_fraction.is_some() && allocator.total.is_some())
    {
        return None;
    }
    let bounds = allocator.ooms.kept.iter().filter_map(|oom| {
        let segment = rules::segment_size(oom.request().size, settings);
        (oom.request().device_free? > segment.saturating_add(DRIVER_SLACK))
            .then(|| oom.mark.counters.reserved.saturating_add(segment) - 1)
    });
    bounds.min()
}
