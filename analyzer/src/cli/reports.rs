//! The commands that print a report: `explain`, `layout`, `callers`, `diff` and `info`.

use super::{Status, open, print, warn};
use crate::findings::Severity;
use crate::input::recording::{Recording, new_events};
use crate::render::{self, document::Document};
use crate::report::callers::Order;
use crate::report::layout::At;
use crate::report::{self, Analysis};
use crate::timeline::Filter;
use crate::units::parse_duration;
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use std::path::PathBuf;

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

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze explain capture.ingcap
  ingero-analyze explain captures/ --since 300s --per-process
  ingero-analyze explain node*.ingcap --markdown
  ingero-analyze explain snapshot.pickle --fail-on medium")]
pub(super) struct Explain {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    options: ExplainOptions,
}

#[derive(clap::Args)]
pub(super) struct ExplainOptions {
    /// Add each process's CUDA calls: counts, latency and trend
    #[arg(long)]
    per_process: bool,
    /// Show every finding in full, with whole stacks
    #[arg(long)]
    stacks: bool,
    /// Exit with 1 if a finding is at least this severe
    #[arg(long, value_name = "SEVERITY")]
    fail_on: Option<Severity>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze layout capture.ingcap
  ingero-analyze layout capture.ingcap --at 90s --pid 4242")]
pub(super) struct Layout {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// oom, peak, end, or a time since the capture began [default: the OOM, else the peak]
    #[arg(long, value_name = "MOMENT")]
    at: Option<At>,
    /// How many rows of segments to show
    #[arg(long, default_value_t = 24)]
    rows: usize,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze callers capture.ingcap
  ingero-analyze callers capture.ingcap --by time --top 5 --stacks")]
pub(super) struct Callers {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// What to rank by
    #[arg(long, value_enum, default_value_t)]
    by: Order,
    /// How many lines to list
    #[arg(long, default_value_t = 15)]
    top: usize,
    /// Show whole stacks
    #[arg(long)]
    stacks: bool,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ingero-analyze diff before.ingcap after.ingcap")]
pub(super) struct Diff {
    /// The run before the change
    before: PathBuf,
    /// The run after it
    after: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ingero-analyze info capture.ingcap")]
pub(super) struct Info {
    /// Captures, folders of them, or PyTorch snapshots
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Scope {
    pub fn filter(&self) -> Filter {
        Filter { since_ns: self.since, pid: self.pid, device: self.device }
    }
}

impl Format {
    fn print(
        &self,
        value: &impl serde::Serialize,
        document: impl FnOnce() -> Document,
    ) -> Result<Status> {
        print(&match (self.json, self.markdown) {
            (true, _) => render::plain::json(value)?,
            (_, true) => document().to_markdown(),
            _ => document().to_text(),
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

pub(super) fn explain(args: Explain) -> Result<Status> {
    let input = open(&args.inputs)?;
    explain_input(&input, &args.options)
}

pub(super) fn explain_input(
    input: &crate::input::Input,
    options: &ExplainOptions,
) -> Result<Status> {
    let mut report = analyse(&input.recordings, &options.scope.filter(), |analysis| {
        Ok(report::explain::explain(analysis, options.per_process))
    })?;
    report.add_unread(&input.warnings);
    options.format.print(&report, || render::explain::explain(&report, options.stacks))?;
    let met = options.fail_on.is_some_and(|limit| report.worst() >= Some(limit));
    Ok(if met { Status::Failed } else { Status::Reported })
}

pub(super) fn layout(args: Layout) -> Result<Status> {
    let at = args.at.unwrap_or_default();
    let layouts = analyse(&open(&args.inputs)?.recordings, &args.scope.filter(), |analysis| {
        report::layout::layouts(analysis, at)
    })?;
    args.format.print(&layouts, || render::layout::layouts(&layouts, args.rows))
}

pub(super) fn callers(args: Callers) -> Result<Status> {
    let callers = analyse(&open(&args.inputs)?.recordings, &args.scope.filter(), |analysis| {
        Ok(report::callers::callers(analysis, args.by, args.top))
    })?;
    args.format.print(&callers, || render::processes::callers(&callers, args.stacks))
}

pub(super) fn diff(args: Diff) -> Result<Status> {
    let (before, after, all) = (open(&[args.before])?, open(&[args.after])?, Filter::default());
    let before = analyse(&before.recordings, &all, |analysis| {
        Ok(report::explain::without_replay(analysis))
    })?;
    let diff = analyse(&after.recordings, &all, |analysis| report::diff::diff(&before, analysis))?;
    args.format.print(&diff, || render::diff::diff(&diff))
}

pub(super) fn info(args: Info) -> Result<Status> {
    let input = open(&args.inputs)?;
    let info = analyse(&input.recordings, &Filter::default(), |analysis| {
        Ok(report::info::info(analysis, &input.warnings))
    })?;
    args.format.print(&info, || render::info::info(&info))
}
