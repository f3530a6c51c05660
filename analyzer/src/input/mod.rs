//! Opens whatever the user names, and gives recordings.

pub(crate) mod recording;

use anyhow::{Context, Result, ensure};
use recording::{Bytes, Recording};
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) struct Input {
    /// Never empty.
    pub recordings: Vec<Recording>,
    /// What could not be read, as whole sentences.
    pub warnings: Vec<String>,
}

pub(crate) fn open(paths: &[PathBuf]) -> Result<Input> {
    let (mut files, mut warnings) = (Vec::new(), Vec::new());
    for path in paths {
        let name = path.display().to_string();
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
        let scan = ingcap::scan(&bytes);
        ensure!(!scan.chunks.is_empty(), "{name} is not a capture");
        for damage in scan.damage {
            warnings.push(format!(
                "{name}: {} bytes were skipped: {}.",
                damage.bytes.len(),
                damage.cause
            ));
        }
        files.push((name, Arc::new(bytes) as Bytes, scan.chunks));
    }
    Ok(Input { recordings: Recording::assemble(files), warnings })
}
