//! `watch`: follows a capture that is being written.

use super::{Status, interrupt};
use crate::render::{self, plain::escape_json};
use crate::units::parse_duration;
use crate::watch::{Watcher, view::View};
use anyhow::{Context, Result, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::thread::{sleep, spawn};
use std::time::Duration;

/// How long a new view may wait to be drawn.
const KEY_WAIT: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ingero-analyze watch capture.ingcap
  ingero-analyze watch /var/lib/ingero --interval 10s >> memory.log
  ingero-analyze watch capture.ingcap --json --once")]
pub(super) struct Args {
    /// A capture that is being recorded, or a folder of them
    #[arg(value_name = "FILE|DIR")]
    input: PathBuf,
    /// How often to look for new data
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1s")]
    interval: u64,
    /// Print the present state, and exit
    #[arg(long)]
    once: bool,
    /// Print a line of JSON each time
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args) -> Result<Status> {
    ensure!(args.interval > 0, "--interval must be more than zero");
    ensure!(
        args.input.as_os_str() != "-",
        "a pipe cannot be watched; record to a file and name it"
    );
    let (mut watcher, interval) = (Watcher::new(&args.input)?, Duration::from_nanos(args.interval));
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    if io::stdout().is_terminal() && !(args.json || args.once || is_dumb) {
        // Reading may take a while, and the keys must answer meanwhile.
        let (send, views) = mpsc::sync_channel(1);
        spawn(move || {
            while send.send(watcher.look()).is_ok() {
                sleep(interval);
            }
        });
        let begin = || Ok((ratatui::try_init()?, restore));
        let (_tidy, mut terminal) =
            interrupt::guard(begin).context("cannot take over the terminal")?;
        let outcome = show(&mut terminal, &args.input.to_string_lossy(), &views);
        restore();
        return outcome.map(|()| Status::Reported);
    }
    loop {
        let view = watcher.look()?;
        let text = match args.json {
            true => escape_json(&serde_json::to_string(&view)?) + "\n",
            false => render::watch::lines(&view),
        };
        io::stdout().write_all(text.as_bytes())?;
        if view.finished || args.once {
            return Ok(Status::Reported);
        }
        sleep(interval);
    }
}

fn restore() {
    // With the terminal gone there is nothing to restore.
    let _ = ratatui::try_restore();
    let _ = ratatui::crossterm::execute!(io::stdout(), ratatui::crossterm::cursor::Show);
}

fn show(terminal: &mut DefaultTerminal, name: &str, views: &Receiver<Result<View>>) -> Result<()> {
    let (mut view, mut chosen, mut changed) = (View::default(), 0, true);
    loop {
        if let Ok(newer) = views.try_recv() {
            // The choice stays on its process when the list changes.
            let (newer, who) = (newer?, view.allocators.get(chosen).map(|each| &each.who));
            chosen = newer.allocators.iter().position(|each| Some(&each.who) == who).unwrap_or(0);
            (view, changed) = (newer, true);
        }
        if changed {
            terminal.draw(|frame| render::watch::draw(frame, name, &view, chosen))?;
        }
        changed = event::poll(KEY_WAIT)?;
        let key = match changed.then(event::read).transpose()? {
            Some(Event::Key(key)) if key.kind != KeyEventKind::Release => key,
            _ => continue,
        };
        let last = view.allocators.len().saturating_sub(1);
        chosen = match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
            KeyCode::Up | KeyCode::Char('k') => chosen.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => (chosen + 1).min(last),
            KeyCode::Home => 0,
            KeyCode::End => last,
            _ => chosen,
        };
    }
}
