//! The evidence about one allocator, gathered once for all detectors.

use super::Severity;
use super::ending::Ending;
use super::provoked;
use super::shortfall::{Aftermath, Shortfall, worst};
use crate::input::recording::Recording;
use crate::program::{Program, StepKind};
use crate::timeline::{History, Ledger, Moment, Process, Timeline};
use crate::units::{self, GIB};
use ingcap::{Frame, Missing, StackId};
use rayon::prelude::*;

/// Every full GPU has some slack. An amount stands out from it at this share of the job's room,
const LARGE_SHARE: f64 = 0.10;
/// or at this share where it is also `NOTABLE_BYTES`, which on a large card is many tensors.
const NOTABLE_SHARE: f64 = 0.03;
const NOTABLE_BYTES: u64 = GIB;
/// What holds this share of the memory is worth knowing of, even where it did no harm.
pub(super) const WORTH_KNOWING: f64 = 0.25;
/// One or two retries come with warm-up. From this many they are a pattern.
const RECURRING_RETRIES: u64 = 3;

pub(crate) struct Evidence<'a> {
    pub recording: &'a Recording,
    pub timeline: &'a Timeline,
    pub history: &'a History,
    pub process: &'a Process,
    pub program: Program,
    /// At the fatal failure, else the peak.
    pub at_fatal_or_peak: Moment,
    /// At the fatal failure, else the end.
    pub at_fatal_or_end: Moment,
    /// At the fatal failure, else the last allocation.
    pub(super) at_last_request: Moment,
    pub(super) most_pending: Moment,
    pub shortfall: Option<Shortfall>,
    /// The job's OOMs were its way of finding a batch size, and so are no shortfall.
    pub searched: bool,
    pub ending: Option<Ending>,
    scale: u64,
    /// The count of allocations at each sample's end, which is a clock that ignores pauses.
    progress: Vec<u64>,
}

/// What the worst shortfall cost the job.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Consequence {
    Nothing,
    Failed {
        size: u64,
        free: Option<u64>,
    },
    /// `size` and `free` are those of the last.
    GotPast {
        failures: u64,
        size: u64,
        free: Option<u64>,
    },
    Retried {
        times: u64,
    },
}

impl<'a> Evidence<'a> {
    /// The evidence for each of the timeline's allocators, in their order.
    pub fn gather(recording: &'a Recording, timeline: &'a Timeline) -> Vec<Self> {
        let positions = |history: &'a History| {
            let at_fatal_or_peak = history.fatal_or_peak().at;
            let at_last_request = history.last_allocation.filter(|_| history.fatal().is_none());
            let pending = Some(history.peak_pending).filter(|mark| mark.counters.pending > 0);
            [
                Some(at_fatal_or_peak),
                Some(history.fatal_or_end().at),
                Some(at_last_request.map_or(history.fatal_or_end().at, |mark| mark.at)),
                pending.map(|mark| mark.at),
                worst(timeline, history).map(|(_, failure)| failure.mark.at),
            ]
        };
        let wanted: Vec<_> = (timeline.allocators.iter())
            .flat_map(|history| {
                positions(history).into_iter().flatten().map(move |at| (history, at))
            })
            .collect();
        let (moments, programs) = rayon::join(
            || timeline.moments(recording, &wanted),
            || Program::read_all(recording, timeline),
        );
        let mut moments = moments.into_iter();
        let mut take = |history: &'a History| {
            positions(history).map(|at| at.and_then(|_| moments.next()).unwrap_or_default())
        };
        let all: Vec<_> = timeline.allocators.iter().map(|it| (it, take(it))).collect();
        let new = |((history, moments), program)| {
            Self::new(recording, timeline, history, program, moments)
        };
        all.into_par_iter().zip(programs).map(new).collect()
    }

    fn new(
        recording: &'a Recording,
        timeline: &'a Timeline,
        history: &'a History,
        program: Program,
        [at_fatal_or_peak, at_fatal_or_end, at_last_request, most_pending, at_worst]: [Moment; 5],
    ) -> Self {
        let process = &timeline.processes[history.process];
        let searched = provoked::is_search(timeline, history, process, &program);
        let shortfall = worst(timeline, history)
            .filter(|(_, failure)| {
                !searched
                    || history.refusals.kept.iter().any(|call| call.mark.at == failure.mark.at)
            })
            .map(|worst| Shortfall::new(timeline, history, &program, worst, at_worst));
        let progress = history.series.iter().scan(0, |count, sample| {
            *count += sample.allocations;
            Some(*count)
        });
        let mut evidence = Self {
            recording,
            timeline,
            history,
            process,
            program,
            at_fatal_or_peak,
            at_fatal_or_end,
            at_last_request,
            most_pending,
            shortfall,
            searched,
            ending: Ending::read(recording, timeline, history, process),
            scale: 0,
            progress: progress.collect(),
        };
        let ledger = evidence.ledger();
        evidence.scale = (ledger.reserved() + ledger.free.unwrap_or(0))
            .max(history.peak_reserved.counters.reserved);
        evidence
    }

    /// How many of the run's allocations came before a time, from 0 to 1.
    pub(super) fn progress(&self, time_ns: u64) -> f64 {
        let series = &self.history.series;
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

    pub fn is_timed(&self) -> bool {
        !self.timeline.lacks(self.history, Missing::Times)
    }

    /// When the request that the job did not get past failed, by the node's own clock.
    pub fn failed_unix_ns(&self) -> Option<u64> {
        let started = self.timeline.capture.as_ref().map_or(0, |capture| capture.started_unix_ns);
        Some(started.saturating_add(self.history.fatal()?.mark.at.time_ns))
    }

    pub(super) fn outermost_first(&self, stack: StackId) -> Vec<Frame<'a>> {
        self.timeline.frames(stack).into_iter().rev().collect()
    }

    pub fn runs_a_model(&self) -> bool {
        self.program.steps().iter().any(|step| step.kind != StepKind::Loop)
    }

    /// How the job ended, if it failed by itself and no request was seen to.
    pub(super) fn crash(&self) -> Option<&Ending> {
        self.ending.as_ref().filter(|ending| ending.crashed)
    }

    pub fn fatal(&self) -> Option<&Shortfall> {
        self.shortfall.as_ref().filter(|shortfall| shortfall.aftermath == Aftermath::Fatal)
    }

    pub(super) fn at_shortfall_or_last_request(&self) -> &Moment {
        self.shortfall.as_ref().map_or(&self.at_last_request, |shortfall| &shortfall.moment)
    }

    /// The ledger at the shortfall, else at the peak.
    pub(super) fn ledger(&self) -> Ledger {
        let at_peak = || self.history.ledger(self.history.fatal_or_peak());
        self.shortfall.as_ref().map_or_else(at_peak, |shortfall| shortfall.ledger.clone())
    }

    /// The size against which an amount is large or small: the most that the job could have used.
    pub(super) fn scale(&self) -> u64 {
        self.scale
    }

    /// Whether an amount is more than the slack that every full GPU has.
    pub(super) fn is_material(&self, amount: u64) -> bool {
        let share = units::ratio(amount, self.scale());
        share >= LARGE_SHARE || (share >= NOTABLE_SHARE && amount >= NOTABLE_BYTES)
    }

    /// The severity of a cause that held `amount` at the shortfall, if it is worth a finding. It is
    /// high only if the step could have been finished without it.
    pub(super) fn severity_of(&self, amount: u64) -> Option<Severity> {
        let shortfall = self.shortfall.as_ref().filter(|_| self.is_material(amount))?;
        match (shortfall.aftermath, shortfall.would_fit_with(amount)) {
            (Aftermath::Fatal, true) => Some(Severity::High),
            (Aftermath::Fatal, false) => {
                (units::ratio(amount, self.scale()) >= LARGE_SHARE).then_some(Severity::Medium)
            }
            (Aftermath::Caught, true) => Some(Severity::Medium),
            (Aftermath::Retried, true) if self.history.retries.count >= RECURRING_RETRIES => {
                Some(Severity::Medium)
            }
            (Aftermath::Retried, true) => Some(Severity::Low),
            (_, false) => None,
        }
    }

    pub(super) fn consequence(&self) -> Consequence {
        let Some(shortfall) = &self.shortfall else { return Consequence::Nothing };
        let (size, free) = (shortfall.request.size, shortfall.ledger.free);
        match shortfall.aftermath {
            Aftermath::Fatal => Consequence::Failed { size, free },
            Aftermath::Caught => {
                let failures = self.history.ooms.count.max(self.history.failures().count() as u64);
                Consequence::GotPast { failures, size, free }
            }
            Aftermath::Retried => Consequence::Retried { times: self.history.retries.count },
        }
    }
}
