//! `completions`: a script that completes commands and options in a shell.

use super::{Cli, Status, print};
use anyhow::Result;
use clap::CommandFactory;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(ingero-analyze completions bash)
  ingero-analyze completions fish > ~/.config/fish/completions/ingero-analyze.fish")]
pub(super) struct Args {
    shell: clap_complete::Shell,
}

pub(super) fn run(args: Args) -> Result<Status> {
    // The generator panics if it cannot write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "ingero-analyze", &mut script);
    print(&String::from_utf8(script)?)
}
