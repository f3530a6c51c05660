//! Turns files and streams into bytes, in bounded memory.

use super::files::Refusal;
use super::recording::Bytes;
use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::Arc;

/// Smaller files are read, so that nothing that happens to them later can matter.
const MAP_FROM_BYTES: u64 = 4 << 20;
/// Snapshots shrink about 20 times in an archive, and captures hardly at all.
const MAX_EXPANSION: u64 = 256;
const FREE_EXPANSION_BYTES: u64 = 64 << 20;
/// The most that is taken from one pipe or archive.
const MAX_STREAM_BYTES: u64 = 64 << 30;

/// Takes the file as long as it is now; it may still be growing. Without `may_hold`, even a small
/// one is mapped.
pub(super) fn load(mut file: File, may_hold: bool) -> io::Result<Bytes> {
    let length = file.metadata()?.len();
    if length >= MAP_FROM_BYTES || !may_hold {
        // SAFETY: the recorder only appends to its files and unlinks them, and neither changes a
        // mapped byte. No command of ours writes to its own input.
        return Ok(Arc::new(unsafe { memmap2::Mmap::map(&file) }?));
    }
    let mut bytes = Vec::with_capacity(length as usize);
    file.rewind()?;
    file.take(length).read_to_end(&mut bytes)?;
    Ok(Arc::new(bytes))
}

/// Keeps what arrives before an error. Anything large goes to a temporary file.
pub(super) fn spool(
    reader: &mut dyn Read,
    may_hold: bool,
    mut warn: impl FnMut(Refusal),
) -> Result<Bytes, Refusal> {
    let (mut bytes, mut file) = (Vec::new(), None);
    loop {
        let outcome = reader.take(MAP_FROM_BYTES).read_to_end(&mut bytes);
        let more = matches!(outcome, Ok(count) if count as u64 == MAP_FROM_BYTES);
        match outcome.map_err(damaged_archive) {
            Err(over @ Refusal::OverLimit(_)) => return Err(over),
            Err(why) => warn(why),
            Ok(_) => {}
        }
        let mut spill = match file {
            None if may_hold && !more => return Ok(Arc::new(bytes)),
            None => tempfile::tempfile().map_err(no_room)?,
            Some(file) => file,
        };
        spill.write_all(&bytes).map_err(no_room)?;
        if !more {
            return Ok(load(spill, false)?);
        }
        bytes.clear();
        file = Some(spill);
    }
}

/// What is left of a stream after its head: the rest, or the error that the head ended in.
pub(super) enum Rest<'a> {
    More(&'a mut dyn Read),
    /// A terminal would wait for more after its end, so it is not asked again.
    Ended(Option<io::Error>),
}

impl Read for Rest<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::More(reader) => reader.read(buffer),
            Self::Ended(failure) => failure.take().map_or(Ok(0), Err),
        }
    }
}

pub(super) fn damaged_archive(error: io::Error) -> Refusal {
    use io::ErrorKind::{InvalidData, InvalidInput, Other, UnexpectedEof};
    match error.kind() {
        UnexpectedEof | InvalidData | InvalidInput | Other => {
            Refusal::Broken(format!("the archive is cut short or damaged: {error}"))
        }
        _ => error.into(),
    }
}

fn no_room(error: io::Error) -> Refusal {
    Refusal::Broken(format!("cannot copy it to a temporary file (TMPDIR says where): {error}"))
}

/// How many more bytes may come out of an input's archives, at all depths together.
pub(super) struct Budget(Cell<u64>);

impl Budget {
    pub fn for_file(length: u64) -> Self {
        let allowed = length.saturating_mul(MAX_EXPANSION).saturating_add(FREE_EXPANSION_BYTES);
        Self(allowed.min(MAX_STREAM_BYTES).into())
    }

    pub fn meter<'a>(&'a self, reader: &'a mut dyn Read) -> Metered<'a> {
        Metered { reader, spends: self, earns: None }
    }
}

pub(super) struct Metered<'a> {
    reader: &'a mut dyn Read,
    spends: &'a Budget,
    /// A pipe's length is unknown, so its right to expand grows as it is read.
    earns: Option<&'a Budget>,
}

impl<'a> Metered<'a> {
    pub fn earning(self, budget: &'a Budget) -> Self {
        Self { earns: Some(budget), ..self }
    }
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let left = self.spends.0.get().checked_sub(count as u64).ok_or_else(|| {
            let gib = MAX_STREAM_BYTES >> 30;
            let why =
                format!("it expands past the limit: {MAX_EXPANSION} times its size, or {gib} GiB");
            io::Error::new(io::ErrorKind::FileTooLarge, why)
        })?;
        self.spends.0.set(left);
        if let Some(Budget(earned)) = self.earns {
            earned.set((earned.get() + count as u64 * MAX_EXPANSION).min(MAX_STREAM_BYTES));
        }
        Ok(count)
    }
}
