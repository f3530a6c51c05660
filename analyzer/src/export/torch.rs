//! Writes one process as the snapshot that PyTorch would have dumped at its OOM, or at its end.

use super::pickler::{Memo, Pickler};
use crate::input::recording::Recording;
use crate::state::{Fact, Follower, Seen, Until};
use crate::timeline::{BlockView, History, Position, SegmentView, State, Timeline};
use anyhow::Result;
use ingcap::{Event, Frame, Missing, Op, StackId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::ControlFlow;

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
    let mut out = Output {
        pickler: Pickler::new(),
        timeline,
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
    out.pickler.text("external_annotations").begin_list().end_list().end_dict();
    Ok(Snapshot { pickle: out.pickler.finish(), clipped })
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
        let (mut part, mut asked) = (Vec::new(), FxHashSet::default());
        let until = if span == at.span { Until::Position(at) } else { Until::EndOfSpan(span) };
        let mut follower = Follower::new(recording, span).only([main.pid]).with_both_steps();
        follower.run(recording, until, |seen| {
            if !seen.restated && seen.time_ns() >= from_ns {
                translate(seen, &mut asked, &mut part);
            }
            if part.len() > 2 * MAX_EVENTS {
                part.drain(..part.len() - MAX_EVENTS - 1);
            }
            ControlFlow::<()>::Continue(())
        })?;
        count += part.len();
        parts.push(part);
    }
    let skipped = count.saturating_sub(MAX_EVENTS);
    Ok((parts.into_iter().rev().flatten().skip(skipped).collect(), skipped > 0))
}

/// PyTorch always gives both steps of a free, each with its size. `asked` has the blocks of
/// unknown origin for which only the first was given.
fn translate(seen: &Seen, asked: &mut FxHashSet<u64>, trace: &mut Vec<Event>) {
    const BOTH: &[Op] = &[Op::FreeRequested, Op::FreeCompleted];
    let event = seen.recorded();
    let (ops, size): (&[Op], _) = match seen.fact {
        Fact::Alloc(block) => (&[Op::Alloc], block.tensor.requested),
        Fact::Free(block) => (BOTH, block.tensor.requested),
        Fact::FreeDeferred(block) => (&BOTH[..1], block.tensor.requested),
        Fact::FreeCompleted(block) => (&BOTH[1..], block.tensor.requested),
        Fact::UnknownFree { size, completed: false } => {
            asked.insert(event.address);
            (&BOTH[..1], size)
        }
        Fact::UnknownFree { size, .. } if asked.remove(&event.address) => (&BOTH[1..], size),
        Fact::UnknownFree { size, .. } => (BOTH, size),
        Fact::Oom(request) => (&[Op::Oom], request.size),
        Fact::SegmentObtained { .. } | Fact::SegmentReleased { .. } => (&[event.op], event.size),
        _ => return,
    };
    trace.extend(ops.iter().map(|&op| Event { op, size, ..*event }));
}

struct Output<'a> {
    pickler: Pickler<'a>,
    timeline: &'a Timeline,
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
        view.blocks.iter().for_each(|block| self.block(block));
        self.pickler.end_list().end_dict();
    }

    fn block(&mut self, block: &BlockView) {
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
        self.stack(event.stack);
        self.pickler.end_dict();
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
