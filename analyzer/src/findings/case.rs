//! The evidence about one allocator, gathered once for all detectors.

use super::Severity;
use crate::allocator::rules;
use crate::allocator::settings::Settings;
use crate::input::recording::Recording;
use crate::timeline::{Failure, History, Ledger, Moment, Process, Timeline, sites};
use crate::units::{self, GIB, bytes};
use ingcap::{Event, Missing, Op};

pub(crate) struct Case<'a> {
    pub recording: &'a Recording,
    pub timeline: &'a Timeline,
    pub allocator: &'a History,
    pub process: &'a Process,
    /// At the fatal failure, else the peak.
    pub at_fatal_or_peak: Moment,
    /// At the fatal failure, else the end.
    pub at_fatal_or_end: Moment,
    /// At the fatal failure, else the last allocation.
    pub(super) at_last_request: Moment,
    pub(super) most_pending: Moment,
    pub(super) crisis: Option<Crisis<'a>>,
    /// The count of allocations at each sample's end, which is a clock that ignores pauses.
    progress: Vec<u64>,
}

/// The worst moment at which a request met a full GPU.
pub(super) struct Crisis<'a> {
    pub outcome: Outcome,
    pub request: &'a Event,
    pub moment: Moment,
    pub ledger: Ledger,
    /// What the driver was asked for: more than the tensor, where a segment is.
    pub wanted: u64,
    /// What the driver could still give, within the memory fraction.
    pub available: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    Fatal,
    Caught,
    /// The allocator gave back its cache, and then got the memory.
    Retried,
}

impl<'a> Case<'a> {
    /// A case for each of the timeline's allocators, in their order.
    pub fn gather(recording: &'a Recording, timeline: &'a Timeline) -> Vec<Self> {
        let positions = |allocator: &'a History| {
            let at_fatal_or_peak = allocator.fatal_or_peak().at;
            let at_last_request = allocator.last_allocation.filter(|_| allocator.fatal().is_none());
            let pending = Some(allocator.peak_pending).filter(|mark| mark.counters.pending > 0);
            [
                Some(at_fatal_or_peak),
                Some(allocator.fatal_or_end().at),
                Some(at_last_request.map_or(allocator.fatal_or_end().at, |mark| mark.at)),
                pending.map(|mark| mark.at),
                worst(timeline, allocator).map(|(_, failure)| failure.mark.at),
            ]
        };
        let wanted: Vec<_> = (timeline.allocators.iter())
            .flat_map(|allocator| {
                positions(allocator).into_iter().flatten().map(move |at| (allocator, at))
            })
            .collect();
        let mut moments = timeline.moments(recording, &wanted).into_iter();
        let case = |allocator: &'a History| {
            let [at_fatal_or_peak, at_fatal_or_end, at_last_request, most_pending, crisis] =
                positions(allocator).map(|at| {
                    let moment = at.and_then(|_| moments.next()).unwrap_or_default();
                    // An OOM knows the totals that were stated right after it.
                    let oom = allocator.ooms.kept.iter().find(|oom| Some(oom.mark.at) == at);
                    Moment {
                        counters: oom.map_or(moment.counters, |oom| oom.mark.counters),
                        ..moment
                    }
                });
            let process = &timeline.processes[allocator.process];
            let crisis = worst(timeline, allocator).map(|(outcome, failure)| {
                Crisis::new(allocator, process, outcome, failure, crisis)
            });
            let mut count = 0;
            let progress = allocator.series.iter().map(|sample| {
                count += sample.allocations;
                count
            });
            let progress = progress.collect();
            Case {
                recording,
                timeline,
                allocator,
                process,
                at_fatal_or_peak,
                at_fatal_or_end,
                at_last_request,
                most_pending,
                crisis,
                progress,
            }
        };
        timeline.allocators.iter().map(case).collect()
    }

    /// How many of the run's allocations came before a time, from 0 to 1.
    pub(super) fn progress(&self, time_ns: u64) -> f64 {
        let series = &self.allocator.series;
        let index = series.partition_point(|sample| sample.end_ns < time_ns);
        let Some(sample) = series.get(index) else { return 1.0 };
        let start_ns = sample.start.time_ns;
        let within = match sample.end_ns.saturating_sub(start_ns) {
            0 => f64::from(time_ns >= start_ns),
            length => units::ratio(time_ns.saturating_sub(start_ns), length),
        };
        let before = (self.progress[index] - sample.allocations) as f64;
        (before + within * sample.allocations as f64)
            / self.progress[series.len() - 1].max(1) as f64
    }

    pub(super) fn is_timed(&self) -> bool {
        !self.timeline.lacks(self.allocator, Missing::Times)
    }

    /// " since 1.20 s", or nothing where the capture has no times.
    pub(super) fn since(&self, time_ns: Option<u64>) -> String {
        let time_ns = time_ns.filter(|_| self.is_timed());
        time_ns.map_or(String::new(), |time_ns| format!(" since {}", units::duration(time_ns)))
    }

    pub(super) fn fatal(&self) -> Option<&Crisis<'a>> {
        self.crisis.as_ref().filter(|crisis| crisis.outcome == Outcome::Fatal)
    }

    /// The ledger at the crisis, else at the peak.
    pub(super) fn ledger(&self) -> Ledger {
        let at_peak = || self.allocator.ledger(self.allocator.fatal_or_peak());
        self.crisis.as_ref().map_or_else(at_peak, |crisis| crisis.ledger.clone())
    }

    /// The size against which an amount is large or small: the most that the job could have used.
    pub(super) fn scale(&self) -> u64 {
        let ledger = self.ledger();
        (ledger.reserved() + ledger.free.unwrap_or(0))
            .max(self.allocator.peak_reserved.counters.reserved)
    }

    /// Whether an amount is more than the slack that every full GPU has.
    pub(super) fn is_material(&self, amount: u64) -> bool {
        let share = units::ratio(amount, self.scale());
        share >= 0.10 || (share >= 0.03 && amount >= GIB)
    }

    /// The severity of a cause that held `amount` at the crisis, if it is worth a finding.
    pub(super) fn blame(&self, amount: u64) -> Option<Severity> {
        let crisis = self.crisis.as_ref().filter(|_| self.is_material(amount))?;
        match (crisis.outcome, crisis.would_fit_with(amount)) {
            (Outcome::Fatal, true) => Some(Severity::High),
            (Outcome::Fatal, false) => {
                (units::ratio(amount, self.scale()) >= 0.10).then_some(Severity::Medium)
            }
            (Outcome::Caught, true) => Some(Severity::Medium),
            (Outcome::Retried, true) if self.allocator.retries.count >= 3 => Some(Severity::Medium),
            (Outcome::Retried, true) => Some(Severity::Low),
            (_, false) => None,
        }
    }

    /// What the crisis cost the job, as a sentence.
    pub(super) fn consequence(&self) -> String {
        let Some(crisis) = &self.crisis else { return "No request failed.".into() };
        let free = crisis
            .ledger
            .free
            .map_or(String::new(), |free| format!(", with {} free on the GPU", bytes(free)));
        let size = bytes(crisis.request.size);
        match crisis.outcome {
            Outcome::Fatal => format!("A request for {size} failed{free}."),
            Outcome::Caught => format!(
                "The job got past {}, the last for {size}{free}.",
                units::counted(
                    self.allocator.failures().count().max(self.allocator.ooms.count as usize)
                        as u64,
                    "failed request"
                )
            ),
            Outcome::Retried => format!(
                "No request failed, but the allocator had to release cache and try again {}, which stalls the GPU.",
                units::counted(self.allocator.retries.count, "time")
            ),
        }
    }
}

impl<'a> Crisis<'a> {
    fn new(
        allocator: &History,
        process: &Process,
        outcome: Outcome,
        failure: &'a Failure,
        moment: Moment,
    ) -> Self {
        let (request, ledger) = (&failure.event, allocator.ledger(&failure.mark));
        let mut wanted = request.size;
        let mut available = ledger.free;
        if !request.op.is_call() {
            let settings = Settings::recorded(
                process.settings.iter().map(|(_, text)| text.as_str()),
                &process.info.torch,
            );
            wanted = rules::segment_size(request.size, &settings);
            if let Some(cap) = allocator.cap_bytes() {
                available =
                    Some(cap.saturating_sub(ledger.reserved()).min(available.unwrap_or(u64::MAX)));
            }
        }
        Self { outcome, request, moment, ledger, wanted, available }
    }

    pub fn would_fit_with(&self, amount: u64) -> bool {
        amount + self.available.unwrap_or(0) >= self.request.size
    }

    /// Whether the request was PyTorch's, and so could have been served from its cache.
    pub fn is_tensor(&self) -> bool {
        !self.request.op.is_call()
    }
}

fn worst<'a>(timeline: &Timeline, allocator: &'a History) -> Option<(Outcome, &'a Failure)> {
    // cuDNN asks for workspaces that it can do without, and catches the failure itself.
    let is_probe = |oom: &Failure| {
        let innermost = timeline.symbols.frames(oom.event.stack).next();
        oom.retried_in_place && innermost.is_some_and(|frame| sites::is_library(frame.file))
    };
    let caught = || {
        allocator
            .failures()
            .filter(|failure| !is_probe(failure))
            .max_by_key(|failure| failure.mark.at)
    };
    let retried = || {
        let served = |retry: &&Failure| !matches!(retry.event.op, Op::Oom | Op::Unknown);
        allocator
            .retries
            .kept
            .iter()
            .filter(served)
            .max_by_key(|retry| retry.mark.counters.active())
    };
    (allocator.fatal().map(|failure| (Outcome::Fatal, failure)))
        .or_else(|| caught().map(|failure| (Outcome::Caught, failure)))
        .or_else(|| retried().map(|failure| (Outcome::Retried, failure)))
}
