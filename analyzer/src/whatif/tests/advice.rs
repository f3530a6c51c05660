//! Doubts are real, and no advice does harm.

use super::*;

#[test]
fn much_room_is_no_doubt_however_large_the_request() {
    // 16 MiB land in a cached segment of 9,000 MiB. Then it asks for 9,200.
    let script = |job: &mut Job| {
        job.share_with(500);
        job.scratch(9000)?;
        job.alloc(16)?;
        job.scratch(9200)
    };
    let result = record(Job::new(""), script, &Options::default());
    let best = &result.runs[0];
    assert_eq!((best.conf.as_str(), best.outcome), (EXPANDABLE, Fits));
    assert_eq!(best.headroom, Some((15_500 - 9220) * MIB as i64));
}

#[test]
fn a_tight_moment_that_the_job_survived_casts_no_doubt_on_emptying_the_cache() {
    let script = |job: &mut Job| {
        job.share_with(500);
        job.alloc(1)?;
        (0..5).try_for_each(|_| job.scratch(15_480))?;
        job.refused_outside(1000);
        Err(OutOfMemory { short_by: 0 })
    };
    let result = record(Job::new(""), script, &everything());
    let emptied = changed(&result, Change::EmptyCacheFirst);
    assert_eq!((emptied.outcome, emptied.headroom), (Fits, Some(14_498 * MIB as i64)));
}

#[test]
fn a_job_whose_tensor_grows_needs_its_empty_cache_or_expandable_segments() {
    let script = |job: &mut Job| {
        job.share_with(500);
        (1..=40).try_for_each(|turn| job.scratch(20 * turn).map(|()| job.empty_cache()))
    };
    let result = record(Job::new(""), script, &everything());
    let [safe, alone] = &result.changes[..] else { panic!("{:?}", result.changes) };
    assert!(alone.conf.is_empty() && alone.backfires() && alone.peak_reserved > 14_000 * MIB);
    assert!(safe.conf == EXPANDABLE && !safe.backfires() && safe.peak_reserved == 800 * MIB);
}

#[test]
fn expandable_segments_are_not_offered_to_a_pool_with_its_own_allocator() {
    let script = |job: &mut Job| {
        job.pool = 1;
        job.supply_from_library(20);
        job.alloc(20)?;
        job.pool = 0;
        pinning(job)
    };
    let old = record(Job::on("", "2.8.0"), script, &everything());
    assert!(old.runs.iter().chain(&old.changes).all(|trial| trial.conf != EXPANDABLE));
    let asked = record(Job::on("", "2.8.0"), script, &Options::trying(vec![EXPANDABLE.into()]));
    assert_eq!(asked.runs[0].reason, Some(Reason::PoolRejectsExpandable));
    let new = record(Job::on("", "2.10.0"), script, &everything());
    assert_eq!(run(&new, EXPANDABLE).reason, Some(Reason::PoolCannotExpand));
}

#[test]
fn neighbours_stay_behind_unless_they_are_asked_for() {
    let script = |job: &mut Job| {
        job.scratch(1000)?;
        job.share_with_neighbour(500, 10_000);
        (0..10).try_for_each(|_| job.scratch(1000))
    };
    let options = Options { capacity: Some(Capacity::Exact(4000 * MIB)), ..Options::default() };
    let alone = record(Job::new(""), script, &options);
    assert_eq!((alone.limit, run(&alone, "").outcome), (Some(3500 * MIB), Fits));
    assert!(alone.caveats.contains(&Caveat::NeighboursLeftBehind(10_000 * MIB)));
    let shared = record(Job::new(""), script, &Options { with_neighbours: true, ..options });
    assert_eq!(run(&shared, "").outcome, Fails);
}

#[test]
fn a_split_size_that_no_block_reaches_is_not_replayed_and_changes_nothing() {
    let script = |job: &mut Job| serving(job, 2, 6000, 300);
    let conf = "max_split_size_mb:2048";
    let result = record(Job::new(""), script, &Options::trying(vec![conf.into()]));
    let mut real = Job::new(conf);
    script(&mut real).unwrap();
    let (trial, stats) = (run(&result, conf), real.stats());
    assert_eq!((trial.peak_reserved, trial.retries), (stats.peak_reserved, stats.retries));
}

#[test]
fn a_curve_follows_the_recording_and_keeps_its_peaks() {
    let result = record(Job::new(""), |job| serving(job, 3, 6000, 3000), &Options::default());
    for trial in &result.runs {
        let highest = trial.curve.iter().map(|point| point.allocated).max();
        assert_eq!((trial.curve.len(), highest), (500, Some(trial.peak_allocated)));
        assert!(trial.curve.is_sorted_by(|a, b| a.at.events < b.at.events));
    }
}

#[test]
fn a_refused_call_that_names_no_size_needed_more_than_was_free() {
    let script = |job: &mut Job| {
        job.share_with(500);
        (0..5).try_for_each(|_| job.scratch(15_480))?;
        job.write(Op::CuMemAlloc, Event { result: 2, ..Event::default() });
        Err(OutOfMemory { short_by: 0 })
    };
    let result = record(Job::new(""), script, &everything());
    assert!(result.runs.iter().all(|trial| trial.outcome != Fits) && result.caveats.is_empty());
    assert_eq!(changed(&result, Change::EmptyCacheFirst).outcome, Fits);
}

#[test]
fn the_search_for_a_fix_stops_only_where_a_full_one_finds_no_better() {
    let (mut stopped, mut widened) = (0, 0);
    for seed in 0..12 {
        // Weights that load behind larger temporaries, or requests of mixed sizes.
        let script = |job: &mut Job| match seed % 2 {
            0 => loop {
                job.share_with(500);
                job.scratch(500 + 10 * seed)?;
                job.alloc(270)?;
            },
            _ => serving(job, seed, 14_000, 2000),
        };
        let mut job = Job::new("");
        let ended = script(&mut job);
        let (short, full) = job.replay(ended, |mut replayer| {
            (replayer.fixes(&[], true, true), replayer.search(&Options::default()).unwrap())
        });
        assert_eq!(short.runs[0].outcome, full.runs[0].outcome, "seed {seed}");
        stopped += u64::from(short.runs.len() < full.runs.len());
        widened += u64::from(short.runs.len() == full.runs.len());
    }
    assert!(stopped > 0 && widened > 0, "{stopped} {widened}");
}

#[test]
fn memory_that_is_asleep_can_be_used_and_must_be_given_back_for_waking() {
    let machine = Machine {
        settings: Default::default(),
        version: crate::Version::NEWEST,
        device_total: 8000 * MIB,
        capacity: 8000 * MIB,
    };
    let outcome = |before_waking| {
        let requests = [
            Request::alloc_on(0, 6000 * MIB, 0, 1),
            Request::Asleep(6000 * MIB),
            Request::alloc(1, 5000 * MIB),
            Request::Free(1),
            before_waking,
            Request::Asleep(0),
        ];
        project(&requests, &machine).outcome
    };
    assert_eq!([Request::EmptyCache, Request::Free(1)].map(outcome), [Fits, Fails]);
}
