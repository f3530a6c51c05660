//! Memory that moves without PyTorch's native allocator, and settings that it did not follow.

use super::*;

const TORCH: &str = "torch/lib/libc10_cuda.so";
const OTHER: &str = "vllm/cumem_allocator.so";
const OUT_OF_MEMORY: i32 = 2;

/// The history of events, each with the library that made it. It must be the same with a checkpoint
/// after every event.
fn history(notes: &[Note], events: &[(&str, Event)]) -> (Timeline, History) {
    let [whole, cut] = [false, true].map(|cut| {
        let mut writer = Writer::new(Vec::new(), 1, Capture::default()).unwrap();
        let mut bytes = Vec::new();
        notes.iter().for_each(|note| writer.note(0, note.clone()).unwrap());
        for (library, event) in events {
            let library = writer.string(library);
            writer.event(&Event { library, ..*event }).unwrap();
            if cut {
                bytes.extend(writer.rotate(Vec::new()).unwrap());
            }
        }
        bytes.extend(writer.finish().unwrap());
        build(bytes, Filter::default()).1
    });
    let ends = [&whole, &cut].map(|timeline| timeline.allocators[0].end);
    assert_eq!((ends[0].counters, ends[0].direct), (ends[1].counters, ends[1].direct));
    let history = whole.allocators[0].clone();
    (whole, history)
}

fn refused(op: Op, size: u64) -> Event {
    Event { result: OUT_OF_MEMORY, ..event(op, 0, size) }
}

fn map(address: u64, size: u64) -> [(&'static str, Event); 2] {
    let handle = address >> 20;
    [
        (OTHER, event(Op::CuMemCreate, handle, size)),
        (OTHER, Event { aux: handle, ..event(Op::CuMemMap, address, size) }),
    ]
}

fn tensor(address: u64, size: u64, pool: u64) -> [(&'static str, Event); 2] {
    [Op::SegmentAlloc, Op::Alloc].map(|op| ("", Event { pool, ..event(op, address, size) }))
}

#[test]
fn the_async_backends_calls_are_its_tensors() {
    let (_, history) = history(
        &[],
        &[
            (TORCH, event(Op::CudaMallocAsync, GIB, 1000)),
            (TORCH, event(Op::CudaMallocAsync, 2 * GIB, 3 * MIB)),
            (OTHER, event(Op::CudaMallocAsync, 3 * GIB, 5 * MIB)),
            (TORCH, event(Op::CudaFreeAsync, 2 * GIB, 0)),
            (TORCH, refused(Op::CudaMallocAsync, 90 * GIB)),
        ],
    );
    assert_eq!((history.allocations, history.ooms.count, history.retries.count), (2, 1, 0));
    assert_eq!(history.peak_allocated.counters.allocated, 3 * MIB + 1000);
    assert_eq!((history.end.counters.allocated, history.end.direct), (1000, 5 * MIB));
    assert_eq!(history.fatal().unwrap().request().size, 90 * GIB);
    assert!(history.end.counters.partial && history.ledger(&history.end).driver_pool);
}

#[test]
fn the_async_backends_search_for_a_workspace_is_no_tensor_and_no_oom() {
    let (_, history) = history(
        &[],
        &[
            (TORCH, event(Op::CudaMallocAsync, GIB, MIB)),
            (TORCH, event(Op::CudaMemGetInfo, 70 * GIB, 80 * GIB)),
            (TORCH, refused(Op::CudaMallocAsync, 70 * GIB)),
            (TORCH, event(Op::CudaMallocAsync, 2 * GIB, 35 * GIB)),
            (TORCH, event(Op::CudaFreeAsync, 2 * GIB, 0)),
        ],
    );
    assert_eq!((history.peak_allocated.counters.allocated, history.ooms.count), (MIB, 0));
}

#[test]
fn memory_that_sleeps_and_wakes_is_counted_once() {
    let (weights, size) = (100 * GIB, 60 * GIB);
    let mut events = [map(weights, size), tensor(weights, size, 1)].concat();
    events.push((OTHER, event(Op::CuMemUnmap, weights, size)));
    events.push((OTHER, event(Op::CuMemRelease, weights >> 20, 0)));
    events.extend(tensor(200 * GIB, 50 * GIB, 0));
    let asleep = history(&[], &events).1;
    let ledger = asleep.ledger(&asleep.end);
    assert_eq!((ledger.reserved(), ledger.live, ledger.asleep), (50 * GIB, 50 * GIB, size));

    events.extend(
        [Op::FreeCompleted, Op::SegmentFree].map(|op| ("", event(op, 200 * GIB, 50 * GIB))),
    );
    events.extend(map(weights, size));
    let awake = history(&[], &events).1;
    let ledger = awake.ledger(&awake.end);
    assert_eq!((ledger.live, ledger.asleep, ledger.direct), (size, 0, 0));
    assert_eq!(awake.peak_reserved.counters.reserved, size);
}

#[test]
fn a_segment_can_be_freed_in_its_sleep() {
    let mut events = [map(GIB, GIB), tensor(GIB, GIB, 1)].concat();
    events.push((OTHER, event(Op::CuMemUnmap, GIB, GIB)));
    events.extend([Op::FreeCompleted, Op::SegmentFree].map(|op| ("", event(op, GIB, GIB))));
    assert_eq!(history(&[], &events).1.end.counters, Counters::default());
}

#[test]
fn a_context_takes_its_own_memory_with_it() {
    let mut events = [tensor(GIB, GIB, 0), map(4 * GIB, 2 * MIB)].concat();
    events.push((OTHER, event(Op::CuMemAlloc, 2 * GIB, 4 * MIB)));
    events.push((OTHER, Event { pool: 77, ..event(Op::CuMemAlloc, 3 * GIB, 8 * MIB) }));
    let end = |last: Event| {
        let end = history(&[], &[&events[..], &[(OTHER, last)]].concat()).1.end;
        (end.counters.reserved, end.counters.allocated, end.direct / MIB)
    };
    assert_eq!(end(event(Op::CudaDeviceReset, 0, 0)), (0, 0, 2 + 8));
    assert_eq!(end(Event { pool: 77, ..event(Op::CuCtxDestroy, 0, 0) }), (GIB, GIB, 2 + 4));
    assert_eq!(end(Event { result: 1, ..event(Op::CudaDeviceReset, 0, 0) }), (GIB, GIB, 14));
}

#[test]
fn any_refused_call_is_a_failure_but_pinned_memory_is_not_the_gpus() {
    let mut events = tensor(GIB, GIB, 0).to_vec();
    events.push((OTHER, event(Op::CudaHostAlloc, 2 * GIB, 8 * GIB)));
    events.push((OTHER, refused(Op::CudaHostAlloc, 900 * GIB)));
    let pinned = history(&[], &events).1;
    assert_eq!(
        (pinned.end.direct, pinned.host_refusals.count, pinned.failures().count()),
        (0, 1, 0)
    );

    events.push((TORCH, refused(Op::CuStreamCreate, 0)));
    let starved = history(&[], &events).1;
    assert_eq!(
        (starved.fatal().unwrap().request().op, starved.retries.count),
        (Op::CuStreamCreate, 0)
    );
}

#[test]
fn settings_that_the_allocator_ignored_are_not_believed() {
    const TEXT: &str = "expandable_segments:True,max_split_size_mb:64";
    let believed = |torch: &str, variable: &str, op| {
        let environment = vec![(variable.into(), TEXT.into())];
        let notes = [
            Note::Process(ingcap::Process {
                pid: 1,
                torch: torch.into(),
                environment,
                ..Default::default()
            }),
            Note::Settings(ingcap::Settings { pid: 1, text: TEXT.into() }),
        ];
        let process = history(&notes, &[("", event(op, GIB, 20 * MIB))]).0.processes.remove(0);
        (process.settings[0].1.clone(), process.ignored)
    };
    assert_eq!(
        believed("2.9.1", "PYTORCH_ALLOC_CONF", Op::SegmentAlloc),
        ("".into(), Some(Ignored::UnreadVariable { text: TEXT.into(), torch: "2.9.1".into() }))
    );
    assert_eq!(believed("2.10.0", "PYTORCH_ALLOC_CONF", Op::SegmentMap), (TEXT.into(), None));
    assert_eq!(believed("2.9.1", "PYTORCH_CUDA_ALLOC_CONF", Op::SegmentMap), (TEXT.into(), None));
    assert_eq!(
        believed("2.11.0", "PYTORCH_CUDA_ALLOC_CONF", Op::SegmentAlloc),
        ("max_split_size_mb:64".into(), Some(Ignored::Contradicted { text: TEXT.into() }))
    );
}
