//! What guards a pull request: `diff` and the two budgets.

use crate::{analyze, items, json, number, text};
use ingcap::{Capture, Event, Frame, Op, Source, Writer};

const MIB: u64 = 1 << 20;

/// A synthetic run that holds 100 MiB from one line, and `more` MiB from another.
fn run(more: u64) -> tempfile::TempPath {
    let capture = Capture { source: Source::Synthetic, ..Capture::default() };
    let mut writer = Writer::new(Vec::new(), more, capture).unwrap();
    for (line, mib) in [(1, 100), (2, more)] {
        let stack = writer.stack(&[Frame { file: "a.py", line, function: "f" }]);
        let (address, size) = (u64::from(line) << 40, mib * MIB);
        for op in [Op::SegmentAlloc, Op::Alloc] {
            let event =
                Event { op, address, size, stack, pid: 1, device: Some(0), ..Event::default() };
            writer.event(&event).unwrap();
        }
    }
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    std::fs::write(&path, writer.finish().unwrap()).unwrap();
    path
}

fn status(args: &[&str]) -> i32 {
    analyze(args).status.code().unwrap()
}

#[test]
fn a_peak_that_grew_leads_the_report_and_breaks_the_budget() {
    let files = [run(100), run(192)];
    let [before, after] = files.each_ref().map(|path| path.to_str().unwrap());
    let report = text(&["diff", before, after]);
    assert!(report.starts_with("The peak grew by 46%, from 200.0 MiB to 292.0 MiB."), "{report}");
    assert!(report.contains("at a.py:2 (+92.0 MiB)"), "{report}");
    let allowing = |amount| status(&["diff", before, after, "--max-increase", amount]);
    assert_eq!(["45.9%", "46%", "91MiB", "92MiB", "46"].map(allowing), [1, 0, 1, 0, 2]);
    assert_eq!(status(&["diff", after, before, "--max-increase", "0"]), 0);
    let within = |size| status(&["explain", after, "--max-peak", size]);
    assert_eq!(["291MiB", "292MiB", "70"].map(within), [1, 0, 2]);
    assert_eq!(
        json(&["explain", after, "--max-peak", "1GiB"])["budget"]["peak_allocated_bytes"],
        292 * MIB
    );
}

#[test]
fn only_a_new_oom_fails_a_comparison() {
    let (dies, fits) = ("h100/pinned_segments.ingcap", "h100/pinned_segments.expandable.ingcap");
    for guard in [["--max-increase", "50%"], ["--fail-on", "high"]] {
        let compare =
            |[before, after]: [&str; 2]| status(&["diff", before, after, guard[0], guard[1]]);
        assert_eq!([[fits, dies], [dies, fits], [dies, dies]].map(compare), [1, 0, 0]);
    }
    assert_eq!(status(&["explain", dies, "--max-peak", "1TiB"]), 1);
}

#[test]
fn the_categories_of_each_side_add_up_to_its_live_tensors() {
    let diff = json(&["diff", "h100/healthy.ingcap", "h100/too_big.ingcap"]);
    for side in ["before_bytes", "after_bytes"] {
        let sum: u64 = items(&diff["categories"]).iter().map(|row| number(&row[side])).sum();
        assert_eq!(sum, number(&diff["ledger"][0][side]));
    }
}
