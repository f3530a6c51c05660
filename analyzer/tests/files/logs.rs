//! `explain` on what most people have first: the job's log.

use crate::{Desk, gzip, job};
use serde_json::{Value, json};

const LOG: &str = r#"step 11
[rank0]: CUDA out of memory. Tried to allocate 9.00 GiB. GPU
[rank1]: Traceback (most recent call last):
[rank1]:   File "/srv/train.py", line 42, in step
[rank1]:   File "/env/site-packages/torch/nn/modules/linear.py", line 125, in forward
[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 6.00 GiB. GPU 1 has a total capacity of 80.00 GiB of which 2.00 GiB is free. Including non-PyTorch memory, this process has 78.00 GiB memory in use. Of the allocated memory 47.00 GiB is allocated by PyTorch, and 30.00 GiB is reserved by PyTorch but unallocated.
"#;

#[test]
fn a_log_gives_a_ledger_a_cause_and_a_line_and_promises_nothing() {
    let desk = Desk::new();
    let report = desk.explain(LOG.as_bytes()).json();
    assert_eq!(report["verdict"]["status"], "oom");
    let (first, finding) = (&report["allocators"][0], &report["findings"][0]);
    let rows = first["ledger"]["rows"].as_array().unwrap().iter();
    let gib: Value =
        rows.map(|row| json!([row["name"], row["bytes"].as_u64().unwrap() >> 30])).collect();
    assert_eq!(
        gib,
        json!([["live", 47], ["pinned", 30], ["outside", 1], ["others", 0], ["free", 2]])
    );
    assert_eq!((&first["rank"], &finding["kind"]), (&json!(1), &json!("fragmentation")));
    assert_eq!(first["expandable_segments"], "worth_trying");
    assert!(finding["fixes"].as_array().unwrap().iter().all(|fix| fix["outcome"].is_null()));

    let text = desk.run(&["explain", "input"]).out;
    assert!(text.contains("train.py:42") && text.contains("ingero-record -o"), "{text}");
    assert!(
        desk.run(&["explain", "--markdown", "input"]).out.starts_with("## Out of memory in rank 1")
    );
    assert_eq!(desk.run(&["explain", "--fail-on", "high", "input"]).code, 1);
}

#[test]
fn a_log_may_be_piped_packed_or_alone_in_a_folder() {
    let desk = Desk::new();
    desk.put("job.gz", &gzip(LOG.as_bytes()));
    desk.put("run/1/stderr.log", LOG.as_bytes());
    desk.put("run/quotes.py", b"'RuntimeError: CUDA error: out of memory'");
    for run in [
        desk.pipe(LOG.as_bytes(), &["explain", "--json"]),
        desk.pipe(LOG.as_bytes(), &["explain", "--json", "-"]),
        desk.run(&["explain", "--json", "job.gz"]),
        desk.run(&["explain", "--json", "run"]),
    ] {
        assert_eq!(run.json()["allocators"].as_array().unwrap().len(), 2);
    }
}

#[test]
fn a_capture_comes_before_a_log() {
    let desk = Desk::new();
    desk.put("run/a.log", LOG.as_bytes());
    desk.put("run/job.ingcap", &job(2, "step").concat());
    let run = desk.run(&["explain", "--json", "run"]);
    assert_eq!((&run.json()["allocators"][0]["pid"], run.err.as_str()), (&json!(40), ""));
    let run = desk.run(&["explain", "run/a.log", "run/job.ingcap"]);
    assert!(run.err.contains("a.log: a log is passed over"), "{}", run.err);
    desk.run(&["callers", "run/a.log"]).refused("only `explain` reads logs");
    desk.run(&["explain", "run/a.log", "--since", "1s"]).refused("need a capture");
    desk.explain(b"step 1\nstep 2\n").refused("no out-of-memory message");
}
