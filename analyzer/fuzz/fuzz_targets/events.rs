//! Well-formed captures of things that cannot happen: overlapping blocks, frees of nothing, sizes
//! near 2^64. Eight bytes of input make one event or note, with values that often collide.
#![no_main]

use ingcap::{
    Capture, Coverage, CpuWait, Event, Exit, Flags, Frame, Gpu, GpuSample, GpuUser, Item, Lost,
    MemoryCap, Missing, Note, Op, Pressure, Process, Rival, Settings, Writer,
};

const SETTINGS: [&str; 4] = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:21,garbage_collection_threshold:0.5",
    "roundup_power2_divisions:4",
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(capture) = build(bytes) {
        ingero_analyze::exercise(&capture);
    }
});

fn number(byte: u8) -> u64 {
    let small = u64::from(byte & 31);
    [
        small * 511,
        small << 20,
        small << 21,
        (20 * small) << 20,
        small << 30,
        1 << (small + 32),
        small,
        !small,
    ][usize::from(byte >> 5)]
}

fn build(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut writer = Writer::new(Vec::new(), 1, Capture::default())?;
    let libraries =
        ["", "/lib/libc10_cuda.so", "/lib/libnccl.so.2"].map(|path| writer.string(path));
    let stacks = [1, 2, 3].map(|line| writer.stack(&[Frame { file: "a.py", line, function: "f" }]));
    let (mut capture, mut time_ns) = (Vec::new(), 0_u64);
    for &[kind, who, address, size, wait, extra, flags, more] in bytes.as_chunks().0 {
        time_ns = time_ns.saturating_add(number(wait));
        let pid = u32::from(who & 1) + 1;
        let event = Event {
            time_ns,
            pid,
            tid: pid,
            op: Op::ALL[usize::from(kind & 63) % Op::ALL.len()],
            device: [Some(0), Some(0), Some(1), None][usize::from(who >> 1 & 3)],
            stream: u64::from(who >> 3 & 1),
            pool: u64::from(who >> 4 & 1),
            result: i32::from(who >> 5 & 1) * 2,
            address: number(address),
            size: number(size),
            aux: number(extra),
            duration_ns: number(more),
            flags: Flags(flags.into()),
            stack: stacks[usize::from(more) % 3],
            library: libraries[usize::from(who >> 6) % 3],
        };
        match kind {
            0..192 => writer.event(&event)?,
            192..224 => writer.restate(Item::Event(&event)),
            224..252 => writer.note(time_ns, note(kind, &event, extra))?,
            252 | 253 => capture.extend(writer.rotate(Vec::new())?),
            _ => drop(writer.rotate(Vec::new())?),
        }
    }
    capture.extend(writer.finish()?);
    Ok(capture)
}

fn note(kind: u8, event: &Event, extra: u8) -> Note {
    let &Event { pid, address: a, size: b, aux: c, .. } = event;
    let (uuid, choice) = (String::from("GPU-0"), usize::from(extra & 3));
    match kind % 10 {
        0 => Note::Process(Process {
            pid,
            identity: a,
            torch: ["", "2.4.1", "2.11.0", "2.16.0"][choice].into(),
            devices: vec![uuid],
            ..Process::default()
        }),
        1 => Note::Exit(Exit { pid, code: Some(event.result), ..Exit::default() }),
        2 => Note::Gpu(Gpu { uuid, total_bytes: a, ..Gpu::default() }),
        3 => {
            let user = |pid, bytes| GpuUser { pid, bytes, matched: true, ..GpuUser::default() };
            let users = vec![user(pid, c), user(9, event.duration_ns)];
            Note::GpuSample(GpuSample {
                uuid,
                began_ns: event.time_ns,
                used_bytes: a,
                free_bytes: b,
                users,
            })
        }
        4 => Note::Settings(Settings { pid, text: SETTINGS[choice].into() }),
        5 => {
            let fraction = [None, Some(0.1), Some(f64::NAN), Some(1e300)][choice];
            Note::MemoryCap(MemoryCap {
                pid,
                device: 0,
                fraction,
                bytes: Some(a).filter(|&a| a > 0),
            })
        }
        6 => {
            let missing =
                [Missing::Start, Missing::Segments, Missing::Tensors, Missing::Pools][choice];
            Note::Coverage(Coverage { pid, missing, detail: "Unknown.".into() })
        }
        7 => Note::Lost(Lost { events: a, cause: String::new() }),
        8 => {
            let rivals = vec![Rival { pid: 9, ran_ns: c, ..Rival::default() }];
            Note::CpuWait(CpuWait {
                pid,
                tid: pid,
                period_ns: a,
                waited_ns: b,
                in_calls_ns: c,
                waits: c,
                rivals,
            })
        }
        _ => Note::Pressure(Pressure {
            period_ns: a,
            cpu_some_ns: b,
            memory_some_ns: c,
            memory_full_ns: c,
        }),
    }
}
