//! Jobs that end badly for a reason outside their own allocator.

use super::*;
use crate::diagnosis::verdict::{Doubt, Status, Verdict};
use crate::diagnosis::{Analysis, Fixes, diagnose};
use ingcap::{Exit, GpuSample, GpuUser, Note, Process};

/// Reserves `gib`, frees it unless `keep`, and exits as given.
fn verdict(gib: u64, keep: bool, exit: Option<Exit>) -> Verdict {
    let mut job = Story::new(Vec::new(), 1, 1).unwrap();
    let line = job.line("job.py:7:work");
    let tensor = job.alloc(line, gib * GIB);
    job.free(tensor.filter(|_| !keep));
    job.wait(4 * SECOND);
    job.free(tensor.filter(|_| keep));
    exit.into_iter().for_each(|exit| job.note(Note::Exit(Exit { pid: job.pid(), ..exit })));
    judged(job)
}

fn judged(job: Story) -> Verdict {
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
fn workers_are_blamed_at_the_line_that_gave_them_a_context() {
    let mut job = Story::new(Vec::new(), 1, 3).unwrap();
    let (parent, stack) = (job.pid(), job.line("data.py:12:load"));
    let user = |pid, bytes| GpuUser { pid, name: "python".into(), bytes, matched: true };
    let mut users = Vec::new();
    for worker in 1..3 {
        job.switch_to(worker);
        let pid = job.pid();
        job.note(Note::Process(Process { pid, parent, identity: 1, ..Process::default() }));
        job.call(
            "libcudart.so",
            Event { op: Op::CuDevicePrimaryCtxRetain, stack, ..Event::default() },
        );
        users.push(user(pid, 10 * GIB));
    }
    job.switch_to(0);
    job.set_neighbour(20 * GIB);
    let line = job.line("job.py:7:work");
    job.alloc(line, 50 * GIB);
    let used_bytes = 70 * GIB + 620 * MIB;
    users.push(user(parent, used_bytes - 20 * GIB));
    job.note(Note::GpuSample(GpuSample {
        uuid: "GPU-synthetic-0".into(),
        began_ns: job.now_ns,
        used_bytes,
        free_bytes: GPU_BYTES - used_bytes,
        users,
    }));
    assert!(job.alloc(line, 20 * GIB).is_none());
    let cause = judged(job).cause.unwrap();
    let first = &cause.culprits[0];
    assert_eq!((cause.kind, first.stack[0].line, first.count), (OtherProcesses, 12, 2));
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
