//! Verdicts where memory moved outside PyTorch's allocator, or the recorder could not keep up.

use crate::calls::build_program;
use crate::faults::with_full_ring;
use crate::harness::{Lab, PYTHON, Running, script};
use serde_json::{Value, json};

const GIB: u64 = 1 << 30;

/// The status, the first finding, the refused call, and the function that made it.
fn verdict(report: &Value, frame: usize) -> Value {
    let failed = &report["allocators"][0]["failed_request"];
    let (status, kind) = (&report["verdict"]["status"], &report["findings"][0]["kind"]);
    json!([status, kind, failed["op"], failed["stack"][frame]["function"]])
}

fn with_second_driver(case: &str) -> Value {
    let lab = Lab::new();
    build_program(&lab);
    Running::start(&mut lab.recording(&[], case)).finish();
    lab.explain("run.ingcap")
}

fn with_sleeping_pool(case: &str) -> Value {
    let lab = Lab::new();
    let driver = format!("{}/libcuda.so.1", lab.torch.display());
    let search = format!("-Wl,-rpath,{}", lab.torch.display());
    lab.compile("cumem.c", "cumem.so", &["-shared", "-fPIC", &driver, &search]);
    let job = ["--", "env", "LD_PRELOAD=./cumem.so", PYTHON, &script("cases"), case];
    Running::start(lab.recorder(&[]).args(job)).finish();
    lab.explain("run.ingcap")
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_stream_that_idle_cache_starved_is_an_oom() {
    let expected = json!(["oom", "cache_starves_driver", "cuStreamCreate", "starved_stream"]);
    assert_eq!(verdict(&with_second_driver("starved_stream"), 0), expected);
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_reset_releases_everything() {
    let allocator = &with_second_driver("reset")["allocators"][0];
    let figures = json!([allocator["peak_reserved_bytes"], allocator["focus"]["reserved_bytes"]]);
    assert_eq!(figures, json!([30 * GIB, 0]));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_sleeping_pool_takes_no_room_and_a_failed_wake_is_the_caches_fault() {
    let woken = with_sleeping_pool("sleep_and_wake");
    assert_eq!(woken["verdict"]["status"], "healthy");
    assert_eq!(woken["allocators"][0]["peak_reserved_bytes"], 60 * GIB);
    let expected = json!(["oom", "cache_starves_driver", "cuMemCreate", "failed_wake"]);
    assert_eq!(verdict(&with_sleeping_pool("failed_wake"), 0), expected);
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_full_ring_crowds_out_neither_an_oom_nor_its_line_nor_the_exit() {
    let lab = Lab::new();
    let (capture, pid) = with_full_ring(&lab, "flood_then_oom");
    assert!(capture.lost() > 0 && capture.exit(pid).code == Some(1));
    let report = lab.explain("run.ingcap");
    assert_eq!(verdict(&report, 1), json!(["oom", "capacity", "oom", "flood_then_oom"]));
    assert_eq!(report["allocators"][0]["focus"]["allocated_bytes"], 60 * GIB);
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn the_user_hears_that_pytorch_ignored_their_variable() {
    let lab = Lab::with_torch("2.9.1");
    let mut command = lab.recording(&[], "idle_then_oom");
    Running::start(command.env("PYTORCH_ALLOC_CONF", "expandable_segments:True")).finish();
    let report = lab.explain("run.ingcap");
    assert_eq!(report["findings"][0]["kind"], "fragmentation");
    assert!(report["caveats"].to_string().contains("PYTORCH_ALLOC_CONF"), "{}", report["caveats"]);
}
