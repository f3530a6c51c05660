//! The reports, as the command line gives them for the captures in `corpus/`.

mod budgets;
mod demos;
mod driver;
mod field;
mod forecast;
mod real;
mod simulate;

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

fn corpus() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../corpus")
}

fn analyze(args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_ingero-analyze"))
        .args(args)
        .current_dir(corpus())
        .output()
        .unwrap()
}

fn text(args: &[&str]) -> String {
    let output = analyze(args);
    assert!(output.status.success() && output.stderr.is_empty(), "{args:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn json(args: &[&str]) -> Value {
    serde_json::from_str(&text(&[args, &["--json"]].concat())).unwrap()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// Checks what holds of every report, and gives the first finding's kind if it is above `low`.
fn cause(report: &Value) -> Option<&str> {
    for allocator in items(&report["allocators"]) {
        let sum: u64 = items(&allocator["ledger"]["rows"])
            .iter()
            .filter_map(|row| row["bytes"].as_u64())
            .sum();
        assert_eq!(sum, number(&allocator["ledger"]["total_bytes"]));
    }
    for fix in items(&report["findings"]).iter().flat_map(|finding| items(&finding["fixes"])) {
        assert_eq!(fix["basis"].is_null(), fix["outcome"].is_null(), "{fix}");
    }
    items(&report["findings"]).first().filter(|finding| finding["severity"] != "low")?["kind"]
        .as_str()
}

#[test]
fn fail_on_sets_the_exit_status() {
    let status = |name: &str, severity| {
        analyze(&["explain", &format!("synthetic/{name}.ingcap"), "--fail-on", severity])
            .status
            .code()
    };
    assert_eq!([status("leak", "high"), status("churn", "medium")], [Some(1); 2]);
    assert_eq!([status("churn", "high"), status("healthy", "low")], [Some(0); 2]);
}

#[test]
fn arguments_that_cannot_be_used_name_the_cause() {
    for (args, expected) in [
        (
            &["explain", "synthetic/leak.ingcap", "--pid", "1"][..],
            "the capture has --pid 4100 --device 0",
        ),
        (&["explain", "synthetic/leak.ingcap", "--since", "soon"], "expected a time such as"),
        (&["layout", "synthetic/healthy.ingcap", "--at", "oom"], "holds no OOM"),
        (&["layout", "synthetic/healthy.ingcap", "--at", "1h"], "so it has no 60 min"),
        (&["demo", "nothing"], "choose from incident"),
    ] {
        let output = analyze(args);
        assert_eq!(output.status.code(), Some(2), "{args:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected), "{output:?}");
    }
}
