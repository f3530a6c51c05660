//! Every capture of format version 1 still reads as it did.

use super::{Promises, assert_kept, in_crate, promised};
use flate2::Crc;
use ingcap::{Decoder, Event, Symbols};

fn checksum(bytes: &[u8]) -> String {
    let mut crc = Crc::new();
    crc.update(bytes);
    format!("{:08x}", crc.sum())
}

/// The counts of events and notes, and a checksum of every field of every event and of each stack.
fn contents(bytes: &[u8]) -> String {
    let (scan, mut decoder, mut symbols) =
        (ingcap::scan(bytes), Decoder::default(), Symbols::default());
    assert_eq!(scan.damage, []);
    let (mut crc, mut stacks, mut events, mut notes) =
        (Crc::new(), std::collections::BTreeSet::new(), 0, 0);
    for found in scan.chunks {
        let chunk = decoder.decode(&found.header, &bytes[found.body]).unwrap();
        symbols.absorb(&chunk.symbols);
        (events, notes) = (events + chunk.events.len(), notes + chunk.notes.len());
        for event in &chunk.events {
            let Event { time_ns, address, size, stream, pool, aux, duration_ns, .. } = *event;
            let device = event.device.map_or(u32::MAX, u32::from);
            let Event { pid, tid, stack, result, op, flags, .. } = *event;
            let small = [pid, tid, stack.0, result as u32, op as u32, flags.0.into(), device];
            crc.update(
                [time_ns, address, size, stream, pool, aux, duration_ns]
                    .map(u64::to_le_bytes)
                    .as_flattened(),
            );
            crc.update(small.map(u32::to_le_bytes).as_flattened());
            crc.update(symbols.string(event.library).as_bytes());
            stacks.insert(stack);
        }
    }
    for frame in stacks.into_iter().flat_map(|stack| symbols.frames(stack)) {
        crc.update(format!("{}:{} {}", frame.file, frame.line, frame.function).as_bytes());
    }
    format!("{events} events, {notes} notes, contents {:08x}", crc.sum())
}

#[test]
fn events() {
    let (_, promised) = promised("captures");
    let mut offered = Promises::new();
    for folder in ["h100", "synthetic"] {
        for entry in std::fs::read_dir(in_crate("../corpus").join(folder)).unwrap() {
            let path = entry.unwrap().path();
            let name = format!("{folder}/{} ", path.file_name().unwrap().display());
            let line = promised.iter().find(|line| line.starts_with(&name));
            if !name.ends_with(".ingcap ")
                || (line.is_none() && std::env::var_os("RELEASED").is_none())
            {
                continue;
            }
            let bytes = std::fs::read(path).unwrap();
            let file = format!("{name}file {}", checksum(&bytes));
            offered.insert(match line {
                // A demo that was written anew is another capture. The real ones are never rewritten.
                Some(line) if folder == "synthetic" && !line.starts_with(&file) => line.clone(),
                _ => format!("{file}: {}", contents(&bytes)),
            });
        }
    }
    assert_kept("captures", offered);
}
