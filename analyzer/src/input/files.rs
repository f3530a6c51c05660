//! Gets from paths to the bytes of captures: through folders, pipes, archives and snapshots.

use super::recording::Bytes;
use super::sniff::{self, HEAD_BYTES, Kind};
use super::stream::{Budget, damaged_archive, load, spool};
use super::{pickle, snapshot};
use flate2::read::MultiGzDecoder;
use std::fs::{self, File};
use std::io::{self, Cursor, IsTerminal, Read, Seek};
use std::path::Path;
use std::sync::Arc;

pub(super) const STDIN: &str = "standard input";
const UNKNOWN: &str = "this is not a capture or a PyTorch memory snapshot";
const MAX_ARCHIVE_DEPTH: usize = 3;
const MAX_FOLDER_DEPTH: usize = 4;
/// Many small files would add up, so past this much, all are mapped.
const MAX_HELD_BYTES: usize = 64 << 20;
const MAX_FILES: usize = 50_000;

/// Bytes in the capture format.
pub(super) struct Part {
    pub name: String,
    pub bytes: Bytes,
}

#[derive(Default)]
pub(super) struct Loader {
    pub parts: Vec<Part>,
    pub warnings: Vec<String>,
    files: usize,
    bytes: usize,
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
    pub fn path(&mut self, path: &Path) -> Result<(), Refusal> {
        if path == Path::new("-") {
            if io::stdin().is_terminal() {
                return Err(Refusal::Broken("nothing is piped in".into()));
            }
            return self.pipe(STDIN, &mut io::stdin().lock());
        }
        if fs::metadata(path)?.is_dir() {
            let before = (self.parts.len(), self.warnings.len());
            self.folder(path, 0)?;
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
        let mut entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = entry.path();
            let outcome = match entry.file_type() {
                _ if entry.file_name().as_encoded_bytes().starts_with(b".") => continue,
                Ok(kind) if kind.is_dir() && depth < MAX_FOLDER_DEPTH => {
                    self.folder(&path, depth + 1)
                }
                // Opening a pipe that nobody writes to would wait forever.
                _ if path.is_file() => self.file(&path),
                _ => continue,
            };
            self.member(&path.display().to_string(), outcome)?;
        }
        Ok(())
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
        let mut rest = match failure {
            Some(error) if kind != Kind::Capture => return Err(damaged_archive(error)),
            Some(error) => {
                self.warnings.push(format!("{name}: {}", damaged_archive(error)));
                reader.take(0)
            }
            None => reader.take(u64::MAX),
        };
        let mut whole = head.as_slice().chain(&mut rest);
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
            Kind::Pickle => {
                let capture = snapshot::convert(&mut whole).map_err(|e| bad_snapshot(e, &head))?;
                self.capture(name, Arc::new(capture))
            }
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

    pub fn found_any(&mut self, before: (usize, usize), none: &'static str) -> Result<(), Refusal> {
        if self.parts.len() > before.0 {
            return Ok(());
        }
        let first = self.warnings.drain(before.1..).next();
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
