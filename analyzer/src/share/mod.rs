//! Makes a capture fit to be posted in public: small enough, and without private names.

mod redact;
mod window;

use crate::input::recording::{Piece, Recording};
use crate::timeline::Timeline;
use crate::units::{bytes, duration};
use anyhow::{Context, Result};
use ingcap::{Chunk, Coverage, Decoder, Editor, Header, Missing, Note};
use redact::Redactor;
use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

pub(crate) struct Shared {
    pub capture: Vec<u8>,
    /// For each recording that was cut, a sentence that says what is left.
    pub cuts: Vec<String>,
    /// Names that remain.
    pub files: BTreeSet<String>,
    pub packages: BTreeSet<String>,
    pub programs: BTreeSet<String>,
    pub variables: BTreeSet<String>,
}

/// Gives a capture of at most `limit` bytes.
pub(crate) fn prepare<'a>(
    parts: impl IntoIterator<Item = (&'a Recording, &'a Timeline)>,
    limit: u64,
    keep_names: bool,
) -> Result<Shared> {
    let (recordings, timelines): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
    let recordings = recordings.as_slice();
    let mut budget = limit;
    loop {
        let windows = (recordings.iter().zip(&timelines).zip(window::budgets(recordings, budget)))
            .map(|((recording, timeline), budget)| {
                window::choose(recording, incident_ns(timeline), budget)
            })
            .collect::<Option<Vec<_>>>()
            .with_context(|| {
                format!("not even the moments around the incident fit in {}", bytes(limit))
            })?;
        let mut redactor = Redactor::default();
        let (capture, cuts) = if keep_names {
            copy(recordings, &windows, &mut Unchanged)?
        } else {
            copy(recordings, &windows, &mut redactor)?;
            redactor.begin_second_pass();
            copy(recordings, &windows, &mut redactor)?
        };
        if capture.len() as u64 <= limit {
            let Redactor { files, packages, programs, variables, .. } = redactor;
            return Ok(Shared { capture, cuts, files, packages, programs, variables });
        }
        // Edited chunks can come out a little larger.
        budget = budget.saturating_sub(budget / 16 + 1);
    }
}

/// The first failure that a process died of, since its peers die of that. Else the end.
fn incident_ns(timeline: &Timeline) -> u64 {
    let fatal = timeline.allocators.iter().filter_map(|allocator| allocator.fatal());
    fatal.map(|failure| failure.mark.at.time_ns).min().unwrap_or(timeline.end_ns)
}

fn copy(
    recordings: &[&Recording],
    windows: &[Range<usize>],
    editor: &mut dyn Editor,
) -> Result<(Vec<u8>, Vec<String>)> {
    let (mut capture, mut cuts) = (Vec::new(), Vec::new());
    for (recording, window) in recordings.iter().zip(windows) {
        let cut = (*window != recording.whole()).then(|| {
            format!(
                "To be shared, this capture was cut to the part from {} to {} of its {}.",
                duration(recording.header(window.start).first_ns),
                duration(recording.header(window.end - 1).last_ns),
                duration(recording.time_ns().1)
            )
        });
        cuts.extend(cut.clone());
        let stopped = recording.read(window.clone(), &mut Decoder::default(), |piece| {
            let noted;
            let (header, chunk) = match (piece, &cut) {
                (Piece::Checkpoint { header, chunk, first: true }, Some(detail)) => {
                    noted = with_remark(chunk, detail);
                    (header, &noted)
                }
                (Piece::Checkpoint { header, chunk, .. } | Piece::Events { header, chunk }, _) => {
                    (header, chunk)
                }
                // Damaged bytes could hold anything. The gap still shows in the chunks' numbers.
                (Piece::Gap(_), _) => return ControlFlow::Continue(()),
            };
            // With an id of its own, the copy is not mixed with its original in a folder.
            let header = Header { capture_id: header.capture_id.wrapping_add(1), ..*header };
            let written = chunk.rewrite(&header, editor).map(|bytes| capture.extend(bytes));
            written.map_or_else(ControlFlow::Break, ControlFlow::Continue)
        });
        stopped.break_value().map_or(Ok(()), Err)?;
    }
    Ok((capture, cuts))
}

fn with_remark(chunk: &Chunk, detail: &str) -> Chunk {
    let remark =
        Note::Coverage(Coverage { pid: 0, missing: Missing::Other, detail: detail.into() });
    let notes = std::iter::once((0, 0, remark)).chain(chunk.notes.iter().cloned()).collect();
    Chunk { events: chunk.events.clone(), notes, symbols: chunk.symbols.clone() }
}

struct Unchanged;

impl Editor for Unchanged {
    fn path(&mut self, path: &str) -> String {
        path.into()
    }

    fn function(&mut self, name: &str) -> String {
        name.into()
    }

    fn note(&mut self, note: &Note) -> Note {
        note.clone()
    }
}
