//! When recording goes wrong, the job must not.

use crate::calls::build_program;
use crate::capture::Capture;
use crate::harness::{
    Lab, PYTHON, Running, eventually, output_of, script, signal, wait_for_allocations,
};
use crate::modes::attach_to;
use ingcap::{Missing, Op};
use std::os::unix::fs::FileExt;

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn killing_the_recorder_leaves_the_job_and_what_was_written() {
    let lab = Lab::new();
    let mut recorder = Running::start(&mut lab.recording(&[], "on_request"));
    recorder.told_pid();
    lab.wait_for_allocations(200);
    assert_eq!(Capture::so_far(&lab.path("run.ingcap")).of(Op::Alloc).len(), 200);
    signal("KILL", recorder.child.id());
    recorder.request("5000");
    assert!(recorder.told()["allocated"].is_u64());
    assert!(!lab.capture().is_closed);
    assert!(lab.explain("run.ingcap")["allocators"][0]["allocations"].as_u64().unwrap() >= 200);
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_full_disk_stops_the_recording_and_not_the_job() {
    let lab = Lab::new();
    let inside = format!(
        "mkdir small; mount -t tmpfs -o size=16k none small
         $RECORD -o small/run.ingcap -- {PYTHON} $JOBS/cases.py on_request; cp small/run.ingcap ."
    );
    let mut recorder =
        Running::start(lab.command("unshare").args(["--mount", "sh", "-ec", &inside]));
    let inner = format!("/proc/{}/cwd/small/run.ingcap", recorder.told_pid());
    wait_for_allocations(inner.as_ref(), 200);
    recorder.request("10000");
    recorder.told();
    recorder.says("stopped: No space left on device");
    recorder.proceed();
    recorder.told();
    recorder.succeeds();
    assert!(lab.capture().of(Op::Alloc).len() >= 200);
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_file_stops_at_its_size_and_is_never_overwritten_unasked() {
    let lab = Lab::new();
    let mut recorder = Running::start(&mut lab.recording(&["--max-size", "16KiB"], "tight_loop"));
    assert!(recorder.succeeds().contains("reached --max-size"));
    let before = std::fs::read(lab.path("run.ingcap")).unwrap();
    assert!(before.len() <= 16 << 10 && lab.capture().lost() == 0);

    let again = lab.recorder(&[]).args(["--", "touch", "ran"]).output().unwrap();
    assert!(!again.status.success() && String::from_utf8_lossy(&again.stderr).contains("--force"));
    assert!(std::fs::read(lab.path("run.ingcap")).unwrap() == before && !lab.path("ran").exists());
}

#[test]
#[ignore = "needs root"]
fn a_malformed_library_is_reported_and_the_job_runs() {
    let lab = Lab::new();
    build_program(&lab);
    // The loader never reads section headers, so the library still works.
    let library = std::fs::OpenOptions::new().write(true).open(lab.path("libcuda.so.1")).unwrap();
    library.write_all_at(&(u64::MAX - 7).to_le_bytes(), 0x28).unwrap();
    output_of(lab.recorder(&[]).args(["--", "./program"]));
    assert!(lab.capture().gaps(Missing::Calls).contains("libcuda.so.1 were not recorded"));
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn a_full_ring_is_counted_and_the_totals_recover() {
    let lab = Lab::new();
    let mut job = Running::start(lab.command(PYTHON).args([&script("cases"), "on_request"]));
    let mut recorder = attach_to(&lab, &mut job, &["--buffer", "256KiB"]);
    signal("STOP", recorder.child.id());
    job.request("3000");
    job.told();
    signal("CONT", recorder.child.id());
    eventually("the loss was written", || lab.capture().lost() > 0);
    // The recorder asks for totals again at its next tick.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    job.request("20");
    let own = job.told();
    job.succeeds();
    let said = recorder.succeeds();

    let capture = lab.capture();
    let kept = capture.of(Op::Alloc).len() as u64;
    assert!(kept < 3020 && kept + capture.lost() >= 3020);
    assert!(said.contains(&format!(" {} lost", capture.lost())));
    let report = lab.explain("run.ingcap");
    assert_eq!(report["lost_events"], capture.lost());
    assert_eq!(report["allocators"][0]["focus"]["allocated_bytes"], own["allocated"]);
}

/// Records a case whose job runs to its end while the recorder stands still.
pub fn with_full_ring(lab: &Lab, case: &str) -> (Capture, u32) {
    let mut recorder = Running::start(&mut lab.recording(&["--buffer", "256KiB"], case));
    let pid = recorder.told_pid();
    signal("STOP", recorder.child.id());
    recorder.proceed();
    let status = format!("/proc/{pid}/status");
    eventually("the job ended", || std::fs::read_to_string(&status).unwrap().contains("zombie"));
    signal("CONT", recorder.child.id());
    recorder.finish();
    (lab.capture(), pid)
}

#[test]
#[ignore = "needs root and PyTorch's wheel"]
fn not_even_other_ooms_crowd_out_the_last() {
    let (capture, pid) = with_full_ring(&Lab::new(), "many_ooms");
    let sizes = capture.sizes(Op::Oom);
    assert!(sizes.len() < 2000 && sizes.last() == Some(&(90 << 30)));
    assert_eq!(capture.exit(pid).code, Some(1));
}

#[test]
#[ignore = "needs root"]
fn a_warning_that_cannot_be_printed_does_not_keep_the_job_paused() {
    let lab = Lab::new();
    build_program(&lab);
    let library = std::fs::OpenOptions::new().write(true).open(lab.path("libcuda.so.1")).unwrap();
    library.write_all_at(&(u64::MAX - 7).to_le_bytes(), 0x28).unwrap();
    // Fills the pipe, which nobody reads until the job has ended.
    let job = "head -c 65536 /dev/zero >&2; ./program >/dev/null; touch ended";
    let mut recorder = Running::start(lab.recorder(&[]).args(["--", "sh", "-c", job]));
    eventually("the job ended", || lab.path("ended").exists());
    assert!(recorder.succeeds().contains("were not recorded"));
}

#[test]
#[ignore = "needs root"]
fn a_capture_says_when_its_job_was_not_paused() {
    let lab = Lab::new();
    build_program(&lab);
    let job = "import ctypes, sys; ctypes.CDLL('./libcuda.so.1'); sys.stdin.read()";
    let mut recorder =
        Running::start(lab.recorder(&["--no-pause"]).args(["--", PYTHON, "-c", job]));
    let says_so = |capture: Capture| capture.gaps(Missing::Other).contains("ran on while probes");
    eventually("the capture said so", || says_so(Capture::so_far(&lab.path("run.ingcap"))));
    recorder.succeeds();
    assert!(says_so(lab.capture()));
}
