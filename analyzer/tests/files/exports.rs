//! `export` and `sql`. tests/exports/check.py opens the exports with their real readers.

use crate::{Desk, MIB, TENSORS_PER_STEP, gzip, job, totals};
use serde_json::{Value, json};

const HOSTILE: [&str; 3] = ["</script><b>", "=1+1", "\x1b[2J\u{9b}31m\u{202e}"];

#[test]
fn a_torch_export_reads_back_as_the_same_job() {
    let desk = Desk::new();
    desk.put("job", &job(5, "step").concat());
    assert_eq!(desk.run(&["export", "job", "--to", "torch", "-o", "job.pickle"]).code, 0);
    assert_eq!(desk.run(&["export", "job.pickle", "--to", "ingcap", "-o", "again"]).code, 0);
    for bytes in [desk.get("job.pickle"), gzip(&desk.get("job.pickle")), desk.get("again")] {
        let report = desk.explain(&bytes).json();
        assert_eq!(totals(&report), (5 * TENSORS_PER_STEP, 5 * 20));
        assert_eq!(report["allocators"][0]["focus"]["at"], "oom");
    }

    // With only the last two steps in the trace, the rest must come from the final state.
    desk.run(&["export", "job", "--to", "torch", "--since", "1.5s", "-o", "tail.pickle"]);
    let report = desk.explain(&desk.get("tail.pickle")).json();
    assert_eq!(totals(&report), (2 * TENSORS_PER_STEP, 5 * 20));
}

#[test]
fn perfetto_counters_follow_the_job() {
    let desk = Desk::new();
    desk.put("job", &job(2, "step").concat());
    let trace = desk.run(&["export", "job", "--to", "perfetto", "-o", "-"]).json();
    let named =
        |name| trace["traceEvents"].as_array().unwrap().iter().filter(move |e| e["name"] == name);
    let mib =
        |name| named(name).map(|e| e["args"]["bytes"].as_u64().unwrap() / MIB).collect::<Vec<_>>();
    assert_eq!(mib("cuda:0 allocated"), [4, 0, 4, 0, 20, 24, 20, 24, 20, 40]);
    assert_eq!(mib("cuda:0 reserved"), [20, 40]);
    assert_eq!(named("oom").next().unwrap()["args"]["site"], "/home/user7/apollo/train.py:42 step");
}

#[test]
fn no_command_overwrites_its_input() {
    let (desk, bytes) = (Desk::new(), job(1, "step").concat());
    desk.put("node/job.gz", &bytes);
    for input in ["node/job.gz", "node"] {
        for format in ["ingcap", "torch", "perfetto"] {
            desk.run(&["export", input, "--to", format, "-o", "node/../node/job.gz"])
                .refused("is an input");
        }
        desk.run(&["share", input, "-o", "node/job.gz"]).refused("is an input");
    }
    assert_eq!(desk.get("node/job.gz"), bytes);
    desk.run(&["share", "node", "-o", "absent/out.gz"]).refused("no folder absent");
}

#[test]
fn hostile_names_stay_text() {
    let desk = Desk::new();
    let query = "SELECT function FROM frames WHERE depth = 1";
    for name in HOSTILE {
        desk.put("job", &job(30, name).concat());
        let json = desk.run(&["sql", "job", query, "--json"]);
        assert_eq!(json.json(), json!([{"function": name}]));
        let csv = desk.run(&["sql", "job", query, "--csv"]);
        assert!(!csv.out.contains("\n="), "{}", csv.out);
        let perfetto = desk.run(&["export", "job", "--to", "perfetto", "-o", "-"]);
        assert!(matches!(perfetto.json(), Value::Object(_)));
        let share = desk.run(&["share", "job", "-o", "shared.gz"]);
        for run in [json, csv, perfetto, share, desk.run(&["sql", "job", query])] {
            assert_eq!(run.code, 0, "{}", run.err);
            assert!(!(run.out + &run.err).contains(['\x1b', '\u{9b}', '\u{202e}']));
        }
        assert_eq!(
            desk.run(&["sql", "shared.gz", query, "--json"]).json(),
            json!([{"function": name}])
        );
    }
}

fn real(name: &str) -> String {
    format!("{}/../corpus/h100/{name}.ingcap", env!("CARGO_MANIFEST_DIR"))
}

/// `healthy` is twelve AdamW steps of a GPT-2 with six layers.
#[test]
fn steps_and_categories_reach_sql() {
    let ask = |query: &str| Desk::new().run(&["sql", &real("healthy"), query, "--json"]).json();
    assert_eq!(
        ask("SELECT step_kind, max(step) AS last, count(*) AS rows FROM steps GROUP BY 1"),
        json!([{"step_kind": "training", "last": 12, "rows": 12}])
    );
    let phases = ask("SELECT DISTINCT phase FROM events WHERE step = 2 AND op = 'alloc'");
    assert_eq!(
        phases,
        json!([{"phase": "forward"}, {"phase": "backward"}, {"phase": "optimizer"}])
    );
    assert_eq!(ask("SELECT max(layer) AS n FROM allocations"), json!([{"n": 6}]));
    // A join copies its inner table, and must not leave these columns empty.
    let joined = ask("SELECT count(*) AS n FROM steps JOIN allocations USING (step, timestamp)");
    assert_eq!(joined, json!([{"n": 12}]));
}

#[test]
fn callers_groups_live_tensors_by_category_and_by_layer() {
    let (desk, job) = (Desk::new(), real("healthy"));
    let rows = |by, list: &str| {
        desk.run(&["callers", &job, "--by", by, "--json"]).json()[list].as_array().unwrap().clone()
    };
    let bytes = |row: &Value| row["bytes"].as_u64().unwrap();
    let (categories, layers) = (rows("category", "categories"), rows("layer", "layers"));
    let of = |name| bytes(categories.iter().find(|row| row["category"] == name).unwrap());
    // AdamW keeps two numbers for each parameter. The model's buffers have none.
    assert!((1.9..=2.0).contains(&(of("optimizer") as f64 / of("parameters") as f64)));
    let numbers: Vec<_> = layers.iter().map(|row| row["layer"].as_u64()).collect();
    assert_eq!(numbers, (1..=6).map(Some).chain([None]).collect::<Vec<_>>());

    let report = desk.run(&["explain", &job, "--json"]).json();
    let live = bytes(&report["allocators"][0]["ledger"]["rows"][0]);
    assert_eq!([categories, layers].map(|rows| rows.iter().map(bytes).sum::<u64>()), [live; 2]);
}

#[test]
fn steps_and_categories_reach_perfetto_and_pytorchs_viewer() {
    let (desk, job) = (Desk::new(), real("healthy"));
    let trace = desk.run(&["export", &job, "--to", "perfetto", "-o", "-"]).json();
    let events = trace["traceEvents"].as_array().unwrap();
    let count = |name: &str| events.iter().filter(|event| event["name"] == name).count();
    assert_eq!(["training step 12", "training step 13", "backward"].map(count), [1, 0, 12]);
    assert!(count("cuda:0 tensors: activations") > 12);

    desk.run(&["export", &job, "--to", "torch", "-o", "job.pickle"]);
    let pickle = String::from_utf8_lossy(&desk.get("job.pickle")).into_owned();
    assert!(
        ["category", "activations", "training step 12"].iter().all(|text| pickle.contains(text))
    );
}

/// cuDNN's search calls `empty_cache()` from the line that then allocates, just as a retry looks.
#[test]
fn a_torch_export_of_a_cudnn_search_has_the_same_counts() {
    let desk = Desk::new();
    for name in ["vision", "pinned_segments"] {
        desk.run(&["export", &real(name), "--to", "torch", "-o", "job.pickle"]);
        let [recorded, exported] = [&real(name), "job.pickle"].map(|input| {
            let report = desk.run(&["explain", input, "--json"]).json();
            ["allocations", "ooms", "retries"].map(|field| report["allocators"][0][field].clone())
        });
        assert_eq!(recorded, exported, "{name}");
    }
}

#[test]
fn ranks_keep_their_identity_through_the_exports_and_sql() {
    let desk = Desk::new();
    desk.run(&["export", &real("streams"), "--to", "torch", "-o", "plain.pickle"]);
    for rank in [3, 5] {
        desk.put(&format!("dumps/rank{rank}.pickle"), &desk.get("plain.pickle"));
    }
    let ranks = |input| {
        let query = "SELECT DISTINCT rank FROM allocations ORDER BY 1";
        desk.run(&["sql", input, query, "--csv"]).out
    };
    desk.run(&["export", "dumps", "--to", "ingcap", "-o", "both"]);
    assert_eq!([ranks("dumps"), ranks("both")], ["rank\n3\n5\n"; 2]);
    desk.run(&["export", "both", "--to", "torch", "--rank", "5", "-o", "one.pickle"]);
    assert_eq!(ranks("one.pickle"), "rank\n5\n");
    desk.run(&["export", "both", "--to", "torch", "--rank", "4", "-o", "x"]).refused("rank 4");
    let trace = desk.run(&["export", "both", "--to", "perfetto", "-o", "-"]).out;
    assert!(trace.contains("rank 3") && trace.contains("rank 5"));
}
