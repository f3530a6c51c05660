//! The timeline against the simulator's counters, which are in turn tested against PyTorch.

mod driver;

use super::*;
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use crate::simulator::{Action, Request, Simulator, Stats};
use crate::units::{GIB, MIB};
use ingcap::{Event, Item, Note, Op, Writer};

fn event(op: Op, address: u64, size: u64) -> Event {
    Event { op, address, size, pid: 1, device: Some(0), ..Event::default() }
}

fn build(bytes: Vec<u8>, filter: Filter) -> (Recording, Timeline) {
    let recording = Recording::from_memory("test", bytes).unwrap();
    let timeline = Timeline::build(&recording, &filter, &|_| {}).unwrap();
    (recording, timeline)
}

fn end_of(events: &[Event]) -> Counters {
    let mut writer = Writer::new(Vec::new(), 1, Capture::default()).unwrap();
    events.iter().for_each(|event| writer.event(event).unwrap());
    build(writer.finish().unwrap(), Filter::default()).1.allocators[0].end.counters
}

/// Random requests, one a microsecond, with a checkpoint after every `span` of them.
/// Gives the capture, and the simulator's counters after each request.
fn random_run(conf: &str, seed: u64, span: u64) -> (Vec<u8>, Vec<Stats>) {
    let mut simulator =
        Simulator::new(Settings::parse(conf, Version::v2(11)).unwrap(), Version::v2(11), 2 * GIB);
    let mut writer = Writer::new(Vec::new(), 1, Capture::default()).unwrap();
    writer.restate(Item::Note(0, &Note::Settings(ingcap::Settings { pid: 1, text: conf.into() })));
    simulator.take_journal();
    let (mut rng, mut bytes, mut stats) = (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
    let mut live: [Option<Event>; 48] = [None; 48];
    for step in 0..1500 {
        let (key, mut events) = (rng.usize(..live.len()), Vec::new());
        let mut last = None;
        if rng.u32(..100) == 0 {
            simulator.empty_cache();
        } else if let Some(block) = live[key].take() {
            simulator.free(key as u32);
            events.extend([Op::FreeRequested, Op::FreeCompleted].map(|op| Event { op, ..block }));
        } else {
            let (size, stream) = (1 + (rng.u64(..256 * MIB) >> rng.u32(..20)), rng.u64(..2));
            let segment_address = Some((1 << 50) - (step << 36));
            let placed = simulator.alloc(
                key as u32,
                &Request { size, stream, segment_address, ..Request::default() },
            );
            live[key] =
                placed.ok().map(|address| Event { stream, ..event(Op::Alloc, address, size) });
            last = live[key];
        }
        for action in simulator.take_journal() {
            let (memory, ops) = match action {
                Action::Obtained(memory) => (memory, [Op::SegmentAlloc, Op::SegmentMap]),
                Action::Released(memory) => (memory, [Op::SegmentFree, Op::SegmentUnmap]),
                _ => continue,
            };
            events.push(Event {
                stream: memory.stream,
                ..event(ops[usize::from(memory.expandable)], memory.address, memory.size)
            });
        }
        for event in events.into_iter().chain(last) {
            writer.event(&Event { time_ns: step * 1000, ..event }).unwrap();
        }
        if step % span == span - 1 {
            bytes.extend(writer.rotate(Vec::new()).unwrap());
        }
        stats.push(simulator.stats());
    }
    bytes.extend(writer.finish().unwrap());
    (bytes, stats)
}

#[test]
fn counters_equal_the_allocators_wherever_checkpoints_fall() {
    let confs =
        ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"];
    for (seed, conf) in (0..).zip(confs) {
        for span in [37, 10_000] {
            let (bytes, stats) = random_run(conf, seed, span);
            let (recording, timeline) = build(bytes, Filter::default());
            let (allocator, last) = (&timeline.allocators[0], stats[stats.len() - 1]);
            assert_eq!(
                allocator.peak_allocated.counters.allocated, last.peak_allocated,
                "{conf} {span}"
            );
            assert_eq!(
                allocator.peak_reserved.counters.reserved, last.peak_reserved,
                "{conf} {span}"
            );

            let steps: Vec<usize> = (0..stats.len()).step_by(97).collect();
            let wanted: Vec<_> = steps
                .iter()
                .map(|&step| (allocator, timeline.position_at(&recording, step as u64 * 1000)))
                .collect();
            for (step, moment) in steps.into_iter().zip(timeline.moments(&recording, &wanted)) {
                let (found, truth) = (moment.counters, stats[step]);
                assert_eq!(
                    (
                        found.allocated,
                        found.reserved,
                        found.inactive_split,
                        found.reserved - found.releasable
                    ),
                    (
                        truth.allocated,
                        truth.reserved,
                        truth.inactive_split,
                        found.allocated + found.pinned
                    ),
                    "{conf} {span} at {step}"
                );
                assert_eq!(
                    moment.segments.iter().map(|view| view.pinned).sum::<u64>(),
                    found.pinned
                );
            }
        }
    }
}

#[test]
fn a_window_knows_what_was_live_at_its_start() {
    let (bytes, stats) = random_run("", 5, 200);
    let (_, timeline) = build(bytes, Filter { since_ns: Some(250_500), ..Filter::default() });
    let (allocator, before) = (&timeline.allocators[0], (timeline.start_ns / 1000) as usize);
    assert_eq!(allocator.start.counters.allocated, stats[before].allocated);
    assert_eq!(
        Some(allocator.peak_allocated.counters.allocated),
        stats[before..].iter().map(|s| s.allocated).max()
    );
}

#[test]
fn the_result_does_not_depend_on_the_number_of_threads() {
    let (bytes, _) = random_run("", 6, 23);
    let series = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| build(bytes.clone(), Filter::default()).1.allocators.remove(0).series)
    };
    assert_eq!(series(1), series(7));
}

#[test]
fn a_small_remainder_stays_on_its_block() {
    let counters =
        end_of(&[event(Op::SegmentAlloc, GIB, 20 * MIB), event(Op::Alloc, GIB, 19 * MIB + 1)]);
    assert_eq!(
        (counters.allocated, counters.requested, counters.inactive_split),
        (20 * MIB, 19 * MIB + 1, 0)
    );
}

#[test]
fn a_block_whose_free_was_lost_gives_way_to_the_next() {
    let counters = end_of(&[
        event(Op::SegmentAlloc, GIB, 20 * MIB),
        event(Op::Alloc, GIB, 4 * MIB),
        event(Op::Alloc, GIB + 4 * MIB, 4 * MIB),
        event(Op::Alloc, GIB + 2 * MIB, 5 * MIB),
    ]);
    assert_eq!((counters.allocated, counters.inactive_split), (5 * MIB, 15 * MIB));
}

#[test]
fn only_whole_free_pages_of_an_expandable_segment_are_releasable() {
    let counters = end_of(&[event(Op::SegmentMap, GIB, 60 * MIB), event(Op::Alloc, GIB, 25 * MIB)]);
    assert_eq!(
        (counters.pinned, counters.releasable, counters.inactive_split),
        (15 * MIB, 20 * MIB, 0)
    );
}

#[test]
fn after_a_late_attachment_totals_are_right_and_the_layout_is_unknown() {
    let counters = end_of(&[
        event(Op::Alloc, GIB, 2 * MIB),
        event(Op::Totals, 50 * MIB, 80 * MIB),
        event(Op::FreeRequested, 2 * GIB, 8 * MIB),
        event(Op::FreeCompleted, 2 * GIB, 8 * MIB),
        event(Op::Alloc, 2 * GIB, 3 * MIB),
    ]);
    assert_eq!(
        (counters.allocated, counters.reserved, counters.partial),
        (45 * MIB, 80 * MIB, true)
    );
}

#[test]
fn a_release_is_a_retry_only_if_new_memory_was_needed_after_it() {
    let retries = |next: &[Event]| {
        let mut writer = Writer::new(Vec::new(), 1, Capture::default()).unwrap();
        let stack = writer.stack(&[Frame { file: "train.py", line: 1, function: "step" }]);
        let before = [
            event(Op::SegmentAlloc, GIB, 40 * MIB),
            event(Op::SegmentAlloc, 2 * GIB, 20 * MIB),
            event(Op::SegmentFree, GIB, 40 * MIB),
        ];
        before.iter().chain(next).for_each(|e| writer.event(&Event { stack, ..*e }).unwrap());
        build(writer.finish().unwrap(), Filter::default()).1.allocators[0].retries.count
    };
    assert_eq!(retries(&[event(Op::SegmentAlloc, 3 * GIB, 42 * MIB)]), 1);
    assert_eq!(retries(&[event(Op::SegmentAlloc, 3 * GIB, 40 * MIB)]), 0);
    assert_eq!(retries(&[event(Op::Alloc, 2 * GIB, 2 * MIB)]), 0);
}
