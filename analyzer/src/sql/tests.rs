use super::*;
use crate::units::{MIB, SECOND};
use ingcap::{Capture, Event, Exit, Frame, Note, Op, Process, Writer};
use serde_json::json;

fn record(fill: impl FnOnce(&mut Writer<Vec<u8>>)) -> Vec<u8> {
    let capture = Capture { host: "node1".into(), ..Capture::default() };
    let mut writer = Writer::new(Vec::new(), 1, capture).unwrap();
    let environment = vec![("RANK".into(), "3".into())];
    writer.note(0, Note::Process(Process { pid: 7, environment, ..Process::default() })).unwrap();
    fill(&mut writer);
    writer.finish().unwrap()
}

fn event(op: Op, second: u64, address_mib: u64, mib: u64) -> Event {
    let (time_ns, address, size) = (second * SECOND, address_mib * MIB, mib * MIB);
    Event { op, time_ns, address, size, pid: 7, device: Some(0), ..Event::default() }
}

fn ask(bytes: &[u8], sql: &str) -> Result<Rows> {
    let recording = Recording::from_memory("test", bytes.to_vec()).unwrap();
    query(&[recording], sql, Bounds { rows: 100, time: Duration::from_secs(60) })
}

fn rows(bytes: &[u8], sql: &str) -> Value {
    json!(ask(bytes, sql).unwrap().rows)
}

fn job() -> Vec<u8> {
    record(|writer| {
        let stack = writer.stack(&[
            Frame { file: "/env/site-packages/torch/nn/linear.py", line: 9, function: "forward" },
            Frame { file: "train.py", line: 42, function: "step" },
        ]);
        for event in [
            Event { duration_ns: 2000, ..event(Op::CudaMalloc, 1, 100, 20) },
            event(Op::SegmentAlloc, 1, 100, 20),
            Event { stack, ..event(Op::Alloc, 2, 100, 4) },
            event(Op::FreeRequested, 5, 100, 4),
            event(Op::FreeCompleted, 6, 100, 4),
            Event { duration_ns: 6000, ..event(Op::CudaMalloc, 20, 200, 10) },
            Event { duration_ns: 1000, ..event(Op::CudaMalloc, 31, 300, 5) },
            event(Op::CudaFree, 32, 300, 0),
            event(Op::SegmentMap, 33, 1000, 60),
            event(Op::SegmentUnmap, 34, 1020, 20),
        ] {
            writer.event(&event).unwrap();
        }
        writer
            .note(40 * SECOND, Note::Exit(Exit { pid: 7, code: Some(1), ..Exit::default() }))
            .unwrap();
    })
}

/// Ten files' worth of one tensor each, a minute apart. Each lives until the next begins.
fn rotated() -> Vec<Vec<u8>> {
    let mut files = Vec::new();
    let last = record(|writer| {
        for minute in 1..=10 {
            writer.event(&event(Op::FreeCompleted, 60 * minute, minute - 1, 1)).unwrap();
            writer.event(&event(Op::Alloc, 60 * minute, minute, 1)).unwrap();
            files.push(writer.rotate(Vec::new()).unwrap());
        }
    });
    files.push(last);
    files
}

#[test]
fn calls_group_into_windows() {
    let sql = "SELECT (timestamp / 30000000000) * 30 AS window_sec, COUNT(*) AS allocs,
        AVG(duration_ns)/1000 AS avg_us, MAX(duration_ns)/1000 AS max_us, SUM(arg0)/1048576 AS total_mb
        FROM events WHERE op = 'cudaMalloc' GROUP BY window_sec ORDER BY window_sec;";
    assert_eq!(rows(&job(), sql), json!([[0, 2, 4.0, 6, 30], [30, 1, 1.0, 1, 5]]));
}

#[test]
fn allocations_have_lifetimes_and_leave_segments_out() {
    let sql = "SELECT op, size >> 20, lifetime_ns / 1000000000, pending_ns / 1000000000, state,
        call_site FROM allocations ORDER BY timestamp";
    let expected = json!([
        ["alloc", 4, 3, 1, "freed", "train.py:42"],
        ["cudaMalloc", 10, null, null, "exited", null],
        ["cudaMalloc", 5, 1, null, "freed", null],
    ]);
    assert_eq!(rows(&job(), sql), expected);
}

#[test]
fn a_partly_unmapped_range_is_split() {
    let sql = "SELECT address >> 20, size >> 20, state FROM segments WHERE expandable ORDER BY 1";
    let expected = json!([[1000, 20, "exited"], [1020, 20, "freed"], [1040, 20, "exited"]]);
    assert_eq!(rows(&job(), sql), expected);
}

#[test]
fn tables_join() {
    let sql = "SELECT f.function, f.is_library, p.exit_code, a.rank, a.node FROM allocations a
        JOIN frames f USING (stack_id) JOIN processes p USING (pid) ORDER BY depth";
    let expected = json!([["forward", 1, 1, 3, "node1"], ["step", 0, 1, 3, "node1"]]);
    assert_eq!(rows(&job(), sql), expected);
    let sql = "SELECT count(*) FROM events a JOIN events b USING (address) WHERE a.op = 'alloc'";
    assert_eq!(rows(&job(), sql), json!([[5]]));
}

#[test]
fn no_table_is_read_again_for_each_row() {
    for (sql, copied) in [
        ("SELECT * FROM events WHERE timestamp > (SELECT max(timestamp) FROM events) - 9", vec![]),
        ("SELECT * FROM events JOIN frames USING (stack_id)", vec!["frames"]),
        (
            "SELECT (SELECT name FROM processes p WHERE p.pid = e.pid) FROM events e",
            vec!["processes"],
        ),
        ("SELECT * FROM events CROSS JOIN (SELECT 1) CROSS JOIN segments", vec!["segments"]),
        (
            "SELECT * FROM allocations, (SELECT size AS s FROM segments LIMIT 1) WHERE size < s",
            vec!["segments"],
        ),
    ] {
        let query = Query::prepare(&[], sql, None).unwrap();
        let mut names = query.db.prepare("SELECT name FROM sqlite_temp_master").unwrap();
        let names: Vec<String> = names.query_map([], |row| row.get(0)).unwrap().flatten().collect();
        assert_eq!(names, copied, "{sql}");
    }
}

#[test]
fn conditions_on_time_skip_chunks() {
    // Damage shows whether a chunk was opened.
    let mut files = rotated();
    for file in [0, 9] {
        *files[file].last_mut().unwrap() ^= 1;
    }
    let bytes = files.concat();
    let window = "timestamp BETWEEN 240e9 AND 300000000000";
    let answer = ask(&bytes, &format!("SELECT count(*) FROM events WHERE {window}")).unwrap();
    assert_eq!((json!(answer.rows), answer.warnings.len()), (json!([[4]]), 0));
    let answer =
        ask(&bytes, &format!("SELECT lifetime_ns FROM allocations WHERE {window}")).unwrap();
    assert_eq!(json!(answer.rows), json!([[60 * SECOND], [60 * SECOND]]));
    assert_eq!(answer.warnings.len(), 0);
    assert_eq!(ask(&bytes, "SELECT count(*) FROM events").unwrap().warnings.len(), 2);
}

#[test]
fn alternative_windows_give_each_row_once() {
    let count = |condition| {
        rows(&rotated().concat(), &format!("SELECT count(*) FROM events WHERE {condition}"))
    };
    assert_eq!(count("timestamp < 130e9 OR timestamp > 530e9"), json!([[8]]));
    assert_eq!(count("timestamp IN (60000000000, 600000000000)"), json!([[4]]));
}

#[test]
fn what_ended_in_a_gap_has_an_unknown_end() {
    let mut files = rotated();
    files.remove(4);
    let sql = "SELECT address >> 20, state FROM allocations WHERE address >> 20 IN (3, 4, 5, 10) ORDER BY 1";
    let expected = json!([[3, "freed"], [4, "unknown"], [5, "freed"], [10, "live"]]);
    assert_eq!(rows(&files.concat(), sql), expected);
}

#[test]
fn nothing_can_be_written_or_opened() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.db").display().to_string();
    for sql in [
        "DELETE FROM events",
        "CREATE TABLE t (x)",
        "DROP TABLE events",
        "PRAGMA temp_store = 2",
        "SELECT 1; SELECT 2",
        &format!("ATTACH '{path}' AS other"),
        &format!("VACUUM INTO '{path}'"),
        &format!("SELECT load_extension('{path}')"),
    ] {
        assert!(ask(&job(), sql).is_err(), "{sql}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn answers_are_bounded_in_rows_and_time() {
    let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)";
    let answer = ask(&job(), &format!("{endless} SELECT i, i FROM n")).unwrap();
    assert_eq!((answer.rows.len(), answer.truncated), (100, true));
    assert_eq!(answer.columns, ["i", "i_2"]);
    let bounds = Bounds { rows: 1, time: Duration::from_millis(20) };
    let error = query(&[], &format!("{endless} SELECT max(i) FROM n"), bounds).unwrap_err();
    assert!(error.to_string().contains("out of time"));
}
