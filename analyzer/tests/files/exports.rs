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
