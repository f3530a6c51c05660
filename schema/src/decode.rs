//! Opens one chunk.

use crate::columns::{Column, unzigzag};
use crate::header::{verify, within};
use crate::ingcap_capnp::chunk;
use crate::symbols::Node;
use crate::{
    ChunkKind, Error, Event, Flags, Header, MAX_CHUNK_EVENTS, Note, Op, StackId, StringId, Symbols,
    note_codec,
};
use capnp::message::ReaderOptions;

const MAX_NOTES: u64 = 1 << 17;
const MAX_DEFINITIONS: u64 = 1 << 20;

/// A decoded chunk.
#[derive(Debug, Default)]
pub struct Chunk {
    pub events: Vec<Event>,
    /// Each note with the index of the event that follows it, and its time.
    pub notes: Vec<(usize, u64, Note)>,
    /// The strings and frames first used, since the last checkpoint, in this chunk.
    pub symbols: Symbols,
}

#[derive(Debug, Clone, Copy)]
pub enum Item<'a> {
    Event(&'a Event),
    /// A note and its time.
    Note(u64, &'a Note),
}

impl Chunk {
    /// Events and notes in the order in which they were written.
    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        let (mut notes, mut index) = (self.notes.as_slice(), 0);
        std::iter::from_fn(move || match notes {
            [(before, time_ns, note), rest @ ..] if *before <= index => {
                notes = rest;
                Some(Item::Note(*time_ns, note))
            }
            _ => {
                index += 1;
                self.events.get(index - 1).map(Item::Event)
            }
        })
    }
}

/// Decodes chunks one after another, reusing its buffers.
#[derive(Default)]
pub struct Decoder {
    zstd: zstd::bulk::Decompressor<'static>,
    /// Words, since Cap'n Proto reads in place and needs their alignment.
    buffer: Vec<capnp::Word>,
    chunk: Chunk,
}

impl Decoder {
    /// The chunk that [`Decoder::decode`] last gave.
    pub fn chunk(&self) -> &Chunk {
        &self.chunk
    }

    /// Checks and opens the stored `body` that follows `header`.
    pub fn decode(&mut self, header: &Header, body: &[u8]) -> Result<&Chunk, Error> {
        header.check_limits()?;
        verify(body, header.checksum)?;

        self.chunk.notes.clear();
        self.chunk.symbols = Symbols::default();
        if header.kind == ChunkKind::Unknown {
            self.chunk.events.clear();
            return Ok(&self.chunk);
        }

        let length = header.expanded_bytes as usize;
        if self.buffer.len() * 8 < length {
            self.buffer = capnp::Word::allocate_zeroed_vec(length.div_ceil(8));
        }
        let bytes = &mut capnp::Word::words_to_bytes_mut(&mut self.buffer)[..length];
        match self.zstd.decompress_to_buffer(body, bytes) {
            Ok(written) if written == length => {}
            Ok(written) => {
                return Err(Error::Malformed(format!(
                    "it expands to {written} bytes, not {length}"
                )));
            }
            Err(error) => return Err(Error::Malformed(format!("zstd: {error}"))),
        }

        // Pointers may overlap, so the limit on traversal is what bounds the work.
        let options =
            ReaderOptions { traversal_limit_in_words: Some(length / 4 + 64), nesting_limit: 16 };
        let message = capnp::serialize::read_message_from_flat_slice(&mut &*bytes, options)?;
        let root = message.get_root::<chunk::Reader>()?;
        read_symbols(root, &mut self.chunk.symbols)?;
        read_notes(root, header, &mut self.chunk.notes)?;
        read_events(root, header, &mut self.chunk.events)?;
        Ok(&self.chunk)
    }
}

fn read_symbols(root: chunk::Reader, symbols: &mut Symbols) -> Result<(), Error> {
    let (strings, frames) = (root.get_strings()?, root.get_frames()?);
    let count = u64::from(strings.len()) + u64::from(frames.len());
    within("a chunk's count of strings and frames", count, MAX_DEFINITIONS)?;
    for string in strings.iter().filter(|string| string.get_id() != 0) {
        symbols
            .strings
            .insert(StringId(string.get_id()), note_codec::text(string.get_text())?.into());
    }
    symbols.nodes.reserve(frames.len() as usize);
    for frame in frames {
        if frame.get_caller() >= frame.get_id() {
            return Err(Error::Malformed("a stack loops".into()));
        }
        let node = Node {
            caller: StackId(frame.get_caller()),
            file: StringId(frame.get_file()),
            function: StringId(frame.get_function()),
            line: frame.get_line(),
        };
        symbols.nodes.insert(StackId(frame.get_id()), node);
    }
    Ok(())
}

fn read_notes(
    root: chunk::Reader,
    header: &Header,
    notes: &mut Vec<(usize, u64, Note)>,
) -> Result<(), Error> {
    let list = root.get_notes()?;
    within("a chunk's note count", list.len().into(), MAX_NOTES)?;
    let mut before = 0;
    for wire in list {
        before = wire.get_before().clamp(before, header.events);
        if let Some(note) = note_codec::read(wire)? {
            let time_ns = wire.get_time_ns().clamp(earliest(header), header.last_ns);
            notes.push((before as usize, time_ns, note));
        }
    }
    Ok(())
}

/// A checkpoint restates facts with their original times.
fn earliest(header: &Header) -> u64 {
    if header.kind == ChunkKind::Events { header.first_ns } else { 0 }
}

fn read_events(root: chunk::Reader, header: &Header, events: &mut Vec<Event>) -> Result<(), Error> {
    let list = root.get_contexts()?;
    within("a chunk's context count", list.len().into(), MAX_CHUNK_EVENTS.into())?;
    // In these templates, `duration_ns` and `aux` only say whether the column has a value.
    let templates: Vec<Event> = list
        .iter()
        .map(|context| Event {
            op: Op::from_code(context.get_op()),
            flags: Flags(context.get_flags()),
            pid: context.get_pid(),
            tid: context.get_tid(),
            device: context.get_device().try_into().ok(),
            result: context.get_result(),
            library: StringId(context.get_library()),
            stream: context.get_stream(),
            pool: context.get_pool(),
            duration_ns: context.get_has_duration().into(),
            aux: context.get_has_aux().into(),
            ..Event::default()
        })
        .collect();

    let columns = [
        root.get_context()?,
        root.get_time()?,
        root.get_address()?,
        root.get_size()?,
        root.get_stack()?,
        root.get_duration()?,
        root.get_aux()?,
    ];
    unpack(&templates, columns, header, events)
        .ok_or_else(|| Error::Malformed("a column ends early or names no context".into()))
}

fn unpack(
    templates: &[Event],
    columns: [&[u8]; 7],
    header: &Header,
    events: &mut Vec<Event>,
) -> Option<()> {
    let [mut contexts, mut times, mut addresses, mut sizes, mut stacks, mut durations, mut auxes] =
        columns.map(Column);
    let (mut time, mut address, mut size) = (0_u64, 0, 0);
    let (earliest, latest) = (earliest(header), header.last_ns);
    events.resize(header.events as usize, Event::default());
    for event in events {
        *event = *templates.get(usize::try_from(contexts.next()?).ok()?)?;
        time = time.wrapping_add(unzigzag(times.next()?));
        address ^= addresses.next()?;
        size ^= sizes.next()?;
        (event.time_ns, event.address, event.size) =
            (time.max(earliest).min(latest), address, size);
        event.stack = StackId(stacks.next()? as u32);
        if event.duration_ns != 0 {
            event.duration_ns = durations.next()?;
        }
        if event.aux != 0 {
            event.aux = auxes.next()?;
        }
    }
    Some(())
}
