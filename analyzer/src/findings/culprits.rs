//! Adds up bytes by the line of the user's code that caused them.

use crate::timeline::{BlockView, CallSite, Load, Timeline, sites};
use ingcap::{Event, Frame, StackId, StringId};
use serde::Serialize;
use std::collections::BTreeMap;

/// How many culprits a finding lists.
const LISTED: usize = 5;
/// A culprit this many times smaller than the first would only distract.
const NEGLIGIBLE: u64 = 100;

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Culprit {
    pub bytes: u64,
    /// The tensors, segments or calls behind `bytes`.
    pub count: u64,
    pub role: Role,
    /// The file name of the native library that made the calls.
    pub library: Option<String>,
    /// Innermost first. Where several stacks share the user's lines, the heaviest.
    pub stack: Vec<Place>,
    /// The index in `stack` of the line to blame.
    pub blamed: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub(crate) struct Place {
    pub file: String,
    pub line: u32,
    pub function: String,
}

/// What a culprit's bytes measure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Live,
    AskedFor,
    Refused,
    Allocated,
    Released,
    Kept,
    Held,
    Pending,
    Stranded,
    Rounding,
    FreedAtOnce,
    IdleInSegments,
    SlowestCalls,
}

/// What tells one call site from another at a glance. Files are without their folders.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Location {
    pub line: Option<(String, u32)>,
    /// The innermost line is often a small helper, so its caller is named too.
    pub caller: Option<(String, u32)>,
    pub library: Option<String>,
}

/// Some memory, and who asked for it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Share {
    pub stack: StackId,
    pub library: StringId,
    pub bytes: u64,
    pub count: u64,
}

impl Share {
    pub fn one(stack: StackId, bytes: u64) -> Self {
        Self { stack, library: StringId::NONE, bytes, count: 1 }
    }
}

impl From<&BlockView> for Share {
    fn from(block: &BlockView) -> Self {
        Self::one(block.tensor.stack, block.size)
    }
}

impl From<&Event> for Share {
    fn from(call: &Event) -> Self {
        Self { library: call.library, ..Self::one(call.stack, call.size) }
    }
}

impl From<(&CallSite, &Load)> for Share {
    fn from((site, load): (&CallSite, &Load)) -> Self {
        Self { stack: site.stack, library: site.library, bytes: load.bytes, count: load.calls }
    }
}

impl Culprit {
    pub fn new(timeline: &Timeline, role: Role, share: Share) -> Self {
        let frames = timeline.frames(share.stack);
        let place =
            |f: &Frame| Place { file: f.file.into(), line: f.line, function: f.function.into() };
        let library = timeline.symbols.string(share.library).rsplit('/').next();
        Self {
            bytes: share.bytes,
            count: share.count,
            role,
            library: library
                .filter(|name| !name.is_empty())
                .map(|name| sites::library_name(name).to_owned()),
            blamed: sites::blamed(&frames),
            stack: frames.iter().map(place).collect(),
        }
    }

    /// The line to blame, and then its callers in the user's code.
    pub fn lines(&self) -> impl Iterator<Item = &Place> {
        let from_blamed = self.stack.iter().skip(self.blamed.unwrap_or(0));
        from_blamed
            .enumerate()
            .filter(|(i, place)| *i == 0 || !sites::is_library(&place.file))
            .map(|(_, place)| place)
    }

    pub fn site(&self) -> Location {
        let short = |place: &Place| {
            (place.file.rsplit(['/', '\\']).next().unwrap_or("").to_owned(), place.line)
        };
        let mut lines = self.lines().map(short);
        let line = lines.next();
        // A comprehension is called from its own line.
        let caller = lines.find(|caller| Some(caller) != line.as_ref());
        Location { line, caller, library: self.library.clone() }
    }
}

/// Merges the shares whose stacks pass through the same lines of the user's code. Largest first.
pub(crate) fn by_line(
    timeline: &Timeline,
    role: Role,
    shares: impl IntoIterator<Item = impl Into<Share>>,
    most: usize,
) -> Vec<Culprit> {
    let add = |total: &mut Share, share: &Share| {
        (total.bytes, total.count) =
            (total.bytes.saturating_add(share.bytes), total.count + share.count);
    };
    let mut by_stack = BTreeMap::new();
    for share in shares.into_iter().map(Into::into) {
        by_stack
            .entry((share.stack, share.library))
            .and_modify(|total| add(total, &share))
            .or_insert(share);
    }
    let mut shares: Vec<Share> = by_stack.into_values().collect();
    shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
    let mut by_lines = BTreeMap::new();
    for share in shares {
        let key = (
            sites::own_lines(timeline.frames(share.stack)),
            timeline.symbols.string(share.library),
        );
        by_lines.entry(key).and_modify(|total| add(total, &share)).or_insert(share);
    }
    let mut shares: Vec<Share> = by_lines.into_values().collect();
    shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
    shares.into_iter().take(most).map(|share| Culprit::new(timeline, role, share)).collect()
}

/// The few culprits that a finding lists.
pub(super) fn rank(
    timeline: &Timeline,
    role: Role,
    shares: impl IntoIterator<Item = impl Into<Share>>,
) -> Vec<Culprit> {
    let mut culprits = by_line(timeline, role, shares, LISTED);
    let least = culprits.first().map_or(0, |first| first.bytes / NEGLIGIBLE);
    culprits.retain(|culprit| culprit.bytes >= least);
    culprits
}
