//! The life of every tensor in one stretch of a recording. The stretch is bounded, so memory is too.

use super::Category;
use super::roles::{Role, Roles};
use crate::input::recording::Recording;
use crate::state::{Call, Fact, Position, Scope, Seen, Tensor, Until, follow};
use crate::timeline::{History, Timeline};
use ingcap::StackId;
use rustc_hash::FxHashMap;
use std::ops::ControlFlow::{Break, Continue};
use std::ops::Range;

const NEVER: u32 = u32::MAX;
/// Beyond any GPU, and small enough that the sizes of a whole window add up without overflow.
const LARGEST: u64 = 1 << 40;

/// A tensor, or the request that the job died on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Life {
    pub size: u64,
    pub stack: StackId,
    pub stream: u64,
    pub pool: u64,
    pub born: Position,
    pub category: Category,
    pub(super) role: u32,
    pub(super) allocated_before: u64,
    pub(super) allocated_after: u64,
    freed: u32,
}

impl Life {
    /// The index of the first life that began after this one ended. It is past every index if the
    /// end was not seen.
    pub fn freed(&self) -> usize {
        self.freed as usize
    }
}

#[derive(Debug, Default)]
pub(super) struct Window {
    /// In order of birth.
    pub lives: Vec<Life>,
    /// How many of them were there before the stretch began.
    pub inherited: usize,
    /// The last of them is the request that the job died on.
    pub died: bool,
    /// What was allocated at the end in blocks that no event describes.
    pub unseen_bytes: u64,
    roles: Vec<Role>,
    /// The lives that follow a failed request after which the job started over.
    restarts: Vec<usize>,
}

impl Window {
    /// Reads from `from` until `until`, or until `most` allocations have been made.
    pub fn read(
        recording: &Recording,
        timeline: &Timeline,
        history: &History,
        Range { start: from, end: until }: Range<Position>,
        most: usize,
    ) -> Self {
        let mut reader = Reader::new(timeline, history, until, most);
        let only = Some((history.pid, history.device));
        // The timeline has read the same events, so their limits are known to hold.
        let _ = follow(recording, Scope { from, until: Until::Position(until), only }, |seen| {
            reader.take(seen);
            if reader.is_full() { Break(()) } else { Continue(()) }
        });
        reader.finish()
    }

    /// Reads several allocators in one pass, each from its start until its own position. No two may
    /// have the same pid and device.
    pub fn read_together(
        recording: &Recording,
        timeline: &Timeline,
        wanted: &[(&History, Position)],
        most: usize,
    ) -> Vec<Self> {
        let from = wanted.iter().map(|(history, _)| history.start.at).min();
        let Some((from, until)) = from.zip(wanted.iter().map(|(_, until)| *until).max()) else {
            return Vec::new();
        };
        let mut readers: Vec<Reader> = wanted
            .iter()
            .map(|&(history, until)| Reader::new(timeline, history, until, most))
            .collect();
        let indexes: FxHashMap<(u32, u8), usize> =
            wanted.iter().map(|(history, _)| (history.pid, history.device)).zip(0..).collect();
        let scope = Scope { from, until: Until::Position(until), only: None };
        let _ = follow(recording, scope, |seen| {
            let whose =
                seen.device().map(|it| (seen.state.processes[it.process].info.pid, it.device));
            if let Some(reader) = whose.and_then(|key| indexes.get(&key)).map(|&i| &mut readers[i])
                && seen.at.events <= reader.until
                && !reader.is_full()
            {
                reader.take(seen);
            }
            Continue::<()>(())
        });
        readers.into_iter().map(Reader::finish).collect()
    }

    pub fn role(&self, index: usize) -> &Role {
        &self.roles[self.lives[index].role as usize]
    }

    pub fn roles(&self) -> &[Role] {
        &self.roles
    }

    /// Whether a tensor was freed as soon as its own line had made a larger one.
    pub fn is_regrown(&self, life: &Life) -> bool {
        let heir = self.lives.get(life.freed().wrapping_sub(1));
        heir.is_some_and(|heir| heir.role == life.role && heir.size > life.size)
    }

    /// Whether the job dropped its work after a failed request, just before this life began.
    pub fn gave_up_before(&self, index: usize) -> bool {
        self.restarts.binary_search(&index).is_ok()
    }
}

struct Reader<'a> {
    window: Window,
    roles: Roles<'a>,
    /// The index of the life in each of the state's slots.
    by_slot: Vec<u32>,
    allocated: u64,
    /// The stack of a request that just failed, and what was allocated then.
    caught: Option<(StackId, u64)>,
    /// Both are counts of events.
    fatal: Option<u64>,
    until: u64,
    most: usize,
}

impl<'a> Reader<'a> {
    fn new(timeline: &'a Timeline, history: &History, until: Position, most: usize) -> Self {
        let lives = Vec::with_capacity(most.min(history.allocations as usize + 1));
        Self {
            window: Window { lives, ..Window::default() },
            roles: Roles::new(&timeline.symbols),
            by_slot: Vec::new(),
            allocated: 0,
            caught: None,
            fatal: history.fatal().map(|failure| failure.mark.at.events),
            until: until.events,
            most,
        }
    }

    fn is_full(&self) -> bool {
        self.window.lives.len() - self.window.inherited >= self.most
    }

    fn finish(mut self) -> Window {
        self.window.lives[..self.window.inherited].sort_by_key(|life| life.born.time_ns);
        self.window.lives.shrink_to_fit();
        Window { roles: self.roles.all, ..self.window }
    }

    #[inline]
    fn take(&mut self, seen: &Seen) {
        let is_fatal = self.fatal == Some(seen.at.events);
        let next = self.window.lives.len();
        match seen.fact {
            Fact::Alloc(block) => {
                let slot = block.slot as usize;
                self.by_slot.resize(self.by_slot.len().max(slot + 1), NEVER);
                self.by_slot[slot] = next as u32;
                let Tensor { requested, stack, .. } = block.tensor;
                self.begin(seen, requested, stack, (block.stream, block.pool));
                self.window.inherited +=
                    usize::from(seen.restated && next == self.window.inherited);
            }
            Fact::Free(block) | Fact::FreeDeferred(block) | Fact::Vanished(block) => {
                let index = self.by_slot.get(block.slot as usize);
                if let Some(life) = index.and_then(|&i| self.window.lives.get_mut(i as usize)) {
                    life.freed = life.freed.min(next as u32);
                }
            }
            Fact::Oom(request) if !is_fatal => self.caught = Some((request.stack, self.allocated)),
            Fact::Oom(_) | Fact::Call(Call { refused: true, by_allocator: true, .. })
                if is_fatal && !self.window.died =>
            {
                let request = seen.request();
                self.begin(seen, request.size, request.stack, (request.stream, request.pool));
                self.window.died = true;
            }
            _ => return,
        }
        self.allocated = seen.counters().allocated;
        self.window.unseen_bytes = seen.device().map_or(0, |it| it.layout.unseen_allocated);
    }

    fn begin(&mut self, seen: &Seen, size: u64, stack: StackId, (stream, pool): (u64, u64)) {
        // A library that only wanted a workspace asks again from the same place, and drops nothing.
        if self.caught.take().is_some_and(|(then, held)| then != stack || self.allocated < held) {
            self.window.restarts.push(self.window.lives.len());
        }
        let allocated_after = seen.counters().allocated;
        self.window.lives.push(Life {
            size: size.min(LARGEST),
            stack,
            stream,
            pool,
            born: Position { time_ns: seen.time_ns(), ..seen.at },
            category: Category::Other,
            role: self.roles.index_of(stack),
            allocated_before: self.allocated,
            allocated_after,
            freed: NEVER,
        });
    }
}
