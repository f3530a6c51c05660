//! Real jobs whose memory moved outside PyTorch's allocator. What is expected is read off
//! `tests/gpu/node_jobs.py`.

use super::{analyze, cause, corpus, items, number};
use serde_json::Value;

const GIB: u64 = 1 << 30;

fn explained(name: &str) -> Value {
    let output = analyze(&["explain", "--json", &format!("h100-driver/{name}.ingcap")]);
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The source of the job's own line in the failed request.
fn failed_line(report: &Value) -> String {
    let stack = items(&report["allocators"][0]["failed_request"]["stack"]);
    let frame = stack.iter().find(|frame| frame["file"] == "node_jobs.py").unwrap();
    let source = std::fs::read_to_string(corpus().join("../tests/gpu/node_jobs.py")).unwrap();
    source.lines().nth(number(&frame["line"]) as usize - 1).unwrap().into()
}

fn row(report: &Value, name: &str) -> u64 {
    let rows = items(&report["allocators"][0]["ledger"]["rows"]);
    number(&rows.iter().find(|row| row["name"] == name).unwrap()["bytes"])
}

#[test]
fn a_call_that_idle_cache_starved_is_named_with_its_library_and_line() {
    for (name, library, line) in [
        ("nccl_starved", "nccl", "all_reduce("),
        ("launch_starved", "c10_cuda", ".sort()"),
        ("failed_wake", "sleeper", "wake_up()"),
    ] {
        let report = explained(name);
        assert_eq!(report["verdict"]["status"], "oom", "{name}");
        assert_eq!(cause(&report), Some("cache_starves_driver"), "{name}");
        let named = report["allocators"][0]["failed_request"]["library"].to_string();
        assert!(named.to_lowercase().contains(library), "{name}: {named}");
        assert!(failed_line(&report).contains(line), "{name}");
    }
}

#[test]
fn a_sleeping_pool_is_not_counted_as_on_the_gpu() {
    let woken = explained("sleep_and_wake");
    assert_eq!((&woken["verdict"]["status"], cause(&woken)), (&"healthy".into(), None));
    assert_eq!(number(&woken["allocators"][0]["peak_reserved_bytes"]), 60 * GIB);
    // One of the three segments had been mapped again.
    let failed = explained("failed_wake");
    assert_eq!((row(&failed, "live"), row(&failed, "releasable")), (20 * GIB, 50 * GIB));
}

#[test]
fn a_reset_releases_what_pytorch_held() {
    let report = explained("device_reset");
    assert_eq!((&report["verdict"]["status"], cause(&report)), (&"healthy".into(), None));
    assert_eq!(number(&report["allocators"][0]["focus"]["reserved_bytes"]), 0);
}

#[test]
fn an_oom_behind_a_full_ring_is_a_shortage_with_its_line() {
    let report = explained("full_ring");
    assert_eq!((&report["verdict"]["status"], cause(&report)), (&"oom".into(), Some("capacity")));
    assert!(number(&report["lost_events"]) > 0 && failed_line(&report).contains("torch.empty("));
    assert_eq!(number(&report["allocators"][0]["focus"]["allocated_bytes"]), 60 * GIB);
}
