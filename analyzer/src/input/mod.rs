//! Opens whatever the user names, and gives recordings.

mod archive;
pub(crate) mod facts;
mod files;
pub(crate) mod folder;
pub(crate) mod log;
mod pickle;
pub(crate) mod recording;
mod snapshot;
mod sniff;
mod stream;
pub(crate) mod tail;
pub(crate) mod window;

use crate::units::{bytes, counted, duration};
use anyhow::{Result, anyhow, bail, ensure};
use files::{Loader, Part};
use ingcap::{ChunkRef, Damage, MAX_CHUNKS};
use recording::Recording;
use sniff::Kind;
use std::path::{Path, PathBuf};

/// A file's damaged places are listed up to this many, and counted after that.
const LISTED_DAMAGE: usize = 3;
const MAX_RECORDINGS: usize = 1 << 13;
const UNFINISHED: &str = "cut short or still being written";

pub(crate) struct Input {
    /// Never empty.
    pub recordings: Vec<Recording>,
    /// What could not be read, as whole sentences.
    pub warnings: Vec<String>,
}

/// Takes files, folders, pipes and `-`. A file that cannot be used is an error only if no other
/// can: the newest of a set of rotated files may well be empty.
pub(crate) fn open(paths: &[PathBuf]) -> Result<Input> {
    assemble(load(paths, Loader::default())?)
}

/// What `explain` can work from.
pub(crate) enum Evidence {
    Recorded(Input),
    /// Logs that each hold a message, and warnings. There is at least one log.
    Logged(Vec<log::Log>, Vec<String>),
}

/// As [`open`], and takes logs too if there is nothing better.
pub(crate) fn open_evidence(paths: &[PathBuf]) -> Result<Evidence> {
    let mut loader = load(paths, Loader::with_logs())?;
    if loader.parts.is_empty() && !loader.logs.is_empty() {
        return Ok(Evidence::Logged(loader.logs, sentences(loader.warnings)));
    }
    for log in loader.logs.iter().filter(|log| !log.incidental) {
        loader
            .warnings
            .push(format!("{}: a log is passed over where there is a capture", log.name));
    }
    assemble(loader).map(Evidence::Recorded)
}

fn load(paths: &[PathBuf], mut loader: Loader) -> Result<Loader> {
    for path in paths {
        if path.as_os_str() != "-" && path.try_exists().is_ok_and(|exists| !exists) {
            bail!("{}: no such file or folder", path.display());
        }
        if let Err(why) = loader.path(path) {
            let name = if path.as_os_str() == "-" { files::STDIN.as_ref() } else { path.as_path() };
            loader.warnings.push(format!("{}: {why}", name.display()));
        }
    }
    Ok(loader)
}

/// Takes a file's contents, in any form that [`open`] does.
pub(crate) fn open_bytes(name: &str, bytes: Vec<u8>) -> Result<Input> {
    let mut loader = Loader::default();
    loader.memory(name, std::sync::Arc::new(bytes)).map_err(|why| anyhow!("{name}: {why}"))?;
    assemble(loader)
}

fn assemble(Loader { parts, mut warnings, .. }: Loader) -> Result<Input> {
    let (mut files, mut total) = (Vec::new(), 0);
    for part in parts {
        let chunks = scan(&part, &mut warnings);
        total += chunks.len();
        ensure!(
            total < MAX_CHUNKS,
            "the input is over the limit of {}",
            counted(MAX_CHUNKS as u64, "chunk")
        );
        files.push((part.name, part.bytes, chunks));
    }
    let recordings = Recording::assemble(files);
    if recordings.is_empty() {
        bail!("{}", warnings.first().map_or("no input was given", String::as_str));
    }
    ensure!(
        recordings.len() <= MAX_RECORDINGS,
        "the input is over the limit of {}",
        counted(MAX_RECORDINGS as u64, "recording")
    );
    for recording in &recordings {
        note_missing_ends(recording, &mut warnings);
    }
    Ok(Input { recordings, warnings: sentences(warnings) })
}

/// A cut is met once by each layer of an archive, and said once.
fn sentences(mut warnings: Vec<String>) -> Vec<String> {
    warnings.dedup();
    warnings.into_iter().map(|warning| warning + ".").collect()
}

/// A file that stops between two chunks is valid, but its reader should know that there was more.
fn note_missing_ends(recording: &Recording, warnings: &mut Vec<String>) {
    let (name, first) = (&recording.name, recording.header(0));
    if first.first_event > 0 {
        let (events, time) = (counted(first.first_event, "event"), duration(first.first_ns));
        warnings.push(format!("{name}: the input begins at {time}, and lacks the {events} before"));
    }
    if !recording.is_closed() && !warnings.iter().any(|warning| warning.contains(UNFINISHED)) {
        let time = duration(recording.time_ns().1);
        warnings.push(format!(
            "{name}: the recording has no ending, so it is {UNFINISHED}; nothing after {time} is known"
        ));
    }
}

fn scan(Part { name, bytes }: &Part, warnings: &mut Vec<String>) -> Vec<ChunkRef> {
    let bytes = (**bytes).as_ref();
    let ingcap::Scan { chunks, damage } = ingcap::scan(bytes);
    if chunks.is_empty() {
        warnings.push(format!("{name}: {}", why_unreadable(bytes, &damage)));
        return chunks;
    }
    let listed = damage.iter().take(LISTED_DAMAGE);
    warnings.extend(listed.map(|damage| format!("{name}: {}", describe(damage, bytes.len()))));
    if damage.len() > LISTED_DAMAGE {
        let more = counted((damage.len() - LISTED_DAMAGE) as u64, "more damaged place");
        warnings.push(format!("{name}: skipped {more}"));
    }
    chunks
}

fn why_unreadable(bytes: &[u8], damage: &[Damage]) -> String {
    let mangling = sniff::mangling(&bytes[..bytes.len().min(sniff::HEAD_BYTES)]);
    match (damage.first().map(|damage| &damage.cause), mangling) {
        (_, Some(why)) => why.into(),
        (Some(newer @ ingcap::Error::NewerFormat { .. }), _) => {
            format!("{newer}; update ingero-analyze")
        }
        (Some(ingcap::Error::Truncated) | None, _) => {
            format!("the capture is cut short at byte {}, inside its first chunk", bytes.len())
        }
        (Some(cause), _) => format!("the capture is damaged, and no chunk survives: {cause}"),
    }
}

fn describe(damage: &Damage, length: usize) -> String {
    let (size, offset) = (bytes(damage.bytes.len() as u64), damage.bytes.start);
    match &damage.cause {
        ingcap::Error::Truncated if damage.bytes.end == length => {
            format!("the file is {UNFINISHED}, so its last {size} and whatever followed are lost")
        }
        cause => format!("{size} of damaged data at byte {offset} were skipped: {cause}"),
    }
}

/// Whether a file begins like something that [`open`] reads.
pub(crate) fn is_readable(path: &Path) -> bool {
    let head = std::fs::File::open(path).and_then(|mut file| files::head(&mut file));
    head.is_ok_and(|head| {
        !matches!(sniff::kind(&head), Kind::Unusable(_) | Kind::Text(_) | Kind::Unknown)
    })
}
