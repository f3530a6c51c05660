//! Several snapshots in one file, and several recordings in one command.

use crate::{Desk, gzip};
use ingcap::{Capture, Event, Op, Source, Writer};
use serde_json::{Value, json};

/// The opcodes of `{"segments": [...]}`, with one live block of `mib`.
fn snapshot(mib: u32) -> Vec<u8> {
    let text = |text: &str| [&[0x8c, text.len() as u8], text.as_bytes()].concat();
    let size = [&b"J"[..], &(mib << 20).to_le_bytes()].concat();
    let block = [text("size"), size.clone(), text("state"), text("active_allocated")].concat();
    let segment =
        [text("address"), size.clone(), text("total_size"), size, text("blocks")].concat();
    [&b"}"[..], &text("segments"), b"]}(", &segment, b"]}(", &block, b"uauas"].concat()
}

fn pickle(parts: &[&[u8]]) -> Vec<u8> {
    [&b"\x80\x04"[..], &parts.concat(), b"."].concat()
}

/// Each allocator's rank and allocated MiB.
fn ranks(report: &Value) -> Value {
    let one = |a: &Value| json!([a["rank"], a["focus"]["allocated_bytes"].as_u64().unwrap() >> 20]);
    report["allocators"].as_array().unwrap().iter().map(one).collect()
}

#[test]
fn every_snapshot_in_a_file_is_read() {
    let (desk, a, b) = (Desk::new(), snapshot(20), snapshot(40));
    let (unranked, ranked) = (json!([[null, 20], [null, 40]]), json!([[0, 20], [1, 40]]));
    let appended = [pickle(&[&a]), pickle(&[&b]), b"\n".into()].concat();
    for (bytes, expected) in [
        (pickle(&[b"](", &a, &b, b"e"]), &unranked),
        (pickle(&[b"](", &a, b"\x94h\0e"]), &json!([[null, 20], [null, 20]])),
        (pickle(&[b"}(K\0", &a, b"K\x01", &b, b"u"]), &ranked),
        (pickle(&[b"}(\x8c\x06rank_0", &a, b"\x8c\x06rank_1", &b, b"u"]), &ranked),
        (pickle(&[b"}(K\x64", &a, b"K\xc8", &b, b"u"]), &unranked),
        (gzip(&appended), &unranked),
        (appended.clone(), &unranked),
    ] {
        let run = desk.explain(&bytes);
        assert_eq!((&ranks(&run.json()), run.err.as_str()), (expected, ""));
    }
    let run = desk.explain(&appended[..appended.len() - 9]);
    assert_eq!(ranks(&run.json()), json!([[null, 20]]));
    assert!(run.err.contains("input#2: the pickle is cut short"), "{}", run.err);
}

#[test]
fn snapshots_stay_apart_when_they_are_shared() {
    let desk = Desk::new();
    for (name, mib) in [("rank0", 20), ("rank1", 20), ("secret_a", 40), ("secret_b", 60)] {
        desk.put(&format!("run/{name}.pickle"), &pickle(&[&snapshot(mib)]));
    }
    assert_eq!(desk.run(&["share", "run", "-o", "out.gz"]).code, 0);
    let shared = desk.run(&["explain", "--json", "out.gz"]);
    assert_eq!(ranks(&shared.json()), json!([[0, 20], [1, 20], [null, 40], [null, 60]]));
    let allocators = &shared.json()["allocators"];
    assert_ne!(allocators[2]["label"], allocators[3]["label"]);
    assert!(!shared.out.contains("secret"), "{}", shared.out);
}

#[test]
fn since_counts_back_from_the_end_of_all_recordings() {
    const SECOND: u64 = 1_000_000_000;
    let desk = Desk::new();
    // Each allocates once a second for 100 seconds.
    for (pid, started) in [(1, 1000), (2, 1970), (3, 2000)] {
        let started_unix_ns = started * SECOND;
        let capture = Capture { source: Source::Synthetic, started_unix_ns, ..Capture::default() };
        let mut writer = Writer::new(Vec::new(), pid.into(), capture).unwrap();
        for (second, op) in (1..=100).flat_map(|s| [(s, Op::SegmentAlloc), (s, Op::Alloc)]) {
            let (time_ns, address, size) = (second * SECOND, second << 30, 20 << 20);
            let event =
                Event { op, time_ns, address, size, pid, device: Some(0), ..Event::default() };
            writer.event(&event).unwrap();
        }
        desk.put(&format!("node/{pid}.ingcap"), &writer.finish().unwrap());
    }
    let run = desk.run(&["explain", "--json", "node", "--since", "49.5s"]);
    let report = run.json();
    let each = report["allocators"].as_array().unwrap().iter();
    let counts: Value = each.map(|a| json!([a["pid"], a["allocations"]])).collect();
    assert_eq!(counts, json!([[2, 20], [3, 50]]));
    assert!(run.err.contains("1 recording ended before the window"), "{}", run.err);
}
