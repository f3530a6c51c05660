//! The captures recorded on a real GPU, against PyTorch's own counters and each job's known cause.

use super::*;

/// Each job's true cause, and a part of the line marked `# culprit` in its source.
const JOBS: &[(&str, Option<&str>, &str)] = &[
    ("pinned_segments", Some("fragmentation"), "kept.append(buffer(30"),
    ("serving", Some("fragmentation"), "live.append("),
    ("varlen", Some("fragmentation"), ""),
    ("streams", Some("stream_pools"), "kept.append(buffer(24"),
    ("record_stream", Some("pending_frees"), "shard = "),
    ("graph_pools", Some("private_pools"), "hidden = "),
    ("leak", Some("leak"), "kept.append(logits"),
    ("reference_cycle", Some("sawtooth"), "buffer(1 * GIB)"),
    ("too_big", Some("capacity"), ""),
    ("too_big.expandable", Some("capacity"), ""),
    ("fraction_cap", Some("fraction_cap"), ""),
    ("driver_bypass", Some("outside_allocator"), "cuMemAlloc_v2"),
    ("cache_starves_driver", Some("cache_starves_driver"), "cuMemAlloc_v2"),
    ("neighbour", Some("other_processes"), ""),
    ("empty_cache_churn", Some("churn"), "empty_cache()"),
    ("host_contention", Some("host_contention"), "synchronize()"),
    ("healthy", None, ""),
    ("vision", None, ""),
    ("generation", None, ""),
    ("compiled", None, ""),
    ("healthy.expandable", None, ""),
    ("pinned_segments.expandable", None, ""),
];

fn source_line(frame: &Value) -> Option<String> {
    let source =
        std::fs::read_to_string(corpus().join("../tests/gpu").join(frame["file"].as_str()?))
            .ok()?;
    source.lines().nth(number(&frame["line"]) as usize - 1).map(str::to_owned)
}

#[test]
fn each_job_has_pytorchs_counters_its_true_cause_and_its_culprit() {
    let counters: Value =
        serde_json::from_slice(&std::fs::read(corpus().join("h100/counters.json")).unwrap())
            .unwrap();
    assert_eq!(counters.as_object().unwrap().len(), JOBS.len());
    for &(name, kind, culprit) in JOBS {
        let (report, truth) = (json(&["explain", &format!("h100/{name}.ingcap")]), &counters[name]);
        let ours = items(&report["allocators"])
            .iter()
            .find(|allocator| allocator["pid"] == truth["pid"])
            .unwrap();
        for (counter, value) in [
            ("allocation.all.allocated", &ours["allocations"]),
            ("allocated_bytes.all.peak", &ours["peak_allocated_bytes"]),
            ("reserved_bytes.all.peak", &ours["peak_reserved_bytes"]),
            ("num_alloc_retries", &ours["retries"]),
            ("allocated_bytes.all.current", &ours["focus"]["allocated_bytes"]),
            ("reserved_bytes.all.current", &ours["focus"]["reserved_bytes"]),
            ("inactive_split_bytes.all.current", &ours["focus"]["inactive_split_bytes"]),
        ] {
            assert!(
                truth.get(counter).is_none_or(|expected| expected == value),
                "{name}: {counter} is {value}"
            );
        }
        assert_eq!(cause(&report), kind, "{name}");
        if !culprit.is_empty() {
            let mut lines = items(&report["findings"][0]["culprits"][0]["stack"])
                .iter()
                .filter_map(source_line);
            assert!(
                lines.any(|line| line.contains(culprit) && line.ends_with("# culprit")),
                "{name}"
            );
        }
    }
}

#[test]
fn the_drivers_own_pool_raises_no_alarm_and_is_named_as_a_limit() {
    let report = json(&["explain", "h100/healthy.async.ingcap"]);
    assert_eq!((cause(&report), number(&report["allocators"][0]["retries"])), (None, 0));
    assert!(report["caveats"][0].as_str().unwrap().contains("cudaMallocAsync"));
}

#[test]
fn a_capture_without_tensors_shows_no_cause_resolved() {
    let calls_only = tempfile::NamedTempFile::new().unwrap();
    let mut writer = ingcap::Writer::new(calls_only.as_file(), 1, Default::default()).unwrap();
    let op = ingcap::Op::CudaMalloc;
    writer.event(&ingcap::Event { op, address: 1 << 30, size: 512, ..Default::default() }).unwrap();
    writer.finish().unwrap();
    let diff = json(&["diff", "h100/pinned_segments.ingcap", calls_only.path().to_str().unwrap()]);
    assert!(diff["verdict"].as_str().unwrap().contains("unknown whether it got as far"));
    assert!(items(&diff["resolved"]).is_empty() && items(&diff["sites"]).is_empty());
}

#[test]
fn a_run_that_stopped_sooner_resolves_nothing() {
    let diff = json(&["diff", "h100/leak.ingcap", "h100/healthy.ingcap"]);
    assert!(diff["verdict"].as_str().unwrap().contains("stopped sooner"));
    assert!(items(&diff["resolved"]).is_empty());
}

#[test]
fn an_all_clear_says_when_it_covers_only_a_window() {
    let is_partial = |since| {
        let report = json(&["explain", "h100/generation.ingcap", "--since", since]);
        report["verdict"]["reason"].as_str().unwrap().contains("Only the last")
    };
    assert_eq!(["10s", "10m"].map(is_partial), [true, false]);
}

#[test]
fn a_setting_is_promised_only_where_the_real_job_then_ran() {
    let promised = |name: &str| {
        let report = json(&["explain", &format!("h100/{name}.ingcap")]);
        let fixes = items(&report["findings"]).iter().flat_map(|finding| items(&finding["fixes"]));
        fixes
            .filter(|fix| fix["outcome"] == "fits")
            .any(|fix| fix["conf"] == "expandable_segments:True")
    };
    assert_eq!(["pinned_segments", "too_big"].map(promised), [true, false]);
}

#[test]
fn bytes_allocated_less_bytes_freed_is_what_pytorch_had_reserved() {
    let report = json(&["explain", "h100/serving.ingcap", "--per-process"]);
    let call = |op: &str| {
        items(&report["processes"][0]["calls"]).iter().find(|call| call["op"] == op).unwrap()
    };
    let held =
        number(&call("cudaMalloc")["allocated_bytes"]) - number(&call("cudaFree")["freed_bytes"]);
    assert_eq!(held, number(&report["allocators"][0]["focus"]["reserved_bytes"]));
}

/// These files stay as they are: they are the frozen captures of format version 1.
#[test]
fn format_1_opens_whole() {
    let info = json(&["info", "h100"]);
    assert_eq!((&info["whole"], items(&info["captures"]).len()), (&Value::Bool(true), 23));
    assert_eq!(std::fs::read(corpus().join("h100/healthy.ingcap")).unwrap()[18..20], [1, 0]);
}

#[test]
fn reports_read_as_reviewed() {
    insta::assert_snapshot!("pinned_segments", text(&["explain", "h100/pinned_segments.ingcap"]));
    insta::assert_snapshot!("too_big", text(&["explain", "h100/too_big.ingcap"]));
    insta::assert_snapshot!("info", text(&["info", "h100/neighbour.ingcap"]));
    insta::assert_snapshot!(
        "diff",
        text(&["diff", "h100/pinned_segments.ingcap", "h100/pinned_segments.expandable.ingcap"])
    );
}
