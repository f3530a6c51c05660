//! `watch`, on a capture that grows while it runs.

use crate::{Desk, MIB};
use ingcap::{Capture, Event, Frame, Gpu, GpuSample, GpuUser, Note, Op, Process, Source, Writer};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};

const SECOND: u64 = 1_000_000_000;
const TOTAL: u64 = 8000 * MIB;

/// A synthetic job that keeps 20 MiB a second, as one file for each 50 seconds.
fn leaking_job() -> Vec<Vec<u8>> {
    let capture = Capture { source: Source::Synthetic, ..Capture::default() };
    let mut writer = Writer::new(Vec::new(), 9, capture).unwrap();
    let uuid = || "GPU-0".to_owned();
    let process = Process { pid: 7, devices: vec![uuid()], ..Process::default() };
    writer.note(0, Note::Gpu(Gpu { uuid: uuid(), total_bytes: TOTAL, ..Gpu::default() })).unwrap();
    writer.note(0, Note::Process(process)).unwrap();
    let [work, keep] =
        [10, 11].map(|line| writer.stack(&[Frame { file: "a.py", line, function: "f" }]));
    let mut files = Vec::new();
    for second in 1..=150 {
        let time_ns = second * SECOND;
        let base = Event { time_ns, size: 20 * MIB, pid: 7, device: Some(0), ..Event::default() };
        let (scratch, kept) = (1 << 40, (1 << 40) + (second << 30));
        let ops = [Op::SegmentAlloc, Op::Alloc, Op::FreeCompleted, Op::SegmentFree];
        let events = ops.map(|op| Event { op, address: scratch, stack: work, ..base });
        let keeps = [Op::SegmentAlloc, Op::Alloc].map(|op| Event {
            op,
            address: kept,
            stack: keep,
            ..base
        });
        [&events[..2], &keeps, &events[2..]].concat().iter().for_each(|e| writer.event(e).unwrap());
        let used_bytes = second * 20 * MIB;
        let users =
            vec![GpuUser { pid: 7, bytes: used_bytes, matched: true, ..GpuUser::default() }];
        let (began_ns, free_bytes) = (time_ns + SECOND / 2, TOTAL - used_bytes);
        let sample = GpuSample { uuid: uuid(), began_ns, used_bytes, free_bytes, users };
        writer.note(began_ns + 1, Note::GpuSample(sample)).unwrap();
        if second == 50 || second == 100 {
            files.push(writer.rotate(Vec::new()).unwrap());
        }
    }
    files.push(writer.finish().unwrap());
    files
}

fn live_mib(view: &Value) -> u64 {
    view["allocators"][0]["allocated_bytes"].as_u64().unwrap_or(0) / MIB
}

#[test]
fn growth_is_blamed_on_its_line_and_gives_the_time_left() {
    let desk = Desk::new();
    desk.put("job", &leaking_job()[..2].concat());
    let view = desk.run(&["watch", "job", "--once", "--json"]).json();
    let watched = &view["allocators"][0];
    let [line] = &watched["growing"].as_array().unwrap()[..] else { panic!("{watched}") };
    assert_eq!(line["stack"][0]["line"], 11);
    assert_eq!((&line["bytes"], &line["bytes_per_second"]), (&json!(2000 * MIB), &json!(20 * MIB)));
    assert_eq!(watched["time_left_ns"], (8000 - 2000) / 20 * SECOND);
    assert_eq!(watched["step_peaks_bytes"].as_array().unwrap().last().unwrap(), 2000 * MIB);
    let text = desk.run(&["watch", "job", "--once"]).out;
    assert!(text.contains("full in about 5 min; +20.0 MiB/s at a.py:11"), "{text}");
}

#[test]
fn a_folder_is_followed_through_half_written_renamed_and_deleted_files() {
    let (desk, files) = (Desk::new(), leaking_job());
    let path = |name: &str| desk.0.path().join("node").join(name);
    desk.put("node/job.log", b"text");
    let mut child =
        desk.command(&["watch", "node", "--json", "--interval", "10ms"]).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut views = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    assert_eq!(views.next().unwrap()["allocators"], json!([]));

    let (written, rest) = files[1].split_at(files[1].len() - 9);
    desk.put("node/0.ingcap", &files[0]);
    desk.put("node/1.ingcap", written);
    let mut reaches = |mib| views.by_ref().take(3000).find(|view| live_mib(view) >= mib).unwrap();
    assert_eq!(live_mib(&reaches(1000)), 1000);
    std::fs::remove_file(path("0.ingcap")).unwrap();
    std::fs::rename(path("1.ingcap"), path("1-oom.ingcap")).unwrap();
    let mut file = std::fs::OpenOptions::new().append(true).open(path("1-oom.ingcap")).unwrap();
    file.write_all(rest).unwrap();
    assert_eq!(live_mib(&reaches(2000)), 2000);

    desk.put("node/2.ingcap", &files[2]);
    let last = reaches(3000);
    assert_eq!((&last["finished"], &last["incomplete"]), (&json!(true), &json!(false)));
    assert!(child.wait().unwrap().success());
}

#[test]
fn what_cannot_be_watched_is_named() {
    let desk = Desk::new();
    desk.put("job.log", b"text");
    desk.run(&["watch", "job.log"]).refused("only a capture");
    desk.run(&["watch", "absent"]).refused("no such file");
}
