//! `ingero-record`: finds a job's GPU libraries, attaches the probes, drains them and writes a
//! capture. It gathers facts and knows nothing of analysis.
//!
//! Four threads share the work, so that a slow disk, a hung NVML or a full pipe cannot hold up a
//! job: `session` runs an `engine` that follows processes, `drain` writes what the engine yields,
//! `gpus` asks NVML, and `status` prints.
//!
//! [`run`] is the only public item.

#[cfg(not(target_os = "linux"))]
compile_error!("ingero-record needs Linux. ingero-analyze runs anywhere.");

mod check;
mod cli;
mod discover;
mod drain;
mod engine;
mod gpus;
mod job;
mod kernel;
mod preload;
mod session;
mod status;
mod store;

use clap::CommandFactory;
use cli::{Action, Cli};
use std::io::Write;
use std::process::ExitCode;

/// Runs the command line of `ingero-record`. Call it from `main`, before any thread starts: it may
/// fork, it blocks signals, and it dies of any signal that killed its job.
pub fn run() -> ExitCode {
    if let Some(code) = kernel::watchdog::run_if_asked() {
        return code;
    }
    let cli = Cli::parse_or_exit();
    let outcome = match &cli.action {
        Some(Action::Check { engine, nvml }) => Ok(check::report(*engine, nvml.as_deref())),
        Some(Action::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "ingero-record", &mut script);
            // A closed pipe is no failure.
            let _ = std::io::stdout().write_all(&script);
            Ok(ExitCode::SUCCESS)
        }
        None => session::record(&cli),
    };
    let code = outcome.unwrap_or_else(|error| {
        status::say(format_args!("{error:#}"));
        error
            .downcast_ref::<job::StartError>()
            .map_or(ExitCode::FAILURE, job::StartError::exit_code)
    });
    status::finish();
    code
}
