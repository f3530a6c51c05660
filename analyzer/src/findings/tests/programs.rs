//! Faults that only steps and categories can tell apart.

use super::super::capacity::Capacity as Shortage;
use super::super::leak::Shape;
use super::super::stale::Origin;
use super::*;

const MAIN: &str = "job.py:90:<module>";
const LAYERS: u64 = 8;
/// The lines of one layer that each keep a tensor for the backward pass.
const LINES: u64 = 6;

fn weights(job: &mut Story, frames: &[&str], bytes: u64) -> Option<Vec<Tensor>> {
    let stack = job.stack(&[frames, &[MAIN]].concat());
    (0..LAYERS).map(|_| job.alloc(stack, bytes / LAYERS)).collect()
}

fn build(job: &mut Story, bytes: u64) -> Option<Vec<Tensor>> {
    weights(job, &["torch/nn/modules/linear.py:109:__init__", "job.py:10:build"], bytes)
}

/// A forward pass from `callers` that keeps `bytes` in `saved`, also when it fails.
fn forward(job: &mut Story, callers: &[&str], bytes: u64, saved: &mut Vec<Tensor>) -> Option<()> {
    let mut stack = |frames: &[&str]| job.stack(&[frames, &[CALL], callers, &[MAIN]].concat());
    let embedding = stack(&["model.py:40:forward"]);
    let layer: Vec<_> = (0..=LINES)
        .map(|line| {
            stack(&[&format!("model.py:{}:forward", 20 + line), CALL, "model.py:42:forward"])
        })
        .collect();
    saved.push(job.alloc(embedding, bytes / 4096)?);
    for _ in 0..LAYERS {
        let scratch = job.alloc(layer[0], bytes / LAYERS / LINES)?;
        job.free([scratch]);
        for &line in &layer[1..] {
            saved.push(job.alloc(line, bytes / LAYERS / LINES)?);
        }
    }
    job.wait(SECOND / 10);
    Some(())
}

/// A training step, which drops what it made if it fails.
fn train(job: &mut Story, bytes: u64) -> Option<()> {
    let mut saved = Vec::new();
    let done = forward(job, &["job.py:30:train"], bytes, &mut saved);
    let backward =
        job.stack(&["torch/autograd/graph.py:869:_engine_run_backward", "job.py:31:train", MAIN]);
    for tensor in saved.into_iter().rev() {
        let gradient = done.and_then(|()| job.alloc(backward, MIB));
        job.free(gradient.into_iter().chain([tensor]));
    }
    let optimizer = job.stack(&["torch/optim/sgd.py:120:step", "job.py:32:train", MAIN]);
    let update = done.and_then(|()| job.alloc(optimizer, MIB));
    job.free(update);
    done
}

fn leak_of(found: &[Finding]) -> (Shape, Severity) {
    match &found[0].cause {
        Cause::Leak(leak) => (leak.shape, found[0].severity),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_running_sum_keeps_graphs_however_few_steps_it_lasts() {
    let summed = |each| {
        findings(|job| {
            build(job, 8 * GIB);
            let (input, mut kept) = (job.stack(&["job.py:49:evaluate", MAIN]), Vec::new());
            (0..100).try_for_each(|_| {
                let batch = job.alloc(input, 64 * MIB)?;
                forward(job, &["job.py:50:evaluate"], each, &mut kept)?;
                job.free([batch]);
                Some(())
            })
        })
    };
    assert_eq!(leak_of(&summed(3 * GIB)), (Shape::Graphs, High));
    let found = summed(18 * GIB);
    assert_eq!(leak_of(&found), (Shape::Graphs, High));
    assert_eq!(found[0].line().unwrap().line, Some(("job.py".into(), 50)));
    assert_eq!(leak_of(&summed(48 * GIB)), (Shape::Stale(Origin::EarlierStep), High));
}

#[test]
fn a_leak_is_found_beside_a_base_that_fills_the_card() {
    let found = findings(|job| {
        build(job, 76 * GIB);
        let line = job.line("job.py:7:log");
        (0..500).try_for_each(|_| {
            train(job, 960 * MIB).and_then(|()| job.alloc(line, 20 * MIB).map(drop))
        })
    });
    assert_eq!(
        (found[0].kind, found[0].severity, found[0].culprits[0].stack[0].line),
        (Leak, High, 7)
    );
}

#[test]
fn a_regrown_tensor_is_a_leak_unless_it_follows_the_input() {
    let regrow = |input: fn(u64) -> u64| {
        findings(|job| {
            build(job, 2 * GIB);
            let (line, mut bank) = (job.line("job.py:7:remember"), None);
            (1..=12).try_for_each(|step| {
                train(job, input(step))?;
                let larger = job.alloc(line, step * 96 * MIB)?;
                job.free(bank.replace(larger));
                Some(())
            })
        })
    };
    let found = regrow(|_| 3 * GIB);
    assert_eq!((leak_of(&found), found[0].bytes), ((Shape::Regrown(11), Medium), 12 * 96 * MIB));
    assert!(regrow(|step| step * 480 * MIB).is_empty());
}

#[test]
fn a_checkpoint_that_stays_is_a_leak_where_the_step_would_fit_without_it() {
    let resumed = |step_bytes| {
        findings(|job| {
            build(job, 24 * GIB);
            weights(job, &["torch/serialization.py:1530:load", "job.py:12:resume"], 24 * GIB);
            train(job, step_bytes)
        })
    };
    let found = resumed(36 * GIB);
    assert_eq!(
        (leak_of(&found), found[0].bytes),
        ((Shape::Stale(Origin::Checkpoint), High), 24 * GIB)
    );
    let kinds: Vec<_> = resumed(96 * GIB).iter().map(|it| (it.kind, it.severity)).collect();
    assert_eq!(kinds, [(Capacity, High), (Leak, Medium)]);
}

#[test]
fn an_exception_holds_the_failed_attempt_during_its_retry() {
    let with_a_model = findings(|job| {
        build(job, 8 * GIB);
        let mut held = Vec::new();
        forward(job, &["job.py:30:run", "job.py:60:main"], 96 * GIB, &mut held);
        forward(job, &["job.py:30:run", "job.py:62:main"], 48 * GIB, &mut held)
    });
    let without = findings(|job| {
        [(60, 30 * GIB), (62, 15 * GIB)].into_iter().fold(None, |_, (line, size)| {
            let caller = format!("job.py:{line}:main");
            let stacks = ["job.py:5:run", "job.py:6:run", "job.py:7:run"]
                .map(|at| job.stack(&[at, &caller]));
            stacks.into_iter().try_for_each(|stack| job.alloc(stack, size).map(drop))
        })
    });
    for found in [with_a_model, without] {
        assert_eq!(leak_of(&found), (Shape::Stale(Origin::FailedAttempt), High));
    }
}

#[test]
fn a_search_for_a_batch_size_raises_no_alarm_and_a_skipped_batch_does() {
    let first = |sizes: &[u64]| {
        let found = findings(|job| {
            build(job, 8 * GIB);
            for gib in sizes {
                train(job, gib * GIB);
            }
            Some(())
        });
        (matches!(found[0].cause, Cause::Capacity(Shortage::Search { .. })), found[0].severity)
    };
    assert_eq!(first(&[192, 96, 48, 48, 48, 48]), (true, Low));
    assert_eq!(first(&[6, 12, 24, 48, 96, 48, 48, 48]), (true, Low));
    assert_eq!(first(&[24, 24, 24, 24, 96, 24, 24, 24]), (false, Medium));
}

#[test]
fn a_neighbour_is_the_cause_only_if_the_step_would_fit_without_it() {
    let first = |step_bytes| {
        kinds(|job| {
            build(job, 8 * GIB);
            job.set_neighbour(24 * GIB);
            (0..3).try_for_each(|_| train(job, 12 * GIB))?;
            train(job, step_bytes)
        })[0]
    };
    assert_eq!([first(60 * GIB), first(96 * GIB)], [(OtherProcesses, High), (Capacity, High)]);
}

#[test]
fn a_step_is_held_against_those_before_it() {
    let found = findings(|job| {
        build(job, 8 * GIB);
        [12, 24, 18, 90].into_iter().try_for_each(|gib| train(job, gib * GIB))
    });
    let Cause::Capacity(Shortage::Full(full)) = &found[0].cause else { panic!("{found:?}") };
    let size = full.situation.size.unwrap();
    assert_eq!((full.situation.step, size.times_median, size.times_largest), (Some(4), 5.0, 3.75));
}

#[test]
fn a_window_shorter_than_a_step_still_shows_a_leak_and_not_a_base() {
    let capture = tell(1, 1, |job| {
        let [base, kept] =
            ["job.py:28:train", "job.py:35:train"].map(|line| job.stack(&[line, MAIN]));
        (0..40).try_for_each(|_| job.alloc(base, GIB).map(drop))?;
        (0..100).try_for_each(|_| {
            job.wait(10 * SECOND);
            train(job, 12 * GIB).and_then(|()| job.alloc(kept, GIB).map(drop))
        })
    });
    let recording = Recording::from_memory("test", capture.unwrap()).unwrap();
    let filter = Filter { since_ns: Some(SECOND), ..Filter::default() };
    let timeline = Timeline::build(&recording, &filter, &|_| {}).unwrap();
    let found = detect(&Evidence::gather(&recording, &timeline)[0]);
    let lines: Vec<_> = found[0].culprits.iter().map(|culprit| culprit.stack[0].line).collect();
    assert_eq!((found[0].kind, found[0].severity, lines), (Leak, High, vec![35]));
}

#[test]
fn a_request_without_a_stack_gets_the_nearest_line() {
    let capture = tell(1, 1, |job| {
        build(job, 8 * GIB);
        forward(job, &["job.py:30:train"], 60 * GIB, &mut Vec::new())?;
        job.alloc(ingcap::StackId::NONE, 20 * GIB).map(drop)
    });
    let recording = Recording::from_memory("test", capture.unwrap()).unwrap();
    let timeline = Timeline::build(&recording, &Filter::default(), &|_| {}).unwrap();
    let evidence = &Evidence::gather(&recording, &timeline)[0];
    let shortfall = evidence.fatal().unwrap();
    assert_eq!(shortfall.situation.phase, Some(crate::program::Phase::Backward));
    assert_eq!(shortfall.nearest_line(evidence).unwrap().stack[0].line, 20 + LINES as u32);
}

#[test]
fn an_idle_private_pool_is_no_fragmentation() {
    let story = |job: &mut Story| {
        let line = job.line("job.py:7:work");
        job.pool = 1;
        let first = job.alloc(line, 50 * GIB);
        job.free(first);
        job.alloc(line, 60 * GIB).map(drop)
    };
    assert_eq!(kinds(story), [(PrivatePools, High)]);
}
