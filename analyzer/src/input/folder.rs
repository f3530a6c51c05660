//! Which files of a folder count as input.

use super::files::MAX_FILES;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

const MAX_DEPTH: usize = 4;

pub(super) enum Entry {
    Folder(PathBuf),
    File(PathBuf),
}

/// In order of name. `depth` is how far the folder lies below the one that was named.
pub(super) fn entries(folder: &Path, depth: usize) -> io::Result<Vec<Entry>> {
    let mut all = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    all.sort_by_key(fs::DirEntry::file_name);
    let wanted = |entry: fs::DirEntry| match entry.file_type() {
        _ if entry.file_name().as_encoded_bytes().starts_with(b".") => None,
        Ok(kind) if kind.is_dir() => (depth < MAX_DEPTH).then(|| Entry::Folder(entry.path())),
        // Opening a pipe that nobody writes to would wait forever.
        _ => Some(entry.path()).filter(|path| path.is_file()).map(Entry::File),
    };
    Ok(all.into_iter().filter_map(wanted).collect())
}

/// What changes when a file is written to: its length and its time.
pub(crate) type Stamp = (u64, Option<SystemTime>);

/// The file at `path`, or those in the folder there, as they are now.
pub(crate) fn stamps(path: &Path) -> Vec<(PathBuf, Stamp)> {
    let root = if path.is_dir() { Entry::Folder(path.into()) } else { Entry::File(path.into()) };
    let (mut waiting, mut found) = (vec![(root, 0)], Vec::new());
    while let Some((entry, depth)) = waiting.pop().filter(|_| found.len() < MAX_FILES) {
        match entry {
            Entry::Folder(path) => {
                let inside = entries(&path, depth).unwrap_or_default().into_iter().rev();
                waiting.extend(inside.map(|entry| (entry, depth + 1)));
            }
            Entry::File(path) => {
                let metadata = fs::metadata(&path).ok().filter(fs::Metadata::is_file);
                found.extend(metadata.map(|now| (path, (now.len(), now.modified().ok()))));
            }
        }
    }
    found
}
