//! `simulate`, held to what PyTorch counted on a real GPU.

use super::{analyze, corpus, items, json, number, text};
use serde_json::Value;

const EXPANDABLE: &str = "expandable_segments:True";
const GIB: u64 = 1 << 30;
/// The total that CUDA reported for the corpus's card.
const H100: u64 = 85_017_493_504;

fn simulate(name: &str, options: &[&str]) -> Value {
    json(&[&["simulate", &format!("h100/{name}.ingcap"), "--quick"], options].concat())
}

fn trial<'a>(report: &'a Value, conf: &str) -> &'a Value {
    items(&report["runs"]).iter().find(|trial| trial["conf"] == conf).unwrap()
}

fn counted(name: &str, counter: &str) -> u64 {
    let counters = std::fs::read(corpus().join("h100/counters.json")).unwrap();
    number(&serde_json::from_slice::<Value>(&counters).unwrap()[name][counter])
}

#[test]
fn the_peaks_of_a_trial_are_those_of_the_real_run_under_its_settings() {
    let report = simulate("healthy", &["--conf", "", "--conf", EXPANDABLE]);
    for (conf, run) in [("", "healthy"), (EXPANDABLE, "healthy.expandable")] {
        let trial = trial(&report, conf);
        assert_eq!(trial["outcome"], "fits");
        assert_eq!(trial["peak_allocated_bytes"], counted(run, "allocated_bytes.all.peak"));
        assert_eq!(trial["peak_reserved_bytes"], counted(run, "reserved_bytes.all.peak"));
    }
    assert_eq!(report["fidelity"][0]["allocations"], report["fidelity"][0]["matched_allocations"]);
}

#[test]
fn a_search_puts_the_setting_that_really_ran_first() {
    let report = simulate("pinned_segments", &[]);
    assert_eq!(report["runs"][0]["conf"], EXPANDABLE);
    assert_eq!(report["runs"][0]["outcome"], "fits");
    assert_eq!(trial(&report, "")["outcome"], "fails");
    let report = simulate("too_big", &[]);
    assert!(items(&report["runs"]).iter().all(|trial| trial["outcome"] != "fits"));
}

#[test]
fn a_change_to_the_code_is_listed_by_name() {
    let report = simulate("fraction_cap", &[]);
    assert_eq!(report["code_changes"][0]["change"], "no_fraction");
    let report = simulate("record_stream", &[]);
    assert!(items(&report["code_changes"]).iter().any(|row| row["change"] == "no_deferred_frees"));
}

#[test]
fn a_card_is_known_by_its_model_or_the_size_that_it_is_sold_as() {
    for (card, bytes) in [("80GB", H100), ("H100", H100), ("80Gi", 80 * GIB)] {
        let report = simulate("pinned_segments.expandable", &["--capacity", card]);
        assert_eq!(report["fidelity"][0]["card_bytes"], bytes, "{card}");
        assert_eq!(trial(&report, EXPANDABLE)["outcome"], "fits", "{card}");
    }
    let printed = text(&["simulate", "h100/leak.ingcap", "--quick", "--capacity", "80GB"]);
    assert!(printed.contains("The card is taken to have 79.18 GiB"), "{printed}");
}

#[test]
fn what_cannot_be_replayed_is_skipped_with_its_reason() {
    let output = analyze(&["simulate", "h100/healthy.async.ingcap", "--json"]);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.success() && items(&report["runs"]).is_empty());
    assert!(report["skipped"][0]["reason"].as_str().unwrap().contains("cudaMallocAsync"));
}

#[test]
fn arguments_that_cannot_be_replayed_name_the_cause() {
    for (option, value, expected) in [
        ("--capacity", "80", "80 of what?"),
        ("--capacity", "Z9000", "or one of T4"),
        ("--conf", "max_split_size:128", "did you mean max_split_size_mb?"),
        ("--conf", "backend:cudaMallocAsync", "cannot be simulated"),
        ("--conf", "throw_on_cudamalloc_oom:True", "needs PyTorch 2.12"),
    ] {
        let output = analyze(&["simulate", "h100/leak.ingcap", option, value]);
        assert_eq!(output.status.code(), Some(2), "{value}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected), "{output:?}");
    }
}

#[test]
fn the_table_reads_well() {
    insta::assert_snapshot!(text(&["simulate", "h100/pinned_segments.ingcap"]));
}
