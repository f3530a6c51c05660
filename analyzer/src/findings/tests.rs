//! Jobs that look like a fault and are not, and faults in shapes other than the demos'.

mod endings;
mod programs;

use super::*;
use crate::demo::job::{GPU_BYTES, Tensor};
use crate::demo::tell;
use crate::demo::training::Story;
use crate::input::recording::Recording;
use crate::timeline::{Filter, Timeline};
use crate::units::{GIB, MIB, SECOND};
use ingcap::{Event, Flags, Op};
use std::collections::VecDeque;
use {Kind::*, Severity::*};

const CALL: &str = "torch/nn/modules/module.py:1790:_call_impl";

fn findings(story: impl FnOnce(&mut Story) -> Option<()>) -> Vec<Finding> {
    let recording = Recording::from_memory("test", tell(1, 1, story).unwrap()).unwrap();
    let timeline = Timeline::build(&recording, &Filter::default(), &|_| {}).unwrap();
    detect(&Evidence::gather(&recording, &timeline)[0])
}

fn kinds(story: impl FnOnce(&mut Story) -> Option<()>) -> Vec<(Kind, Severity)> {
    findings(story).iter().map(|finding| (finding.kind, finding.severity)).collect()
}

/// Trains for `steps`, and after each one lets `keep` allocate at one line.
fn training(
    steps: u64,
    mut keep: impl FnMut(&mut Story, ingcap::StackId, u64) -> Option<()>,
) -> impl FnOnce(&mut Story) -> Option<()> {
    move |job| {
        job.load_model(8 * GIB);
        let line = job.line("job.py:7:keep");
        (0..steps).try_for_each(|step| job.step(256 * MIB).and_then(|()| keep(job, line, step)))
    }
}

#[test]
fn a_leak_has_its_rate_and_the_time_left() {
    let found = findings(training(100, |job, line, _| job.alloc(line, 96 * MIB).map(drop)));
    assert_eq!((found[0].kind, found[0].severity, found[0].bytes), (Leak, Medium, 9600 * MIB));
    assert_eq!(found[0].culprits[0].stack[0].line, 7);
    // 96 MiB in a step of 0.3 s, and 78.57 - 8 - 9.28 - 1.75 GiB left at the last step's peak.
    assert!(found[0].effect().contains("It grows by 319."), "{}", found[0].effect());
    assert!(found[0].effect().contains("in about 3 min 1"), "{}", found[0].effect());
}

#[test]
fn a_leak_may_begin_late_or_share_its_line_with_temporaries() {
    let late = training(200, |job, line, step| {
        (step < 170).then_some(()).or_else(|| job.alloc(line, 256 * MIB).map(drop))
    });
    assert_eq!(kinds(late), [(Leak, Medium)]);
    let every_tenth = training(200, |job, line, step| {
        let tensor = job.alloc(line, 256 * MIB).filter(|_| step % 10 != 0);
        job.free(tensor);
        Some(())
    });
    assert_eq!(kinds(every_tenth), [(Leak, Medium)]);
    let both = training(200, |job, line, step| {
        let tensor = job.alloc(line, 256 * MIB).filter(|_| step < 150);
        job.free(tensor);
        Some(())
    });
    assert_eq!(kinds(both), [(Leak, Medium)]);
}

#[test]
fn a_leak_inside_the_forward_pass_is_a_leak() {
    let story = training(60, |job, _, _| {
        let hook = job.stack(&["hooks.py:9:save", CALL, "job.py:20:main"]);
        job.alloc(hook, 256 * MIB).map(drop)
    });
    assert_eq!(kinds(story), [(Leak, Medium)]);
}

#[test]
fn warm_up_is_no_leak() {
    assert_eq!(
        kinds(training(100, |job, line, step| (step >= 30)
            .then_some(())
            .or_else(|| job.alloc(line, 256 * MIB).map(drop)))),
        []
    );
}

#[test]
fn a_cache_that_is_released_or_bounded_is_no_leak() {
    let mut cache: Vec<Tensor> = Vec::new();
    let released = training(115, |job, line, step| {
        if step % 40 == 0 {
            job.free(cache.drain(..));
        }
        cache.push(job.alloc(line, 256 * MIB)?);
        Some(())
    });
    assert_eq!(kinds(released), []);

    for length in [40, 80] {
        let mut ring: VecDeque<Tensor> = VecDeque::new();
        let bounded = training(100, |job, line, _| {
            ring.push_back(job.alloc(line, 256 * MIB)?);
            job.free(ring.drain(..ring.len().saturating_sub(length)));
            Some(())
        });
        assert_eq!(kinds(bounded), [], "a ring of {length}");
    }
}

#[test]
fn activations_are_no_leak_in_the_first_step_or_a_later_one() {
    for good_steps in [0, 1, 5] {
        let story = |job: &mut Story| {
            job.load_model(8 * GIB);
            let embedding = job.stack(&["model.py:10:forward", CALL, "job.py:20:main"]);
            let layer = job.stack(&[
                "model.py:30:forward",
                CALL,
                "model.py:12:forward",
                CALL,
                "job.py:20:main",
            ]);
            (0..=good_steps).try_for_each(|step| {
                let size = if step < good_steps { 64 * MIB } else { 2 * GIB };
                let saved: Option<Vec<_>> = [embedding]
                    .into_iter()
                    .chain([layer; 48])
                    .map(|stack| job.alloc(stack, size))
                    .collect();
                job.free(saved?);
                Some(())
            })
        };
        assert_eq!(kinds(story), [(Capacity, High)], "after {good_steps} steps");
    }
}

#[test]
fn a_model_too_large_to_load_is_capacity() {
    let story = |job: &mut Story| {
        let load = job.stack(&["torch/nn/modules/module.py:964:_apply", "job.py:3:main"]);
        (0..200).try_for_each(|_| job.alloc(load, GIB).map(drop))
    };
    assert_eq!(kinds(story), [(Capacity, High)]);
}

#[test]
fn a_few_hundred_idle_mib_on_a_full_card_is_capacity() {
    let story = |job: &mut Story| {
        job.load_model(78 * GIB);
        let line = job.line("job.py:7:work");
        let pairs: Vec<_> =
            (0..28).map(|_| [9 * MIB; 2].map(|size| job.alloc(line, size).unwrap())).collect();
        job.free(pairs.iter().map(|pair| pair[0]));
        job.alloc(line, 200 * MIB).map(drop)
    };
    // The tensors that the loop keeps are worth knowing of, since they strand as much as they hold.
    assert_eq!(kinds(story), [(Capacity, High), (Leak, Low)]);
}

#[test]
fn a_request_larger_than_the_gpu_blames_its_own_line() {
    let found = findings(training(3, |job, line, step| {
        job.alloc(line, if step < 2 { MIB } else { 40 * GPU_BYTES }).map(drop)
    }));
    assert_eq!(
        (found[0].kind, found[0].culprits[0].role, found[0].culprits[0].stack[0].line),
        (Capacity, Role::AskedFor, 7)
    );
}

#[test]
fn a_caught_oom_is_a_near_miss_unless_a_library_was_probing() {
    let caught = training(20, |job, line, step| {
        assert!(step != 5 || job.alloc(line, 75 * GIB).is_none());
        Some(())
    });
    assert_eq!(kinds(caught), [(Capacity, Medium)]);
    let probing = training(20, |job, _, step| {
        let convolution =
            job.stack(&["torch/nn/modules/conv.py:548:_conv_forward", "job.py:20:main"]);
        assert!(step != 5 || job.alloc(convolution, 75 * GIB).is_none());
        let workspace = job.alloc(convolution, GIB);
        job.free(workspace);
        Some(())
    });
    assert_eq!(kinds(probing), [(Capacity, Low)]);
}

#[test]
fn rising_peaks_near_the_limit_are_a_near_miss() {
    let story = |job: &mut Story| {
        job.load_model(60 * GIB);
        let line = job.line("job.py:7:work");
        let largest = job.alloc(line, 18 * GIB);
        job.free(largest);
        job.empty_cache(line);
        Some(())
    };
    assert_eq!(kinds(story), [(Capacity, Low)]);
    let creeping = |job: &mut Story| {
        job.load_model(60 * GIB);
        let line = job.line("job.py:7:work");
        (0..800).try_for_each(|step| {
            let tensors: Option<Vec<_>> = (0..=step / 50).map(|_| job.alloc(line, GIB)).collect();
            job.free(tensors?);
            Some(())
        })
    };
    assert_eq!(kinds(creeping), [(Capacity, Medium)]);
}

#[test]
fn an_oom_before_the_collector_runs_is_a_sawtooth() {
    let mut garbage = Vec::new();
    let story = training(200, |job, line, step| {
        garbage.push(job.alloc(line, 2 * GIB)?);
        if [10, 25].contains(&step) {
            job.free_with(garbage.drain(..), Flags::IN_GC);
        }
        Some(())
    });
    assert_eq!(kinds(story), [(Sawtooth, High)]);
}

#[test]
fn emptying_the_cache_only_during_warm_up_is_no_churn() {
    let story = training(60, |job, line, step| {
        if step < 15 {
            job.empty_cache(line);
        }
        Some(())
    });
    assert_eq!(kinds(story), []);
}

#[test]
fn a_program_without_pytorch_can_leak() {
    let story = |job: &mut Story| {
        (0..100).try_for_each(|_| {
            job.wait(SECOND);
            job.call("libsolver.so", Event { op: Op::CudaMalloc, size: GIB, ..Event::default() })
                .map(drop)
        })
    };
    let found = findings(story);
    assert_eq!(
        (found[0].kind, found[0].severity, found[0].culprits[0].library.as_deref()),
        (Leak, High, Some("libsolver.so"))
    );
}

#[test]
fn a_leak_is_still_one_when_the_job_frees_it_on_the_way_out() {
    let mut kept = Vec::new();
    let story = training(100, |job, line, step| {
        kept.push(job.alloc(line, 96 * MIB)?);
        if step == 99 {
            job.free(kept.drain(..));
        }
        Some(())
    });
    assert_eq!(kinds(story), [(Leak, Medium)]);
}

#[test]
fn one_long_input_after_many_short_ones_is_no_leak() {
    let story = |job: &mut Story| {
        job.load_model(8 * GIB);
        let embedding = job.stack(&["model.py:10:forward", CALL, "job.py:20:main"]);
        let cell = job.stack(&["model.py:14:forward", CALL, "job.py:20:main"]);
        (0..=20).try_for_each(|step| {
            let mut saved = vec![job.alloc(embedding, MIB)?];
            for _ in 0..if step < 20 { 10 } else { 1000 } {
                job.wait(SECOND / 100);
                saved.push(job.alloc(cell, 256 * MIB)?);
            }
            job.free(saved);
            Some(())
        })
    };
    assert_eq!(kinds(story), [(Capacity, High)]);
}

#[test]
fn the_first_pass_through_a_stack_of_layers_is_no_leak() {
    let story = |job: &mut Story| {
        job.load_model(40 * GIB);
        let norm = job.stack(&["model.py:20:forward", CALL, "job.py:20:main"]);
        let linear = job.stack(&["model.py:21:forward", CALL, "job.py:20:main"]);
        (0..40).try_for_each(|_| {
            job.wait(SECOND / 10);
            job.alloc(norm, GIB / 2).and_then(|_| job.alloc(linear, GIB)).map(drop)
        })
    };
    assert_eq!(kinds(story), [(Capacity, High)]);
}

#[test]
fn a_list_too_large_to_build_is_capacity() {
    let story = |job: &mut Story| {
        let line = job.line("job.py:7:build");
        (0..200).try_for_each(|_| job.alloc(line, GIB).map(drop))
    };
    assert_eq!(kinds(story), [(Capacity, High)]);
}

#[test]
fn a_leak_comes_before_the_fraction_that_it_ran_into() {
    let story = |job: &mut Story| {
        job.set_fraction(0.4);
        training(200, |job, line, _| job.alloc(line, 512 * MIB).map(drop))(job)
    };
    assert_eq!(kinds(story), [(Leak, High), (FractionCap, Medium)]);
}

#[test]
fn a_request_larger_than_all_else_blames_its_own_line() {
    let found = findings(training(3, |job, line, step| {
        job.alloc(line, if step < 2 { MIB } else { 75 * GIB }).map(drop)
    }));
    let first = &found[0].culprits[0];
    assert_eq!((found[0].kind, first.role, first.stack[0].line), (Capacity, Role::AskedFor, 7));
}

#[test]
fn a_short_window_shows_a_leak_that_began_before_it() {
    let story = training(400, |job, line, _| job.alloc(line, 96 * MIB).map(drop));
    let recording = Recording::from_memory("test", tell(1, 1, story).unwrap()).unwrap();
    let filter = Filter { since_ns: Some(10 * SECOND), ..Filter::default() };
    let timeline = Timeline::build(&recording, &filter, &|_| {}).unwrap();
    let found = detect(&Evidence::gather(&recording, &timeline)[0]);
    assert_eq!((found[0].kind, found[0].bytes), (Leak, 400 * 96 * MIB));
}

#[test]
fn a_leak_in_training_is_blamed_when_evaluation_fails() {
    let story = training(300, |job, line, step| match step {
        ..240 => job.alloc(line, 256 * MIB).map(drop),
        299 => job.step(4 * GIB),
        _ => Some(()),
    });
    assert_eq!(kinds(story), [(Leak, High)]);
}

#[test]
fn a_leak_is_blamed_for_an_oom_that_the_job_caught() {
    let mut kept = Vec::new();
    let story = training(40, |job, line, step| {
        // The eighteenth does not fit.
        match step {
            ..18 => kept.extend(job.alloc(line, 4 * GIB)),
            _ => job.free(kept.drain(..)),
        }
        Some(())
    });
    assert_eq!(kinds(story), [(Leak, Medium)]);
}

#[test]
fn a_native_leak_comes_before_a_smaller_idle_cache() {
    let story = |job: &mut Story| {
        job.load_model(8 * GIB);
        (0..1000).try_for_each(|_| {
            job.step(512 * MIB)?;
            let call = Event { op: Op::CudaMalloc, size: 256 * MIB, ..Event::default() };
            job.call("libsolver.so", call).map(drop)
        })
    };
    assert_eq!(kinds(story), [(OutsideAllocator, High), (CacheStarvesDriver, Medium)]);
}
