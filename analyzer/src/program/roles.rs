//! What each stack says of the allocations made under it.

use super::Category;
use super::frameworks::{self, Framework, Meaning};
use ingcap::{StackId, Symbols};
use rustc_hash::FxHashMap;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Activity {
    /// No stack was recorded. In a snapshot that is the mark of the autograd thread.
    Unrecorded,
    /// Code that matches no row, such as the user's own loop.
    #[default]
    Plain,
    Building,
    Loading,
    Forward,
    Backward,
    Optimizing,
}

/// A path through the program's code, from its outermost frame. Equal paths have equal ids.
pub(super) type PathId = u32;

#[derive(Debug, Clone, Default)]
pub(crate) struct Role {
    pub(super) activity: Activity,
    pub holds: Option<Category>,
    /// The frames outside the outermost call of a model, or outside the outermost constructor.
    pub caller: PathId,
    /// The path to the current line of each `forward`, outermost first.
    pub forwards: Vec<PathId>,
    /// Each frame's function and line, outermost first.
    lines: Vec<(u32, u32)>,
    /// The same for one stack in any recording of the program.
    pub fingerprint: u64,
    /// The function and line that made the outermost call of a model.
    pub calling_line: Option<(u32, u32)>,
    pub in_constructor: bool,
    meanings: Vec<Meaning>,
}

impl Role {
    pub fn is(&self, meaning: Meaning) -> bool {
        self.meanings.contains(&meaning)
    }

    pub fn frameworks(&self) -> impl Iterator<Item = Framework> {
        self.meanings.iter().filter_map(|meaning| match meaning {
            Meaning::Of(framework) => Some(*framework),
            _ => None,
        })
    }

    /// If control went back to an earlier line on its way to `next`, the depth at which it did.
    pub fn jumps_back_to(&self, next: &Role) -> Option<usize> {
        let depth = self.lines.iter().zip(&next.lines).position(|(a, b)| a != b)?;
        let ((function, line), (next_function, next_line)) = (self.lines[depth], next.lines[depth]);
        (function == next_function && next_line < line).then_some(depth)
    }

    /// Whether the line that makes this allocation is also on the stack of `call`.
    pub fn shares_a_line_with(&self, call: &Role) -> bool {
        !self.lines.is_empty() && call.lines.starts_with(&self.lines)
    }
}

struct Function {
    id: u32,
    fingerprint: u64,
    meanings: Vec<Meaning>,
    is_forward: bool,
    is_constructor: bool,
}

/// Works out each stack's role once.
pub(super) struct Roles<'a> {
    symbols: &'a Symbols,
    pub all: Vec<Role>,
    by_stack: FxHashMap<StackId, u32>,
    functions: FxHashMap<(&'a str, &'a str), Function>,
    paths: FxHashMap<(PathId, u32, u32), PathId>,
}

impl<'a> Roles<'a> {
    pub fn new(symbols: &'a Symbols) -> Self {
        let (by_stack, functions, paths) = Default::default();
        Self { symbols, all: Vec::new(), by_stack, functions, paths }
    }

    #[inline]
    pub fn index_of(&mut self, stack: StackId) -> u32 {
        if let Some(&index) = self.by_stack.get(&stack) {
            return index;
        }
        let (role, index) = (self.interpret(stack), self.all.len() as u32);
        self.all.push(role);
        self.by_stack.insert(stack, index);
        index
    }

    fn interpret(&mut self, stack: StackId) -> Role {
        let frames: Vec<_> = self.symbols.frames(stack).collect();
        if frames.is_empty() {
            return Role { activity: Activity::Unrecorded, ..Role::default() };
        }
        let mut role = Role::default();
        let mut entered = false;
        for frame in frames.iter().rev() {
            let id = self.functions.len() as u32;
            let function = (self.functions.entry((frame.file, frame.function)))
                .or_insert_with(|| Function::new(id, frame.file, frame.function));
            let mut extend = |path: PathId| {
                let fresh = self.paths.len() as PathId + 1;
                *self.paths.entry((path, function.id, frame.line)).or_insert(fresh)
            };
            role.lines.push((function.id, frame.line));
            role.in_constructor |= function.is_constructor;
            entered |= function.is_constructor
                || function.is_forward
                || function.meanings.contains(&Meaning::CallsModel);
            // The lines of the loop itself may move when its author changes the batch size.
            let line = if entered { frame.line.into() } else { 0 };
            role.fingerprint =
                (role.fingerprint.rotate_left(5) ^ function.fingerprint).wrapping_add(line);
            if !entered {
                role.caller = extend(role.caller);
                role.calling_line = Some((function.id, frame.line));
            } else if function.is_forward {
                role.forwards.push(extend(*role.forwards.last().unwrap_or(&role.caller)));
                role.take(Meaning::CallsModel);
            }
            function.meanings.iter().for_each(|meaning| role.take(*meaning));
        }
        role
    }
}

impl Role {
    /// Frames come outermost first, and mostly the innermost that has a meaning decides: Lightning
    /// runs the forward and backward passes inside the optimizer's step.
    fn take(&mut self, meaning: Meaning) {
        use Activity::*;
        self.activity = match (meaning, self.activity) {
            (_, Backward) | (Meaning::Backward, _) => Backward,
            (Meaning::Builds, Plain | Loading) => Building,
            (Meaning::Loads, Plain) => Loading,
            (Meaning::CallsModel, Plain | Optimizing) => Forward,
            (Meaning::Trains, Optimizing) => Plain,
            (Meaning::Optimizes, Plain) => Optimizing,
            (_, activity) => activity,
        };
        match meaning {
            Meaning::Holds(category) => self.holds = Some(category),
            _ if !self.is(meaning) => self.meanings.push(meaning),
            _ => {}
        }
    }
}

impl Function {
    fn new(id: u32, file: &str, function: &str) -> Self {
        use std::hash::BuildHasher;
        let (meanings, name) =
            (frameworks::meanings(file, function), frameworks::bare_name(function));
        // Generated code gets a new file name for each shape, and a job may be run from any folder.
        let file_name = match file.contains("torchinductor") {
            true => "",
            false => file.rsplit(['/', '\\']).next().unwrap_or(file),
        };
        Self {
            id,
            fingerprint: rustc_hash::FxBuildHasher.hash_one((file_name, name)),
            is_forward: name == "forward" && !meanings.contains(&Meaning::Wraps),
            is_constructor: name == "__init__",
            meanings,
        }
    }
}
