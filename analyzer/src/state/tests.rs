//! The facts that short handwritten captures give.

use super::*;
use crate::input::recording::Recording;
use crate::units::{GIB, MIB};
use ingcap::{Capture, Event, Op, Writer};
use std::ops::ControlFlow;

fn event(op: Op, address: u64, size: u64) -> Event {
    Event { op, address, size, pid: 1, device: Some(0), ..Event::default() }
}

/// One file for each list of events, each file with its own checkpoint. Times count the events.
fn files(spans: &[&[Event]]) -> Vec<Vec<u8>> {
    let mut writer = Writer::new(Vec::new(), 1, Capture::default()).unwrap();
    let mut times = 1..;
    let mut write = |events: &&[Event]| {
        for (event, time_ns) in events.iter().zip(&mut times) {
            writer.event(&Event { time_ns, ..*event }).unwrap();
        }
        writer.rotate(Vec::new()).unwrap()
    };
    spans.iter().map(&mut write).collect()
}

fn open(files: &[Vec<u8>]) -> Recording {
    Recording::from_memory("test", files.concat()).unwrap()
}

/// A fact with its size in MiB, marked with `*` if it is restated.
fn describe(seen: &Seen) -> Option<String> {
    let (name, bytes) = match seen.fact {
        Fact::Alloc(block) => ("alloc", block.tensor.requested),
        Fact::Free(block) => ("free", block.tensor.requested),
        Fact::FreeDeferred(block) => ("deferred", block.tensor.requested),
        Fact::FreeCompleted(block) => ("completed", block.tensor.requested),
        Fact::Vanished(block) => ("vanished", block.tensor.requested),
        Fact::UnknownFree { size, .. } => ("unknown", size),
        Fact::SegmentObtained { segment, .. } => ("segment", segment.size),
        Fact::Totals => ("totals", seen.counters().allocated),
        Fact::Oom(_) => ("oom holding", seen.counters().allocated),
        Fact::Gap(_) => ("gap", 0),
        _ => return None,
    };
    Some(format!("{}{name} {}", if seen.restated { "*" } else { "" }, bytes / MIB))
}

fn collect(into: &mut Vec<String>) -> impl FnMut(&Seen) -> ControlFlow<()> {
    |seen| {
        into.extend(describe(seen));
        ControlFlow::Continue(())
    }
}

fn facts(recording: &Recording, scope: Scope) -> String {
    let mut all = Vec::new();
    follow(recording, scope, collect(&mut all)).unwrap();
    all.join(", ")
}

fn tensors() -> [Event; 7] {
    [
        event(Op::SegmentAlloc, GIB, 20 * MIB),
        event(Op::Alloc, GIB, 2 * MIB),
        event(Op::Alloc, GIB + 2 * MIB, 3 * MIB),
        event(Op::FreeRequested, GIB, 0),
        event(Op::FreeRequested, GIB + 2 * MIB, 0),
        event(Op::FreeCompleted, GIB + 2 * MIB, 0),
        event(Op::FreeCompleted, GIB, 0),
    ]
}

#[test]
fn a_free_comes_with_its_tensor_across_checkpoints() {
    let events = tensors();
    assert_eq!(
        facts(&open(&files(&[&events[..3], &events[3..]])), Scope::default()),
        "segment 20, alloc 2, alloc 3, deferred 2, free 3, completed 2"
    );
}

#[test]
fn what_was_live_at_the_start_comes_first() {
    let events = tensors();
    let from = Position { events: 4, span: 1, time_ns: 4 };
    let until = Until::Position(Position { events: 6, span: 1, time_ns: 6 });
    assert_eq!(
        facts(&open(&files(&[&events[..3], &events[3..]])), Scope { from, until, only: None }),
        "*segment 20, *alloc 2, *deferred 2, *alloc 3, free 3"
    );
}

#[test]
fn one_allocator_can_be_followed_alone() {
    let own = event(Op::Alloc, GIB, MIB);
    let events = [Event { pid: 2, ..own }, Event { device: Some(1), size: 2 * MIB, ..own }, own];
    let scope = Scope { only: Some((1, 1)), ..Scope::default() };
    assert_eq!(facts(&open(&files(&[&events])), scope), "alloc 2");
}

#[test]
fn a_tensor_whose_free_was_lost_vanishes_before_its_successor() {
    let mut events = tensors()[..3].to_vec();
    events.extend([event(Op::Alloc, GIB + MIB, 4 * MIB), event(Op::FreeCompleted, 2 * GIB, MIB)]);
    assert_eq!(
        facts(&open(&files(&[&events])), Scope::default()),
        "segment 20, alloc 2, alloc 3, vanished 2, vanished 3, alloc 4, unknown 1"
    );
}

#[test]
fn late_totals_come_before_their_oom_wherever_the_file_is_cut() {
    let (oom, totals) = (event(Op::Oom, MIB, GIB), event(Op::Totals, 50 * MIB, 80 * MIB));
    let neighbour = Event { pid: 2, ..event(Op::EmptyCache, 0, 0) };
    for spans in [&[&[oom, neighbour, totals][..]][..], &[&[oom], &[neighbour, totals]]] {
        assert_eq!(facts(&open(&files(spans)), Scope::default()), "totals 50, oom holding 50");
    }
}

#[test]
fn after_a_gap_the_next_checkpoint_replaces_the_state() {
    let events = tensors();
    let mut files = files(&[&events[..3], &events[3..6], &events[6..]]);
    files.remove(1);
    assert_eq!(
        facts(&open(&files), Scope::default()),
        "segment 20, alloc 2, alloc 3, gap 0, vanished 2, vanished 3, \
         *segment 20, *alloc 2, *deferred 2, completed 2"
    );
}

#[test]
fn a_follower_goes_on_when_the_recording_has_grown_and_lost_its_oldest_file() {
    let events = tensors();
    let (files, mut all) = (files(&[&events[..2], &events[2..3], &events[3..]]), Vec::new());
    let mut follower = Follower::new(&open(&files[..1]), 0);
    for present in [&files[..1], &files[..2], &files[1..]] {
        follower.run(&open(present), Until::End, collect(&mut all)).unwrap();
    }
    assert_eq!(all.join(", "), "segment 20, alloc 2, alloc 3, deferred 2, free 3, completed 2");
}

#[test]
fn a_follower_that_broke_goes_on_from_the_next_event() {
    let (recording, mut sizes) = (open(&files(&[&tensors()])), Vec::new());
    let mut follower = Follower::new(&recording, 0);
    let at_alloc = |seen: &Seen| match seen.fact {
        Fact::Alloc(block) => ControlFlow::Break((seen.at.events, block.size / MIB)),
        _ => ControlFlow::Continue(()),
    };
    while let Some(found) = follower.run(&recording, Until::End, at_alloc).unwrap() {
        sizes.push(found);
    }
    assert_eq!(sizes, [(2, 2), (3, 3)]);
}
