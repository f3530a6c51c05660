//! A folder's files: their names, when each is full, and which is deleted next.

use ingcap::ChunkKind;
use std::path::PathBuf;
use std::time::SystemTime;

/// Deleting one file then costs a small part of the history.
const FILES_A_FOLDER: u64 = 16;
/// Small enough to copy off the node by itself.
const LARGEST_FILE_BYTES: u64 = 64 << 20;
/// A file takes events until they are at least this part of its opening checkpoint. Otherwise a job
/// with many live tensors would have all of its room, and the recorder's time, spent on checkpoints.
const CHECKPOINT_SHARE: u64 = 2;
pub const INCIDENT_ENDING: &str = "-oom.ingcap";

pub struct Kept {
    pub path: PathBuf,
    pub bytes: u64,
    pub has_incident: bool,
    opening_bytes: u64,
}

impl Kept {
    pub fn new(path: PathBuf, bytes: u64) -> Self {
        let has_incident =
            path.as_os_str().as_encoded_bytes().ends_with(INCIDENT_ENDING.as_bytes());
        Self { path, bytes, has_incident, opening_bytes: 0 }
    }

    pub fn add(&mut self, chunk: &[u8]) {
        let restates = |it: &ingcap::ChunkRef| it.header.kind != ChunkKind::Events;
        if self.bytes == self.opening_bytes && ingcap::scan(chunk).chunks.iter().any(restates) {
            self.opening_bytes += chunk.len() as u64;
        }
        self.bytes += chunk.len() as u64;
    }

    pub fn is_full(&self, folder_bytes: Option<u64>) -> bool {
        let share = folder_bytes.map_or(u64::MAX, |bytes| bytes / FILES_A_FOLDER);
        self.bytes >= share.min(LARGEST_FILE_BYTES)
            && self.bytes - self.opening_bytes > self.opening_bytes / CHECKPOINT_SHARE
    }
}

/// Such as `ingero-20261225-041648`, in UTC.
pub fn run_name() -> String {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    format!("ingero-{}", time.replace(['-', ':', 'Z'], "").replace('T', "-"))
}

/// Whether a folder's file is one that a recorder numbered. No other is ever deleted.
pub fn is_numbered(name: &str) -> bool {
    let stem = name.strip_suffix(INCIDENT_ENDING).or(name.strip_suffix(".ingcap"));
    let parts =
        stem.and_then(|stem| stem.strip_prefix("ingero-")).into_iter().flat_map(|it| it.split('-'));
    parts
        .map(|part| part.bytes().all(|it| it.is_ascii_digit()).then_some(part.len()))
        .eq([8, 6, 6].map(Some))
}

/// The oldest file that is not beside an incident, or else the oldest. The one before the newest is
/// chosen only then, since it leads up to the next incident. The newest, which is being written, and
/// that of the latest incident are never chosen.
pub fn next_to_delete(kept: &[Kept]) -> Option<usize> {
    let near_incident =
        |index: usize| kept[index.saturating_sub(1)..=index + 1].iter().any(|it| it.has_incident);
    let latest_incident = kept.iter().rposition(|it| it.has_incident);
    let all_but = |newest| 0..kept.len().saturating_sub(newest);
    let ordinary = all_but(2).find(|&index| !near_incident(index));
    ordinary.or_else(|| all_but(1).find(|&index| Some(index) != latest_incident))
}
