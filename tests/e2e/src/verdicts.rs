//! What the analyzer makes of recordings that only the real recorder gives.

use crate::harness::{Lab, PYTHON, Running, script};
use crate::modes::attach_to;
use serde_json::{Value, json};

const GIB: u64 = 1 << 30;

fn explained(case: &str) -> Value {
    let lab = Lab::new();
    Running::start(lab.recording(&[], case).env("FAKE_CUDA_DEVICES", "2")).finish();
    lab.explain("run.ingcap")
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn an_oom_as_the_first_event_has_pytorchs_totals_and_promises_nothing() {
    let lab = Lab::new();
    let mut job = Running::start(lab.command(PYTHON).args([&script("cases"), "idle_then_oom"]));
    let mut recorder = attach_to(&lab, &mut job, &[]);
    job.finish();
    recorder.succeeds();

    let report = lab.explain("run.ingcap");
    let (focus, first) = (&report["allocators"][0]["focus"], &report["findings"][0]);
    assert_eq!(
        json!([focus["allocated_bytes"], focus["reserved_bytes"], first["kind"], first["bytes"]]),
        json!([16 * GIB, 64 * GIB, "fragmentation", 48 * GIB])
    );
    let outcomes =
        first["fixes"].as_array().unwrap().iter().filter_map(|it| it["outcome"].as_str());
    assert_eq!(Vec::from_iter(outcomes), ["marginal"]);
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_fix_names_the_jobs_own_settings_that_would_override_it() {
    let lab = Lab::new();
    let mut recorder = Running::start(&mut lab.recording(&[], "own_settings"));
    recorder.told_pid();
    // The recorder reads the environment when it drains the first event.
    lab.wait_for_allocations(1);
    recorder.finish();
    let report = lab.explain("run.ingcap");
    let fix = &report["findings"][0]["fixes"][0];
    assert!(fix["text"].as_str().unwrap().contains("_set_allocator_settings"), "{fix}");
    assert!(report["caveats"].to_string().contains("environment variable itself"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn one_oversized_step_is_no_leak() {
    assert_eq!(explained("oversized_step")["findings"][0]["kind"], "capacity");
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_job_that_moves_to_another_gpu_got_past_its_oom() {
    assert_eq!(explained("falls_back")["verdict"]["status"], "warning");
}
