//! The steps of each allocator and the purpose of its tensors, for looking up by time.

use crate::input::recording::Recording;
use crate::program::{Phase, Program, Step, StepKind};
use crate::timeline::{History, Timeline};
use ingcap::Missing;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) struct Outline {
    pub pid: u32,
    pub device: u8,
    pub rank: Option<u32>,
    pub program: Program,
    /// Those of the whole recording.
    pub steps: Vec<Step>,
    /// Whether the job's own beginning was recorded, so that all before its first step is setup.
    has_setup: bool,
}

/// By pid, device, and when the allocator was first seen: a pid can be used again.
#[derive(Default)]
pub(crate) struct Outlines(BTreeMap<(u32, u8, u64), Outline>);

impl Outlines {
    pub fn read<'a>(
        recording: &Recording,
        timeline: &Timeline,
        histories: impl IntoParallelIterator<Item = &'a History>,
    ) -> Self {
        let outline = |history: &History| {
            let (History { pid, device, start, .. }, program) =
                (history, Program::read(recording, timeline, history));
            let outline = Outline {
                pid: *pid,
                device: *device,
                rank: timeline.processes[history.process].info.rank(),
                steps: program.all_steps(recording, timeline, history),
                program,
                has_setup: start.counters.reserved == 0 && !timeline.lacks(history, Missing::Start),
            };
            ((*pid, *device, start.at.time_ns), outline)
        };
        Self(histories.into_par_iter().filter(|history| history.has_tensors).map(outline).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Outline> {
        self.0.values()
    }

    pub fn find(&self, pid: u32, device: u8, time_ns: u64) -> Option<&Outline> {
        let mut holders = self.0.range((pid, device, 0)..=(pid, device, u64::MAX));
        let first = holders.clone().next();
        holders
            .rfind(|((.., from_ns), _)| *from_ns <= time_ns)
            .or(first)
            .map(|(_, outline)| outline)
    }
}

impl Outline {
    /// A step lasts until the next begins, and the last one until its last allocation.
    pub fn time_ns(&self, step: usize) -> Range<u64> {
        let own = &self.steps[step];
        own.start.time_ns..self.steps.get(step + 1).map_or(own.end, |next| next.start).time_ns
    }

    pub fn step_at(&self, time_ns: u64) -> Option<&Step> {
        let begun = self.steps.partition_point(|step| step.start.time_ns <= time_ns);
        let index = begun.checked_sub(1)?;
        (time_ns <= self.time_ns(index).end).then(|| &self.steps[index])
    }

    pub fn phase_at(&self, time_ns: u64) -> Option<Phase> {
        if time_ns < self.steps.first()?.start.time_ns {
            return self.has_setup.then_some(Phase::Setup);
        }
        let passes = &self.step_at(time_ns)?.passes;
        Some(passes[..passes.partition_point(|pass| pass.start.time_ns <= time_ns)].last()?.phase)
    }

    /// The passes of one step, each with its times.
    pub fn phases(&self, step: usize) -> impl Iterator<Item = (Phase, Range<u64>)> {
        let passes = &self.steps[step].passes;
        let ends =
            passes.iter().skip(1).map(|next| next.start.time_ns).chain([self.time_ns(step).end]);
        passes.iter().zip(ends).map(|(pass, end_ns)| (pass.phase, pass.start.time_ns..end_ns))
    }
}

/// Such as `training step 3`.
pub(crate) fn step_name(step: &Step) -> String {
    let number = step.number.map(|number| format!(" {number}"));
    format!("{} step{}", kind_name(step.kind), number.unwrap_or_default())
}

/// As SQL and the exports spell it.
pub(crate) fn kind_name(kind: StepKind) -> &'static str {
    match kind {
        StepKind::Training => "training",
        StepKind::Undecided => "undecided",
        StepKind::Inference => "inference",
        StepKind::Decoding => "decoding",
        StepKind::Loop => "loop",
    }
}
