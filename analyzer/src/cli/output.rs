//! Writes a command's output file: whole or not at all, and never over the command's input.

use super::interrupt;
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

pub(super) type Sink<'a> = &'a mut (dyn Write + Send);

/// `-` is standard output.
pub(super) fn write<T>(
    path: &Path,
    inputs: &[PathBuf],
    fill: impl FnOnce(Sink) -> Result<T>,
) -> Result<T> {
    if path == Path::new("-") {
        return buffered(io::stdout(), fill);
    }
    let cannot = || format!("cannot write {}", path.display());
    ensure!(!path.is_dir(), "{} is a folder; name a file", path.display());
    if path.exists() && !path.is_file() {
        return buffered(File::create(path).with_context(cannot)?, fill);
    }
    let existing = fs::canonicalize(path).ok();
    for input in inputs.iter().filter_map(|input| fs::canonicalize(input).ok()) {
        let overlaps = existing.as_ref().is_some_and(|path| is_input(path, &input));
        ensure!(!overlaps, "{} is an input of this command; name another file", path.display());
    }

    let target = existing.as_deref().unwrap_or(path);
    let folder = target.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    ensure!(folder.is_dir(), "{}: there is no folder {}", cannot(), folder.display());
    let begin = || {
        let partial = tempfile::Builder::new()
            .prefix(".ingero-")
            .make_in(folder, |path| File::create_new(path))
            .map_err(|error| io::Error::from(error.kind()))?;
        let name = partial.path().to_owned();
        Ok((partial, || drop(fs::remove_file(name))))
    };
    let (_tidy, mut partial) = interrupt::guard(begin).with_context(cannot)?;
    let outcome = buffered(partial.as_file_mut(), fill).with_context(cannot)?;
    partial.persist(target).map_err(|failure| failure.error).with_context(cannot)?;
    Ok(outcome)
}

/// In an input folder, only what could have been read as input is protected.
fn is_input(path: &Path, input: &Path) -> bool {
    path == input || path.starts_with(input) && crate::input::is_readable(path)
}

fn buffered<T>(out: impl Write + Send, fill: impl FnOnce(Sink) -> Result<T>) -> Result<T> {
    let mut out = BufWriter::with_capacity(256 << 10, out);
    let outcome = fill(&mut out)?;
    out.flush()?;
    Ok(outcome)
}
