//! `--since` over several recordings: one window for all, which ends where the last of them does.

use super::recording::{Piece, Recording};
use ingcap::{Decoder, Note};
use std::ops::ControlFlow::{Break, Continue};

/// The recordings that reach into the last `since_ns`, each with the length of its own part there.
pub(crate) fn windows(
    recordings: &[Recording],
    since_ns: Option<u64>,
) -> Vec<(&Recording, Option<u64>)> {
    let Some(since) = since_ns.filter(|_| recordings.len() > 1) else {
        return recordings.iter().map(|recording| (recording, since_ns)).collect();
    };
    let ends: Vec<Option<u64>> = recordings.iter().map(end_unix_ns).collect();
    let last = ends.iter().flatten().max().copied().unwrap_or(0);
    let window = |(recording, end): (_, Option<u64>)| {
        // Without a clock, a recording can only be counted from its own end.
        Some((recording, Some(since.checked_sub(end.map_or(0, |end| last - end))?)))
    };
    recordings.iter().zip(ends).filter_map(window).collect()
}

fn end_unix_ns(recording: &Recording) -> Option<u64> {
    let mut decoder = Decoder::default();
    let start = recording.spans().into_iter().find_map(|span| {
        let opening = recording.read(span.start..span.start + 1, &mut decoder, |piece| {
            let Piece::Checkpoint { chunk, .. } = piece else { return Continue(()) };
            chunk.notes.iter().try_for_each(|(_, _, note)| match note {
                Note::Capture(capture) => Break(capture.started_unix_ns),
                _ => Continue(()),
            })
        });
        opening.break_value()
    })?;
    (start > 0).then(|| start.saturating_add(recording.time_ns().1))
}
