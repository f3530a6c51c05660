//! Finds the out-of-memory messages in a job's log, with their figures and tracebacks.
//!
//! `lines` undoes what loggers and terminals do to text, `speakers` follows each process through
//! the interleaved lines, and `wordings` knows what each library prints.

mod lines;
mod speakers;
#[cfg(test)]
mod tests;
mod traceback;
mod wordings;

use regex_lite::Regex;
use serde::Serialize;
use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};

/// PyTorch refuses a request of this size outright. NVML's "unknown" is printed as 2^64 bytes.
pub(crate) const EXBIBYTE: u64 = 1 << 60;
/// A longer line is read in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// Room for the interleaved tracebacks of a few dozen ranks.
const LINES_BEFORE: usize = 4096;
const BYTES_BEFORE: usize = 4 << 20;
const LINES_AFTER: usize = 256;
/// This many messages are kept from a log's start, and as many from its end.
const KEPT_MESSAGES: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct Log {
    pub name: String,
    /// In the order of the log.
    pub messages: Vec<Message>,
    /// Messages in the middle of a long series, which were only counted.
    pub skipped: u64,
    /// It lay in an archive, and was not named itself.
    pub incidental: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Message {
    /// Counted from 1.
    pub line: u64,
    pub speaker: Speaker,
    pub library: Library,
    pub figures: Figures,
    /// Innermost first.
    pub stack: Vec<Frame>,
}

/// What a launcher's prefix says about the process that wrote a line.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Speaker {
    pub rank: Option<u32>,
    pub pid: Option<u32>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
}

/// Whose request failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Library {
    Pytorch,
    /// PyTorch with `backend:cudaMallocAsync`.
    PytorchAsync,
    Cuda,
    Nccl,
    Cublas,
    Cudnn,
    /// JAX or TensorFlow.
    Xla,
    Cupy,
    /// The host's memory ran out, and not a GPU's.
    Host,
}

/// What a message states, in bytes.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Figures {
    pub device: Option<u8>,
    /// For PyTorch, the segment that it wanted, which may be larger than the tensor.
    pub request: Option<u64>,
    pub total: Option<u64>,
    pub free: Option<u64>,
    /// A cap that the job set for itself.
    pub allowed: Option<u64>,
    /// Without `idle_in_pools`, which PyTorch counts as allocated.
    pub allocated: Option<u64>,
    pub idle: Option<u64>,
    pub idle_in_pools: u64,
    pub this_process: Option<u64>,
    /// Processes that are named by pid. In a container the job itself is among them.
    pub processes: Vec<u64>,
    /// The wording is that of PyTorch 2.0 or before, which has no expandable segments.
    pub before_expandable: bool,
}

impl Figures {
    pub fn reserved(&self) -> Option<u64> {
        Some(self.allocated? + self.idle? + self.idle_in_pools)
    }
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Reads in bounded memory. After an error, `log` holds what came before it.
pub(crate) fn read(reader: &mut dyn Read, log: &mut Log) -> io::Result<()> {
    let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
    let mut reader = BufReader::new(decoder.utf8_passthru(true).strip_bom(true).build(reader));
    let (mut speakers, mut latest) = (speakers::Speakers::default(), VecDeque::new());
    let mut keep = |message: Message| {
        if log.messages.len() < KEPT_MESSAGES {
            return log.messages.push(message);
        }
        latest.push_back(message);
        if latest.len() > KEPT_MESSAGES {
            latest.pop_front();
            log.skipped += 1;
        }
    };

    // Taking a line apart is slow, so only those near a mention of memory are.
    let (mut waiting, mut waiting_bytes) = (VecDeque::<(u64, Vec<u8>)>::new(), 0);
    let (mut seam, mut number, mut wanted) = (wordings::Seam::default(), 1, 0);
    let outcome = loop {
        let mut raw = Vec::new();
        let outcome = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut raw);
        if seam.mentions_failure(&raw) {
            wanted = LINES_AFTER;
        }
        let ended = raw.ends_with(b"\n");
        waiting_bytes += raw.len();
        waiting.push_back((number, raw));
        number += u64::from(ended);
        if wanted > 0 {
            (wanted, waiting_bytes) = (wanted - 1, 0);
            for (number, raw) in waiting.drain(..) {
                lines::each(&raw, &mut |speaker, text| {
                    speakers.hear(number, speaker, text, &mut keep)
                });
            }
        }
        while waiting.len() > LINES_BEFORE || waiting_bytes > BYTES_BEFORE {
            waiting_bytes -= waiting.pop_front().map_or(0, |(_, raw)| raw.len());
            speakers.finish(&mut keep);
        }
        if !matches!(outcome, Ok(1..)) {
            break outcome;
        }
    };
    speakers.finish(&mut keep);
    log.messages.extend(latest);
    log.messages.sort_by_key(|message| message.line);
    outcome.map(drop)
}
