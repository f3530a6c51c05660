//! What the recorder says. It all goes to standard error, since standard output is the job's.

use ingcap::Missing;
use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

static LINE_IS_OPEN: AtomicBool = AtomicBool::new(false);
static SPEAKER: Mutex<Option<(SyncSender<String>, JoinHandle<()>)>> = Mutex::new(None);
/// Messages beyond this many are dropped while nobody reads standard error.
const BACKLOG: usize = 1024;
const CLEAR_LINE: &str = "\r\x1b[K";
/// A line that wrapped on a narrow terminal could not be drawn over.
const NO_WRAP: &str = "\x1b[?7l";
const WRAP: &str = "\x1b[?7h";

#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    pub events: u64,
    pub bytes: u64,
    /// Those that have used a GPU.
    pub processes: u64,
    pub ooms: u64,
    pub lost: u64,
    /// What PyTorch's allocators hold now, over all processes and GPUs.
    pub held: Held,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Held {
    pub live: u64,
    pub reserved: u64,
}

// Unlike `eprint!`, this does not panic once the terminal has gone.
fn print(text: String) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

fn write(text: String) {
    match &*SPEAKER.lock().unwrap_or_else(PoisonError::into_inner) {
        Some((queue, _)) => drop(queue.try_send(text)),
        None => print(text),
    }
}

/// From here on no message can block its thread, which may have a job paused.
pub fn speak_in_background() {
    let (queue, texts) = mpsc::sync_channel(BACKLOG);
    let thread = std::thread::Builder::new().spawn(move || texts.into_iter().for_each(print));
    *SPEAKER.lock().unwrap_or_else(PoisonError::into_inner) = thread.ok().map(|it| (queue, it));
}

/// Waits until all has been said.
pub fn finish() {
    let speaker = SPEAKER.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some((queue, thread)) = speaker {
        drop(queue);
        let _ = thread.join();
    }
}

pub fn say(message: impl Display) {
    let clear = if LINE_IS_OPEN.swap(false, Ordering::Relaxed) { CLEAR_LINE } else { "" };
    write(format!("{clear}ingero-record: {message}\n"));
}

/// Says at once what a user would not want to learn only after a long run.
pub fn say_gap(pid: u32, missing: Missing, detail: &str) {
    if matches!(missing, Missing::Calls | Missing::Tensors | Missing::Stacks) {
        say(format_args!("process {pid}: {}", detail.replace(char::is_control, "?")));
    }
}

pub fn can_redraw() -> bool {
    std::io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

fn live_line(progress: Progress, seconds: u64) -> String {
    let clock = format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    match progress.held {
        Held { reserved: 0, .. } => format!("{clock}  {progress}"),
        Held { live, reserved } => {
            format!("{clock}  {} live, {} reserved; {progress}", size(live), size(reserved))
        }
    }
}

pub fn show_live(progress: Progress, elapsed: Duration) {
    let seconds = elapsed.as_secs();
    let line = live_line(progress, seconds);
    if can_redraw() {
        LINE_IS_OPEN.store(true, Ordering::Relaxed);
        write(format!("{CLEAR_LINE}{NO_WRAP}{line}{WRAP}"));
    } else if seconds % 10 == 1 {
        say(line);
    }
}

/// Where writing failed, the counts include the last events, which did not reach the file.
pub fn show_summary(progress: Progress, path: &Path, all_written: bool) {
    let path = quoted(&path.to_string_lossy());
    match all_written {
        true => say(format_args!("wrote {path}: {progress}")),
        false => say(format_args!("wrote {path}, without the last of what was seen: {progress}")),
    }
    if progress.events == 0 {
        say("no CUDA call or PyTorch GPU tensor was seen");
    }
    say(format_args!("next: ingero-analyze explain {path}"));
}

impl Display for Progress {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { events, bytes, processes, ooms, lost, .. } = *self;
        let (event_end, process_end) = (plural(events, "s"), plural(processes, "es"));
        write!(out, "{events} event{event_end} from {processes} process{process_end}, ")?;
        write!(out, "{}, {ooms} OOM{}, {lost} lost", size(bytes), plural(ooms, "s"))
    }
}

fn plural(count: u64, ending: &str) -> &str {
    if count == 1 { "" } else { ending }
}

pub fn size(bytes: u64) -> String {
    match bytes.max(1).ilog2() / 10 {
        0 => format!("{bytes} B"),
        1 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        2 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

/// A word as a shell needs it.
fn quoted(word: &str) -> String {
    if word.chars().all(|c| c.is_alphanumeric() || "/._-+=:,@".contains(c)) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
