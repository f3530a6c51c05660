//! Reads one span of a recording, from its checkpoint on, into a timeline of its own.

use super::builder::HistoryBuilder;
use super::calls::Calls;
use super::host::{Waits, add_pressure};
use super::series::Buckets;
use super::{History, Mark, Process, Timeline};
use crate::input::recording::Recording;
use crate::state::{Fact, Follower, LiveState, Position, Seen, Until};
use anyhow::Result;
use ingcap::Note;
use rustc_hash::FxHashMap;
use std::ops::ControlFlow;

/// What all spans of one timeline have in common.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// Earlier events only move the state forward.
    pub from_ns: u64,
    pub buckets: Buckets,
    pub call_window_ns: u64,
}

struct Reader {
    plan: Plan,
    /// One for each of the state's devices, once the window has opened.
    builders: Vec<HistoryBuilder>,
    activity: FxHashMap<usize, (Calls, Waits)>,
    out: Timeline,
}

pub(super) fn read(
    recording: &Recording,
    span: usize,
    plan: Plan,
    follower: &mut Follower,
) -> Result<Timeline> {
    let mut reader = Reader {
        plan,
        builders: Vec::new(),
        activity: Default::default(),
        out: Default::default(),
    };
    follower.jump(recording, span);
    follower.run(recording, Until::Time { span, time_ns: plan.from_ns }, |seen| {
        reader.aside(seen, false);
        ControlFlow::<()>::Continue(())
    })?;
    let (at, skipped) = (follower.at(), follower.events_read());
    reader.open_window(follower.state(), Position { time_ns: at.time_ns.max(plan.from_ns), ..at });
    follower.run(recording, Until::EndOfSpan(span), |seen| {
        match seen.allocator {
            Some(index) => reader.observe(index, seen),
            None => reader.aside(seen, true),
        }
        ControlFlow::<()>::Continue(())
    })?;
    reader.out.events = follower.events_read() - skipped;
    Ok(reader.finish(follower.at(), follower.take_state()))
}

impl Reader {
    fn open_window(&mut self, state: &LiveState, at: Position) {
        for device in &state.devices {
            let start = Mark { at, counters: device.counters(), direct: device.direct };
            let builder = self.add_builder(state, start);
            if let Some(info) = device.memory_info {
                builder.learn_total(info.total);
            }
        }
    }

    /// A device that appears inside the window held nothing until then.
    #[cold]
    fn add_new_devices(&mut self, state: &LiveState, at: Position) {
        while self.builders.len() < state.devices.len() {
            self.add_builder(state, Mark { at, ..Mark::default() });
        }
    }

    fn add_builder(&mut self, state: &LiveState, start: Mark) -> &mut HistoryBuilder {
        let (index, bucket) = (self.builders.len(), self.plan.buckets.at(start.at));
        let device = &state.devices[index];
        let pid = state.processes[device.process].info.pid;
        let mut builder = HistoryBuilder::new(pid, device, start, bucket);
        if let Some(sample) = state.samples.get(state.uuid(index)) {
            builder.gpu_sample(sample, start.at, bucket, true);
        }
        self.builders.push(builder);
        &mut self.builders[index]
    }

    #[inline(always)]
    fn observe(&mut self, index: usize, seen: &Seen) {
        if index >= self.builders.len() {
            let events = seen.at.events.saturating_sub(1);
            self.add_new_devices(seen.state, Position { events, ..seen.at });
        }
        let device = &seen.state.devices[index];
        match &seen.fact {
            Fact::Call(call) => {
                let (calls, _) = self.activity.entry(device.process).or_default();
                let stats = calls.entry((device.device, call.op)).or_default();
                stats.call(call, seen, self.plan.call_window_ns);
            }
            Fact::EmptyCache { .. } => {
                let of_process = self
                    .builders
                    .iter_mut()
                    .filter(|other| other.history.process == device.process);
                of_process.for_each(|builder| builder.empty_cache(seen));
            }
            Fact::Impossible => self.out.impossible_events += 1,
            _ => {}
        }
        let bucket = self.plan.buckets.at(seen.at);
        self.builders[index].observe(seen, device, bucket);
    }

    /// Takes a gap or a note.
    fn aside(&mut self, seen: &Seen, in_window: bool) {
        let out = &mut self.out;
        match seen.fact {
            Fact::Gap(gap) if gap.time_ns.end >= self.plan.from_ns => {
                out.lost_events = out.lost_events.saturating_add(gap.events);
                out.gaps.push(gap.clone());
            }
            Fact::Gap(_) => out.lost_earlier = true,
            Fact::Note(Note::Capture(capture)) => out.capture = Some(capture.clone()),
            Fact::Note(Note::Lost(_)) if !in_window => out.lost_earlier = true,
            Fact::Note(note) if in_window => self.note(note, seen),
            _ => {}
        }
    }

    fn note(&mut self, note: &Note, &Seen { state, at, .. }: &Seen) {
        match note {
            Note::Lost(lost) => {
                self.out.lost_events = self.out.lost_events.saturating_add(lost.events)
            }
            Note::Pressure(pressure) => add_pressure(&mut self.out.pressure, pressure),
            Note::CpuWait(wait) => {
                if let Some(process) = state.holder_of(wait.pid) {
                    self.activity.entry(process).or_default().1.note(at.time_ns, wait);
                }
            }
            Note::GpuSample(sample) => {
                let (bucket, sample) = (self.plan.buckets.at(at), &state.samples[&sample.uuid]);
                for (index, builder) in self.builders.iter_mut().enumerate() {
                    let running = state.processes[builder.history.process].exit.is_none();
                    if running && state.uuid(index) == sample.uuid {
                        builder.gpu_sample(sample, at, bucket, false);
                    }
                }
            }
            _ => {}
        }
    }

    fn finish(mut self, at: Position, state: LiveState) -> Timeline {
        self.add_new_devices(&state, at);
        let Self { mut out, mut activity, .. } = self;
        for (index, builder) in self.builders.into_iter().enumerate() {
            let (gpu, cap) = (state.gpus.get(state.uuid(index)).cloned(), state.devices[index].cap);
            out.allocators.push(History { gpu, cap, ..builder.finish() });
        }
        for (index, process) in state.processes.into_iter().enumerate() {
            let (calls, waits) = activity.remove(&index).unwrap_or_default();
            out.processes.push(Process {
                info: process.info,
                first_ns: process.first_ns,
                exit: process.exit,
                settings: process.settings_texts,
                ignored: None,
                coverage: process.coverage,
                calls,
                waits,
            });
        }
        Timeline { symbols: state.symbols, gpus: state.gpus, coverage: state.coverage, ..out }
    }
}
