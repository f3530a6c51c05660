//! Turns the probes' stacks, which are addresses, into files, functions and lines.

use super::capture::read;
use super::lines::line_at;
use crate::discover::procfs::Memory;
use crate::discover::python::Layout;
use crate::engine::Feed;
use ingcap::{Frame, StackId, Writer};
use ingero_probes as abi;
use rustc_hash::FxHashMap;
use std::io::Write;

/// A generation ends at whichever of these it reaches first. Two are held at a time, and the
/// kernel's tables have room for both.
const MAX_STACKS: usize = 15_000;
const MAX_CODES: usize = 7_500;
const MAX_BYTES: usize = 12 << 20;
/// The writer forgets unused frames after this many new ones, or the stacks of several generations,
/// which keeps the recorder within some tens of megabytes.
const MAX_SYMBOLS: usize = 150_000;
const MAX_RESOLVED: usize = 4 * MAX_STACKS;
/// The job says how long a line table is. That of a module of 100,000 lines is shorter than this.
const MAX_SPAN_BYTES: u32 = 4 << 20;
/// The longest path that Linux takes, at four bytes a character.
const MAX_STRING_BYTES: u32 = 16 << 10;

struct Code {
    name: String,
    file: String,
    table: Vec<u8>,
    first_line: i32,
    first_traceable: i32,
}

#[derive(Default)]
struct Generation {
    stacks: FxHashMap<u64, Box<[abi::Frame]>>,
    codes: FxHashMap<(u32, u64), Code>,
    bytes: usize,
}

#[derive(Default)]
pub struct Stacks {
    current: Generation,
    /// For the records that were in the ring when the generation changed.
    previous: Generation,
    generation: u32,
    resolved: FxHashMap<(u64, u64), StackId>,
    symbols_kept: usize,
}

/// A span's bytes. Where the probe could not copy them, the process may still have them.
fn contents(pid: u32, span: abi::Span, copy: &[u8]) -> Vec<u8> {
    let copied = copy.get(..span.length as usize).filter(|_| span.copied != 0).map(<[u8]>::to_vec);
    let read = || Memory::open(pid)?.bytes(span.address, span.length.min(MAX_SPAN_BYTES) as usize);
    copied.or_else(read).unwrap_or_default()
}

/// A Python string holds one code point in every 1, 2 or 4 bytes.
fn string(pid: u32, span: abi::Span, copy: &[u8]) -> String {
    let bytes =
        contents(pid, abi::Span { length: span.length.min(MAX_STRING_BYTES), ..span }, copy);
    let points = bytes.chunks_exact(usize::from(span.width).clamp(1, 4));
    let point =
        |bytes: &[u8]| bytes.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
    points
        .map(|bytes| char::from_u32(point(bytes)).unwrap_or(char::REPLACEMENT_CHARACTER))
        .collect()
}

impl Stacks {
    pub fn add_stack(&mut self, record: &[u8]) {
        let stack: abi::StackRecord = read(record);
        let frames = record[size_of_val(&stack)..].chunks_exact(size_of::<abi::Frame>());
        let frames = frames.take(stack.depth as usize).map(read::<abi::Frame>);
        let frames: Box<[_]> = frames.filter(|frame| frame.code != abi::CODE_NONE.into()).collect();
        self.current.bytes += size_of_val(&*frames);
        // An incomplete stack comes again, and may be whole this time.
        if self.current.stacks.insert(stack.id, frames).is_some() {
            self.resolved.remove(&(stack.id, 0));
            self.resolved.remove(&(0, stack.id));
        }
    }

    pub fn add_code(&mut self, record: &[u8]) {
        let sent: abi::CodeRecord = read(record);
        let pid = sent.header.pid;
        let code = Code {
            name: string(pid, sent.name, &sent.name_bytes),
            file: string(pid, sent.file, &sent.file_bytes),
            table: contents(pid, sent.table, &record[size_of_val(&sent)..]),
            first_line: sent.first_line,
            first_traceable: sent.first_traceable,
        };
        self.current.bytes += code.name.len() + code.file.len() + code.table.len();
        self.current.codes.insert((pid, sent.address), code);
    }

    /// Called at a stack's first event, when the ring has brought its code objects and nothing newer.
    pub fn resolve(
        &mut self,
        pid: u32,
        layout: Layout,
        ids: abi::Stacks,
        writer: &mut Writer<impl Write>,
    ) -> StackId {
        if let Some(&known) = self.resolved.get(&(ids.own, ids.backward)) {
            return known;
        }
        let generations = [&self.current, &self.previous];
        let instructions = u64::from(layout.get("code_instructions"));
        let raw =
            [ids.own, ids.backward].map(|id| generations.iter().find_map(|it| it.stacks.get(&id)));
        let frames = raw.into_iter().flatten().flatten().filter_map(|frame| {
            let Some(code) = generations.iter().find_map(|it| it.codes.get(&(pid, frame.code)))
            else {
                return Some(Frame { file: "<unknown>", line: 0, function: "<unknown>" });
            };
            let index = match layout.minor {
                10 => i64::from(frame.instruction as i32),
                _ => {
                    frame.instruction.wrapping_sub(frame.code.wrapping_add(instructions)) as i64 / 2
                }
            };
            // As in a traceback, a frame that has not begun to run is left out.
            (index >= code.first_traceable.into()).then(|| Frame {
                file: &code.file,
                line: line_at(layout.minor, &code.table, code.first_line, index as u64),
                function: &code.name,
            })
        });
        let id = writer.stack(&Vec::from_iter(frames));
        self.resolved.insert((ids.own, ids.backward), id);
        id
    }

    /// Keeps memory bounded when a job makes new stacks without end.
    pub fn age(&mut self, feed: &mut dyn Feed, writer: &mut Writer<impl Write>) {
        if writer.symbols().count() > self.symbols_kept + MAX_SYMBOLS
            || self.resolved.len() > MAX_RESOLVED
        {
            writer.forget_symbols();
            self.symbols_kept = writer.symbols().count();
            self.resolved.clear();
        }
        let Generation { stacks, codes, bytes } = &self.current;
        if stacks.len() < MAX_STACKS && codes.len() < MAX_CODES && *bytes < MAX_BYTES {
            return;
        }
        let generation = self.generation.wrapping_add(1);
        if !feed.begin_generation(generation) {
            return;
        }
        self.generation = generation;
        self.previous = std::mem::take(&mut self.current);
    }
}
