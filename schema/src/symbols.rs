//! Interned strings and stacks. Ids are unique within a capture and never reused.

use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Frames beyond this many, counted from the innermost, are not read.
pub const MAX_STACK_DEPTH: usize = 256;
const MAX_TEXT_BYTES: usize = 4096;

/// An interned string. Zero is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StringId(pub u32);

/// An interned stack, named by its innermost frame. Zero is none.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId(pub u32);

impl StringId {
    pub const NONE: Self = Self(0);
}

impl StackId {
    pub const NONE: Self = Self(0);
}

/// One Python frame. `line` is the line that was executing, or 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame<'a> {
    pub file: &'a str,
    pub line: u32,
    pub function: &'a str,
}

impl<'a> Frame<'a> {
    /// The function without its class: `forward` for `LlamaMLP.forward`. Only the recorder gives
    /// qualified names, and only from Python 3.11, so this is the name to compare.
    pub fn short_name(&self) -> &'a str {
        self.function.rsplit_once('.').map_or(self.function, |(_, name)| name)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub caller: StackId,
    pub file: StringId,
    pub function: StringId,
    pub line: u32,
}

/// The definitions read so far.
#[derive(Debug, Clone, Default)]
pub struct Symbols {
    pub(crate) strings: FxHashMap<StringId, Arc<str>>,
    pub(crate) nodes: FxHashMap<StackId, Node>,
}

impl Symbols {
    /// Adds definitions from the same capture.
    pub fn absorb(&mut self, other: &Symbols) {
        for (id, text) in &other.strings {
            self.strings.entry(*id).or_insert_with(|| text.clone());
        }
        self.nodes.extend(&other.nodes);
    }

    /// The number of strings and frames held.
    pub fn count(&self) -> usize {
        self.strings.len() + self.nodes.len()
    }

    /// Empty where the definition was lost.
    pub fn string(&self, id: StringId) -> &str {
        self.strings.get(&id).map_or("", |text| text)
    }

    /// The stack's frames, innermost first, as far as their definitions survive.
    pub fn frames(&self, id: StackId) -> impl Iterator<Item = Frame<'_>> {
        std::iter::successors(self.nodes.get(&id), |node| self.nodes.get(&node.caller))
            .take(MAX_STACK_DEPTH)
            .map(|node| Frame {
                file: self.string(node.file),
                line: node.line,
                function: self.string(node.function),
            })
    }

    /// Copies from `source` the part of a stack that `self` lacks, and into `fresh` as well.
    pub(crate) fn learn_stack(&mut self, mut id: StackId, source: &Symbols, fresh: &mut Symbols) {
        while !self.nodes.contains_key(&id)
            && let Some(&node) = source.nodes.get(&id)
        {
            self.nodes.insert(id, node);
            fresh.nodes.insert(id, node);
            self.learn_string(node.file, source, fresh);
            self.learn_string(node.function, source, fresh);
            id = node.caller;
        }
    }

    pub(crate) fn learn_string(&mut self, id: StringId, source: &Symbols, fresh: &mut Symbols) {
        if id != StringId::NONE
            && !self.strings.contains_key(&id)
            && let Some(text) = source.strings.get(&id)
        {
            self.strings.insert(id, text.clone());
            fresh.strings.insert(id, text.clone());
        }
    }
}

/// Gives ids to strings and frames.
#[derive(Default)]
pub(crate) struct Interner {
    pub symbols: Symbols,
    string_ids: FxHashMap<Arc<str>, StringId>,
    stack_ids: FxHashMap<Node, StackId>,
    last_string: u32,
    last_stack: u32,
}

impl Interner {
    pub fn string(&mut self, text: &str) -> StringId {
        let text = clip(text);
        if let Some(&id) = self.string_ids.get(text) {
            return id;
        }
        if text.is_empty() || self.last_string == u32::MAX {
            return StringId::NONE;
        }
        self.last_string += 1;
        let (id, text) = (StringId(self.last_string), Arc::<str>::from(text));
        self.symbols.strings.insert(id, text.clone());
        self.string_ids.insert(text, id);
        id
    }

    pub fn node(&mut self, node: Node) -> StackId {
        if self.last_stack == u32::MAX {
            return StackId::NONE;
        }
        *self.stack_ids.entry(node).or_insert_with(|| {
            self.last_stack += 1;
            self.symbols.nodes.insert(StackId(self.last_stack), node);
            StackId(self.last_stack)
        })
    }

    pub fn keep_only(&mut self, kept: Symbols) {
        self.string_ids = kept.strings.iter().map(|(id, text)| (text.clone(), *id)).collect();
        self.stack_ids = kept.nodes.iter().map(|(id, node)| (*node, *id)).collect();
        self.symbols = kept;
    }
}

pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}
