//! The format by example: notes, damage at every byte, later versions, and checkpoints.

use ingcap::*;

#[derive(Debug, Clone, PartialEq)]
enum Owned {
    Event(Event),
    Note(u64, Note),
}

/// The contents of the chunks of one kind that decode, and all symbols.
fn read(bytes: &[u8], wanted: impl Fn(&Header) -> bool) -> (Vec<Owned>, Symbols) {
    let (mut decoder, mut items, mut symbols) =
        (Decoder::default(), Vec::new(), Symbols::default());
    for found in scan(bytes).chunks {
        let Ok(chunk) = decoder.decode(&found.header, &bytes[found.body]) else { continue };
        symbols.absorb(&chunk.symbols);
        items.extend(chunk.items().filter(|_| wanted(&found.header)).map(|item| match item {
            Item::Event(event) => Owned::Event(*event),
            Item::Note(time_ns, note) => Owned::Note(time_ns, note.clone()),
        }));
    }
    (items, symbols)
}

fn happened(bytes: &[u8]) -> Vec<Owned> {
    read(bytes, |header| header.kind == ChunkKind::Events).0
}

fn restated(bytes: &[u8]) -> Vec<(Op, u64, u64, u64)> {
    let events = read(bytes, |header| header.kind != ChunkKind::Events).0.into_iter();
    events
        .filter_map(|item| {
            if let Owned::Event(e) = item { Some((e.op, e.address, e.size, e.aux)) } else { None }
        })
        .collect()
}

fn writer() -> Writer<Vec<u8>> {
    Writer::new(Vec::new(), 9, Capture::default()).unwrap()
}

fn event(op: Op, address: u64, size: u64) -> Event {
    Event { op, address, size, pid: 1, device: Some(0), ..Event::default() }
}

/// The checkpoint that follows `events`.
fn checkpoint_after(events: &[Event]) -> Vec<(Op, u64, u64, u64)> {
    let mut writer = writer();
    events.iter().for_each(|event| writer.event(event).unwrap());
    writer.rotate(Vec::new()).unwrap();
    restated(&writer.finish().unwrap())
}

/// Five chunks of ten events each, and the events.
fn sample() -> (Vec<u8>, Vec<Owned>) {
    let (mut writer, mut events) = (writer(), Vec::new());
    for index in 0..50 {
        let event = Event { time_ns: index * 1000, ..event(Op::Alloc, index << 20, index + 1) };
        writer.event(&event).unwrap();
        events.push(Owned::Event(event));
        if index % 10 == 9 {
            writer.flush().unwrap();
        }
    }
    (writer.finish().unwrap(), events)
}

#[test]
fn every_note_reads_back_in_its_place() {
    let text = || "é\u{1b}".to_owned();
    let notes = [
        Note::Capture(Capture {
            source: Source::Synthetic,
            started_unix_ns: 1,
            host: text(),
            kernel: "k".into(),
            writer: "w".into(),
            cpus: 2,
        }),
        Note::Process(Process {
            pid: 1,
            parent: 2,
            identity: 3,
            name: text(),
            command: vec!["a".into(), String::new()],
            environment: vec![("RANK".into(), "4".into())],
            container: "c".into(),
            python: "p".into(),
            torch: "t".into(),
            backend: "b".into(),
            devices: vec!["GPU-1".into()],
        }),
        Note::Gpu(Gpu {
            uuid: text(),
            index: 1,
            name: "n".into(),
            total_bytes: 2,
            driver: "d".into(),
        }),
        Note::GpuSample(GpuSample {
            uuid: text(),
            began_ns: 1,
            used_bytes: 2,
            free_bytes: 3,
            users: vec![GpuUser { pid: 4, name: text(), bytes: 5, matched: true }],
        }),
        Note::Settings(Settings { pid: 1, text: text() }),
        Note::MemoryCap(MemoryCap { pid: 1, device: 2, fraction: Some(0.08), bytes: None }),
        Note::Coverage(Coverage { pid: 1, missing: Missing::Host, detail: text() }),
        Note::Lost(Lost { events: 7, cause: text() }),
        Note::CpuWait(CpuWait {
            pid: 1,
            tid: 2,
            period_ns: 3,
            waited_ns: 4,
            in_calls_ns: 9,
            waits: 5,
            rivals: vec![Rival { pid: 6, parent: 7, name: text(), ran_ns: 8 }],
        }),
        Note::Pressure(Pressure {
            period_ns: 1,
            cpu_some_ns: 2,
            memory_some_ns: 3,
            memory_full_ns: 4,
        }),
        Note::Exit(Exit { pid: 1, code: Some(0), signal: None, host_oom_kill: true }),
    ];
    let (mut writer, mut expected) = (writer(), Vec::new());
    for (time_ns, note) in (0..).zip(notes) {
        let event = Event { time_ns, ..event(Op::EmptyCache, 0, 0) };
        writer.note(time_ns, note.clone()).unwrap();
        writer.event(&event).unwrap();
        expected.extend([Owned::Note(time_ns, note), Owned::Event(event)]);
    }
    assert_eq!(happened(&writer.finish().unwrap()), expected);
}

#[test]
fn a_cut_at_any_byte_keeps_every_chunk_before_it() {
    let (bytes, events) = sample();
    let chunks = scan(&bytes).chunks;
    for cut in 0..bytes.len() {
        let whole = chunks
            .iter()
            .filter(|chunk| chunk.body.end <= cut)
            .map(|chunk| chunk.header.events as usize)
            .sum();
        assert_eq!(happened(&bytes[..cut]), events[..whole], "cut at {cut}");
        // Another capture joined on after the cut loses nothing.
        assert_eq!(
            happened(&[&bytes[..cut], &bytes].concat())[whole..].last_chunk::<50>().unwrap()[..],
            events,
            "joined at {cut}"
        );
    }
}

#[test]
fn a_flipped_bit_costs_exactly_its_chunk() {
    let (bytes, events) = sample();
    for chunk in scan(&bytes).chunks {
        let mut expected = events.clone();
        let first = chunk.header.first_event as usize;
        expected.drain(first..first + chunk.header.events as usize);
        for offset in chunk.offset..chunk.body.end {
            let mut damaged = bytes.clone();
            damaged[offset] ^= 1 << (offset % 8);
            assert_eq!(happened(&damaged), expected, "byte {offset}");
        }
    }
}

#[test]
fn a_capture_is_a_valid_zstd_stream() {
    let (bytes, _) = sample();
    let expanded: u32 = scan(&bytes).chunks.iter().map(|chunk| chunk.header.expanded_bytes).sum();
    assert_eq!(zstd::decode_all(&bytes[..]).unwrap().len(), expanded as usize);
}

#[test]
fn newer_formats_and_oversized_chunks_are_named() {
    let (mut bytes, _) = sample();
    let header = Header { expanded_bytes: MAX_CHUNK_BYTES + 1, ..scan(&bytes).chunks[0].header };
    assert!(matches!(
        scan(&header.to_bytes()).damage[0].cause,
        Error::OverLimit { limit: 33_554_432, .. }
    ));
    bytes[18] = 2;
    assert_eq!(scan(&bytes).damage[0].cause, Error::NewerFormat { found: 2 });
}

#[test]
fn a_longer_header_of_an_unknown_kind_is_skipped() {
    let (bytes, events) = sample();
    let body = b"from a later version";
    let header = Header {
        kind: ChunkKind::Unknown,
        stored_bytes: body.len() as u32,
        checksum: crc32fast::hash(body),
        ..scan(&bytes).chunks[1].header
    };
    let mut chunk = header.to_bytes()[..80].to_vec();
    chunk[4] += 8;
    chunk.extend([0xff; 8]);
    chunk.extend(crc32fast::hash(&chunk).to_le_bytes());
    let joined = [&chunk, &body[..], &bytes].concat();
    assert!(scan(&joined).damage.is_empty());
    assert_eq!(happened(&joined), events);
}

#[test]
fn a_rotated_file_defines_the_stacks_of_what_is_live() {
    let frames = [
        Frame { file: "a.py", line: 3, function: "inner" },
        Frame { file: "b.py", line: 9, function: "outer" },
    ];
    let mut writer = writer();
    let (stack, unused) = (writer.stack(&frames), writer.stack(&frames[..1]));
    writer.event(&Event { stack, ..event(Op::Alloc, 512, 1) }).unwrap();
    writer.forget_symbols();
    assert_eq!(writer.symbols().frames(unused).count(), 0);
    writer.rotate(Vec::new()).unwrap();
    let (_, symbols) = read(&writer.finish().unwrap(), |_| true);
    assert_eq!(symbols.frames(stack).collect::<Vec<_>>(), frames);
}

#[test]
fn a_checkpoint_keeps_the_room_that_each_block_found() {
    let events = [
        event(Op::SegmentAlloc, 1000, 9000),
        event(Op::Alloc, 1000, 3000),
        event(Op::Alloc, 4000, 2000),
        event(Op::FreeCompleted, 1000, 3000),
        event(Op::Alloc, 1000, 2500),
        event(Op::FreeCompleted, 4000, 2000),
    ];
    assert_eq!(
        checkpoint_after(&events),
        [(Op::SegmentAlloc, 1000, 9000, 0), (Op::Alloc, 1000, 2500, 3000)]
    );
}

#[test]
fn a_checkpoint_trims_unmapped_pages_and_blocks_whose_frees_were_lost() {
    let events = [
        event(Op::SegmentMap, 0, 100),
        event(Op::Alloc, 10, 10),
        event(Op::Alloc, 0, 15),
        event(Op::SegmentUnmap, 40, 20),
    ];
    assert_eq!(
        checkpoint_after(&events),
        [(Op::SegmentMap, 0, 40, 0), (Op::SegmentMap, 60, 40, 0), (Op::Alloc, 0, 15, 0)]
    );
}

#[test]
fn driver_memory_counts_once_and_lives_until_it_is_unmapped() {
    let nested = Event { flags: Flags::NESTED, ..event(Op::CuMemAlloc, 100, 8) };
    assert_eq!(
        checkpoint_after(&[nested, event(Op::CudaMalloc, 100, 8)]),
        [(Op::CudaMalloc, 100, 8, 0)]
    );
    assert_eq!(
        checkpoint_after(&[event(Op::CudaMalloc, 100, 8), event(Op::SegmentAlloc, 100, 8)]),
        [(Op::SegmentAlloc, 100, 8, 0)]
    );

    let mut events = vec![
        event(Op::CuMemCreate, 7, 64),
        Event { aux: 7, ..event(Op::CuMemMap, 4096, 64) },
        event(Op::CuMemRelease, 7, 0),
    ];
    assert_eq!(checkpoint_after(&events), [(Op::CuMemMap, 4096, 64, 0)]);
    events.push(event(Op::CuMemUnmap, 4096, 64));
    assert_eq!(checkpoint_after(&events), []);
}
