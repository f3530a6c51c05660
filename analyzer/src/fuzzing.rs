//! What the fuzz targets call: every stage that sees untrusted input, with no files or threads.

use crate::export::{perfetto, torch};
use crate::report::{self, Analysis};
use crate::tables::{Data, TABLES};
use crate::timeline::Filter;
use crate::{input, render, share, whatif};
use anyhow::Result;

/// Errors are fine. Only a panic, a hang or runaway memory is a finding.
#[cfg(feature = "fuzzing")]
pub fn exercise(bytes: &[u8]) {
    // Coverage is repeatable only on one thread. After the first call, this fails harmlessly.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global();
    // Each input gets `explain` and one other command, chosen by its length.
    if stages(bytes, bytes.len()).is_err() {
        log_stages(bytes);
    }
}

/// Says whether there was a message.
fn log_stages(mut bytes: &[u8]) -> bool {
    let (mut log, columns) = (input::log::Log::default(), bytes.len() % 100 + 1);
    let _ = input::log::read(&mut bytes, &mut log);
    let report = (!log.messages.is_empty()).then(|| report::log::explain(&[log], Vec::new()));
    report
        .inspect(|report| {
            render::log::document(report, true).to_terminal(Some(columns));
            render::log::json(report);
        })
        .is_some()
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
        (1, _) => perfetto::trace(&analysis, &mut std::io::sink())?,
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
            render::layout::layouts(&layouts, 24, Some(choice % 100 + 1)).to_text();
        }
        (6, _) => {
            let (report, evidence) = report::explain::explored(&analysis);
            render::html::html(&report::page::page(&analysis, &evidence, &report), &report)?;
        }
        _ => {
            let callers = report::callers::callers(&analysis, Default::default(), 15);
            render::processes::callers(&callers, true).to_markdown();
            render::info::info(&report::info::info(&analysis, &[])).to_text();
            render::diff::diff(&report::diff::diff(&analysis, &analysis, None)?).to_text();
        }
    }
    Ok(())
}

#[test]
fn a_sound_capture_gets_through_every_stage() {
    let demo = crate::demo::DEMOS.iter().find(|demo| demo.name == "stream_pools").unwrap();
    let capture = demo.generate().unwrap();
    (0..9).for_each(|choice| stages(&capture, choice).unwrap());
    assert!(log_stages(b"RuntimeError: CUDA error: out of memory"));
}
