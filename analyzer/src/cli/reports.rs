//! What the commands that print a report share: their scope, their format and the analysis.

use super::{Status, columns, print, warn};
use crate::input::recording::{Recording, new_events};
use crate::render::{self, document::Document};
use crate::report::Analysis;
use crate::timeline::Filter;
use crate::units::parse_duration;
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

/// Fewer events than this are read before a progress bar would be seen.
const LONG_WORK: u64 = 10_000_000;

#[derive(clap::Args, Default)]
pub(super) struct Scope {
    /// Only the last part of the capture, such as 300s or 10m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    since: Option<u64>,
    /// Only this process
    #[arg(long)]
    pid: Option<u32>,
    /// Only this device, by the process's own numbering
    #[arg(long)]
    device: Option<u8>,
}

#[derive(clap::Args, Default)]
#[group(multiple = false)]
pub(super) struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print Markdown, to paste into an issue
    #[arg(long)]
    markdown: bool,
}

impl Scope {
    pub fn filter(&self) -> Filter {
        Filter { since_ns: self.since, pid: self.pid, device: self.device }
    }
}

impl Format {
    pub fn print(
        &self,
        value: &impl serde::Serialize,
        document: impl FnOnce() -> Document,
    ) -> Result<Status> {
        print(&match (self.json, self.markdown) {
            (true, _) => render::plain::json(value)?,
            (_, true) => document().to_markdown(),
            _ => document().to_terminal(columns()),
        })
    }
}

/// Builds the timelines and then runs `work`, behind a progress bar, and warns of what was lost.
pub(super) fn analyse<T>(
    recordings: &[Recording],
    filter: &Filter,
    work: impl FnOnce(&Analysis) -> Result<T>,
) -> Result<T> {
    let events = recordings.iter().flat_map(Recording::headers).map(new_events).sum();
    let bar = if events < LONG_WORK { ProgressBar::hidden() } else { ProgressBar::new(events) };
    bar.set_style(ProgressStyle::with_template("{spinner} {msg} {wide_bar} {percent}%")?);
    bar.set_message("Reading");
    let outcome =
        Analysis::new(recordings, filter, &|events| bar.inc(events)).and_then(|analysis| {
            if !bar.is_hidden() {
                bar.set_style(ProgressStyle::with_template(
                    "{spinner} Analysing and replaying, {elapsed}",
                )?);
                bar.enable_steady_tick(std::time::Duration::from_millis(100));
            }
            Ok((work(&analysis)?, analysis.losses()))
        });
    bar.finish_and_clear();
    let (value, losses) = outcome?;
    losses.iter().for_each(|loss| warn(loss));
    Ok(value)
}
