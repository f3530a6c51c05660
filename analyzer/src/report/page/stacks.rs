//! The page's stacks, with each string, frame and chain of callers stored once.

use super::Chosen;
use crate::findings::Culprit;
use crate::program::frameworks::is_plumbing;
use crate::timeline::sites;
use ingcap::{Frame, StackId};
use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};
use std::hash::Hash;

/// Roughly, in bytes of the page.
const ALLOWANCE: usize = 1_500_000;
/// Of a longer name, the end is kept.
const NAME_CHARS: usize = 160;

/// An index into `Stacks::stacks`, or one of the two constants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub(super) struct Stack(i32);

impl Stack {
    pub const UNRECORDED: Self = Self(-1);
    /// Recorded, but the page had no room for it.
    pub const LEFT_OUT: Self = Self(-2);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
enum Owner {
    User,
    Library,
    /// Library code that only passes calls on, which the page folds away.
    Plumbing,
}

impl Owner {
    fn of(file: &str) -> Self {
        match sites::is_library(file) {
            false => Self::User,
            true if is_plumbing(file) => Self::Plumbing,
            true => Self::Library,
        }
    }
}

impl From<Stack> for i64 {
    fn from(stack: Stack) -> Self {
        stack.0.into()
    }
}

#[derive(Default, Serialize)]
pub(super) struct Stacks {
    strings: Interned<String>,
    /// File, line, function, and whose code it is.
    frames: Interned<(usize, u32, usize, Owner)>,
    /// The caller's node, and a frame.
    nodes: Interned<(Option<usize>, usize)>,
    /// The innermost node, and how many frames out from it the line to blame lies.
    stacks: Interned<(usize, usize)>,
    #[serde(skip)]
    known: FxHashMap<(usize, StackId), Stack>,
    #[serde(skip)]
    text_bytes: usize,
}

impl Stacks {
    pub fn of(&mut self, chosen: &Chosen, id: StackId) -> Stack {
        if let Some(&stack) = self.known.get(&(chosen.part, id)) {
            return stack;
        }
        let stack = self.add(&chosen.timeline.frames(id));
        self.known.insert((chosen.part, id), stack);
        stack
    }

    pub fn of_culprit(&mut self, culprit: &Culprit) -> Stack {
        let frames = (culprit.stack.iter()).map(|place| Frame {
            file: &place.file,
            line: place.line,
            function: &place.function,
        });
        self.add(&frames.collect::<Vec<_>>())
    }

    /// Takes frames innermost first. Once the allowance is spent, only known stacks are found.
    fn add(&mut self, frames: &[Frame]) -> Stack {
        let Some(blamed) = sites::blamed(frames) else { return Stack::UNRECORDED };
        let node = frames.iter().rev().try_fold(None, |caller, frame| {
            let (file, function) = (self.string(frame.file)?, self.string(frame.function)?);
            let room = self.has_room();
            let frame = (file, frame.line, function, Owner::of(frame.file));
            let frame = self.frames.index(frame, room)?;
            self.nodes.index((caller, frame), room).map(Some)
        });
        let room = self.has_room();
        let index = node.flatten().and_then(|node| self.stacks.index((node, blamed), room));
        index.map_or(Stack::LEFT_OUT, |index| Stack(index as i32))
    }

    fn string(&mut self, text: &str) -> Option<usize> {
        let text = match text.char_indices().nth_back(NAME_CHARS) {
            Some((start, _)) => format!("…{}", &text[start..]),
            None => text.to_owned(),
        };
        // Any other character may have to be spelled out or escaped.
        let is_bare = |c: char| c.is_ascii_alphanumeric() || "/_.- ".contains(c);
        let bytes: usize = text.chars().map(|c| if is_bare(c) { 1 } else { 10 }).sum();
        let before = self.strings.0.len();
        let index = self.strings.index(text, self.has_room())?;
        self.text_bytes += if index == before { bytes + 3 } else { 0 };
        Some(index)
    }

    fn has_room(&self) -> bool {
        let tables = 26 * self.frames.0.len() + 15 * self.nodes.0.len() + 12 * self.stacks.0.len();
        self.text_bytes + tables < ALLOWANCE
    }
}

/// Distinct values, numbered and serialised in order of arrival.
pub(super) struct Interned<T>(FxHashMap<T, usize>);

impl<T: Hash + Eq> Interned<T> {
    pub fn add(&mut self, value: T) -> usize {
        let next = self.0.len();
        *self.0.entry(value).or_insert(next)
    }

    fn index(&mut self, value: T, may_add: bool) -> Option<usize> {
        if may_add { Some(self.add(value)) } else { self.0.get(&value).copied() }
    }
}

impl<T> Default for Interned<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Serialize> Serialize for Interned<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut entries: Vec<_> = self.0.iter().collect();
        entries.sort_unstable_by_key(|(_, index)| **index);
        serializer.collect_seq(entries.into_iter().map(|(value, _)| value))
    }
}
