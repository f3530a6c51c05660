//! Gets from paths to the bytes of captures: through folders, pipes, archives and snapshots.

use super::folder::{Entry, entries};
use super::log::{self, Log};
use super::recording::Bytes;
use super::sniff::{self, HEAD_BYTES, Kind};
use super::stream::{Budget, Rest, damaged_archive, load, spool};
use super::{pickle, snapshot};
use flate2::read::MultiGzDecoder;
use std::fs::{self, File};
use std::io::{self, Cursor, IsTerminal, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(super) const STDIN: &str = "standard input";
const UNKNOWN: &str = "this is not a capture or a PyTorch memory snapshot";
const MAX_ARCHIVE_DEPTH: usize = 3;
/// Many small files would add up, so past this much, all are mapped.
const MAX_HELD_BYTES: usize = 64 << 20;
pub(super) const MAX_FILES: usize = 50_000;

/// Bytes in the capture format.
pub(super) struct Part {
    pub name: String,
    pub bytes: Bytes,
}

#[derive(Default)]
pub(super) struct Loader {
    pub parts: Vec<Part>,
    pub warnings: Vec<String>,
    /// Whether text is searched for out-of-memory messages, or refused.
    pub reads_logs: bool,
    pub logs: Vec<Log>,
    /// A folder's logs, which are read only if it holds nothing better.
    passed_logs: Vec<PathBuf>,
    files: usize,
    bytes: usize,
}

/// How much a [`Loader`] had found at some time.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    parts: usize,
    logs: usize,
    warnings: usize,
}

/// Why a file gave nothing.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    /// Not ours at all, so a folder or archive may hold it without remark.
    #[error("{0}")]
    Foreign(String),
    #[error("{0}")]
    Broken(String),
    #[error("{0}")]
    OverLimit(String),
}

impl Refusal {
    pub fn foreign(why: impl ToString) -> Self {
        Self::Foreign(why.to_string())
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::FileTooLarge => Self::OverLimit(error.to_string()),
            _ => Self::Broken(error.to_string()),
        }
    }
}

impl Loader {
    pub fn with_logs() -> Self {
        Self { reads_logs: true, ..Self::default() }
    }

    pub fn path(&mut self, path: &Path) -> Result<(), Refusal> {
        if path == Path::new("-") {
            if io::stdin().is_terminal() && !self.reads_logs {
                return Err(Refusal::Broken("nothing is piped in".into()));
            }
            return self.pipe(STDIN, &mut io::stdin().lock());
        }
        if fs::metadata(path)?.is_dir() {
            let before = self.progress();
            self.folder(path, 0)?;
            for log in std::mem::take(&mut self.passed_logs) {
                if self.parts.len() == before.parts {
                    let outcome = self.file(&log);
                    self.member(&log.display().to_string(), outcome)?;
                }
            }
            return self.found_any(before, "the folder holds no capture or snapshot");
        }
        self.file(path)
    }

    pub fn memory(&mut self, name: &str, bytes: Bytes) -> Result<(), Refusal> {
        let all = (*bytes).as_ref();
        match sniff::kind(&all[..all.len().min(HEAD_BYTES)]) {
            Kind::Capture => self.capture(name, bytes),
            _ => self.stream(name, &mut &*all, &Budget::for_file(all.len() as u64), 0),
        }
    }

    fn folder(&mut self, path: &Path, depth: usize) -> Result<(), Refusal> {
        for entry in entries(path, depth)? {
            let (path, outcome) = match entry {
                Entry::Folder(path) => (path.clone(), self.folder(&path, depth + 1)),
                Entry::File(path) => (path.clone(), self.in_folder(&path)),
            };
            self.member(&path.display().to_string(), outcome)?;
        }
        Ok(())
    }

    fn in_folder(&mut self, path: &Path) -> Result<(), Refusal> {
        let reads_logs = std::mem::take(&mut self.reads_logs);
        let outcome = self.file(path);
        self.reads_logs = reads_logs;
        if reads_logs
            && matches!(outcome, Err(Refusal::Foreign(_)))
            && looks_like_log(&path.to_string_lossy())
        {
            self.passed_logs.push(path.to_owned());
        }
        outcome
    }

    /// A file in an archive. Source code quotes the messages too, so a log must be named like one.
    pub fn in_archive(
        &mut self,
        name: &str,
        reader: &mut dyn Read,
        budget: &Budget,
        depth: usize,
    ) -> Result<(), Refusal> {
        let reads_logs = self.reads_logs;
        self.reads_logs &= looks_like_log(name) && self.parts.is_empty();
        let before = self.logs.len();
        let outcome = self.stream(name, reader, budget, depth + 1);
        self.logs[before..].iter_mut().for_each(|log| log.incidental = true);
        self.reads_logs = reads_logs;
        outcome
    }

    fn file(&mut self, path: &Path) -> Result<(), Refusal> {
        let name = path.display().to_string();
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return self.pipe(&name, &mut file);
        }
        let (kind, budget) = (sniff::kind(&head(&mut file)?), Budget::for_file(metadata.len()));
        file.rewind()?;
        match kind {
            Kind::Capture => self.capture(&name, load(file, self.may_hold())?),
            Kind::Zip => self.zip(&name, file, &budget, 0),
            // A long stretch at the start may be destroyed.
            Kind::Unknown if looks_like_ours(&name) => {
                let bytes = load(file, self.may_hold())?;
                memchr::memmem::find((*bytes).as_ref(), ingcap::SIGNATURE)
                    .ok_or_else(|| Refusal::foreign(UNKNOWN))?;
                self.capture(&name, bytes)
            }
            _ => self.stream(&name, &mut file, &budget, 0),
        }
    }

    fn pipe(&mut self, name: &str, reader: &mut dyn Read) -> Result<(), Refusal> {
        let (incoming, expansion) = (Budget::for_file(u64::MAX), Budget::for_file(0));
        let mut reader = incoming.meter(reader).earning(&expansion);
        self.stream(name, &mut reader, &expansion, 0)
    }

    pub fn stream(
        &mut self,
        name: &str,
        reader: &mut dyn Read,
        budget: &Budget,
        depth: usize,
    ) -> Result<(), Refusal> {
        let mut head = Vec::new();
        let failure = reader.take(HEAD_BYTES as u64).read_to_end(&mut head).err();
        let kind = sniff::kind(&head);
        let rest = match failure {
            Some(error) if matches!(kind, Kind::Unusable(_) | Kind::Unknown) => {
                return Err(damaged_archive(error));
            }
            None if head.len() == HEAD_BYTES => Rest::More(reader),
            failure => Rest::Ended(failure),
        };
        let mut whole = head.as_slice().chain(rest);
        match kind {
            Kind::Gzip | Kind::Zip | Kind::Tar if depth == MAX_ARCHIVE_DEPTH => {
                Err(Refusal::OverLimit(format!(
                    "archives are nested more than {MAX_ARCHIVE_DEPTH} deep"
                )))
            }
            Kind::Capture => {
                let bytes = spool(&mut whole, self.may_hold(), |why| {
                    self.warnings.push(format!("{name}: {why}"))
                })?;
                self.capture(name, bytes)
            }
            Kind::Pickle => self.snapshots(snapshot::convert(name, &mut whole), &head),
            Kind::Text(what) if self.reads_logs => self.log(name, &mut whole, what),
            Kind::Text(what) => Err(Refusal::foreign(format!("{what}; only `explain` reads logs"))),
            Kind::Gzip => {
                let mut inner = MultiGzDecoder::new(whole);
                self.stream(name, &mut budget.meter(&mut inner), budget, depth + 1)
            }
            Kind::Zip => {
                let bytes = spool(&mut whole, self.may_hold(), |why| {
                    self.warnings.push(format!("{name}: {why}"))
                })?;
                self.zip(name, Cursor::new((*bytes).as_ref()), budget, depth)
            }
            Kind::Tar => self.tar(name, &mut whole, budget, depth),
            Kind::Unusable(why) => Err(Refusal::foreign(why)),
            Kind::Unknown if head.iter().all(|&byte| byte == 0) => Err(Refusal::foreign(
                "the file holds only zeros; its copy or download probably never finished",
            )),
            Kind::Unknown => Err(Refusal::foreign(UNKNOWN)),
        }
    }

    /// One bad snapshot does not spoil the others in its file.
    fn snapshots(&mut self, all: Vec<snapshot::Converted>, head: &[u8]) -> Result<(), Refusal> {
        let any_sound = all.iter().any(|converted| converted.capture.is_ok());
        for snapshot::Converted { name, capture } in all {
            match capture.map_err(|error| bad_snapshot(error, head)) {
                Ok(capture) => self.capture(&name, Arc::new(capture))?,
                Err(why) if any_sound => self.warnings.push(format!("{name}: {why}")),
                Err(why) => return Err(why),
            }
        }
        Ok(())
    }

    fn log(&mut self, name: &str, reader: &mut dyn Read, what: &str) -> Result<(), Refusal> {
        let mut log = Log { name: name.into(), ..Log::default() };
        let outcome = log::read(reader, &mut log).map_err(damaged_archive);
        if log.messages.is_empty() {
            outcome?;
            return Err(Refusal::foreign(format!(
                "{what}, and no out-of-memory message was found in it"
            )));
        }
        self.warnings.extend(outcome.err().map(|why| format!("{name}: {why}")));
        self.logs.push(log);
        Ok(())
    }

    fn capture(&mut self, name: &str, bytes: Bytes) -> Result<(), Refusal> {
        self.bytes = self.bytes.saturating_add((*bytes).as_ref().len());
        self.parts.push(Part { name: name.into(), bytes });
        Ok(())
    }

    fn may_hold(&self) -> bool {
        self.bytes < MAX_HELD_BYTES
    }

    /// One bad file does not spoil a folder or an archive.
    pub fn member(&mut self, name: &str, outcome: Result<(), Refusal>) -> Result<(), Refusal> {
        self.files += 1;
        match outcome {
            _ if self.files > MAX_FILES => {
                return Err(Refusal::OverLimit(format!("it holds more than {MAX_FILES} files")));
            }
            Err(over @ Refusal::OverLimit(_)) => return Err(over),
            Err(Refusal::Foreign(_)) if !looks_like_ours(name) => {}
            Err(why) => self.warnings.push(format!("{name}: {why}")),
            Ok(()) => {}
        }
        Ok(())
    }

    pub fn progress(&self) -> Progress {
        Progress { parts: self.parts.len(), logs: self.logs.len(), warnings: self.warnings.len() }
    }

    pub fn found_any(&mut self, before: Progress, none: &'static str) -> Result<(), Refusal> {
        if self.parts.len() > before.parts || self.logs.len() > before.logs {
            return Ok(());
        }
        let first = self.warnings.drain(before.warnings..).next();
        Err(first.map_or(Refusal::foreign(none), Refusal::Broken))
    }
}

pub(super) fn head(reader: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    reader.take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    Ok(head)
}

fn looks_like_ours(name: &str) -> bool {
    let file = name.rsplit(['/', '\\']).next().unwrap_or(name);
    // macOS adds a `._` twin of each file to an archive.
    !file.starts_with("._") && (file.contains(".ingcap") || file.ends_with(".pickle"))
}

fn looks_like_log(name: &str) -> bool {
    let file = name.rsplit(['/', '\\']).next().unwrap_or(name);
    let kinds = ["log", "out", "err", "txt", "jsonl", "stdout", "stderr"];
    file.split('.').skip(usize::from(file.contains('.'))).any(|part| kinds.contains(&part))
}

fn bad_snapshot(error: snapshot::Error, head: &[u8]) -> Refusal {
    use snapshot::Error::{NotASnapshot, Pickle};
    match error {
        Pickle(pickle::Error::Io(error)) => damaged_archive(error),
        Pickle(pickle::Error::Object(_)) if sniff::mentions_tensors(head) => {
            Refusal::foreign(sniff::CHECKPOINT)
        }
        NotASnapshot | Pickle(pickle::Error::Object(_)) => Refusal::foreign(error),
        _ => Refusal::Broken(sniff::mangling(head).map_or_else(|| error.to_string(), String::from)),
    }
}
