//! Steps, categories, changes of code and `plan`, against what real GPUs did.

use super::{analyze, cause, corpus, items, json, number, text};
use serde_json::Value;

const MIB: u64 = 1 << 20;

fn rows(file: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(corpus().join(file)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn category(categories: &Value, name: &str) -> u64 {
    let row = items(categories).iter().find(|row| row["category"] == name);
    row.map_or(0, |row| number(&row["bytes"]))
}

fn is_near(found: u64, truth: u64, percent: u64) -> bool {
    found.abs_diff(truth) <= (truth * percent / 100).max(128 * MIB)
}

fn plan(family: &str, more: &[&str]) -> Value {
    let [small, large] = [4, 8].map(|size| format!("batches/{family}.{size}.ingcap"));
    json(&[&["plan", &small, &large, "--sizes", "4,8"], more].concat())
}

fn refusal(args: &[&str]) -> String {
    let output = analyze(&[&["plan"], args].concat());
    assert_eq!(output.status.code(), Some(2), "{args:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn trial_jobs_get_their_cause_their_state_and_a_fix_that_ran() {
    let reruns = rows("trials/reruns.jsonl");
    for truth in rows("trials/truth.jsonl") {
        let job = truth["job"].as_str().unwrap();
        let report = json(&["explain", &format!("trials/{job}.ingcap")]);
        assert_eq!(cause(&report), truth["cause"].as_str(), "{job}");
        let finding = &report["findings"][0];
        if let Some(line) = truth["line"].as_u64() {
            let culprit = &finding["culprits"][0];
            assert!(items(&culprit["stack"]).iter().any(|frame| frame["line"] == line), "{job}");
        }
        for (name, bytes) in truth["at_oom"].as_object().unwrap() {
            let found = category(&report["allocators"][0]["categories"], name);
            assert!(is_near(found, number(bytes), 2), "{job}: {name} {found}");
        }
        let (fix, rerun) =
            (&finding["fixes"][0], reruns.iter().find(|row| row["job"] == job).unwrap());
        assert_eq!(
            (&fix["change"], &rerun["outcome"]),
            (&rerun["change"], &"runs".into()),
            "{job}"
        );
        assert_ne!(fix["outcome"], "fails", "{job}");
    }
}

#[test]
fn the_split_at_the_peak_is_memtrackers() {
    for truth in rows("trials/tracked.jsonl") {
        let job = truth["job"].as_str().unwrap();
        let report = json(&["explain", &format!("trials/{job}.tracked.ingcap")]);
        assert_eq!(report["allocators"][0]["steps"], 3);
        for (ours, theirs) in [
            ("parameters", "Parameter"),
            ("optimizer", "Optstate"),
            ("activations", "Activation"),
            ("temporaries", "Temp"),
        ] {
            let found = category(&report["allocators"][0]["categories"], ours);
            assert!(is_near(found, number(&truth[theirs]), 2), "{job}: {ours} {found}");
        }
    }
}

/// The jobs' own loops give the expected steps.
#[test]
fn steps_are_counted_through_accumulation_evaluation_and_decoding() {
    for (capture, steps, step, phase) in [
        ("trials/bert_accumulating", 3, Some(3), "forward"),
        ("trials/adam_state", 1, Some(1), "optimizer"),
        ("trials/validation_sum", 3, None, "inference"),
        ("trials/long_prompts", 1, Some(1), "inference"),
        ("trials/lightning_vit.4", 3, None, "optimizer"),
        ("h100/too_big", 4, Some(4), "forward"),
    ] {
        let report = json(&["explain", &format!("{capture}.ingcap")]);
        let allocator = &report["allocators"][0];
        assert_eq!(
            (number(&allocator["steps"]), &allocator["focus"]["phase"]),
            (steps, &phase.into()),
            "{capture}"
        );
        assert!(step.is_none_or(|step| allocator["focus"]["step"] == step), "{capture}");
    }
    assert_eq!(json(&["explain", "batches/generate.8.ingcap"])["allocators"][0]["steps"], 4);
}

#[test]
fn a_first_forward_pass_gets_both_answers() {
    let report = json(&["explain", "batches/lora.64.ingcap"]);
    let fixes = items(&report["findings"][0]["fixes"]);
    assert!(fixes[0]["text"].as_str().unwrap().starts_with("If the job trains"));
    assert_eq!(fixes[1]["change"], "no_grad");
    let checkpointing = fixes.iter().find(|fix| fix["change"] == "checkpointing").unwrap();
    let real = number(&rows("batches/remedies.jsonl")[0]["peak_allocated_bytes"]);
    assert!(is_near(number(&checkpointing["peak_allocated_bytes"]), real, 10), "{checkpointing}");
    assert_eq!(checkpointing["basis"], "projected");
}

#[test]
fn no_batch_is_advised_where_the_state_alone_is_too_large() {
    let report = json(&["explain", "trials/adam_state.ingcap"]);
    assert!(
        items(&report["findings"][0]["fixes"]).iter().all(|fix| fix["change"] != "smaller_batch")
    );
    // Weights, gradients and two moments, all of one size.
    let state = 4 * category(&report["allocators"][0]["categories"], "parameters");
    assert!(is_near(number(&report["allocators"][0]["need"]["at_least_bytes"]), state, 2));
}

#[test]
fn the_largest_batch_is_near_the_real_limit_and_never_past_it() {
    for limit in rows("batches/limits.jsonl") {
        let family = limit["family"].as_str().unwrap();
        let (largest, runs) = (number(&plan(family, &[])["largest"]), number(&limit["runs"]));
        assert!(largest <= runs && largest * 100 >= runs * 97, "{family}: {largest} for {runs}");
    }
}

/// On the GPU this job died at 232 and at 238, in its third token, with a third of the card stranded.
#[test]
fn what_each_token_strands_is_replayed() {
    assert!(number(&plan("long_prompts", &[])["largest"]) < 232);
    assert_eq!(plan("long_prompts", &["--at", "238"])["outcome"], "fails");
    let report = json(&["explain", "batches/long_prompts.238.ingcap"]);
    assert_eq!(cause(&report), Some("fragmentation"));
}

#[test]
fn a_plan_takes_changes_sizes_and_other_cards() {
    let real = number(&rows("batches/remedies.jsonl")[0]["peak_allocated_bytes"]);
    let with = plan("lora", &["--at", "64", "--change", "checkpointing"]);
    assert!(is_near(number(&with["peak_allocated_bytes"]), real, 10), "{with}");
    assert_eq!(
        (&with["outcome"], &plan("lora", &["--at", "64"])["outcome"]),
        (&"fits".into(), &"fails".into())
    );

    // The run at batch 8 peaked at 13.8 GiB, of which 11.98 GiB came with the step.
    assert_eq!(
        plan("lora", &["--capacity", "12GiB", "--conf", "expandable_segments:True"])["largest"],
        6
    );
    assert_eq!(plan("lora", &["--capacity", "2GiB"])["largest"], Value::Null);
}

#[test]
fn one_capture_gives_a_range_around_the_real_limit() {
    let plan = json(&["plan", "batches/lora.8.ingcap", "--sizes", "8"]);
    let [bet, hope] = [0, 1].map(|end| number(&plan["range"][end]));
    assert!((40..=46).contains(&bet) && hope >= 46, "{bet} to {hope}");
    assert!(text(&["plan", "batches/lora.8.ingcap"]).contains("times the recorded batch"));
}

#[test]
fn what_cannot_be_planned_from_is_refused_with_its_cause() {
    let (lora_4, lora_8) = ("batches/lora.4.ingcap", "batches/lora.8.ingcap");
    for (args, cause) in [
        (&[lora_4, "batches/resnet.8.ingcap", "--sizes", "4,8"][..], "of parameters"),
        (&[lora_4, "batches/generate.8.ingcap", "--sizes", "4,8"], "different programs"),
        (&[lora_4, lora_8, "--sizes", "8,4"], "order of the inputs"),
        (&[lora_4, lora_8, "--sizes", "4,4"], "different sizes"),
        (&[lora_4, lora_8], "--sizes"),
        (&[lora_4, "--sizes", "0"], "cannot be 0"),
        (&[lora_4, "--change", "no_grad"], "nothing to change"),
        (&["h100/cache_starves_driver.ingcap"], "no steps"),
    ] {
        let error = refusal(args);
        assert!(error.contains(cause), "{args:?}: {error}");
    }
}

#[test]
fn the_demo_of_plan_agrees_with_the_demo_that_dies() {
    // That one dies at batch 8.
    assert!((4..8).contains(&number(&json(&["demo", "plan"])["largest"])));
    insta::assert_snapshot!(text(&["demo", "plan"]));
}
