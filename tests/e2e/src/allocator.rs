//! What is recorded of PyTorch's allocator.

use crate::capture::notes;
use crate::harness::{Lab, MIB, PYTHON, Running, output_of, script};
use crate::modes::attach_to;
use ingcap::{Flags, Missing, Op};
use serde_json::{Value, json};
use std::process::Command;

fn every_event(version: &str, configure: impl FnOnce(&mut Command)) {
    let lab = Lab::with_torch(version);
    let mut command = lab.recording(&[], "every_event");
    command.env("PYTORCH_CUDA_ALLOC_CONF", "roundup_power2_divisions:2").env("API_TOKEN", "x");
    configure(&mut command);
    let (capture, told) = lab.run(&mut command);

    let has_pools = version != "2.4.1";
    let (pool, in_gc, emptying) = (7 * u64::from(has_pools), Flags::IN_GC, Flags::IN_EMPTY_CACHE);
    let none = Flags::NONE;
    let expected = [
        (Op::SegmentAlloc, 2 * MIB, 0, 0, none),
        (Op::Alloc, 1000, 0, 0, none),
        (Op::SegmentAlloc, 32 * MIB, 32, 0, none),
        (Op::Alloc, 30 * MIB, 32, 0, none),
        (Op::FreeRequested, 30 * MIB, 32, 0, none),
        (Op::FreeCompleted, 1000, 0, 0, none),
        (Op::EmptyCache, 0, 0, 0, none),
        (Op::FreeCompleted, 30 * MIB, 32, 0, emptying),
        (Op::SegmentFree, 32 * MIB, 32, 0, emptying),
        (Op::SegmentFree, 2 * MIB, 0, 0, emptying),
        (Op::SegmentAlloc, 20 * MIB, 0, pool, none),
        (Op::Alloc, 5 * MIB, 0, pool, none),
        (Op::FreeCompleted, 5 * MIB, 0, 0, none),
        (Op::Alloc, 5 * MIB, 0, pool, none),
        (Op::FreeCompleted, 5 * MIB, 0, 0, none),
        (Op::SegmentAlloc, 2 * MIB, 0, 0, none),
        (Op::Alloc, 2000, 0, 0, none),
        (Op::PoolRelease, 0, 0, 7, none),
        (Op::Alloc, 4096, 0, 0, none),
        (Op::FreeCompleted, 4096, 0, 0, in_gc),
    ];
    let seen = capture.events.iter().filter(|event| !event.op.is_call());
    assert_eq!(
        Vec::from_iter(seen.map(|it| (it.op, it.size, it.stream, it.pool, it.flags))),
        expected
    );
    assert_eq!(
        json!([capture.of(Op::Alloc)[0].address, capture.of(Op::FreeRequested)[0].address]),
        told[0]
    );
    assert_eq!(capture.gaps(Missing::Pools).is_empty(), has_pools);

    let (outer, inner) = (capture.of(Op::CudaFree)[0], capture.of(Op::CuMemFree)[0]);
    assert_eq!((capture.library(outer), outer.flags), ("libc10_cuda.so", emptying));
    assert_eq!(inner.flags, emptying | Flags::NESTED);
    assert_eq!(notes!(capture, MemoryCap)[0].fraction, Some(0.123));
    let settings = Vec::from_iter(notes!(capture, Settings).iter().map(|it| it.text.as_str()));
    assert_eq!(settings, ["roundup_power2_divisions:2", "max_split_size_mb:64"]);

    let process = capture.process(outer.pid);
    assert!(process.torch.starts_with(version) && process.python.starts_with("3."));
    assert_eq!(process.backend, "native");
    assert!(process.environment.iter().all(|(name, _)| name != "API_TOKEN"));
    assert_eq!(capture.exit(outer.pid).code, Some(0));
}

#[test]
#[ignore = "needs root and PyTorch's wheels"]
fn records_every_event_of_each_release() {
    for version in ["2.4.1", "2.8.0", "2.11.0", "2.16.0"] {
        every_event(version, |_| {});
    }
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn records_the_same_through_perf_events() {
    every_event("2.11.0", |command| _ = command.env("INGERO_RECORD_PERF_UPROBES", "1"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_recorded_job_can_catch_its_oom_and_carry_on() {
    let lab = Lab::new();
    let (capture, told) = lab.run(&mut lab.recording(&[], "catch_oom"));
    assert_eq!(told, ["caught", "caught", "caught", "carried on"]);
    assert_eq!(
        (capture.sizes(Op::Oom), capture.sizes(Op::Alloc)),
        (vec![100 << 30; 3], vec![1 << 30])
    );
    let oom = capture.of(Op::Oom)[0];
    assert_eq!((oom.address, &capture.frames(oom)[1][2]), (80 << 30, &json!("catch_oom")));
    assert!(capture.of(Op::CudaMalloc)[0].is_refusal());
}

#[test]
#[ignore = "needs root and PyTorch's wheels"]
fn only_settings_that_the_allocator_applied_are_recorded() {
    for (version, applied) in [("2.9.1", ""), ("2.11.0", "expandable_segments:True")] {
        let lab = Lab::with_torch(version);
        let mut command = lab.recording(&[], "catch_oom");
        let (capture, _) = lab.run(command.env("PYTORCH_ALLOC_CONF", "expandable_segments:True"));
        assert_eq!(capture.of(Op::SegmentMap).is_empty(), applied.is_empty(), "{version}");
        assert_eq!(Vec::from_iter(notes!(capture, Settings).iter().map(|it| &it.text)), [applied]);

        let mut job = lab.command(PYTHON);
        job.args([&script("cases"), "on_request"])
            .env("PYTORCH_ALLOC_CONF", "expandable_segments:True");
        let mut job = Running::start(&mut job);
        let mut recorder = attach_to(&lab, &mut job, &["--force"]);
        job.proceed();
        job.succeeds();
        recorder.succeeds();
        assert_eq!(notes!(lab.capture(), Settings)[0].text, applied, "attached late to {version}");
    }
}

fn assert_counters_at_the_oom_match(lab: &Lab, settings: &str) {
    let mut command = lab.recording(&["--force"], "mixed");
    let output = command.env("PYTORCH_CUDA_ALLOC_CONF", settings).output().unwrap();
    let own: Value = serde_json::from_slice(&output.stdout).unwrap();
    let report = lab.explain("run.ingcap");
    let (allocator, focus) = (&report["allocators"][0], &report["allocators"][0]["focus"]);
    assert_eq!((&allocator["allocations"], &focus["at"]), (&json!(1500), &json!("oom")));
    for name in ["allocated", "reserved", "inactive_split"] {
        assert_eq!(focus[format!("{name}_bytes")], own[name], "{name} with {settings:?}");
    }
    for name in ["peak_allocated", "peak_reserved"] {
        assert_eq!(allocator[format!("{name}_bytes")], own[name], "{name} with {settings:?}");
    }
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn the_report_has_pytorchs_own_counters() {
    for settings in ["", "expandable_segments:True"] {
        assert_counters_at_the_oom_match(&Lab::new(), settings);
    }
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_stripped_build_still_gives_the_counters_and_says_what_is_missing() {
    let mut lab = Lab::new();
    lab.copy_torch();
    output_of(lab.command("strip").args(["torch/lib/libc10_cuda.so", "torch/lib/libc10.so"]));
    assert_counters_at_the_oom_match(&lab, "");
    let capture = lab.capture();
    assert!(capture.gaps(Missing::Pools).contains("stripped"));
    assert_eq!(capture.frames(capture.of(Op::Alloc)[0])[1][2], "shuffle");
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn the_async_backend_is_named() {
    let lab = Lab::new();
    let mut command = lab.recording(&[], "async_backend");
    let (capture, _) = lab.run(command.env("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"));
    assert_eq!(notes!(capture, Process).last().unwrap().backend, "cudaMallocAsync");
    assert!(capture.gaps(Missing::Tensors).contains("cudaMallocAsync"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn the_driver_level_has_only_calls_and_no_stack_has_no_stacks() {
    let lab = Lab::new();
    let (capture, _) =
        lab.run(&mut lab.recording(&["--level", "driver", "--no-stack"], "every_event"));
    assert_eq!(capture.sizes(Op::CudaMalloc), [2 * MIB, 30 * MIB, 20 * MIB, 2 * MIB]);
    assert!(
        capture.events.iter().all(|event| event.op.is_call() && capture.frames(event).is_empty())
    );
    assert!(capture.gaps(Missing::Tensors).contains("--level driver"));
    assert!(capture.gaps(Missing::Stacks).contains("--no-stack"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_tight_loop_loses_nothing_and_stays_small() {
    let lab = Lab::new();
    // Preloading slows the loop so little that it outruns a drain built without optimisation. With a
    // ring that holds all of it, the result does not depend on that race.
    let preloads = std::env::var("INGERO_TEST_ENGINE").is_ok_and(|engine| engine == "preload");
    let options: &[&str] = if preloads { &["--buffer", "64MiB"] } else { &[] };
    let (capture, _) = lab.run(&mut lab.recording(options, "tight_loop"));
    let sizes = capture.sizes(Op::Alloc);
    let expected = (0..100_000).map(|index| 256 << (index % 8));
    assert!(sizes.iter().copied().eq(expected), "{} allocations", sizes.len());
    assert_eq!((capture.of(Op::FreeCompleted).len(), capture.lost()), (100_000, 0));
    assert!(lab.path("run.ingcap").metadata().unwrap().len() <= 5 * 200_000);
}
