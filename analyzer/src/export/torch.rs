//! Writes one process as the snapshot that PyTorch would have dumped at its OOM, or at its end.

use super::pickler::{Memo, Pickler};
use crate::input::recording::Recording;
use crate::state::{Fact, Follower, Seen, Until};
use crate::tables::outline::{Outline, Outlines, step_name};
use crate::timeline::{BlockView, History, Position, SegmentView, State, Tensor, Timeline};
use anyhow::Result;
use ingcap::{Event, Flags, Frame, Missing, Op, StackId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::{ControlFlow, Range};

/// PyTorch's viewer needs about a gigabyte for this many.
pub(crate) const MAX_EVENTS: usize = 1_000_000;

pub(crate) struct Snapshot {
    pub pickle: Vec<u8>,
    /// Earlier events were left out, to stay within [`MAX_EVENTS`].
    pub clipped: bool,
}

/// Covers every device of the process that `main` belongs to, at `main`'s focus.
pub(crate) fn snapshot(
    recording: &Recording,
    timeline: &Timeline,
    main: &History,
) -> Result<Snapshot> {
    let at = main.fatal_or_end().at;
    let of_process = timeline.allocators.iter().filter(|other| other.process == main.process);
    let wanted: Vec<_> = of_process.map(|allocator| (allocator, at)).collect();
    let (trace, clipped) = trace(recording, timeline, main, at)?;
    let outlines = Outlines::read(
        recording,
        timeline,
        wanted.iter().map(|(history, _)| *history).collect::<Vec<_>>(),
    );
    let marks: Vec<_> = outlines.iter().flat_map(marks).collect();
    let mut out = Output {
        pickler: Pickler::new(),
        timeline,
        pid: main.pid,
        outlines: &outlines,
        stacks: FxHashMap::default(),
        frames: FxHashMap::default(),
    };

    out.pickler.begin_dict().text("segments").begin_list();
    for (moment, (allocator, _)) in timeline.moments(recording, &wanted).iter().zip(&wanted) {
        moment.segments.iter().for_each(|view| out.segment(allocator.device, view));
    }
    out.pickler.end_list().text("device_traces").begin_list();
    let zero_ns = timeline.capture.as_ref().map_or(0, |capture| capture.started_unix_ns);
    let zero_ns = (!timeline.lacks(main, Missing::Times)).then_some(zero_ns);
    let has_pools = !timeline.lacks(main, Missing::Pools);
    for device in 0..=wanted.iter().map(|(allocator, _)| allocator.device).max().unwrap_or(0) {
        out.pickler.begin_list();
        let on_device = trace.iter().filter(|event| event.device.unwrap_or(0) == device);
        on_device.for_each(|event| out.entry(event, zero_ns, has_pools));
        out.pickler.end_list();
    }
    out.pickler.end_list();
    if !timeline.lacks(main, Missing::Settings) {
        let last = timeline.processes[main.process].settings.last();
        out.pickler.text("allocator_settings").begin_dict().text("PYTORCH_CUDA_ALLOC_CONF");
        out.pickler.text(last.map_or("", |(_, text)| text)).end_dict();
    }
    out.pickler.text("external_annotations").begin_list();
    for (zero_ns, (device, name, time_ns)) in zero_ns.into_iter().cycle().zip(&marks) {
        for (stage, time_ns) in [("START", time_ns.start), ("END", time_ns.end)] {
            out.pickler.begin_dict().text("stage").text(stage).text("name").text(name);
            out.integers(&[
                ("device", (*device).into()),
                ("time_us", zero_ns.saturating_add(time_ns) / 1000),
            ]);
            out.pickler.end_dict();
        }
    }
    out.pickler.end_list();
    if let Some(rank) = timeline.processes[main.process].info.rank() {
        out.integers(&[("rank", rank.into())]);
    }
    out.pickler.end_dict();
    Ok(Snapshot { pickle: out.pickler.finish(), clipped })
}

/// Each step and each of its phases, with its device, name and times.
fn marks(outline: &Outline) -> impl Iterator<Item = (u8, String, Range<u64>)> {
    let of_step = |(index, step)| {
        let phases = outline.phases(index).map(|(phase, time_ns)| (phase.name().into(), time_ns));
        [(step_name(step), outline.time_ns(index))].into_iter().chain(phases)
    };
    let all = outline.steps.iter().enumerate().flat_map(of_step);
    all.map(|(name, time_ns)| (outline.device, name, time_ns))
}

/// The process's last events up to `at`, in PyTorch's terms, and whether there were more.
fn trace(
    recording: &Recording,
    timeline: &Timeline,
    main: &History,
    at: Position,
) -> Result<(Vec<Event>, bool)> {
    let from_ns = timeline.start_ns.max(timeline.processes[main.process].first_ns);
    let (mut parts, mut count) = (Vec::new(), 0);
    for (span, chunks) in recording.spans().into_iter().enumerate().take(at.span + 1).rev() {
        if count > MAX_EVENTS || recording.header(chunks.end - 1).last_ns < from_ns {
            break;
        }
        let mut part = Part::default();
        let until = if span == at.span { Until::Position(at) } else { Until::EndOfSpan(span) };
        let mut follower = Follower::new(recording, span).only([main.pid]).with_both_steps();
        follower.run(recording, until, |seen| {
            if !seen.restated && seen.time_ns() >= from_ns {
                part.take(seen);
            }
            ControlFlow::<()>::Continue(())
        })?;
        count += part.events.len();
        parts.push(part.events);
    }
    let skipped = count.saturating_sub(MAX_EVENTS);
    Ok((parts.into_iter().rev().flatten().skip(skipped).collect(), skipped > 0))
}

/// One span's events.
#[derive(Default)]
struct Part {
    events: Vec<Event>,
    /// The blocks of unknown origin for which only the first step of a free was given.
    asked: FxHashSet<u64>,
    /// The thread that is inside `empty_cache()`.
    emptying: Option<u32>,
}

impl Part {
    /// PyTorch always gives both steps of a free, each with its size.
    fn take(&mut self, seen: &Seen) {
        const BOTH: &[Op] = &[Op::FreeRequested, Op::FreeCompleted];
        let mut event = *seen.recorded();
        if matches!(seen.fact, Fact::Alloc(_) | Fact::SegmentObtained { .. } | Fact::Oom(_)) {
            self.emptying = None;
        } else if self.emptying == Some(seen.tid()) {
            event.flags = event.flags | Flags::IN_EMPTY_CACHE;
        }
        let (ops, size): (&[Op], _) = match seen.fact {
            Fact::Alloc(block) => (&[Op::Alloc], block.tensor.requested),
            Fact::Free(block) => (BOTH, block.tensor.requested),
            Fact::FreeDeferred(block) => (&BOTH[..1], block.tensor.requested),
            Fact::FreeCompleted(block) => (&BOTH[1..], block.tensor.requested),
            Fact::UnknownFree { size, completed: false } => {
                self.asked.insert(event.address);
                (&BOTH[..1], size)
            }
            Fact::UnknownFree { size, .. } if self.asked.remove(&event.address) => {
                (&BOTH[1..], size)
            }
            Fact::UnknownFree { size, .. } => (BOTH, size),
            Fact::Oom(request) => (&[Op::Oom], request.size),
            Fact::SegmentObtained { .. } | Fact::SegmentReleased { .. } => {
                (&[event.op], event.size)
            }
            Fact::EmptyCache { .. } => return self.emptying = Some(seen.tid()),
            _ => return,
        };
        self.events.extend(ops.iter().map(|&op| Event { op, size, ..event }));
        if self.events.len() > 2 * MAX_EVENTS {
            self.events.drain(..self.events.len() - MAX_EVENTS - 1);
        }
    }
}

struct Output<'a> {
    pickler: Pickler<'a>,
    timeline: &'a Timeline,
    pid: u32,
    outlines: &'a Outlines,
    stacks: FxHashMap<StackId, Memo>,
    frames: FxHashMap<Frame<'a>, Memo>,
}

impl Output<'_> {
    fn segment(&mut self, device: u8, view: &SegmentView) {
        let live = || view.used().filter(|block| block.state == State::Live);
        self.pickler.begin_dict();
        self.integers(&[
            ("device", device.into()),
            ("address", view.segment.address),
            ("total_size", view.segment.size),
            ("allocated_size", live().map(|block| block.size).sum()),
            ("active_size", view.used().map(|block| block.size).sum()),
            ("requested_size", view.used().map(|block| block.tensor.requested).sum()),
            ("stream", view.segment.stream),
        ]);
        self.pickler.text("segment_type").text(if view.kind.small { "small" } else { "large" });
        self.pickler.text("is_expandable").boolean(view.kind.is_expandable());
        self.pool("segment_pool_id", view.segment.pool);
        self.stack(view.segment.stack);
        self.pickler.text("blocks").begin_list();
        view.blocks.iter().for_each(|block| self.block(device, block));
        self.pickler.end_list().end_dict();
    }

    fn block(&mut self, device: u8, block: &BlockView) {
        let (state, tensor) = match block.state {
            State::Live => ("active_allocated", block.tensor),
            State::Pending => ("active_pending_free", block.tensor),
            State::Free => ("inactive", Default::default()),
        };
        self.pickler.begin_dict().text("state").text(state);
        self.integers(&[
            ("address", block.address),
            ("size", block.size),
            ("requested_size", tensor.requested),
        ]);
        if block.state != State::Free {
            self.category(device, &tensor);
        }
        self.stack(tensor.stack);
        self.pickler.end_dict();
    }

    fn entry(&mut self, event: &Event, zero_ns: Option<u64>, has_pools: bool) {
        self.pickler.begin_dict().text("action").text(event.op.name());
        let address = if event.op == Op::Oom { "device_free" } else { "addr" };
        self.integers(&[(address, event.address), ("size", event.size), ("stream", event.stream)]);
        if let Some(zero_ns) = zero_ns {
            self.integers(&[("time_us", zero_ns.saturating_add(event.time_ns) / 1000)]);
        }
        if has_pools && event.pool != 0 {
            self.pool("pool_id", event.pool);
        }
        if event.op == Op::Alloc {
            let Event { size, stack, time_ns, .. } = *event;
            self.category(event.device.unwrap_or(0), &Tensor { requested: size, stack, time_ns });
        }
        // PyTorch's trace does not tell `empty_cache()` from a retry. Its tools pass over this key.
        if matches!(event.op, Op::SegmentFree | Op::SegmentUnmap)
            && event.flags.has(Flags::IN_EMPTY_CACHE)
        {
            self.integers(&[("in_empty_cache", 1)]);
        }
        self.stack(event.stack);
        self.pickler.end_dict();
    }

    /// PyTorch's viewer colours tensors by this key.
    fn category(&mut self, device: u8, tensor: &Tensor) {
        if let Some(outline) = self.outlines.find(self.pid, device, tensor.time_ns) {
            self.pickler.text("category").text(outline.program.category(tensor).name());
        }
    }

    fn integers(&mut self, fields: &[(&'static str, u64)]) {
        for &(name, value) in fields {
            self.pickler.text(name).integer(value);
        }
    }

    fn pool(&mut self, name: &'static str, pool: u64) {
        self.pickler.text(name).pair(pool >> 32, pool & 0xffff_ffff);
    }

    fn stack(&mut self, stack: StackId) {
        let pickler = self.pickler.text("frames");
        if let Some(&memo) = self.stacks.get(&stack) {
            pickler.recall(memo);
            return;
        }
        pickler.begin_list();
        for frame in self.timeline.symbols.frames(stack) {
            if let Some(&memo) = self.frames.get(&frame) {
                pickler.recall(memo);
                continue;
            }
            pickler
                .begin_dict()
                .text("name")
                .text(frame.function)
                .text("filename")
                .text(frame.file);
            self.frames.insert(
                frame,
                pickler.text("line").integer(frame.line.into()).end_dict().remember(),
            );
        }
        self.stacks.insert(stack, pickler.end_list().remember());
    }
}
