//! One recording that is being watched.
//!
//! Totals and trends follow each new event once. Steps and categories need a stretch of history, so
//! they come from a *study* of the recent part, which is repeated only now and then.

use super::trend::Trend;
use crate::diagnosis::Analysis;
use crate::findings::Share;
use crate::input::recording::Recording;
use crate::program::{Program, Split};
use crate::state::{Fact, Follower, Seen, Until, is_allocator, resident};
use crate::timeline::{Filter, History, Timeline};
use anyhow::Result;
use ingcap::{Note, StringId};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

/// A terminal's width of them.
const KEPT_STEPS: usize = 240;
/// Studies take at most one part in this many of the time.
const STUDY_SHARE: u32 = 20;

pub(super) struct Job {
    pub recording: Recording,
    pub follower: Follower,
    /// By the follower's index of the device.
    pub observed: FxHashMap<usize, Observed>,
    /// Of the last study.
    pub timeline: Timeline,
    /// One for each of the timeline's allocators.
    pub studied: Vec<Studied>,
    pub grew_at: Instant,
    pub lost_events: bool,
    /// When the next study may be, if there is anything new to study.
    study_due: Option<Instant>,
    study_allowed: Instant,
}

pub(super) struct Observed {
    pub trend: Trend,
    pub ooms: u64,
    /// Its time, and the request.
    pub last_oom: Option<(u64, Share)>,
    direct: u64,
}

pub(super) struct Studied {
    pub program: Program,
    /// The finished steps, oldest first.
    pub steps: VecDeque<StepPeak>,
    /// When the first of all its steps ended.
    pub looping_since_ns: Option<u64>,
    /// Once the process or the recording has ended: what was live at its OOM or its recent peak.
    pub last_split: Option<Split>,
}

#[derive(Clone, Copy)]
pub(super) struct StepPeak {
    pub end_ns: u64,
    pub bytes: u64,
    last_event: u64,
}

impl Job {
    pub fn new(recording: Recording) -> Self {
        Self {
            follower: Follower::new(&recording, 0),
            recording,
            observed: FxHashMap::default(),
            timeline: Timeline::default(),
            studied: Vec::new(),
            grew_at: Instant::now(),
            lost_events: false,
            study_due: None,
            study_allowed: Instant::now(),
        }
    }

    /// Reads what `recording` has gained.
    pub fn follow(&mut self) -> Result<()> {
        let (mut is_news, closed) = (false, self.recording.is_closed());
        self.follower.run(&self.recording, Until::End, |seen| {
            match (seen.fact, seen.allocator) {
                (Fact::Note(Note::Exit(_)), _) => is_news = true,
                (Fact::Gap(_) | Fact::Note(Note::Lost(_)), _) => self.lost_events = true,
                (_, Some(index)) => {
                    let observed = self.observed.entry(index).or_insert_with(|| {
                        is_news = true;
                        let trend = Trend::new(seen.at.time_ns);
                        Observed { trend, ooms: 0, last_oom: None, direct: 0 }
                    });
                    observed.observe(seen);
                }
                _ => {}
            }
            ControlFlow::<()>::Continue(())
        })?;
        let (state, now_ns) = (self.follower.state(), self.follower.at().time_ns);
        for (&index, observed) in &mut self.observed {
            observed.trend.advance(now_ns);
            if state.processes[state.devices[index].process].exit.is_some() {
                observed.trend = Trend::new(u64::MAX);
            }
        }
        self.grew_at = Instant::now();
        let soonest = if is_news || closed { self.grew_at } else { self.study_allowed };
        self.study_due = Some(self.study_due.map_or(soonest, |due| due.min(soonest)));
        Ok(())
    }

    pub fn study_if_due(&mut self) -> Result<()> {
        let began = Instant::now();
        if self.study_due.take_if(|due| *due <= began).is_none() {
            return Ok(());
        }
        let recordings = std::slice::from_ref(&self.recording);
        let (_, timeline) = Analysis::new(recordings, &Filter::default(), &|_| {})?.parts.remove(0);
        let identity = |timeline: &Timeline, history: &History| {
            (history.pid, timeline.processes[history.process].info.identity, history.device)
        };
        let earlier = self.timeline.allocators.iter().zip(&self.studied);
        let earlier: FxHashMap<_, _> = earlier
            .map(|(history, studied)| (identity(&self.timeline, history), studied))
            .collect();
        let study = |history: &History| {
            Studied::new(
                &self.recording,
                &timeline,
                history,
                earlier.get(&identity(&timeline, history)).copied(),
            )
        };
        self.studied = timeline.allocators.par_iter().map(study).collect();
        self.timeline = timeline;
        self.study_allowed = began + began.elapsed() * STUDY_SHARE;
        Ok(())
    }

    /// The follower's index of a studied allocator.
    pub fn index_of(&self, history: &History, timeline: &Timeline) -> Option<usize> {
        let state = self.follower.state();
        let identity = timeline.processes[history.process].info.identity;
        state.devices.iter().rposition(|device| {
            let info = &state.processes[device.process].info;
            (info.pid, info.identity, device.device) == (history.pid, identity, history.device)
        })
    }

    pub fn silence(&self) -> Duration {
        self.grew_at.elapsed()
    }
}

impl Observed {
    fn observe(&mut self, seen: &Seen) {
        self.trend.advance(seen.at.time_ns);
        let origin = |stack| (stack, StringId::NONE);
        match seen.fact {
            Fact::Alloc(block) => self.trend.add(origin(block.tensor.stack), block.size),
            Fact::Free(block) | Fact::FreeCompleted(block) | Fact::Vanished(block) => {
                self.trend.remove(origin(block.tensor.stack), block.size);
            }
            Fact::Call(call) => {
                let is_direct =
                    |held: &&ingcap::Event| !is_allocator(&seen.state.symbols, held.library);
                for held in call.ended.iter().filter(is_direct) {
                    self.trend.remove((held.stack, held.library), resident(held));
                    self.direct = self.direct.saturating_sub(resident(held));
                }
                let direct = seen.device().map_or(0, |device| device.direct);
                let gained = direct.saturating_sub(std::mem::replace(&mut self.direct, direct));
                self.trend.add((seen.stack(), call.library), gained);
            }
            _ => {}
        }
        let failed = match seen.fact {
            Fact::Call(call) => call.refused && !call.by_allocator && !call.nested,
            fact => matches!(fact, Fact::Oom(_)),
        };
        if failed && !seen.restated {
            self.ooms += 1;
            self.last_oom = Some((seen.at.time_ns, Share::one(seen.stack(), seen.request().size)));
        }
    }
}

impl Studied {
    fn new(
        recording: &Recording,
        timeline: &Timeline,
        history: &History,
        earlier: Option<&Self>,
    ) -> Self {
        let mut steps = earlier.map(|earlier| earlier.steps.clone()).unwrap_or_default();
        let program = Program::read(recording, timeline, history);
        let ended = timeline.processes[history.process].exit.is_some() || recording.is_closed();
        let all = program.all_steps(recording, timeline, history);
        // The recent part begins in the middle of a step, and a running job is in another.
        let whole = all.iter().take(all.len().saturating_sub(usize::from(!ended)));
        for step in whole.skip(usize::from(recording.header(0).first_event > 0)) {
            if steps.back().is_none_or(|last| last.last_event < step.start.events) {
                let (end_ns, last_event) = (step.end.time_ns, step.end.events);
                steps.push_back(StepPeak { end_ns, bytes: step.peak, last_event });
            }
        }
        let first_end_ns = steps.front().map(|step| step.end_ns);
        let looping_since_ns =
            earlier.and_then(|earlier| earlier.looping_since_ns).or(first_end_ns);
        steps.drain(..steps.len().saturating_sub(KEPT_STEPS));
        let wanted = [(history, history.fatal_or_peak().at)];
        let last_split = ended.then(|| program.split(&timeline.moments(recording, &wanted)[0]));
        Self { program, steps, looping_since_ns, last_split }
    }
}
