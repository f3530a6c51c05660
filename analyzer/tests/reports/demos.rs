//! The synthetic captures.

use super::*;

const INCIDENT: &str = "synthetic/incident.ingcap";
const KINDS: [&str; 13] = [
    "fragmentation",
    "stream_pools",
    "pending_frees",
    "private_pools",
    "leak",
    "sawtooth",
    "capacity",
    "fraction_cap",
    "outside_allocator",
    "cache_starves_driver",
    "other_processes",
    "churn",
    "host_contention",
];

#[test]
fn every_kind_has_a_demo_a_capture_and_a_manual_page() {
    let others = [
        ("finetune", Some("capacity")),
        ("incident", Some("fragmentation")),
        ("ranks", Some("leak")),
        ("healthy", None),
    ];
    for (name, kind) in KINDS.map(|kind| (kind, Some(kind))).into_iter().chain(others) {
        let report = json(&["explain", &format!("synthetic/{name}.ingcap")]);
        assert_eq!((cause(&report), &report["synthetic"]), (kind, &Value::Bool(true)), "{name}");
        assert_eq!(json(&["demo", name]), report, "run corpus/generate");
    }
    assert!(KINDS.iter().all(|kind| corpus().join(format!("../docs/causes/{kind}.md")).exists()));
}

#[test]
fn the_incident_has_its_figures() {
    let report = json(&["explain", INCIDENT, "--per-process"]);
    let (allocator, process) = (&report["allocators"][0], &report["processes"][0]);
    let used = 100.0 * number(&allocator["focus"]["allocated_bytes"]) as f64
        / number(&allocator["ledger"]["total_bytes"]) as f64;
    assert_eq!(used.round(), 60.0);
    // Six segments of 4 GiB and 96, 192, ... 576 MiB, each pinned by 48 MiB.
    assert_eq!(
        number(&allocator["focus"]["inactive_split_bytes"]),
        (6 * 4096 + 21 * 96 - 6 * 48) << 20
    );
    assert_eq!(number(&process["unfreed_allocations"]), 206);
    let malloc = items(&process["calls"]).iter().find(|call| call["op"] == "cudaMalloc").unwrap();
    assert!(number(&malloc["count"]).abs_diff(5000) < 50);
    assert_eq!(number(&malloc["p99_ns"]) / number(&malloc["p50_ns"]), 32);
    assert_eq!(report["findings"][0]["fixes"][0]["outcome"], "fits");
}

#[test]
fn a_window_still_knows_the_old_tensors() {
    let (whole, window) =
        (json(&["explain", INCIDENT]), json(&["explain", INCIDENT, "--since", "20s"]));
    for figure in ["time_ns", "allocated_bytes", "inactive_split_bytes", "largest_free_block_bytes"]
    {
        let of = |report: &Value| number(&report["allocators"][0]["focus"][figure]);
        assert_eq!(of(&window), of(&whole), "{figure}");
    }
    assert_eq!(window["findings"][0]["culprits"], whole["findings"][0]["culprits"]);
    assert!(
        number(&window["allocators"][0]["allocations"]) * 10
            < number(&whole["allocators"][0]["allocations"])
    );
}

#[test]
fn one_finding_stands_for_all_who_share_it() {
    let folder = tempfile::tempdir().unwrap();
    let paths: Vec<String> = (0..5)
        .map(|node| folder.path().join(format!("{node}.ingcap")).display().to_string())
        .collect();
    for (node, path) in (0..).zip(&paths) {
        let mut job =
            ingero_analyze::synthetic::Job::new(std::fs::File::create(path).unwrap(), node, 1)
                .unwrap();
        let line = job.stack(&["job.py:7:main"]);
        job.wait(if node == 3 { 1_000_000 } else { 5_000_000_000 });
        job.alloc(line, 50 << 30);
        assert!(job.alloc(line, 50 << 30).is_none());
        job.finish().unwrap();
    }
    let report = json(&[vec!["explain"], paths.iter().map(String::as_str).collect()].concat());
    assert_eq!(
        (items(&report["findings"]).len(), items(&report["findings"][0]["also"]).len()),
        (1, 4)
    );
    assert_eq!(report["ranks"]["first"]["label"], "pid 4100, device 0 in 3.ingcap");
}

#[test]
fn reports_read_as_reviewed() {
    insta::assert_snapshot!("incident", text(&["explain", INCIDENT, "--per-process"]));
    insta::assert_snapshot!("healthy", text(&["explain", "synthetic/healthy.ingcap"]));
    insta::assert_snapshot!("ranks", text(&["explain", "synthetic/ranks.ingcap"]));
    insta::assert_snapshot!(
        "markdown",
        text(&["explain", "synthetic/cache_starves_driver.ingcap", "--markdown"])
    );
    insta::assert_snapshot!("layout", text(&["layout", INCIDENT]));
    insta::assert_snapshot!("callers", text(&["callers", INCIDENT]));
    insta::assert_snapshot!(
        "callers_of_churn",
        text(&["callers", "synthetic/churn.ingcap", "--by", "calls", "--top", "4"])
    );
}
