//! Writes a large synthetic training run, for the benchmark in `tests/bench`.

use clap::Parser;
use ingero_analyze::synthetic::{GPU_BYTES, Job, Tensor};
use std::fs::File;
use std::path::PathBuf;

const LAYERS: usize = 24;
/// The longest step.
const TOKENS: u64 = 1 << 16;
const OPERATORS: usize = 16;
/// Each operator allocates three tensors a step, and each tensor makes three events.
const EVENTS_PER_STEP: u64 = (LAYERS * OPERATORS * 9) as u64;

#[derive(Parser)]
struct Args {
    output: PathBuf,
    #[arg(long)]
    events: u64,
    /// Blocks that each process keeps throughout
    #[arg(long, default_value_t = 600)]
    live: u64,
    #[arg(long, default_value_t = 1)]
    processes: u32,
    /// End with an OOM from fragmentation, so that `explain` has to replay
    #[arg(long)]
    oom: bool,
    /// Give each step sizes of its own, so that none repeats another
    #[arg(long)]
    varying: bool,
}

fn main() -> std::io::Result<()> {
    let args = Args::parse();
    let mut job = Job::new(File::create(&args.output)?, 7, args.processes)?;
    let mut stack = |operator: usize, line: usize| {
        let innermost =
            format!("torch/nn/functional.py:{}:operator_{operator}", 100 * operator + line);
        let callers = (0..6).flat_map(|depth| {
            let own =
                format!("model.py:{}:forward", 100 * depth + if depth < 2 { operator } else { 0 });
            [
                own,
                "torch/nn/modules/module.py:1790:_call_impl".into(),
                "torch/nn/modules/module.py:1779:_wrapped_call_impl".into(),
            ]
        });
        let frames: Vec<String> =
            [innermost].into_iter().chain(callers).chain(["train.py:92:<module>".into()]).collect();
        job.stack(&frames.iter().map(String::as_str).collect::<Vec<_>>())
    };
    let stacks: Vec<_> =
        (0..OPERATORS).map(|operator| [0, 1].map(|line| stack(operator, line))).collect();
    let sizes: Vec<u64> =
        (0..OPERATORS).map(|_| job.rng.u64(1..8) * (1024 << job.rng.u32(0..14))).collect();
    let backward = job.stack(&[
        "torch/autograd/graph.py:829:_engine_run_backward",
        "torch/autograd/__init__.py:354:backward",
        "torch/_tensor.py:631:backward",
        "train.py:94:<module>",
    ]);
    let weights = job.stack(&["train.py:31:<module>"]);

    for process in 0..args.processes {
        job.switch_to(process);
        for _ in 0..args.live {
            let size = job.rng.u64(1..(GPU_BYTES / args.live));
            job.alloc(weights, size);
        }
    }
    for step in 0..args.events.div_ceil(EVENTS_PER_STEP) {
        job.switch_to((step % u64::from(args.processes)) as u32);
        let tokens = if args.varying { job.rng.u64(TOKENS / 2..TOKENS) } else { TOKENS };
        let sizes: Vec<u64> = sizes.iter().map(|size| size * tokens / TOKENS).collect();
        let operators = || (0..LAYERS).flat_map(|_| stacks.iter().zip(&sizes));
        let mut saved: Vec<Option<Tensor>> = Vec::new();
        for (stack, &size) in operators() {
            let scratch = job.alloc(stack[0], size / 2);
            saved.push(job.alloc(stack[1], size));
            job.free(scratch);
        }
        for (_, &size) in operators().rev() {
            let gradient = job.alloc(backward, size);
            job.free(saved.pop().flatten().into_iter().chain(gradient));
        }
        job.wait(20_000_000);
    }
    if args.oom {
        // A small tensor pins a large segment, and then a larger request finds no room.
        let (large, small) = (GPU_BYTES >> 2 >> 21 << 21, 64 << 20);
        job.empty_cache(weights);
        let tensor = job.alloc(weights, large);
        job.free(tensor);
        let scratch = job.alloc(weights, large - small);
        job.alloc(stacks[0][0], small);
        job.free(scratch);
        job.alloc(weights, large / 4 * 5);
    }
    job.exit(args.oom.into());
    job.finish().map(drop)
}
