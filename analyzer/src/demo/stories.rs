//! One short story for each cause. Each gives `None` where the job dies.

use super::training::{MAIN, STEP_NS, Story};
use crate::units::{GIB, MIB, SECOND};
use ingcap::{Event, Flags, Op};

fn train(
    job: &mut Story,
    steps: u64,
    mut each: impl FnMut(&mut Story, u64) -> Option<()>,
) -> Option<()> {
    (0..steps).try_for_each(|step| job.step(GIB).and_then(|()| each(job, step)))
}

fn warm_up(job: &mut Story, model_bytes: u64) -> Option<()> {
    job.load_model(model_bytes);
    train(job, 10, |_, _| Some(()))
}

fn driver_alloc(job: &mut Story, library: &str, frame: &str, size: u64) -> Option<Event> {
    let stack = job.line(frame);
    job.call(
        library,
        Event { op: Op::CuMemAlloc, size, stack, duration_ns: 400_000, ..Event::default() },
    )
}

pub(super) fn healthy(job: &mut Story) -> Option<()> {
    job.load_model(24 * GIB);
    train(job, 60, |_, _| Some(()))
}

pub(super) fn fragmentation(job: &mut Story) -> Option<()> {
    job.load_model(40 * GIB);
    let [prefill, scratch, kept] =
        ["serve.py:61:prefill", "serve.py:66:prefill", "serve.py:72:remember"]
            .map(|frame| job.line(frame));
    for request in 0..12 {
        let size = 4 * GIB + request * 256 * MIB;
        let prefill = job.alloc(prefill, size)?;
        job.free([prefill]);
        let scratch = job.alloc(scratch, size - 20 * MIB)?;
        job.alloc(kept, 20 * MIB)?;
        job.free([scratch]);
        job.wait(2 * SECOND);
    }
    Some(())
}

pub(super) fn stream_pools(job: &mut Story) -> Option<()> {
    job.load_model(30 * GIB);
    let [work, result] = ["serve.py:40:handle", "serve.py:44:handle"].map(|frame| job.line(frame));
    for request in 1..=32 {
        job.stream = 0x5500_0000 + request * 0x40;
        let work = job.alloc(work, 3 * GIB)?;
        job.free([work]);
        job.alloc(result, 16 * MIB)?;
        job.wait(SECOND);
    }
    Some(())
}

pub(super) fn pending_frees(job: &mut Story) -> Option<()> {
    job.load_model(30 * GIB);
    let gather = job.line("shard.py:83:all_gather");
    for _ in 0..60 {
        let shard = job.alloc(gather, 2 * GIB)?;
        job.defer(shard);
        job.wait(STEP_NS);
    }
    Some(())
}

pub(super) fn private_pools(job: &mut Story) -> Option<()> {
    job.load_model(20 * GIB);
    let [hidden, output, prefill] =
        ["serve.py:27:capture", "serve.py:28:capture", "serve.py:61:prefill"]
            .map(|frame| job.line(frame));
    for graph in 1..=8 {
        (job.pool, job.stream) = (graph << 32, 0x5500_0040);
        let hidden = job.alloc(hidden, 6 * GIB)?;
        job.alloc(output, 64 << 10)?;
        job.free([hidden]);
        job.wait(SECOND);
    }
    (job.pool, job.stream) = (0, 0);
    job.alloc(prefill, 14 * GIB).map(drop)
}

pub(super) fn leak(job: &mut Story) -> Option<()> {
    job.load_model(48 * GIB);
    let metric = job.line("train.py:103:train_step");
    train(job, 400, |job, _| job.alloc(metric, 200 * MIB).map(drop))
}

pub(super) fn sawtooth(job: &mut Story) -> Option<()> {
    job.load_model(20 * GIB);
    let (state, mut garbage) = (job.line("hooks.py:19:on_step"), Vec::new());
    train(job, 90, |job, step| {
        garbage.push(job.alloc(state, GIB)?);
        if step % 24 == 23 {
            job.free_with(garbage.drain(..), Flags::IN_GC);
        }
        Some(())
    })
}

pub(super) fn capacity(job: &mut Story) -> Option<()> {
    warm_up(job, 56 * GIB)?;
    job.step(6 * GIB)
}

pub(super) fn fraction_cap(job: &mut Story) -> Option<()> {
    job.set_fraction(0.4);
    warm_up(job, 20 * GIB)?;
    job.step(2 * GIB)
}

pub(super) fn outside_allocator(job: &mut Story) -> Option<()> {
    job.load_model(30 * GIB);
    train(job, 200, |job, step| {
        driver_alloc(job, "libdecode.so", "video.py:35:decode", 640 * MIB);
        let frames = job.line("video.py:38:decode");
        let frames = job.alloc(frames, 2 * GIB + step * 32 * MIB)?;
        job.free([frames]);
        Some(())
    })
}

pub(super) fn cache_starves_driver(job: &mut Story) -> Option<()> {
    job.load_model(34 * GIB);
    (0..10).try_for_each(|_| job.step(6 * GIB))?;
    driver_alloc(job, "libnccl.so.2", "train.py:125:save_checkpoint", 4 * GIB).map(drop)
}

pub(super) fn other_processes(job: &mut Story) -> Option<()> {
    warm_up(job, 20 * GIB)?;
    job.set_neighbour(48 * GIB);
    train(job, 10, |_, _| Some(()))?;
    job.step(2 * GIB)
}

pub(super) fn churn(job: &mut Story) -> Option<()> {
    job.load_model(12 * GIB);
    let stack =
        job.stack(&["torch/cuda/memory.py:224:empty_cache", "train.py:99:train_step", MAIN]);
    train(job, 60, |job, _| {
        job.empty_cache(stack);
        Some(())
    })
}

pub(super) fn host_contention(job: &mut Story) -> Option<()> {
    job.load_model(24 * GIB);
    train(job, 60, |job, _| {
        job.compete_for_cpu(STEP_NS, STEP_NS / 4);
        Some(())
    })
}

/// Rank 5 of 8 alone keeps a metric.
pub(super) fn ranks(job: &mut Story) -> Option<()> {
    for rank in 0..8 {
        job.switch_to(rank);
        job.load_model(60 * GIB);
    }
    let metric = job.line("train.py:103:train_step");
    (0..8 * 100).try_for_each(|turn| {
        job.switch_to(turn % 8);
        job.step(GIB)?;
        if turn % 8 == 5 { job.alloc(metric, 400 * MIB).map(drop) } else { Some(()) }
    })
}
