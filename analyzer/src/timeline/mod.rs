//! What happened: observes the live state through a recording, and keeps a bounded summary.
//!
//! Spans between checkpoints are read side by side and appended. The full state at a position is
//! not kept: [`Timeline::moments`] reads it again from the nearest checkpoint.

mod builder;
mod calls;
mod frees;
mod history;
mod host;
mod ignored;
mod ledger;
mod moment;
mod series;
pub(crate) mod sites;
mod span;
#[cfg(test)]
mod tests;

pub(crate) use {
    crate::state::{Counters, Position, State, Tensor, is_allocator, resident},
    calls::{CallSite, CallStats, Calls, Load},
    history::{Batches, Failure, History, Mark, Releases, Site},
    host::Waits,
    ignored::Ignored,
    ledger::Ledger,
    moment::{BlockView, Moment, SegmentView},
};

use crate::input::recording::{Gap, Recording, new_events};
use crate::state::{Follower, remember, within_limits};
use anyhow::Result;
use ingcap::{Capture, Coverage, Exit, Frame, Gpu, Missing, Pressure, Source, StackId, Symbols};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// Spans differ in length, so tasks stay short enough for idle threads to take some.
const SPANS_IN_A_TASK: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Timeline {
    pub name: String,
    /// Unknown if every checkpoint was lost.
    pub capture: Option<Capture>,
    /// The window that was read.
    pub start_ns: u64,
    pub end_ns: u64,
    pub events: u64,
    pub lost_events: u64,
    /// Events were lost before the window, so the state at its start may be wrong.
    pub lost_earlier: bool,
    pub gaps: Vec<Gap>,
    /// Passed over, since no GPU has such an address or size.
    pub impossible_events: u64,
    /// What the whole capture cannot show. Each process has its own list too.
    pub coverage: Vec<Coverage>,
    pub symbols: Symbols,
    pub gpus: BTreeMap<String, Gpu>,
    pub processes: Vec<Process>,
    /// One for each process and device that held or asked for memory.
    pub allocators: Vec<History>,
    pub pressure: Pressure,
    /// The length of the windows in `CallStats`.
    pub call_window_ns: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Process {
    pub info: ingcap::Process,
    pub first_ns: u64,
    pub exit: Option<(u64, Exit)>,
    /// Allocator settings in the order applied, with their times.
    pub settings: Vec<(u64, String)>,
    /// Settings that it was given and that had no effect. They are not in `settings`.
    pub ignored: Option<Ignored>,
    pub coverage: Vec<Coverage>,
    pub calls: Calls,
    pub waits: Waits,
}

/// Which part of a recording to look at.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Filter {
    /// Counts back from the end.
    pub since_ns: Option<u64>,
    pub pid: Option<u32>,
    pub device: Option<u8>,
}

impl Timeline {
    /// `progress` hears of each batch of events read, from any thread.
    pub fn build(
        recording: &Recording,
        filter: &Filter,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let (first_ns, end_ns) = recording.time_ns();
        let start_ns =
            filter.since_ns.map_or(first_ns, |since| end_ns.saturating_sub(since).max(first_ns));
        let spans = recording.spans();
        let in_window = || recording.headers().filter(|header| header.last_ns >= start_ns);
        let first = in_window().map(|header| header.first_event).min().unwrap_or(0);
        let last =
            in_window().map(|header| header.first_event + new_events(header)).max().unwrap_or(0);
        let position = |events, time_ns| Position { events, span: 0, time_ns };
        let plan = span::Plan {
            from_ns: start_ns,
            buckets: series::Buckets::new(position(first, start_ns), position(last, end_ns)),
            call_window_ns: calls::window_ns(end_ns - start_ns),
        };

        let read = |follower: &mut Follower, (index, chunks): (usize, std::ops::Range<usize>)| {
            let part = span::read(recording, index, plan, follower);
            progress(chunks.map(|chunk| new_events(recording.header(chunk))).sum());
            part
        };
        let parts = spans
            .into_par_iter()
            .enumerate()
            .skip(recording.span_before(start_ns))
            .with_max_len(SPANS_IN_A_TASK)
            .map_init(Follower::default, read);
        let mut timeline = parts.try_reduce_with(Timeline::append).transpose()?.unwrap_or_default();
        timeline.name = recording.name.clone();
        (timeline.start_ns, timeline.end_ns, timeline.call_window_ns) =
            (start_ns, end_ns, plan.call_window_ns);
        timeline.finish(filter);
        Ok(timeline)
    }

    fn append(mut self, later: Timeline) -> Result<Timeline> {
        self.capture = self.capture.or(later.capture);
        self.events += later.events;
        self.lost_events = self.lost_events.saturating_add(later.lost_events);
        self.gaps.extend(later.gaps);
        self.impossible_events += later.impossible_events;
        later.coverage.iter().for_each(|coverage| remember(&mut self.coverage, coverage));
        self.symbols.absorb(&later.symbols);
        self.gpus.extend(later.gpus);
        host::add_pressure(&mut self.pressure, &later.pressure);

        let key = |process: &Process| (process.info.pid, process.info.identity);
        let mut known: FxHashMap<_, _> = self.processes.iter().map(key).zip(0..).collect();
        let last_holders: FxHashMap<u32, usize> =
            self.processes.iter().map(|process| process.info.pid).zip(0..).collect();
        let mut renumbered = Vec::new();
        for process in later.processes {
            // A process whose description was lost to damage is the pid's last holder.
            let undescribed = process.info.identity == 0 && process.info.name.is_empty();
            let last_holder = last_holders.get(&process.info.pid).filter(|_| undescribed);
            match known.get(&key(&process)).or(last_holder).copied() {
                Some(index) => {
                    self.processes[index].append(process, undescribed);
                    renumbered.push(index);
                }
                None => {
                    known.insert(key(&process), self.processes.len());
                    renumbered.push(self.processes.len());
                    self.processes.push(process);
                }
            }
        }
        let mut known: FxHashMap<_, usize> =
            self.allocators.iter().map(|a| (a.process, a.device)).zip(0..).collect();
        for mut allocator in later.allocators {
            allocator.process = renumbered[allocator.process];
            match known.get(&(allocator.process, allocator.device)) {
                Some(&index) => self.allocators[index].append(allocator),
                None => {
                    known.insert((allocator.process, allocator.device), self.allocators.len());
                    self.allocators.push(allocator);
                }
            }
        }
        within_limits(0, self.allocators.len(), self.processes.len(), self.symbols.count())?;
        Ok(self)
    }

    fn finish(&mut self, filter: &Filter) {
        self.find_ignored_settings();
        let (processes, start_ns) = (&self.processes, self.start_ns);
        let mut worked_until = vec![None; processes.len()];
        for allocator in self.allocators.iter().filter(|a| processes[a.process].succeeded()) {
            let until = &mut worked_until[allocator.process];
            *until = allocator.last_allocation.map(|mark| mark.at).max(*until);
        }
        self.allocators.retain_mut(|allocator| {
            let process = &processes[allocator.process];
            allocator.finish(process.failed(), worked_until[allocator.process]);
            let used = allocator.has_tensors
                || allocator.last_allocation.is_some()
                || allocator.failures().next().is_some();
            (used || allocator.start.counters.reserved + allocator.start.direct > 0)
                && process.exit.is_none_or(|(time_ns, _)| time_ns >= start_ns)
                && filter.pid.is_none_or(|pid| pid == allocator.pid)
                && filter.device.is_none_or(|device| device == allocator.device)
        });
        self.allocators
            .sort_by_key(|a| (processes[a.process].info.rank(), a.pid, a.process, a.device));
        for process in &mut self.processes {
            let wanted = filter.pid.is_none_or(|pid| pid == process.info.pid);
            process
                .calls
                .retain(|(device, _), _| wanted && filter.device.is_none_or(|d| d == *device));
        }
    }

    /// The processes that used GPU memory or made CUDA calls, with their indexes.
    pub fn gpu_processes(&self) -> impl Iterator<Item = (usize, &Process)> {
        let users: FxHashSet<usize> =
            self.allocators.iter().map(|allocator| allocator.process).collect();
        self.processes
            .iter()
            .enumerate()
            .filter(move |(index, process)| users.contains(index) || !process.calls.is_empty())
    }

    pub fn source(&self) -> Source {
        self.capture.as_ref().map_or(Source::Unknown, |capture| capture.source)
    }

    /// Whether the capture says that it lacks something, for this allocator's process.
    pub fn lacks(&self, allocator: &History, missing: Missing) -> bool {
        self.coverage
            .iter()
            .chain(&self.processes[allocator.process].coverage)
            .any(|c| c.missing == missing)
    }

    /// A snapshot without segments gives no totals: it shows only what its trace touches.
    pub fn lacks_totals(&self, allocator: &History) -> bool {
        self.source() == Source::Snapshot && self.lacks(allocator, Missing::Segments)
    }

    /// Innermost first.
    pub fn frames(&self, stack: StackId) -> Vec<Frame<'_>> {
        self.symbols.frames(stack).collect()
    }
}

impl Process {
    /// Whether it exited with an error or was killed.
    pub fn failed(&self) -> bool {
        self.exit.is_some_and(|(_, exit)| {
            exit.code.is_some_and(|code| code != 0) || exit.signal.is_some()
        })
    }

    /// Whether it was seen to exit with 0. An exit's status may be unknown.
    pub fn succeeded(&self) -> bool {
        self.exit.is_some_and(|(_, exit)| exit.code == Some(0))
    }

    /// Whether PyTorch left pooling to the driver, whose idle memory no call shows.
    pub fn uses_driver_pool(&self) -> bool {
        self.info.backend == "cudaMallocAsync"
    }

    fn append(&mut self, later: Process, undescribed: bool) {
        if !undescribed {
            (self.info, self.settings) = (later.info, later.settings);
        }
        self.exit = later.exit.or(self.exit);
        later.coverage.iter().for_each(|coverage| remember(&mut self.coverage, coverage));
        later.calls.iter().for_each(|(key, stats)| self.calls.entry(*key).or_default().add(stats));
        self.waits.add(later.waits);
    }
}
