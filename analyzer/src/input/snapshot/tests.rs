use super::*;
use ingcap::{ChunkKind, Decoder, Flags, Missing, Symbols};
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;
const BASE: u64 = 1 << 40;

fn dump(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.push(b'N'),
        Value::Bool(flag) => out.push(if *flag { 0x88 } else { 0x89 }),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => out.extend([&[0x8a, 8][..], &integer.to_le_bytes()].concat()),
            None => out.extend([&b"G"[..], &number.as_f64().unwrap().to_be_bytes()].concat()),
        },
        Value::String(text) => out.extend([&[0x8c, text.len() as u8], text.as_bytes()].concat()),
        Value::Array(items) => {
            out.extend(b"](");
            items.iter().for_each(|item| dump(item, out));
            out.push(b'e');
        }
        Value::Object(fields) => {
            out.extend(b"}(");
            for (key, value) in fields {
                dump(&json!(key), out);
                dump(value, out);
            }
            out.push(b'u');
        }
    }
}

#[derive(Default)]
struct Converted {
    start: Vec<Event>,
    events: Vec<Event>,
    missing: Vec<Missing>,
    settings: Option<String>,
    symbols: Symbols,
}

fn try_convert(snapshot: &Value) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0x80, 4];
    dump(snapshot, &mut bytes);
    bytes.push(b'.');
    convert("test", &mut bytes.as_slice()).remove(0).capture
}

fn converted(snapshot: Value) -> Converted {
    let (bytes, mut out) = (try_convert(&snapshot).unwrap(), Converted::default());
    let mut decoder = Decoder::default();
    for found in ingcap::scan(&bytes).chunks {
        let chunk = decoder.decode(&found.header, &bytes[found.body]).unwrap();
        out.symbols.absorb(&chunk.symbols);
        let restated = found.header.kind == ChunkKind::Checkpoint;
        if restated { &mut out.start } else { &mut out.events }.extend(&chunk.events);
        for (_, _, note) in &chunk.notes {
            match note {
                Note::Coverage(coverage) => out.missing.push(coverage.missing),
                Note::Settings(settings) => out.settings = Some(settings.text.clone()),
                _ => {}
            }
        }
    }
    out
}

fn entry(action: &str, offset_mib: u64, mib: u64) -> Value {
    json!({"action": action, "addr": BASE + offset_mib * MIB, "size": mib * MIB, "stream": 0})
}

/// Blocks are states and sizes in MiB.
fn segment(offset_mib: u64, blocks: &[(&str, u64)]) -> Value {
    let total: u64 = blocks.iter().map(|(_, mib)| mib * MIB).sum();
    let blocks: Vec<_> =
        blocks.iter().map(|(s, mib)| json!({"state": s, "size": mib * MIB})).collect();
    json!({"address": BASE + offset_mib * MIB, "total_size": total, "blocks": blocks})
}

fn with(mut record: Value, key: &str, value: Value) -> Value {
    record[key] = value;
    record
}

fn in_mib(events: &[Event]) -> Vec<(Op, u64, u64)> {
    events.iter().map(|e| (e.op, (e.address - BASE) / MIB, e.size / MIB)).collect()
}

#[test]
fn a_trace_from_the_beginning_starts_empty() {
    let found = converted(json!({
        "segments": [segment(0, &[("active_allocated", 4), ("inactive", 16)])],
        "device_traces": [[entry("segment_alloc", 0, 20), entry("alloc", 0, 4), entry("snapshot", 0, 0)]],
    }));
    assert_eq!(found.start, []);
    assert_eq!(in_mib(&found.events), [(Op::SegmentAlloc, 0, 20), (Op::Alloc, 0, 4)]);
    assert_eq!(found.missing, [Missing::Calls, Missing::Times, Missing::Settings, Missing::Stacks]);
}

#[test]
fn the_start_is_found_by_running_backwards() {
    let found = converted(json!({
        "segments": [segment(0, &[("active_allocated", 4), ("active_allocated", 6), ("inactive", 10)])],
        "device_traces": [[
            entry("free_requested", 100, 30), entry("free_completed", 100, 30),
            entry("free_completed", 4, 2),
            entry("segment_free", 100, 30),
            entry("alloc", 4, 6),
        ]],
    }));
    let segments = [(Op::SegmentAlloc, 0, 20), (Op::SegmentAlloc, 100, 30)];
    let blocks = [(Op::Alloc, 0, 4), (Op::Alloc, 4, 2), (Op::Alloc, 100, 30)];
    assert_eq!(in_mib(&found.start), [&segments[..], &blocks].concat());
    let details: Vec<_> = found.start[2..].iter().map(|b| (b.flags, b.aux / MIB)).collect();
    assert_eq!(details, [(Flags::SIZED, 4), (Flags::PENDING, 16), (Flags::NONE, 30)]);
    assert!(found.missing.contains(&Missing::Start));
}

#[test]
fn a_trace_that_begins_inside_a_free_shows_nothing_pending() {
    let found = converted(json!({
        "segments": [segment(0, &[("inactive", 20)])],
        "device_traces": [[entry("free_completed", 0, 4)]],
    }));
    assert_eq!((found.start[1].op, found.start[1].flags), (Op::Alloc, Flags::NONE));
}

#[test]
fn expandable_segments_rewind_page_by_page() {
    let found = converted(json!({
        "segments": [with(segment(0, &[("inactive", 60)]), "is_expandable", json!(true))],
        "device_traces": [[entry("segment_unmap", 80, 20), entry("segment_map", 20, 20)]],
    }));
    let expected = [0, 40, 80].map(|offset| (Op::SegmentMap, offset, 20));
    assert_eq!(in_mib(&found.start), expected);
    assert_eq!(found.settings.as_deref(), Some("expandable_segments:True"));
}

#[test]
fn a_pool_is_given_only_to_the_segment_that_survived() {
    let found = converted(json!({
        "segments": [with(segment(0, &[("active_allocated", 20)]), "segment_pool_id", json!([0, 3]))],
        "device_traces": [[
            entry("segment_alloc", 0, 20), entry("segment_free", 0, 20),
            entry("segment_alloc", 0, 20), entry("alloc", 0, 20),
        ]],
    }));
    assert_eq!(found.events.iter().map(|e| e.pool).collect::<Vec<_>>(), [0, 0, 3, 3]);
    assert!(found.missing.contains(&Missing::Pools));
}

#[test]
fn a_bare_list_in_the_old_layout_is_a_state() {
    let mut old = segment(0, &[("inactive", 2), ("active_awaiting_free", 18)]);
    let frames = json!([
        {"filename": "??", "name": "c10::cuda::malloc()", "line": 0},
        {"filename": "/src/call.c", "name": "_PyObject_Call", "line": 240},
        {"filename": "/usr/include/c++/11/functional", "name": "std::invoke", "line": 9},
        {"filename": "model.py", "name": "forward", "line": 7},
        {"filename": "/usr/bin/serve", "name": "<module>", "line": 3},
    ]);
    old["blocks"][1]["history"] = json!([{"real_size": 17 * MIB, "frames": frames}]);
    let found = converted(json!([old]));
    assert_eq!(in_mib(&found.start), [(Op::SegmentAlloc, 0, 20), (Op::Alloc, 2, 17)]);
    assert_eq!(found.start[1].flags, Flags::SIZED | Flags::PENDING);
    let files: Vec<_> = found.symbols.frames(found.start[1].stack).map(|f| f.file).collect();
    assert_eq!(files, ["model.py", "/usr/bin/serve"]);
    assert!(found.missing.contains(&Missing::Trace));
}

#[test]
fn segments_are_missing_only_if_the_trace_lacks_them_too() {
    let missing = |trace| converted(json!({"device_traces": [trace]})).missing;
    assert!(missing(json!([entry("alloc", 0, 4)])).contains(&Missing::Segments));
    let whole = json!([entry("segment_alloc", 0, 20), entry("alloc", 0, 4)]);
    assert!(!missing(whole).contains(&Missing::Segments));
}

#[test]
fn devices_are_merged_by_time() {
    let at = |time: u64| with(entry("alloc", time, 1), "time_us", json!(1_000_000 + time));
    let found = converted(json!({"device_traces": [[at(1), at(4)], [], [at(0), at(2)]]}));
    let order: Vec<_> = found.events.iter().map(|e| (e.device.unwrap(), e.time_ns)).collect();
    assert_eq!(order, [(2, 0), (0, 1000), (2, 2000), (0, 4000)]);
}

#[test]
fn the_values_in_force_complete_the_last_settings_string() {
    let settings = |value| converted(json!({"segments": [], "allocator_settings": value})).settings;
    let earlier = json!({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb: 64", "max_split_size": 64 * MIB,
        "expandable_segments": true, "garbage_collection_threshold": 0.0});
    assert_eq!(settings(earlier).unwrap(), "max_split_size_mb:64,expandable_segments:True");
    let refused = json!({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "expandable_segments": false, "max_split_size": -1});
    assert_eq!(settings(refused).unwrap(), "");
}

#[test]
fn errors_name_the_place() {
    let error = |snapshot| try_convert(&snapshot).unwrap_err().to_string();
    assert!(error(json!({"weights": [1]})).contains("not a PyTorch memory snapshot"));
    let trace =
        json!({"device_traces": [[], [entry("alloc", 0, 1), {"action": "alloc", "size": 1}]]});
    assert!(error(trace).ends_with("device_traces[1][1] has no usable `addr`"));
}
