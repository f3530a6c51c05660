//! Where chunks go: one file, or a folder of files that is kept to a size.

use crate::job::Owner;
use crate::status;
use anyhow::{Context, Result, bail};
use nix::fcntl::{Flock, FlockArg};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

const FILES_A_FOLDER: u64 = 16;
const LARGEST_FILE_BYTES: u64 = 64 << 20;
const INCIDENT_ENDING: &str = "-oom.ingcap";

/// A handle to the output. The writer and the drain each hold one.
#[derive(Clone)]
pub struct Store(Arc<Mutex<Files>>);

struct Files {
    path: PathBuf,
    owner: Option<Owner>,
    max_bytes: Option<u64>,
    folder: Option<Folder>,
    /// Oldest first. The last is being written if `open` is.
    kept: Vec<Kept>,
    open: Option<File>,
}

struct Folder {
    run: String,
    next_number: u32,
    _lock: Option<Flock<File>>,
}

struct Kept {
    path: PathBuf,
    bytes: u64,
    has_incident: bool,
}

/// Such as `ingero-20261225-041648`, in UTC.
fn run_name() -> String {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    format!("ingero-{}", time.replace(['-', ':', 'Z'], "").replace('T', "-"))
}

/// Whether a folder's file is one that a recorder numbered. No other is ever deleted.
fn is_numbered(name: &str) -> bool {
    let stem = name.strip_suffix(INCIDENT_ENDING).or(name.strip_suffix(".ingcap"));
    let parts =
        stem.and_then(|stem| stem.strip_prefix("ingero-")).into_iter().flat_map(|it| it.split('-'));
    parts
        .map(|part| part.bytes().all(|it| it.is_ascii_digit()).then_some(part.len()))
        .eq([8, 6, 6].map(Some))
}

/// The oldest file that is not beside an incident, or else the oldest. The one being written is
/// never chosen, and the one before it only last, since it leads up to the next incident.
fn next_to_delete(kept: &[Kept]) -> Option<usize> {
    let near_incident =
        |index: usize| kept[index.saturating_sub(1)..=index + 1].iter().any(|it| it.has_incident);
    let old = 0..kept.len().saturating_sub(2);
    old.clone().find(|&index| !near_incident(index)).or((kept.len() > 1).then_some(0))
}

impl Store {
    pub fn create(
        path: Option<&Path>,
        max_bytes: Option<u64>,
        force: bool,
        owner: Option<Owner>,
    ) -> Result<Self> {
        let path = path.map_or_else(|| PathBuf::from(run_name() + ".ingcap"), Path::to_path_buf);
        let mut files =
            Files { path, owner, max_bytes, folder: None, kept: Vec::new(), open: None };
        let shown = files.path.display().to_string();
        if files.path.is_dir() || shown.ends_with('/') {
            files.open_folder().with_context(|| format!("cannot record into {shown}"))?;
        } else if let Err(error) = files.open_single(force) {
            if error.kind() == io::ErrorKind::AlreadyExists {
                bail!("{shown} exists. Choose another name, or replace it with --force");
            }
            return Err(error).context(format!("cannot create {shown}"));
        }
        Ok(Self(Arc::new(Mutex::new(files))))
    }

    fn files(&self) -> MutexGuard<'_, Files> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn path(&self) -> PathBuf {
        self.files().path.clone()
    }

    pub fn bytes_kept(&self) -> u64 {
        self.files().bytes_kept()
    }

    pub fn wants_next_file(&self) -> bool {
        let files = self.files();
        let target =
            files.max_bytes.map_or(u64::MAX, |max| max / FILES_A_FOLDER).min(LARGEST_FILE_BYTES);
        files.folder.is_some()
            && files.open.is_some()
            && files.kept.last().is_some_and(|it| it.bytes >= target)
    }

    /// The next chunk begins a new file.
    pub fn next_file(&self) {
        self.files().open = None;
    }

    /// Marks the current file by its name, which a later recorder and the operator can see.
    pub fn mark_incident(&self) {
        let mut files = self.files();
        if files.folder.is_none() || files.open.is_none() && files.begin_numbered().is_err() {
            return;
        }
        let owner = files.owner.clone();
        let Some(current) = files.kept.last_mut().filter(|it| !it.has_incident) else { return };
        current.has_incident = true;
        let mut marked = current.path.with_extension("").into_os_string();
        marked.push(INCIDENT_ENDING);
        if !Path::new(&marked).exists()
            && as_owner(&owner, || fs::rename(&current.path, &marked)).is_ok()
        {
            current.path = marked.into();
        }
    }

    /// Under `--force` the old capture stays until the recording has really begun.
    pub fn replace_old(&self) {
        let files = &mut *self.files();
        let Some(new) = files.kept.last_mut().filter(|it| it.path != files.path) else { return };
        if files.folder.is_some() {
            return;
        }
        match as_owner(&files.owner, || fs::rename(&new.path, &files.path)) {
            Ok(()) => new.path = files.path.clone(),
            Err(error) => {
                status::say(format_args!("cannot replace {}: {error}", files.path.display()));
                files.path = new.path.clone();
            }
        }
    }

    /// Removes a capture of a job that never started.
    pub fn discard(&self) {
        let files = self.files();
        if let Some(current) = files.kept.last().filter(|it| it.path.is_file()) {
            let _ = as_owner(&files.owner, || fs::remove_file(&current.path));
        }
    }
}

/// Tries as the owner first, since root may not write to a network file system.
fn as_owner<T>(owner: &Option<Owner>, action: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match owner.as_ref().map(|owner| owner.with_file_identity(&action)) {
        Some(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => action(),
        Some(outcome) => outcome,
        None => action(),
    }
}

impl Files {
    fn bytes_kept(&self) -> u64 {
        self.kept.iter().map(|file| file.bytes).sum()
    }

    fn begin(&mut self, path: PathBuf) -> io::Result<()> {
        let create = || OpenOptions::new().write(true).create_new(true).mode(0o640).open(&path);
        let file = as_owner(&self.owner, create)?;
        if let Some(owner) = &self.owner {
            let _ = std::os::unix::fs::fchown(&file, Some(owner.uid), Some(owner.gid));
        }
        self.open = Some(file);
        self.kept.push(Kept { path, bytes: 0, has_incident: false });
        Ok(())
    }

    fn open_single(&mut self, force: bool) -> io::Result<()> {
        let path = self.path.clone();
        // A pipe or a device is written to as it is, and only with the owner's rights.
        if fs::metadata(&path).is_ok_and(|existing| !existing.is_file()) {
            let open = || OpenOptions::new().write(true).open(&path);
            self.open =
                Some(self.owner.as_ref().map_or_else(open, |it| it.with_file_identity(open))?);
            self.kept.push(Kept { path, bytes: 0, has_incident: false });
            return Ok(());
        }
        if force && path.symlink_metadata().is_ok() {
            return self.begin(path.with_extension(format!("{}.ingcap", std::process::id())));
        }
        self.begin(path)
    }

    fn open_folder(&mut self) -> Result<()> {
        as_owner(&self.owner, || fs::create_dir_all(&self.path))?;
        let mut lock = None;
        if self.max_bytes.is_some() {
            match Flock::lock(File::open(&self.path)?, FlockArg::LockExclusiveNonblock) {
                Err((_, nix::Error::EWOULDBLOCK)) => {
                    bail!("another recorder is keeping it to a size")
                }
                outcome => lock = outcome.ok(),
            }
            // Otherwise every restart of a service would add another --max-size to the disk.
            for entry in fs::read_dir(&self.path)?.flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if let Some(found) =
                    entry.metadata().ok().filter(|it| it.is_file() && is_numbered(&name))
                {
                    let has_incident = name.ends_with(INCIDENT_ENDING);
                    self.kept.push(Kept { path: entry.path(), bytes: found.len(), has_incident });
                }
            }
            self.kept.sort_by(|a, b| a.path.cmp(&b.path));
            if !self.kept.is_empty() {
                let (count, size) = (self.kept.len(), status::size(self.bytes_kept()));
                status::say(format_args!(
                    "{count} earlier files ({size}) count toward --max-size, and will be deleted in their turn"
                ));
            }
        }
        self.folder = Some(Folder { run: run_name(), next_number: 1, _lock: lock });
        Ok(self.begin_numbered()?)
    }

    fn begin_numbered(&mut self) -> io::Result<()> {
        loop {
            let Some(folder) = &mut self.folder else { return Err(io::ErrorKind::NotFound.into()) };
            if folder.next_number > 999_999 {
                (folder.run, folder.next_number) = (run_name(), 1);
            }
            let path = self.path.join(format!("{}-{:06}.ingcap", folder.run, folder.next_number));
            folder.next_number += 1;
            match self.begin(path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                outcome => return outcome,
            }
        }
    }

    fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        let Some(max_bytes) = self.max_bytes else { return Ok(()) };
        while self.bytes_kept() + bytes > max_bytes {
            let Some(index) = next_to_delete(&self.kept) else {
                // In a folder a single file may overrun, where the alternative is to stop recording.
                return match self.folder {
                    Some(_) => Ok(()),
                    None => Err(io::Error::other(SizeReached)),
                };
            };
            let old = self.kept.remove(index);
            match as_owner(&self.owner, || fs::remove_file(&old.path)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Why a recording to a single file ends when nothing is wrong.
#[derive(Debug)]
pub struct SizeReached;

impl std::fmt::Display for SizeReached {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("it has reached --max-size (a folder would keep the newest events instead)")
    }
}

impl std::error::Error for SizeReached {}

impl Write for Store {
    /// Takes one whole chunk or none of it.
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        let files = &mut *self.files();
        if files.open.is_none() {
            files.begin_numbered()?;
        }
        files.make_room(chunk.len() as u64)?;
        let (file, kept) =
            files.open.as_mut().zip(files.kept.last_mut()).ok_or(io::ErrorKind::NotFound)?;
        file.write_all(chunk).inspect_err(|_| drop(file.set_len(kept.bytes)))?;
        kept.bytes += chunk.len() as u64;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let entries =
            fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
        let mut names =
            Vec::from_iter(entries.map(|name| name.splitn(4, '-').last().unwrap().to_owned()));
        names.sort();
        names
    }

    #[test]
    fn files_around_an_incident_outlast_newer_ones() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("mine.ingcap"), [0; 9000]).unwrap();
        let mut store = Store::create(Some(folder.path()), Some(5000), false, None).unwrap();
        for number in 1..=20 {
            store.write_all(&[0; 1000]).unwrap();
            if number == 4 {
                store.mark_incident();
            }
            assert!(store.wants_next_file() && store.bytes_kept() <= 5000);
            store.next_file();
        }
        let kept = ["000003", "000004-oom", "000005", "000019", "000020", "mine"];
        assert_eq!(names(folder.path()), kept.map(|stem| format!("{stem}.ingcap")));

        drop(store);
        let restarted = Store::create(Some(folder.path()), Some(5000), false, None).unwrap();
        assert_eq!(restarted.bytes_kept(), 5000);
        assert!(Store::create(Some(folder.path()), Some(5000), false, None).is_err());
    }

    #[test]
    fn a_capture_is_replaced_only_by_force() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("run.ingcap");
        fs::write(&path, "precious").unwrap();
        let refusal = Store::create(Some(&path), None, false, None).err().unwrap();
        assert!(refusal.to_string().contains("--force"));
        assert_eq!(fs::read(&path).unwrap(), b"precious");
        let forced = || Store::create(Some(&path), None, true, None).unwrap();
        forced().discard();
        assert_eq!(fs::read(&path).unwrap(), b"precious");
        let mut store = forced();
        store.replace_old();
        store.write_all(b"new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(names(folder.path()), ["run.ingcap"]);
    }
}
