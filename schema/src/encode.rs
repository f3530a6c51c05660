//! Gathers one chunk's contents and turns them into a Cap'n Proto message.

use crate::columns::{push, zigzag};
use crate::ingcap_capnp::chunk;
use crate::{Event, Flags, Header, Note, Op, StringId, Symbols, note_codec};
use rustc_hash::FxHashMap;
use std::io;
use zstd::bulk::Compressor;

/// Large enough for zstd to see several training steps, small enough to stay in a CPU's cache.
const FULL_EVENTS: u32 = 1 << 15;
const FULL_BYTES: usize = 4 << 20;

pub(crate) fn compressor() -> io::Result<Compressor<'static>> {
    let mut zstd = Compressor::new(3)?;
    zstd.include_checksum(true)?;
    Ok(zstd)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Context {
    op: Op,
    flags: Flags,
    pid: u32,
    tid: u32,
    device: Option<u8>,
    result: i32,
    library: StringId,
    stream: u64,
    pool: u64,
    has_duration: bool,
    has_aux: bool,
}

#[derive(Default)]
pub(crate) struct Draft {
    /// The strings and frames that this chunk defines.
    pub symbols: Symbols,
    pub events: u32,
    notes: Vec<(u32, u64, Note)>,
    note_bytes: usize,
    contexts: FxHashMap<Context, u32>,
    previous: (u64, u64, u64),
    context: Vec<u8>,
    time: Vec<u8>,
    address: Vec<u8>,
    size: Vec<u8>,
    stack: Vec<u8>,
    duration: Vec<u8>,
    aux: Vec<u8>,
}

impl Draft {
    pub fn is_empty(&self) -> bool {
        self.events == 0 && self.notes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        // A string takes at most 4 KiB, and a frame 24 bytes.
        let definitions = self.symbols.strings.len() * 4096 / 4 + self.symbols.nodes.len() * 24;
        self.events >= FULL_EVENTS || self.note_bytes + definitions >= FULL_BYTES
    }

    pub fn event(&mut self, event: &Event) {
        let context = Context {
            op: event.op,
            flags: event.flags,
            pid: event.pid,
            tid: event.tid,
            device: event.device,
            result: event.result,
            library: event.library,
            stream: event.stream,
            pool: event.pool,
            has_duration: event.duration_ns != 0,
            has_aux: event.aux != 0,
        };
        let next = self.contexts.len() as u32;
        push(&mut self.context, (*self.contexts.entry(context).or_insert(next)).into());
        let (time, address, size) = self.previous;
        push(&mut self.time, zigzag(event.time_ns.wrapping_sub(time)));
        push(&mut self.address, event.address ^ address);
        push(&mut self.size, event.size ^ size);
        push(&mut self.stack, event.stack.0.into());
        if context.has_duration {
            push(&mut self.duration, event.duration_ns);
        }
        if context.has_aux {
            push(&mut self.aux, event.aux);
        }
        self.previous = (event.time_ns, event.address, event.size);
        self.events += 1;
    }

    pub fn note(&mut self, time_ns: u64, note: Note) {
        let mut message = capnp::message::Builder::new_default();
        note_codec::write(message.init_root(), &note);
        self.note_bytes += message.size_in_words() * 8;
        self.notes.push((self.events, time_ns, note));
    }

    /// The chunk as it is stored. Fills in the fields of `header` that describe the body.
    pub fn seal(self, header: Header, zstd: &mut Compressor) -> io::Result<Vec<u8>> {
        let events = self.events;
        let message = self.into_message();
        let body = zstd.compress(&message)?;
        let header = Header {
            events,
            stored_bytes: body.len() as u32,
            expanded_bytes: message.len() as u32,
            checksum: crc32fast::hash(&body),
            ..header
        };
        Ok([header.to_bytes(), body].concat())
    }

    fn into_message(self) -> Vec<u8> {
        let mut message = capnp::message::Builder::new_default();
        let mut root = message.init_root::<chunk::Builder>();
        self.write_symbols(root.reborrow());

        let mut notes = root.reborrow().init_notes(self.notes.len() as u32);
        for (index, (before, time_ns, note)) in self.notes.iter().enumerate() {
            let mut out = notes.reborrow().get(index as u32);
            out.set_before(*before);
            out.set_time_ns(*time_ns);
            note_codec::write(out, note);
        }

        let mut contexts = root.reborrow().init_contexts(self.contexts.len() as u32);
        for (context, &index) in &self.contexts {
            let mut out = contexts.reborrow().get(index);
            out.set_op(context.op as u16);
            out.set_flags(context.flags.0);
            out.set_pid(context.pid);
            out.set_tid(context.tid);
            out.set_device(context.device.map_or(-1, i16::from));
            out.set_result(context.result);
            out.set_library(context.library.0);
            out.set_stream(context.stream);
            out.set_pool(context.pool);
            out.set_has_duration(context.has_duration);
            out.set_has_aux(context.has_aux);
        }

        root.set_context(&self.context);
        root.set_address(&self.address);
        root.set_size(&self.size);
        root.set_stack(&self.stack);
        root.set_aux(&self.aux);
        root.set_duration(&self.duration);
        root.set_time(&self.time);
        capnp::serialize::write_message_to_words(&message)
    }

    /// In order of id, so that equal input gives equal bytes.
    fn write_symbols(&self, mut root: chunk::Builder) {
        let mut strings: Vec<_> = self.symbols.strings.iter().collect();
        strings.sort_unstable_by_key(|(id, _)| **id);
        let mut list = root.reborrow().init_strings(strings.len() as u32);
        for (index, (id, text)) in strings.into_iter().enumerate() {
            let mut out = list.reborrow().get(index as u32);
            out.set_id(id.0);
            out.set_text(&**text);
        }

        let mut nodes: Vec<_> = self.symbols.nodes.iter().collect();
        nodes.sort_unstable_by_key(|(id, _)| **id);
        let mut list = root.init_frames(nodes.len() as u32);
        for (index, (id, node)) in nodes.into_iter().enumerate() {
            let mut out = list.reborrow().get(index as u32);
            out.set_id(id.0);
            out.set_caller(node.caller.0);
            out.set_file(node.file.0);
            out.set_function(node.function.0);
            out.set_line(node.line);
        }
    }
}
