mod advice;
mod job;

use super::Outcome::{Fails, Fits, Marginal};
use super::*;
use crate::simulator::OutOfMemory;
use crate::units::MIB;
use ingcap::{Event, Lost, Note, Op};
use job::{CARD_MIB, Ended, Job};
use std::collections::BTreeMap;

const EXPANDABLE: &str = "expandable_segments:True";

fn everything() -> Options {
    Options { changes: Change::ALL.to_vec(), ..Options::default() }
}

fn record(mut job: Job, script: impl Fn(&mut Job) -> Ended, options: &Options) -> WhatIf {
    let ended = script(&mut job);
    job.what_if(ended, options).unwrap()
}

fn run<'a>(result: &'a WhatIf, conf: &str) -> &'a Trial {
    result.runs.iter().find(|run| run.conf == conf).unwrap()
}

fn changed(result: &WhatIf, change: Change) -> &Trial {
    result.changes.iter().find(|run| run.change == Some(change)).unwrap()
}

/// 30 MiB stay in each of six 2,400 MiB segments. Then it asks for 2,500 MiB, with 1,100 free.
fn pinning(job: &mut Job) -> Ended {
    job.share_with(500);
    let warm = [(); 6].map(|()| job.alloc(2400).unwrap());
    warm.into_iter().for_each(|key| job.free(key));
    let mut scratch = Vec::new();
    for _ in 0..6 {
        scratch.push(job.alloc(2370)?);
        job.alloc(30)?;
    }
    scratch.into_iter().for_each(|key| job.free(key));
    job.scratch(2500)
}

/// Requests of mixed sizes and lifetimes, of which at most `admitted` MiB are alive.
fn serving(job: &mut Job, seed: u64, admitted: u64, requests: usize) -> Ended {
    let (mut rng, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
    job.share_with(500);
    for _ in 0..requests {
        let mib = (10.0 * rng.f64()).exp2() as u64;
        live.push((job.alloc(mib)?, mib));
        while live.iter().map(|(_, mib)| mib).sum::<u64>() > admitted {
            job.free(live.swap_remove(rng.usize(..live.len())).0);
        }
    }
    Ok(())
}

#[test]
fn fragmentation_gets_a_line_to_paste_that_keeps_other_settings() {
    let result = record(Job::new("pinned_num_register_threads:8"), pinning, &everything());
    assert_eq!((result.fidelity.matched, result.fidelity.allocations), (18, 18));
    let best = &result.runs[0];
    assert_eq!(
        (best.conf.as_str(), best.outcome),
        ("pinned_num_register_threads:8,expandable_segments:True", Fits)
    );
    let own = run(&result, "pinned_num_register_threads:8");
    assert_eq!((own.outcome, own.headroom), (Fails, Some(-1400 * MIB as i64)));
    assert!(result.changes.is_empty() && result.caveats.is_empty());
}

#[test]
fn the_smallest_card_has_room_for_what_lay_outside_the_allocator() {
    let options = Options { smallest_capacity: true, ..Options::default() };
    let result = record(Job::new(""), pinning, &options);
    for (conf, mib) in [("", 14_400 + 2500 + 500), (EXPANDABLE, 14_400 + 500)] {
        let smallest = run(&result, conf).smallest_capacity.unwrap() / MIB;
        assert!((mib..mib + mib / 190).contains(&smallest), "{conf}: {smallest}");
    }
    let smaller = Options { capacity: Some(Capacity::Exact(14_800 * MIB)), ..Options::default() };
    assert!(record(Job::new(""), pinning, &smaller).runs.iter().all(|run| run.outcome == Fails));
}

#[test]
fn a_leak_is_not_fixed_by_a_bigger_card() {
    let leak = |job: &mut Job| loop {
        job.scratch(1000)?;
        job.alloc(100)?;
    };
    let result = record(
        Job::new(""),
        leak,
        &Options { capacity: Some(Capacity::Exact(3 * CARD_MIB * MIB)), ..everything() },
    );
    assert!(
        result.runs.iter().all(|run| matches!(
            run.reason,
            Some(Reason::SteadyRise(_) | Reason::ClimbCutShort(_))
        )),
        "{result:#?}"
    );
}

#[test]
fn a_caught_oom_is_no_failure() {
    let script = |job: &mut Job| {
        job.scratch(1000)?;
        assert!(job.alloc(2 * CARD_MIB).is_err());
        (0..20).try_for_each(|_| job.scratch(1000))
    };
    let result = record(Job::new(""), script, &Options::default());
    assert!(!result.died && result.runs.iter().all(|run| run.outcome == Fits));
    assert_eq!((result.fidelity.matched, run(&result, EXPANDABLE).caught_ooms), (21, 1));
    assert_eq!(result.caveats, [Caveat::CaughtOoms(1)]);
}

#[test]
fn with_no_capacity_recorded_none_is_invented() {
    let result = record(Job::new(""), |job| job.scratch(1100), &Options::default());
    assert!(result.limit.is_none() && result.runs.iter().all(|run| run.headroom.is_none()));
    let padded = run(&result, "roundup_power2_divisions:4");
    assert_eq!((padded.outcome, padded.peak_reserved), (Marginal, 1280 * MIB));
    assert_eq!(run(&result, EXPANDABLE).outcome, Fits);
}

#[test]
fn capacity_follows_a_neighbour() {
    let script = |job: &mut Job| {
        job.share_with(0);
        job.scratch(12_000)?;
        job.empty_cache();
        job.share_with(10_000);
        job.scratch(7000)
    };
    let result = record(Job::new(""), script, &everything());
    assert_eq!(result.limit, Some(6000 * MIB));
    assert_eq!(run(&result, EXPANDABLE).reason, Some(Reason::Fails(FailurePoint::SameRequest)));
}

#[test]
fn only_removing_the_fraction_helps_a_job_that_limits_itself() {
    let script = |job: &mut Job| {
        job.share_with(500);
        job.limit_to(0.1);
        (0..10).try_for_each(|_| job.scratch(1000))?;
        job.scratch(2000)
    };
    let result = record(Job::new(""), script, &everything());
    assert!(result.runs.iter().all(|run| run.outcome == Fails));
    assert_eq!((result.changes.len(), changed(&result, Change::NoFraction).outcome), (1, Fits));
}

#[test]
fn a_retry_that_waited_for_deferred_frees_is_replayed_exactly() {
    let script = |job: &mut Job| {
        job.share_with(500);
        (0..20).try_for_each(|_| job.alloc(2000).map(|key| job.defer(key)))
    };
    let result = record(Job::new(""), script, &everything());
    assert_eq!((result.fidelity.matched, run(&result, "").retries), (20, 2));
    let prompt = changed(&result, Change::NoDeferral);
    assert_eq!((prompt.peak_reserved, prompt.retries), (2000 * MIB, 0));
}

#[test]
fn streams_and_pools_can_be_merged() {
    for change in [Change::OneStream, Change::SharedPool] {
        let script = |job: &mut Job| {
            (1..).try_for_each(|turn| {
                *(if change == Change::OneStream { &mut job.stream } else { &mut job.pool }) = turn;
                job.scratch(2000)?;
                job.alloc(2).map(drop)
            })
        };
        let merged = changed(&record(Job::new(""), script, &everything()), change).clone();
        assert_eq!(merged.outcome, Fits, "{merged:?}");
        assert!(merged.peak_reserved <= 4000 * MIB);
    }
}

#[test]
fn idle_cache_that_starved_a_library_can_be_emptied_first() {
    let script = |job: &mut Job| {
        job.share_with(500);
        (0..5).try_for_each(|_| job.scratch(15_000))?;
        job.refused_outside(1000);
        Err(OutOfMemory { short_by: 0 })
    };
    let result = record(Job::new(""), script, &everything());
    assert_eq!(run(&result, EXPANDABLE).outcome, Fails);
    let emptied = changed(&result, Change::EmptyCacheFirst);
    assert_eq!((emptied.outcome, emptied.spare_at_oom), (Fits, Some(14_500 * MIB)));
}

#[test]
fn fragmentation_from_before_the_recording_earns_no_promise() {
    let mut job = Job::new("");
    job.since_ns = Some(crate::units::SECOND / 2);
    let result = record(job, pinning, &Options::default());
    assert_eq!(run(&result, "").outcome, Fails);
    assert_eq!(run(&result, EXPANDABLE).outcome, Marginal);
    assert!(result.caveats.contains(&Caveat::BeginsMidRun));
}

#[test]
fn a_poor_match_earns_no_promise() {
    let mut job = Job::new("roundup_power2_divisions:2");
    job.note(Note::Settings(ingcap::Settings { pid: 7, text: String::new() }));
    job.note(Note::Lost(Lost { events: 1, cause: String::new() }));
    let result = record(job, |job| serving(job, 0, 6000, 300), &Options::default());
    assert!(result.fidelity.matched < 285);
    assert!(result.runs.iter().all(|run| run.recorded || run.outcome == Marginal));
}

#[test]
fn an_unnamed_pytorch_is_told_by_its_ties() {
    for torch in ["2.8.0", "2.12.0", "2.14.0"] {
        let mut job = Job::on("", torch);
        job.torch = "";
        let result = record(
            job,
            |job| serving(job, 1, 6000, 1000),
            &Options { confs: vec![String::new()], ..Options::default() },
        );
        assert_eq!(result.fidelity.matched, 1000, "{torch}");
    }
}

#[test]
fn settings_that_cannot_be_replayed_are_named() {
    let mut job = Job::on("", "2.4.1");
    let ended = job.scratch(1);
    let options =
        Options { confs: vec!["max_non_split_rounding_mb:64".into()], ..Options::default() };
    assert!(job.what_if(ended, &options).unwrap_err().to_string().contains("needs PyTorch 2.6"));
    let result =
        record(Job::new("backend:cudaMallocAsync"), |job| job.scratch(1), &Options::default());
    assert!(result.runs.is_empty() && result.unavailable == Some(Unavailable::AsyncBackend));
}

/// Jobs that die early under the defaults and would have gone on for much longer. Counts each
/// prediction by its outcome and by whether the whole job runs.
fn predictions(jobs: u64, requests: usize) -> BTreeMap<(Outcome, bool), u64> {
    let mut counts = BTreeMap::new();
    for seed in 0..jobs {
        let script =
            |job: &mut Job| serving(job, 1000 + seed, 10_500 + 4000 * seed / jobs, requests);
        let result = record(Job::new(""), script, &Options::default());
        for run in result.runs.iter().filter(|run| result.died && !run.recorded) {
            *counts.entry((run.outcome, script(&mut Job::new(&run.conf)).is_ok())).or_default() +=
                1;
        }
    }
    counts
}

#[test]
fn a_promise_holds_beyond_the_end_of_the_recording() {
    let counts = predictions(12, 2000);
    assert!(
        !counts.contains_key(&(Fits, false)) && !counts.contains_key(&(Fails, true)),
        "{counts:?}"
    );
    assert!(counts[&(Fits, true)] >= 12, "{counts:?}");
}

#[test]
#[ignore = "takes a minute; it measures the figure in docs/simulator.md"]
fn broken_promises_are_rare() {
    let counts = predictions(200, 5000);
    println!("{counts:?}");
    assert!(50 * counts.get(&(Fits, false)).unwrap_or(&0) < counts[&(Fits, true)]);
}

#[test]
fn nonsense_events_give_a_result() {
    let confs = [
        "",
        EXPANDABLE,
        "max_split_size_mb:99999999999999999,roundup_power2_divisions:4",
        "large_segment_size_mb:-1,expandable_segments:True",
    ];
    let numbers = [0, 1, 512, MIB, 2 * MIB, 20 * MIB, 40 * MIB, 1 << 40, 1 << 57, u64::MAX];
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut job = Job::on(confs[rng.usize(..confs.len())], "2.16.0");
        job.since_ns = rng.bool().then_some(30 * crate::units::SECOND);
        for _ in 0..60 {
            let op = if rng.u8(..8) == 0 {
                Op::ALL[rng.usize(..Op::ALL.len())]
            } else {
                Op::from_code(rng.u16(1..12))
            };
            let [address, size] = [(); 2].map(|()| numbers[rng.usize(..numbers.len())]);
            let (stream, pool, result) = (rng.u64(..2), rng.u64(..3), 2 * rng.i32(0..2));
            job.write(op, Event { address, size, stream, pool, result, ..Event::default() });
        }
        job.write(Op::Alloc, Event::default());
        let capacity = rng.bool().then(|| Capacity::Exact(numbers[rng.usize(1..8)]));
        let options = Options { capacity, smallest_capacity: seed % 10 == 0, ..everything() };
        let result = job.what_if(Err(OutOfMemory { short_by: 0 }), &options).unwrap();
        assert!(!result.runs.is_empty() && result.fidelity.matched <= result.fidelity.allocations);
    }
}
