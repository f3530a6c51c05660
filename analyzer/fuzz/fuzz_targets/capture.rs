//! The capture reader, from the bytes of a file to the finished report.
//!
//! Random changes would stop at a checksum or at zstd. So most mutations open one chunk of a real
//! capture, change its header or its expanded body, and seal it again.
#![no_main]

use ingcap::Header;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

fuzz_target!(|bytes: &[u8]| ingero_analyze::exercise(bytes));

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    match reseal(&data[..size], seed).filter(|sealed| sealed.len() <= max_size) {
        Some(sealed) => {
            data[..sealed.len()].copy_from_slice(&sealed);
            sealed.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
});

fn reseal(file: &[u8], seed: u32) -> Option<Vec<u8>> {
    let chunks = ingcap::scan(file).chunks;
    let (choice, place) = (seed % 16, seed as usize / 16);
    let chunk = chunks.get(place.checked_rem(chunks.len())?).filter(|_| choice > 0)?;
    let mut header = chunk.header;
    let mut message = zstd::bulk::decompress(&file[chunk.body.clone()], 1 << 20).ok()?;
    match choice {
        1 => mutate_number(&mut header.sequence),
        2 => mutate_number(&mut header.first_event),
        3 if place % 2 == 0 => mutate_number(&mut header.first_ns),
        3 => mutate_number(&mut header.last_ns),
        4 => header.kind = chunks[place / 7 % chunks.len()].header.kind,
        5 => header.events /= 2,
        // Cap'n Proto's pointers survive only if the bytes around the change stay in place.
        _ => {
            let from = (place / chunks.len()).checked_rem(message.len())?;
            let length = (message.len() - from).min(16);
            fuzzer_mutate(&mut message[from..from + length], length, length);
        }
    }
    let body = zstd::bulk::compress(&message, 1).ok()?;
    let header = Header {
        stored_bytes: body.len() as u32,
        expanded_bytes: message.len() as u32,
        checksum: crc32fast::hash(&body),
        ..header
    };
    Some([&file[..chunk.offset], &header.to_bytes(), &body, &file[chunk.body.end..]].concat())
}

fn mutate_number(number: &mut u64) {
    let mut bytes = number.to_le_bytes();
    fuzzer_mutate(&mut bytes, 8, 8);
    *number = u64::from_le_bytes(bytes);
}
