//! The command line: arguments in, library calls, text out.

mod callers;
mod completions;
mod demo;
mod diff;
mod explain;
mod export;
mod html;
mod info;
mod interrupt;
mod layout;
mod mcp;
mod output;
mod plan;
mod reports;
mod share;
mod simulate;
mod sql;
mod watch;

use crate::input::{self, Input};
use crate::render::plain::plain;
use anyhow::Result;
use clap::{Parser, Subcommand};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

/// Explains a CUDA out-of-memory error from a capture, and tests fixes by replay.
#[derive(Parser)]
#[command(name = "ingero-analyze", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Say why a job ran out of memory, which line to blame, and which fix works
    Explain(explain::Args),
    /// Find the largest batch that fits, on this card or another
    Plan(plan::Args),
    /// Draw the allocator's segments at one moment
    Layout(layout::Args),
    /// List the lines that allocate most
    Callers(callers::Args),
    /// Compare two runs, to see whether a fix worked
    Diff(diff::Args),
    /// Follow a job's memory while it is being recorded
    Watch(watch::Args),
    /// Say what is inside a capture, and whether it is whole
    Info(info::Args),
    /// Explain a synthetic incident, with no GPU or capture needed
    Demo(demo::Args),
    /// Replay a capture under other allocator settings, or on another card
    Simulate(simulate::Args),
    /// Write an HTML report that works offline
    Report(html::Args),
    /// Query a capture with SQL
    Sql(sql::Args),
    /// Convert a capture for PyTorch's viewer, Perfetto or a data warehouse
    Export(export::Args),
    /// Serve a capture to an assistant, by the Model Context Protocol
    Mcp(mcp::Args),
    /// Print a completion script for a shell
    Completions(completions::Args),
    /// Write a small copy without private names, to attach to a GitHub issue
    Share(share::Args),
}

/// How a command that gave its output ends.
enum Status {
    Reported,
    /// `--fail-on` was met, or a budget was broken.
    Failed,
}

impl Status {
    fn failing_if(failed: bool) -> Self {
        if failed { Self::Failed } else { Self::Reported }
    }
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    match dispatch(Cli::parse().command) {
        Ok(Status::Reported) => ExitCode::SUCCESS,
        Ok(Status::Failed) => ExitCode::from(1),
        Err(error) if error.chain().any(is_closed_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            complain("error", &format!("{error:#}"));
            ExitCode::from(2)
        }
    }
}

fn dispatch(command: Command) -> Result<Status> {
    match command {
        Command::Explain(args) => explain::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Layout(args) => layout::run(args),
        Command::Callers(args) => callers::run(args),
        Command::Diff(args) => diff::run(args),
        Command::Watch(args) => watch::run(args),
        Command::Info(args) => info::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Simulate(args) => simulate::run(args),
        Command::Report(args) => html::run(args),
        Command::Mcp(args) => mcp::run(args),
        Command::Completions(args) => completions::run(args),
        Command::Sql(args) => sql::run(args),
        Command::Export(args) => export::run(args),
        Command::Share(args) => share::run(args),
    }
}

fn is_closed_pipe(error: &(dyn std::error::Error + 'static)) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Opens the inputs, and warns of what could not be read.
fn open(paths: &[PathBuf]) -> Result<Input> {
    let input = input::open(paths)?;
    input.warnings.iter().for_each(|warning| warn(warning));
    Ok(input)
}

/// Writes to standard output, in colour only where that is wanted. A closed pipe is no error.
fn print(text: &str) -> Result<Status> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if !is_closed_pipe(&error) => Err(error.into()),
        _ => Ok(Status::Reported),
    }
}

/// The terminal's width. Output to a file or a pipe has none, unless `COLUMNS` gives one.
fn columns() -> Option<usize> {
    let measured = terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
    measured.or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).filter(|&width| width > 0)
}

fn warn(message: &str) {
    complain("warning", message);
}

fn complain(label: &str, message: &str) {
    // With standard error closed there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{label}: {}", plain(message));
}
