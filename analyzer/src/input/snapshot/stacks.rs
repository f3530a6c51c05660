//! Turns a snapshot's lists of frames into Python stacks, doing each distinct list once.

use super::Error;
use crate::input::pickle::{Pickle, Value};
use ingcap::{Frame, MAX_STACK_DEPTH, StackId, Writer};
use rustc_hash::FxHashMap;

/// Frames looked at in one list, native ones included.
const MAX_FRAMES: usize = 8 * MAX_STACK_DEPTH;
const MAX_SYMBOLS: usize = 1 << 22;

/// Hands out provisional ids, since the writer cannot be made until the trace has been read.
pub(super) struct Stacks<'a> {
    pickle: &'a Pickle,
    ids: FxHashMap<(*const Value, usize), StackId>,
    /// By provisional id, less one.
    lists: Vec<&'a [Value]>,
    /// `None` for a native frame.
    frames: FxHashMap<Value, Option<Frame<'a>>>,
}

impl<'a> Stacks<'a> {
    pub fn new(pickle: &'a Pickle) -> Self {
        Self { pickle, ids: FxHashMap::default(), lists: Vec::new(), frames: FxHashMap::default() }
    }

    pub fn add(&mut self, frames: Value) -> StackId {
        let Some(list @ [_, ..]) = self.pickle.list(frames) else { return StackId::NONE };
        if let Some(&id) = self.ids.get(&(list.as_ptr(), list.len())) {
            return id;
        }
        let mut id = StackId::NONE;
        let kept = &list[..list.len().min(MAX_FRAMES)];
        if kept.iter().any(|&frame| self.frame(frame).is_some()) {
            self.lists.push(kept);
            id = StackId(self.lists.len() as u32);
        }
        self.ids.insert((list.as_ptr(), list.len()), id);
        id
    }

    /// The writer's id for each provisional one.
    pub fn intern(mut self, writer: &mut Writer<Vec<u8>>) -> Result<Vec<StackId>, Error> {
        let mut ids = vec![StackId::NONE];
        let mut interned = FxHashMap::default();
        let mut stack = Vec::new();
        for list in std::mem::take(&mut self.lists) {
            let frames = list.iter().filter_map(|&value| {
                *interned.entry(value).or_insert_with(|| {
                    let frame = self.frame(value)?;
                    Some((writer.string(frame.file), writer.string(frame.function), frame.line))
                })
            });
            stack.extend(frames.take(MAX_STACK_DEPTH));
            ids.push(
                stack.drain(..).rev().fold(StackId::NONE, |caller, (file, function, line)| {
                    writer.frame(caller, file, function, line)
                }),
            );
            if writer.symbols().count() > MAX_SYMBOLS {
                return Err(Error::Malformed(format!(
                    "it is over the limit of {MAX_SYMBOLS} distinct frames"
                )));
            }
        }
        Ok(ids)
    }

    fn frame(&mut self, value: Value) -> Option<Frame<'a>> {
        let pickle = self.pickle;
        *self.frames.entry(value).or_insert_with(|| {
            let record = pickle.record(value)?;
            let field = |name| record.get(pickle.key(name));
            let line = pickle.integer(field("line")).and_then(|line| line.try_into().ok());
            let frame = Frame {
                file: pickle.text(field("filename"))?,
                function: pickle.text(field("name")).unwrap_or_default(),
                line: line.unwrap_or(0),
            };
            is_python(&frame).then_some(frame)
        })
    }
}

/// By default PyTorch mixes C++ frames in, and marks neither kind. Python code may live in a file
/// of any name (`/usr/bin/vllm`, `<stdin>`), so this looks for the signs of native code.
fn is_python(frame: &Frame) -> bool {
    const NATIVE: [&str; 18] = [
        ".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".hip", ".inc", ".inl",
        ".tcc", ".o", ".so", ".s", ".S", ".rs",
    ];
    // C++ library headers have no extension, but their functions have a namespace.
    let qualified = frame.function.as_bytes().windows(2).take(256).any(|pair| pair == b"::");
    frame.file.ends_with(".py")
        || !(frame.line == 0
            || qualified
            || matches!(frame.file, "" | "??")
            || NATIVE.iter().any(|ending| frame.file.ends_with(ending)))
}
