//! Five minutes of a job with several things wrong, which dies with 60% of its GPU in use.

use super::training::{STEP_NS, Story};
use crate::units::{GIB, KIB, MIB};
use ingcap::{Event, Op};

const STEPS: u64 = 980;
const BUFFERS_PER_STEP: u64 = 5;
const NEVER_FREED: u64 = 206;
const EVALUATE_EVERY: u64 = 140;
const EXTENSION: &str = "libpointops.so";

pub(super) fn incident(job: &mut Story) -> Option<()> {
    job.load_model(47 * GIB);
    for step in 1..=STEPS {
        job.step(96 * MIB)?;
        extension(job, step);
        if step % 10 == 0 {
            job.compete_for_cpu(10 * STEP_NS, STEP_NS * 4 / 5);
        }
        if step % EVALUATE_EVERY == 0 {
            evaluate(job, step / EVALUATE_EVERY)?;
        }
    }
    Some(())
}

/// Each evaluation has longer inputs than the last, and leaves a small result in its big segment.
fn evaluate(job: &mut Story, round: u64) -> Option<()> {
    let size = if round * EVALUATE_EVERY < STEPS { 4 * GIB + round * 96 * MIB } else { 6 * GIB };
    let [logits, scores, kept] =
        ["train.py:112:evaluate", "train.py:115:evaluate", "train.py:118:evaluate"]
            .map(|frame| job.line(frame));
    let logits = job.alloc(logits, size)?;
    job.free([logits]);
    let scores = job.alloc(scores, size - 48 * MIB)?;
    job.alloc(kept, 48 * MIB)?;
    job.free([scores]);
    Some(())
}

/// A native extension with no pool. It frees most of its buffers, and its calls get slower.
fn extension(job: &mut Story, step: u64) {
    let [buffers, index, table] =
        ["pointops.py:44:neighbours", "pointops.py:51:neighbours", "pointops.py:70:sample"]
            .map(|frame| job.stack(&[frame, "train.py:101:train_step", super::training::MAIN]));
    let forgets = step * NEVER_FREED / STEPS != (step - 1) * NEVER_FREED / STEPS;
    for number in 0..BUFFERS_PER_STEP {
        let leaked = forgets && number == 0;
        let size =
            if leaked { job.rng.u64(12 * MIB..20 * MIB) } else { (4 * KIB) << job.rng.u32(0..=16) };
        let duration_ns = match job.rng.u64(0..100) {
            0..8 if step > STEPS * 2 / 3 => 6_480_000,
            0..3 if step > STEPS / 3 => 2_000_000,
            _ => job.rng.u64(180_000..220_000),
        };
        let call = Event {
            op: Op::CudaMalloc,
            size,
            duration_ns,
            stack: if leaked { index } else { buffers },
            ..Event::default()
        };
        if let Some(held) = job.call(EXTENSION, call).filter(|_| !leaked) {
            job.call(EXTENSION, Event { op: Op::CudaFree, duration_ns: 320_000, ..held });
        }
    }
    let call = Event {
        op: Op::CuMemAlloc,
        size: 8 * MIB,
        duration_ns: 190_000,
        stack: table,
        ..Event::default()
    };
    if step.is_multiple_of(20)
        && let Some(held) = job.call(EXTENSION, call)
    {
        job.call(EXTENSION, Event { op: Op::CuMemFree, ..held });
    }
}
