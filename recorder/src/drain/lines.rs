//! CPython's tables from instruction to line. They come from the job, so any bytes must do.

/// The line of the instruction at `index`, counted in two-byte units, or 0 if it has none.
pub fn line_at(minor: u8, table: &[u8], first_line: i32, index: u64) -> u32 {
    let line = if minor == 10 { in_pairs(table, index) } else { in_locations(table, index) };
    line.and_then(|delta| u32::try_from(i64::from(first_line) + delta).ok()).unwrap_or(0)
}

/// 3.10 (Objects/lnotab_notes.txt): pairs of a length in bytes and a change of line.
fn in_pairs(table: &[u8], index: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for pair in table.chunks_exact(2) {
        let delta = Some(pair[1] as i8).filter(|&delta| delta != i8::MIN);
        line += i64::from(delta.unwrap_or(0));
        end += u64::from(pair[0]);
        if index < end / 2 {
            return delta.map(|_| line);
        }
    }
    None
}

/// From 3.11 (InternalDocs/code_objects.md): entries that begin at each byte with its top bit set.
fn in_locations(table: &[u8], index: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    for (at, &first) in table.iter().enumerate().filter(|(_, byte)| *byte & 0x80 != 0) {
        let form = first >> 3 & 15;
        line += match form {
            11 | 12 => i64::from(form) - 10,
            13 | 14 => signed_varint(&table[at + 1..]),
            _ => 0,
        };
        end += u64::from(first & 7) + 1;
        if index < end {
            return (form != 15).then_some(line);
        }
    }
    None
}

fn signed_varint(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (byte, shift) in bytes.iter().zip((0..36).step_by(6)) {
        value |= i64::from(byte & 63) << shift;
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}
