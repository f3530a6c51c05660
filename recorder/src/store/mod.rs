//! Where chunks go: one file, a stream, or a folder of files that is kept to a size.

mod retention;
#[cfg(test)]
mod tests;

use crate::job::Owner;
use crate::status;
use anyhow::{Context, Result, bail};
use nix::fcntl::{Flock, FlockArg};
use retention::{INCIDENT_ENDING, Kept, is_numbered, next_to_delete, run_name};
use std::fs::{self, File, OpenOptions};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A capture shows command lines and paths, so only its owner and their group may read it.
const FILE_MODE: u32 = 0o640;
/// Numbers have six digits, so that names sort by age.
const LAST_FILE_NUMBER: u32 = 999_999;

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
    is_stream: bool,
}

struct Folder {
    run: String,
    next_number: u32,
    has_overrun: bool,
    _lock: Option<Flock<File>>,
}

fn standard_output() -> io::Result<File> {
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

/// Whether `path` is `-`, or another name for where standard output goes, other than /dev/null.
pub fn is_standard_output(path: &Path) -> bool {
    let is_same = || {
        let (named, own) = (fs::metadata(path)?, standard_output()?.metadata()?);
        let discards = own.file_type().is_char_device() && !io::stdout().is_terminal();
        io::Result::Ok((named.dev(), named.ino()) == (own.dev(), own.ino()) && !discards)
    };
    path.as_os_str() == "-" || is_same().unwrap_or(false)
}

impl Store {
    pub fn create(
        path: Option<&Path>,
        max_bytes: Option<u64>,
        force: bool,
        owner: Option<Owner>,
    ) -> Result<Self> {
        let path = path.map_or_else(|| PathBuf::from(run_name() + ".ingcap"), Path::to_path_buf);
        let mut files = Files {
            path,
            owner,
            max_bytes,
            folder: None,
            kept: Vec::new(),
            open: None,
            is_stream: false,
        };
        let shown = files.path.display().to_string();
        if is_standard_output(&files.path) {
            if io::stdout().is_terminal() {
                bail!(
                    "a capture is binary, and standard output is a terminal. Redirect or pipe it"
                );
            }
            files.begin_stream(standard_output()?);
        } else if files.path.is_dir() || shown.ends_with('/') {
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

    /// Whether the capture goes to a pipe, a device or standard output, and has no file of its own.
    pub fn is_stream(&self) -> bool {
        self.files().is_stream
    }

    pub fn wants_next_file(&self) -> bool {
        let files = self.files();
        files.folder.is_some()
            && files.open.is_some()
            && files.kept.last().is_some_and(|it| it.is_full(files.max_bytes))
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
        if let Some(current) = files.kept.last().filter(|_| !files.is_stream) {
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
        let create = || OpenOptions::new().write(true).create_new(true).mode(FILE_MODE).open(&path);
        let file = as_owner(&self.owner, create)?;
        if let Some(owner) = &self.owner {
            let _ = std::os::unix::fs::fchown(&file, Some(owner.uid), Some(owner.gid));
        }
        self.open = Some(file);
        self.kept.push(Kept::new(path, 0));
        Ok(())
    }

    fn begin_stream(&mut self, stream: File) {
        (self.open, self.is_stream) = (Some(stream), true);
        self.kept.push(Kept::new(self.path.clone(), 0));
    }

    fn open_single(&mut self, force: bool) -> io::Result<()> {
        let path = self.path.clone();
        // A pipe or a device is written to as it is, and only with the owner's rights.
        if fs::metadata(&path).is_ok_and(|existing| !existing.is_file()) {
            let open = || OpenOptions::new().write(true).open(&path);
            self.begin_stream(
                self.owner.as_ref().map_or_else(open, |it| it.with_file_identity(open))?,
            );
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
                    self.kept.push(Kept::new(entry.path(), found.len()));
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
        self.folder =
            Some(Folder { run: run_name(), next_number: 1, has_overrun: false, _lock: lock });
        Ok(self.begin_numbered()?)
    }

    fn begin_numbered(&mut self) -> io::Result<()> {
        loop {
            let Some(folder) = &mut self.folder else { return Err(io::ErrorKind::NotFound.into()) };
            if folder.next_number > LAST_FILE_NUMBER {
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
                // A folder may overrun, where the alternative is to stop or to delete the last OOM.
                let Some(folder) = &mut self.folder else {
                    return Err(io::Error::other(SizeReached));
                };
                if !std::mem::replace(&mut folder.has_overrun, true) {
                    status::say(
                        "the folder will exceed --max-size, which is too small for the file being \
                         written and that of the latest OOM. Each file restates every live tensor",
                    );
                }
                return Ok(());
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
        let written = file.write_all(chunk);
        if written.is_err() && !files.is_stream {
            let _ = file.set_len(kept.bytes);
        }
        written?;
        kept.add(chunk);
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
