//! Copies a chunk with other text in it. Ids, times and checkpoints stay as they were.

use crate::encode::Draft;
use crate::symbols::clip;
use crate::{Chunk, Header, Item, Note};
use rustc_hash::FxHashSet;
use std::io;

/// Says what text becomes in [`Chunk::rewrite`].
pub trait Editor {
    /// Takes the path of a source file or of a library.
    fn path(&mut self, path: &str) -> String;
    fn function(&mut self, name: &str) -> String;
    fn note(&mut self, note: &Note) -> Note;
}

impl Chunk {
    /// Gives the stored form of the edited chunk, under `header`. What a later version wrote and
    /// this one cannot read is left out.
    pub fn rewrite(&self, header: &Header, editor: &mut dyn Editor) -> io::Result<Vec<u8>> {
        let mut functions: FxHashSet<_> = self.symbols.nodes.values().map(|n| n.function).collect();
        for node in self.symbols.nodes.values() {
            functions.remove(&node.file);
        }
        let mut draft = Draft::default();
        draft.symbols = self.symbols.clone();
        let mut strings: Vec<_> = draft.symbols.strings.iter_mut().collect();
        strings.sort_unstable_by_key(|(id, _)| **id);
        for (id, text) in strings {
            let edited =
                if functions.contains(id) { editor.function(text) } else { editor.path(text) };
            *text = clip(&edited).into();
        }
        for item in self.items() {
            match item {
                Item::Event(event) => draft.event(event),
                Item::Note(time_ns, note) => draft.note(time_ns, editor.note(note)),
            }
        }
        draft.seal(*header, &mut crate::encode::compressor()?)
    }
}
