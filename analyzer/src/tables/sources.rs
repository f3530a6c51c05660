//! The rows of `events`, `steps`, `frames` and `processes`.

use super::context::Context;
use super::cursor::{Reading, Source};
use crate::program::{Phase, StepKind};
use crate::state::applied_at_start;
use anyhow::Result;
use ingcap::{Event, Exit, Note, Process, StackId};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub(super) struct Events;

impl Source for Events {
    type Row = Event;
    const TIMED: bool = true;

    fn read(&mut self, reading: &mut Reading, rows: &mut Vec<Event>) -> Result<()> {
        reading.decode(|chunk, restated, _| {
            if !restated {
                rows.extend(&chunk.events);
            }
        })
    }
}

#[derive(Default)]
pub(super) struct Steps {
    given: bool,
}

pub(super) struct StepRow {
    pub pid: u32,
    pub device: u8,
    pub rank: Option<u32>,
    pub kind: StepKind,
    pub number: Option<u64>,
    pub time_ns: std::ops::Range<u64>,
    pub peak: u64,
    pub floor: u64,
    pub forward_passes: u64,
}

impl Source for Steps {
    type Row = StepRow;
    const TIMED: bool = false;

    fn read(&mut self, reading: &mut Reading, rows: &mut Vec<StepRow>) -> Result<()> {
        if std::mem::replace(&mut self.given, true) {
            return Ok(());
        }
        // The first chunk names the node.
        reading.decode(|_, _, _| {})?;
        for outline in reading.context.outlines.get().into_iter().flat_map(|all| all.iter()) {
            let forward =
                |(phase, _): &(Phase, _)| matches!(phase, Phase::Forward | Phase::Inference);
            rows.extend(outline.steps.iter().enumerate().map(|(index, step)| StepRow {
                pid: outline.pid,
                device: outline.device,
                rank: outline.rank,
                kind: step.kind,
                number: step.number,
                time_ns: outline.time_ns(index),
                peak: step.peak,
                floor: step.floor,
                forward_passes: outline.phases(index).filter(forward).count() as u64,
            }));
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Frames {
    seen: FxHashSet<StackId>,
}

pub(super) struct FrameRow {
    pub stack: StackId,
    pub depth: u32,
}

impl FrameRow {
    pub fn frame<'a>(&self, context: &'a Context) -> Option<ingcap::Frame<'a>> {
        context.symbols.frames(self.stack).nth(self.depth as usize)
    }
}

impl Source for Frames {
    type Row = FrameRow;
    const TIMED: bool = false;

    fn read(&mut self, reading: &mut Reading, rows: &mut Vec<FrameRow>) -> Result<()> {
        reading.decode(|chunk, _, context| {
            for &Event { stack, .. } in &chunk.events {
                // After damage a stack may be undefined until the next checkpoint.
                if context.site(stack).is_some() && self.seen.insert(stack) {
                    let depths = 0..context.symbols.frames(stack).count() as u32;
                    rows.extend(depths.map(|depth| FrameRow { stack, depth }));
                }
            }
        })
    }
}

#[derive(Default)]
pub(super) struct Processes {
    all: Vec<ProcessRow>,
    latest: FxHashMap<u32, usize>,
}

#[derive(Default)]
pub(super) struct ProcessRow {
    pub process: Process,
    pub command: String,
    /// A JSON object.
    pub environment: String,
    pub settings: String,
    configured_ns: Option<u64>,
    pub seen_ns: u64,
    pub exit: Option<(u64, Exit)>,
}

impl Source for Processes {
    type Row = ProcessRow;
    const TIMED: bool = false;

    fn read(&mut self, reading: &mut Reading, _: &mut Vec<ProcessRow>) -> Result<()> {
        reading.decode(|chunk, _, _| {
            chunk.notes.iter().for_each(|(_, time_ns, note)| self.note(*time_ns, note));
        })
    }

    fn finish(self, rows: &mut Vec<ProcessRow>) {
        rows.extend(self.all);
    }
}

impl Processes {
    fn note(&mut self, time_ns: u64, note: &Note) {
        match note {
            Note::Process(process) => self.describe(time_ns, process),
            Note::Settings(settings) => {
                if let Some(row) = self.running(settings.pid) {
                    let at_start = *row.configured_ns.get_or_insert(time_ns) == time_ns;
                    let text = &settings.text;
                    row.settings =
                        if at_start { applied_at_start(&row.process, text) } else { text }.into();
                }
            }
            Note::Exit(exit) => {
                if let Some(row) = self.running(exit.pid) {
                    row.exit = Some((time_ns, *exit));
                }
            }
            _ => {}
        }
    }

    fn running(&mut self, pid: u32) -> Option<&mut ProcessRow> {
        Some(&mut self.all[*self.latest.get(&pid)?]).filter(|row| row.exit.is_none())
    }

    fn describe(&mut self, time_ns: u64, process: &Process) {
        if self.running(process.pid).is_none_or(|row| row.process.identity != process.identity) {
            self.latest.insert(process.pid, self.all.len());
            self.all.push(ProcessRow { seen_ns: time_ns, ..ProcessRow::default() });
        }
        let Some(row) = self.running(process.pid) else { return };
        let variables = process.environment.iter().map(|(name, value)| (name, value.as_str()));
        row.environment = serde_json::Value::from_iter(variables).to_string();
        row.command = process.command.join(" ");
        row.process = process.clone();
    }
}
