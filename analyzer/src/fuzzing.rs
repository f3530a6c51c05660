//! What the fuzz targets call: every stage that sees untrusted input, with no files or threads.

use crate::export::{perfetto, torch};
use crate::report::{self, Analysis};
use crate::tables::{Data, TABLES};
use crate::timeline::Filter;
use crate::{input, render, share, whatif};
use anyhow::Result;

/// Errors are fine. Only a panic, a hang or runaway memory is a finding.
pub fn exercise(bytes: &[u8]) {
    // Coverage is repeatable only on one thread. After the first call, this fails harmlessly.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global();
    let _ = stages(bytes);
}

fn stages(bytes: &[u8]) -> Result<()> {
    let recordings = input::open_bytes("input", bytes.to_vec())?.recordings;
    // Each input gets `explain` and one other command, chosen by its length.
    let since_ns = (bytes.len() % 5 == 0).then(|| recordings[0].time_ns().1 / 2);
    let analysis = Analysis::new(&recordings, &Filter { since_ns, ..Filter::default() }, &|_| {})?;
    let report = report::explain::explain(&analysis, true);
    render::explain::explain(&report, true).to_text();

    let (recording, timeline) = &analysis.parts[0];
    match (bytes.len() % 7, timeline.allocators.first()) {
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
        (2, _) => drop(share::prepare([(*recording, timeline)], 2000, false)?),
        (3, Some(allocator)) => drop(torch::snapshot(recording, timeline, allocator)),
        (4, Some(allocator)) => {
            let options = whatif::Options {
                confs: vec!["expandable_segments:True".into()],
                changes: whatif::Change::ALL.to_vec(),
                capacity: None,
                smallest_capacity: false,
            };
            render::simulate::text(&[whatif::search(recording, timeline, allocator, &options)?]);
        }
        (5, _) => {
            let layouts = report::layout::layouts(&analysis, Default::default())?;
            render::layout::layouts(&layouts, 24).to_text();
        }
        _ => {
            let callers = report::callers::callers(&analysis, Default::default(), 15);
            render::processes::callers(&callers, true).to_markdown();
            render::info::info(&report::info::info(&analysis, &[])).to_text();
            render::diff::diff(&report::diff::diff(&report, &report)?).to_text();
        }
    }
    Ok(())
}
