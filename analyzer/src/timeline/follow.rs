//! Goes through a recording in order, with the totals after every event.

use super::world::World;
use super::{Counters, within_limits};
use crate::input::recording::{Piece, Recording};
use anyhow::Result;
use ingcap::{Decoder, Event, Item, Note, Symbols};
use std::ops::ControlFlow;

pub(crate) enum Step<'a> {
    /// `direct` is what the process holds on the device outside PyTorch's allocator.
    Event {
        event: &'a Event,
        restated: bool,
        counters: Counters,
        direct: u64,
    },
    Note(u64, &'a Note),
}

/// Begins at the last checkpoint before `from_ns`, and stops at the first error.
pub(crate) fn follow(
    recording: &Recording,
    from_ns: u64,
    mut visit: impl FnMut(Step, &Symbols) -> Result<()>,
) -> Result<()> {
    let spans = recording.spans();
    let first = spans.iter().rposition(|span| recording.header(span.start).first_ns < from_ns);
    let mut decoder = Decoder::default();
    for span in spans.into_iter().skip(first.unwrap_or(0)) {
        let mut world = World::default();
        let mut take = |piece: Piece| {
            let (chunk, restated) = match piece {
                Piece::Checkpoint { chunk, .. } => (chunk, true),
                Piece::Events { chunk, .. } => (chunk, false),
                Piece::Gap(_) => return Ok(()),
            };
            world.symbols.absorb(&chunk.symbols);
            for item in chunk.items() {
                let step = match item {
                    Item::Note(time_ns, note) => {
                        world.note(time_ns, note);
                        Step::Note(time_ns, note)
                    }
                    Item::Event(event) => {
                        let index = world.locate(event);
                        world.event(index, event, restated);
                        let device = &world.devices[index];
                        Step::Event {
                            event,
                            restated,
                            counters: device.counters(),
                            direct: device.direct,
                        }
                    }
                };
                visit(step, &world.symbols)?;
            }
            within_limits(
                world.count(),
                world.devices.len(),
                world.processes.len(),
                world.symbols.count(),
            )
        };
        let stopped = recording.read(span, &mut decoder, |piece| {
            take(piece).map_or_else(ControlFlow::Break, ControlFlow::Continue)
        });
        stopped.break_value().map_or(Ok(()), Err)?;
    }
    Ok(())
}
