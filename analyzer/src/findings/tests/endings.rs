//! Jobs that end badly although no request of PyTorch's was seen to fail.

use super::*;
use crate::diagnosis::verdict::{Doubt, Status, Verdict};
use crate::diagnosis::{Analysis, Fixes, diagnose};
use ingcap::{Exit, Note};

/// Reserves `gib`, frees it unless `keep`, and exits as given.
fn verdict(gib: u64, keep: bool, exit: Option<Exit>) -> Verdict {
    let mut job = Story::new(Vec::new(), 1, 1).unwrap();
    let line = job.line("job.py:7:work");
    let tensor = job.alloc(line, gib * GIB);
    job.free(tensor.filter(|_| !keep));
    job.wait(4 * SECOND);
    job.free(tensor.filter(|_| keep));
    exit.into_iter().for_each(|exit| job.note(Note::Exit(Exit { pid: job.pid(), ..exit })));
    let recordings = [Recording::from_memory("test", job.finish().unwrap()).unwrap()];
    let analysis = Analysis::new(&recordings, &Filter::default(), &|_| {}).unwrap();
    diagnose(&analysis, Fixes::Untested).verdict
}

fn code(code: i32) -> Option<Exit> {
    Some(Exit { code: Some(code), ..Exit::default() })
}

#[test]
fn an_error_on_a_full_gpu_is_never_all_clear() {
    let told = |verdict: Verdict| (verdict.status, verdict.cause.map(|cause| cause.kind));
    assert_eq!(told(verdict(78, false, code(1))), (Status::Warning, Some(CacheStarvesDriver)));
    assert_eq!(told(verdict(78, true, code(1))), (Status::Warning, Some(Capacity)));
    let terminated = Some(Exit { signal: Some(15), ..Exit::default() });
    assert_eq!(told(verdict(78, false, terminated)), (Status::Warning, None));
    assert_eq!(told(verdict(78, false, code(0))), (Status::Healthy, None));
    assert_eq!(told(verdict(40, false, code(1))), (Status::Healthy, None));
}

#[test]
fn a_blind_capture_is_healthy_only_if_the_job_was_seen_to_end_well() {
    for (exit, status) in
        [(code(0), Status::Healthy), (code(1), Status::Warning), (None, Status::Warning)]
    {
        let mut verdict = verdict(40, false, exit);
        assert!(verdict.is_conclusive());
        verdict.admit(Doubt::Unread);
        assert_eq!((verdict.status, verdict.is_conclusive()), (status, false));
        assert!(!verdict.headline().contains("clear") && verdict.reason().contains("cut off"));
    }
}

#[test]
fn refused_pinned_memory_is_the_hosts() {
    let found = findings(training(3, |job, stack, step| {
        let call = Event { op: Op::CudaHostAlloc, size: 64 * GIB, stack, ..Event::default() };
        job.call("libtorch_cuda.so", Event { result: if step == 2 { 2 } else { 0 }, ..call })
            .map(drop)
    }));
    let line = found[0].culprits[0].stack[0].line;
    assert_eq!((found[0].kind, found[0].severity, line), (HostContention, High, 7));
}
