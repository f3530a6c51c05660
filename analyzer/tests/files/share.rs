//! `share`: the same verdict, without the private names, in the size asked for.

use crate::{Desk, job, totals};
use serde_json::Value;
use std::io::Read;

const PRIVATE: [&str; 7] =
    ["user7", "apollo", "gpu17", "corp.example", "hunter2", "moonshot", "c0ffee"];

/// Every chunk's bytes once expanded, so that no field can be overlooked.
fn contents(archive: &[u8]) -> String {
    let mut capture = Vec::new();
    flate2::read::GzDecoder::new(archive).read_to_end(&mut capture).unwrap();
    String::from_utf8_lossy(&zstd::decode_all(capture.as_slice()).unwrap()).into_owned()
}

fn verdict(report: &Value) -> Vec<[&Value; 4]> {
    let findings = report["findings"].as_array().unwrap().iter();
    findings
        .map(|f| {
            [&f["kind"], &f["severity"], &f["culprits"][0]["bytes"], &f["fixes"][0]["outcome"]]
        })
        .collect()
}

#[test]
fn names_go_and_the_verdict_stays() {
    let desk = Desk::new();
    desk.put("apollo/gpu17.ingcap", &job(30, "step").concat());
    let run = desk.run(&["share", "apollo/gpu17.ingcap"]);
    assert!(run.out.contains("train.py") && run.err.contains("train.py"), "{}{}", run.out, run.err);
    let all = contents(&desk.get("shared.ingcap.gz")) + &run.out;
    for name in PRIVATE {
        assert!(!all.contains(name), "{name} remains");
    }

    let [original, shared] =
        ["apollo", "shared.ingcap.gz"].map(|path| desk.run(&["explain", "--json", path]).json());
    assert!(!verdict(&original).is_empty());
    assert_eq!((verdict(&shared), totals(&shared)), (verdict(&original), totals(&original)));
    let sites = desk.run(&[
        "sql",
        "shared.ingcap.gz",
        "SELECT DISTINCT call_site, rank FROM events",
        "--csv",
    ]);
    assert_eq!(sites.out, "call_site,rank\ntrain.py:42,3\n");

    // An earlier file of the default name is left alone.
    assert_eq!(desk.run(&["share", "apollo", "--keep-names"]).code, 0);
    let kept = contents(&desk.get("shared-2.ingcap.gz"));
    assert!(PRIVATE.iter().all(|name| kept.contains(name)));
}

#[test]
fn a_large_capture_is_cut_to_its_incident() {
    let desk = Desk::new();
    desk.put("job", &job(100, "step").concat());
    let run = desk.run(&["share", "job", "--max-size", "30000", "-o", "cut.zip"]);
    assert!(run.out.contains("was cut"), "{}{}", run.out, run.err);
    let archive = desk.get("cut.zip");
    assert!(archive.starts_with(b"PK") && archive.len() <= 30_000);
    let report = desk.explain(&archive).json();
    assert_eq!(
        (totals(&report).1, &report["allocators"][0]["focus"]["at"]),
        (100 * 20, &"oom".into())
    );
    assert!(totals(&report).0 < 150);
    desk.run(&["share", "job", "--max-size", "300"]).refused("fit in");
}
