//! What the fuzz targets call: every stage that sees untrusted input, with no files or threads.

use crate::export::{perfetto, torch};
use crate::report::{self, Analysis};
use crate::tables::{Data, TABLES};
use crate::timeline::Filter;
use crate::{input, render, share, whatif};
use anyhow::Result;

/// Errors are fine. Only a panic, a hang or runaway memory is a finding.
#[cfg(fuzzing)]
pub fn exercise(bytes: &[u8]) {
    // Coverage is repeatable only on one thread. After the first call, this fails harmlessly.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global();
    // Each input gets `explain` and one other command, chosen by its length.
    let _ = stages(bytes, bytes.len());
}

fn stages(bytes: &[u8], choice: usize) -> Result<()> {
    let recordings = input::open_bytes("input", bytes.to_vec())?.recordings;
    let since_ns = choice.is_multiple_of(5).then(|| recordings[0].time_ns().1 / 2);
    let analysis = Analysis::new(&recordings, &Filter { since_ns, ..Filter::default() }, &|_| {})?;
    let report = report::explain::explain(&analysis, true);
    render::explain::explain(&report, true).to_text();

    let (recording, timeline) = &analysis.parts[0];
    match (choice % 9, timeline.allocators.first()) {
        (0, _) => {
            let data = Data::new(&recordings, None);
            for table in TABLES {
                let (mut cursor, width) = (table.scan(&data, 0..=u64::MAX), table.headings().len());
                while cursor.advance()? {
                    (0..width).for_each(|column| _ = cursor.cell(column));
                }
            }
        }
        (1, _) => perfetto::write(&recordings, since_ns, &mut std::io::sink())?,
        (2, _) => drop(share::prepare([(*recording, timeline)], 20_000, false)?),
        (3, Some(allocator)) => drop(torch::snapshot(recording, timeline, allocator)),
        (4, _) => {
            let options = whatif::Options {
                changes: whatif::Change::ALL.to_vec(),
                ..whatif::Options::trying(vec!["expandable_segments:True".into()])
            };
            let report = report::simulate::simulate(&analysis, &options, 1)?;
            render::simulate::document(&report).to_text();
        }
        (5, _) => {
            let layouts = report::layout::layouts(&analysis, Default::default())?;
            render::layout::layouts(&layouts, 24).to_text();
        }
        (6, _) => drop(render::html::html(&report::page::page(&analysis, &report), &report)?),
        _ => {
            let callers = report::callers::callers(&analysis, Default::default(), 15);
            render::processes::callers(&callers, true).to_markdown();
            render::info::info(&report::info::info(&analysis, &[])).to_text();
            render::diff::diff(&report::diff::diff(&report, &analysis)?).to_text();
        }
    }
    Ok(())
}

#[test]
fn a_sound_capture_gets_through_every_stage() {
    let demo = crate::demo::DEMOS.iter().find(|demo| demo.name == "stream_pools").unwrap();
    let capture = demo.generate().unwrap();
    (0..9).for_each(|choice| stages(&capture, choice).unwrap());
}
