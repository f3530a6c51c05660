//! The report of `explain` on logs: each process's last failure, and what the first one shows.

use crate::findings::log::{self, Reading};
use crate::findings::{Culprit, Place, Role};
use crate::input::log::{Figures, Library, Log, Message, Speaker};
use crate::timeline::sites;
use rustc_hash::FxHashMap;

pub(crate) struct LogReport {
    /// Never empty. The verdict is about the first.
    pub failures: Vec<Failure>,
    /// How many messages the logs hold.
    pub messages: u64,
    pub logs: usize,
    pub warnings: Vec<String>,
}

/// The message that says most about one process and device.
pub(crate) struct Failure {
    pub file: String,
    pub line: u64,
    pub speaker: Speaker,
    pub library: Library,
    pub figures: Figures,
    /// How many messages this process wrote about this device.
    pub messages: u64,
    pub site: Culprit,
    pub reading: Reading,
}

pub(crate) fn explain(logs: &[Log], warnings: Vec<String>) -> LogReport {
    let mut failures: Vec<Failure> = logs.iter().flat_map(failures).collect();
    // Once one rank has failed, its peers and its launcher complain too, with less to show.
    failures.sort_by_key(|failure| {
        let says = (!failure.site.stack.is_empty(), failure.figures.total.is_some());
        std::cmp::Reverse((says.1, says.0, failure.library != Library::Host))
    });
    // A message that was caught comes without a traceback, and is not what ended the job.
    if let Some(raised) = failures.iter().position(|failure| !failure.site.stack.is_empty())
        && failures[raised].line > failures[0].line
        && failures[raised].speaker == failures[0].speaker
        && failures[raised].file == failures[0].file
    {
        failures[..=raised].rotate_right(1);
    }
    let messages = logs.iter().map(|log| log.messages.len() as u64 + log.skipped).sum();
    LogReport { failures, messages, logs: logs.len(), warnings }
}

/// In the order of the log.
fn failures(log: &Log) -> Vec<Failure> {
    let mut latest: FxHashMap<_, (&Message, u64)> = FxHashMap::default();
    for message in &log.messages {
        let key = (message.speaker, message.figures.device, message.library as u8);
        let (kept, count) = latest.entry(key).or_insert((message, 0));
        // A launcher repeats its worker's message, with less of the stack or none.
        let repeats = message.figures == kept.figures && message.stack.len() <= kept.stack.len();
        if !repeats && (kept.stack.is_empty() || !message.stack.is_empty()) {
            *kept = message;
        }
        *count += 1;
    }
    let mut latest: Vec<_> = latest.into_values().collect();
    latest
        .sort_by_key(|(message, _)| (message.line, message.figures.device, message.library as u8));
    let failure = |(message, messages): (&Message, u64)| Failure {
        file: log.name.clone(),
        line: message.line,
        speaker: message.speaker,
        library: message.library,
        figures: message.figures.clone(),
        messages,
        site: site(message),
        reading: log::read(message.library, &message.figures),
    };
    latest.into_iter().map(failure).collect()
}

fn site(message: &Message) -> Culprit {
    let frames: Vec<_> = (message.stack.iter())
        .map(|f| ingcap::Frame { file: &f.file, line: f.line, function: &f.function })
        .collect();
    let place = |f: &ingcap::Frame| Place {
        file: f.file.into(),
        line: f.line,
        function: f.function.into(),
    };
    Culprit {
        package: None,
        library_lines: Vec::new(),
        stacks: Default::default(),
        bytes: message.figures.request.unwrap_or(0),
        count: 1,
        role: Role::AskedFor,
        library: None,
        blamed: sites::blamed(&frames),
        stack: frames.iter().map(place).collect(),
    }
}
