//! Writes counters and slices in the JSON trace format that Perfetto's UI opens.

mod counters;

use crate::diagnosis::Analysis;
use crate::input::recording::{Recording, new_events};
use crate::render::plain::escape_json;
use crate::state::{Fact, Follower, Seen, Until};
use crate::tables::outline::{Outline, Outlines, step_name};
use crate::timeline::sites::blamed;
use anyhow::Result;
use counters::Track;
use ingcap::{Event, Flags, Note, Op, Symbols};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::ops::{ControlFlow, Range};

/// Counters are thinned to about this many stretches, so that the UI stays quick.
const COUNTER_STRETCHES: u64 = 250_000;
/// Numbers from here up are no real process's.
const FIRST_SPARE_PID: u32 = 1 << 22;

/// A device's steps and phases are shown as threads, numbered from here.
const FIRST_SPARE_TID: u32 = 1 << 23;

/// Covers each timeline's window.
pub(crate) fn trace(analysis: &Analysis, out: &mut dyn Write) -> Result<()> {
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut trace = Trace { out, any: false, pids: BTreeMap::new(), taken: BTreeSet::new() };
    for (recording, timeline) in &analysis.parts {
        let outlines = Outlines::read(recording, timeline, &timeline.allocators);
        trace.pids.clear();
        outlines.iter().try_for_each(|outline| trace.steps(outline))?;
        trace.recording(recording, timeline.start_ns, &outlines)?;
    }
    Ok(trace.out.write_all(b"\n]}\n")?)
}

struct Trace<'a> {
    out: &'a mut dyn Write,
    any: bool,
    /// The current recording's pids, as they are written.
    pids: BTreeMap<u32, u32>,
    taken: BTreeSet<u32>,
}

#[derive(Default)]
struct Lanes {
    /// Those whose slice has begun, by pid and address.
    segments: BTreeSet<(u32, u64)>,
    threads: BTreeMap<(u32, u32), Thread>,
}

/// Recorded times are rounded, so neighbouring calls can seem to overlap. Perfetto would drop one.
#[derive(Default)]
struct Thread {
    last_end_ns: u64,
    /// The extent of the driver calls that wait for the runtime call around them.
    nested: Option<(u64, u64)>,
}

impl Thread {
    fn begin(&mut self, call: &Event) -> u64 {
        let began_ns = call.time_ns.saturating_sub(call.duration_ns).max(self.last_end_ns);
        let (first_ns, until_ns) = self.nested.take().unwrap_or((began_ns, began_ns));
        let began_ns = if call.flags.has(Flags::NESTED) {
            self.nested = Some((first_ns, call.time_ns));
            began_ns.max(until_ns)
        } else {
            self.last_end_ns = call.time_ns;
            if began_ns < until_ns { began_ns.min(first_ns) } else { began_ns }
        };
        began_ns.min(call.time_ns)
    }
}

impl Trace<'_> {
    fn recording(
        &mut self,
        recording: &Recording,
        from_ns: u64,
        outlines: &Outlines,
    ) -> Result<()> {
        let events: u64 =
            recording.headers().filter(|h| h.last_ns >= from_ns).map(new_events).sum();
        let stretch = events / COUNTER_STRETCHES + 1;
        let mut tracks: BTreeMap<(u32, u8), Track> = BTreeMap::new();
        let (mut names, mut gpus) = (BTreeMap::new(), BTreeMap::new());
        let mut lanes = Lanes::default();
        let mut observe = |seen: &Seen| match (seen.fact, seen.device()) {
            (Fact::Note(Note::Process(process)), _) => {
                let rank = process.rank().map(|rank| format!(" rank {rank}")).unwrap_or_default();
                names.insert(process.pid, format!("{}{rank}", process.name).trim().to_owned());
                Ok(())
            }
            (Fact::Note(Note::Gpu(gpu)), _) => {
                gpus.insert(gpu.uuid.clone(), gpu.index);
                Ok(())
            }
            (Fact::Note(Note::GpuSample(sample)), _) if seen.time_ns() >= from_ns => {
                let name = format!("GPU {} used", gpus.get(&sample.uuid).unwrap_or(&0));
                names.insert(u32::MAX, "GPUs".into());
                self.counter(u32::MAX, &name, seen.time_ns(), sample.used_bytes)
            }
            (_, None) => Ok(()),
            (fact, Some(device)) => {
                let event = seen.recorded();
                let key = (seen.state.processes[device.process].info.pid, device.device);
                let track = tracks.entry(key).or_default();
                track.sort(fact, outlines.find(key.0, key.1, seen.at.time_ns));
                if seen.restated || event.time_ns < from_ns {
                    track.before_window(device);
                    return Ok(());
                }
                self.open(key, track, from_ns)?;
                if track.advance(event.time_ns, device, stretch) {
                    self.flush(key, track)?;
                }
                match fact {
                    // These may share their event with another fact.
                    Fact::Alloc(_)
                    | Fact::Free(_)
                    | Fact::Vanished(_)
                    | Fact::UnknownFree { .. }
                    | Fact::Totals
                    | Fact::Impossible => Ok(()),
                    Fact::Oom(request) if request.is_call() => Ok(()),
                    _ => self.slice(event, &seen.state.symbols, &mut lanes),
                }
            }
        };
        let mut follower =
            Follower::new(recording, recording.span_before(from_ns)).with_both_steps();
        let failure = follower.run(recording, Until::End, |seen| {
            observe(seen).map_or_else(ControlFlow::Break, ControlFlow::Continue)
        })?;
        failure.map_or(Ok(()), Err)?;
        for (key, mut track) in tracks {
            self.open(key, &mut track, from_ns)?;
            self.flush(key, &mut track)?;
        }
        for (own, pid) in self.pids.clone() {
            let name = names.get(&own).filter(|name| !name.is_empty()).unwrap_or(&recording.name);
            self.emit(
                &json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}),
            )?;
        }
        Ok(())
    }

    fn steps(&mut self, outline: &Outline) -> Result<()> {
        let (pid, tid) = (self.pid(outline.pid), FIRST_SPARE_TID + 2 * u32::from(outline.device));
        let slice = |tid: u32, name: &str, Range { start, end }: Range<u64>| {
            let (ts, dur) = (micros(start), micros(end.saturating_sub(start)));
            json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur})
        };
        for (index, step) in outline.steps.iter().enumerate() {
            let mut whole = slice(tid, &step_name(step), outline.time_ns(index));
            whole["args"] = json!({"peak_bytes": step.peak, "floor_bytes": step.floor});
            self.emit(&whole)?;
            for (phase, time_ns) in outline.phases(index) {
                self.emit(&slice(tid + 1, phase.name(), time_ns))?;
            }
        }
        for (tid, what) in
            [(tid, "steps"), (tid + 1, "phases")].into_iter().filter(|_| !outline.steps.is_empty())
        {
            let args = json!({"name": format!("cuda:{} {what}", outline.device)});
            self.emit(
                &json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args}),
            )?;
        }
        Ok(())
    }

    fn counter(&mut self, pid: u32, name: &str, time_ns: u64, bytes: u64) -> Result<()> {
        let (pid, ts) = (self.pid(pid), micros(time_ns));
        self.emit(&json!({"ph": "C", "name": name, "pid": pid, "ts": ts, "args": {"bytes": bytes}}))
    }

    fn slice(&mut self, event: &Event, symbols: &Symbols, lanes: &mut Lanes) -> Result<()> {
        let segment = (event.pid, event.address);
        let began_ns = match event.op.is_call() {
            true => lanes.threads.entry((event.pid, event.tid)).or_default().begin(event),
            false => event.time_ns,
        };
        let mut slice = match event.op {
            op if op.is_call() => json!({"ph": "X", "dur": micros(event.time_ns - began_ns)}),
            Op::SegmentAlloc if lanes.segments.insert(segment) => json!({"ph": "b"}),
            Op::SegmentFree if lanes.segments.remove(&segment) => json!({"ph": "e"}),
            Op::Oom | Op::EmptyCache | Op::SegmentMap | Op::SegmentUnmap | Op::SegmentFree => {
                json!({"ph": "i", "s": "t"})
            }
            _ => return Ok(()),
        };
        let pid = self.pid(event.pid);
        slice["name"] = event.op.name().into();
        if slice["ph"] == "b" || slice["ph"] == "e" {
            (slice["name"], slice["cat"]) = ("segment".into(), "segment".into());
            slice["id2"] = json!({"local": format!("{:#x}", event.address)});
        }
        (slice["pid"], slice["tid"]) =
            (pid.into(), if event.tid == 0 { pid } else { event.tid }.into());
        slice["ts"] = micros(began_ns).into();
        slice["args"] = json!({"bytes": event.size, "device": event.device.unwrap_or(0)});
        if event.result != 0 {
            slice["args"]["error"] = event.result.into();
        }
        let frames: Vec<_> = symbols.frames(event.stack).collect();
        if let Some(frame) =
            blamed(&frames).map(|index| frames[index]).filter(|_| slice["ph"] != "e")
        {
            slice["args"]["site"] =
                format!("{}:{} {}", frame.file, frame.line, frame.function).into();
        }
        self.emit(&slice)
    }

    /// Perfetto takes pid 0 for the idle task, and two nodes may use the same pid.
    fn pid(&mut self, own: u32) -> u32 {
        *self.pids.entry(own).or_insert_with(|| {
            let usable = (1..FIRST_SPARE_PID).contains(&own) && !self.taken.contains(&own);
            let pid = if usable { own } else { FIRST_SPARE_PID + self.taken.len() as u32 };
            self.taken.insert(pid);
            pid
        })
    }

    fn emit(&mut self, event: &Value) -> Result<()> {
        let comma = if std::mem::replace(&mut self.any, true) { "," } else { "" };
        Ok(write!(self.out, "{comma}\n{}", escape_json(&event.to_string()))?)
    }
}

fn micros(ns: u64) -> f64 {
    ns as f64 / 1e3
}
