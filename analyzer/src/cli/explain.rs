//! `explain`: the verdict, the line and the fix.

use super::reports::{Format, Scope, analyse};
use super::{Status, warn};
use crate::findings::Severity;
use crate::input::{self, Evidence, Input};
use crate::report::budget::{Budget, Budgeted, parse_limit};
use crate::report::log::LogReport;
use crate::timeline::Filter;
use crate::{render, report};
use anyhow::{Result, ensure};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

const END_OF_INPUT: &str = if cfg!(windows) { "Ctrl-Z, Enter" } else { "Ctrl-D" };

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze explain capture.ingcap
  ingero-analyze explain captures/ --since 300s --per-process
  ingero-analyze explain node*.ingcap --markdown
  ingero-analyze explain snapshot.pickle --fail-on medium
  ingero-analyze explain job.log")]
pub(super) struct Args {
    /// Captures, folders of them, PyTorch snapshots, or logs. With - or none, standard input
    #[arg(value_name = "INPUT")]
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
    /// Exit with 1 on an OOM, or if any process's tensors peak above this, such as 70GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    max_peak: Option<u64>,
    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    pub format: Format,
}

pub(super) fn run(args: Args) -> Result<Status> {
    let (stdin, is_typed) = (PathBuf::from("-"), io::stdin().is_terminal());
    ensure!(
        !(args.inputs.is_empty() && is_typed),
        "name a capture, a snapshot or a log, or give - to paste an error message"
    );
    if is_typed && args.inputs.contains(&stdin) {
        let _ = writeln!(io::stderr(), "Paste the error, then press Enter and {END_OF_INPUT}.");
    }
    let inputs = if args.inputs.is_empty() { vec![stdin] } else { args.inputs };
    match input::open_evidence(&inputs)? {
        Evidence::Recorded(input) => {
            input.warnings.iter().for_each(|warning| warn(warning));
            explain_input(&input, &args.options)
        }
        Evidence::Logged(logs, warnings) => {
            warnings.iter().for_each(|warning| warn(warning));
            explain_logs(&report::log::explain(&logs, warnings), &args.options)
        }
    }
}

fn explain_logs(report: &LogReport, options: &ExplainOptions) -> Result<Status> {
    let Filter { since_ns, pid, device } = options.scope.filter();
    ensure!(
        options.max_peak.or(since_ns).is_none()
            && pid.is_none()
            && device.is_none()
            && !options.per_process,
        "--since, --pid, --device, --per-process and --max-peak need a capture, and this is a log"
    );
    let document = || render::log::document(report, options.stacks);
    options.format.print(&render::log::json(report), document)?;
    // Running out of memory is as severe as anything gets.
    Ok(Status::failing_if(options.fail_on.is_some()))
}

pub(super) fn explain_input(input: &Input, options: &ExplainOptions) -> Result<Status> {
    let mut report = analyse(&input.recordings, &options.scope.filter(), |analysis| {
        Ok(report::explain::explain(analysis, options.per_process))
    })?;
    report.add_unread(&input.warnings);
    let budget = options.max_peak.map(|limit| Budget::of_peak(&report, limit)).transpose()?;
    options.format.print(&Budgeted { report: &report, budget }, || {
        let mut doc = render::explain::explain(&report, options.stacks);
        budget.iter().for_each(|budget| render::diff::budget(&mut doc, budget));
        doc
    })?;
    let met = options.fail_on.is_some_and(|limit| report.worst() >= Some(limit));
    Ok(Status::failing_if(met || budget.is_some_and(|budget| budget.broken)))
}
