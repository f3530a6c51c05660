//! Adds up bytes by the line of the user's code that caused them.

use crate::input::facts::Request;
use crate::program::frameworks::{self, Meaning};
use crate::timeline::{BlockView, CallSite, Load, Moment, Timeline, sites};
use ingcap::{Event, Frame, StackId, StringId};
use rustc_hash::FxHashSet;
use serde::Serialize;
use std::collections::BTreeMap;
use std::iter::once;

/// How many culprits a finding lists.
const LISTED: usize = 5;
/// A culprit this many times smaller than the first would only distract.
const NEGLIGIBLE: u64 = 100;
/// Enough call sites to compare runs or ranks by.
const SITES: usize = 256;
const LIBRARY_LINES: usize = 3;

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Culprit {
    pub bytes: u64,
    /// The tensors, segments or calls behind `bytes`.
    pub count: u64,
    pub role: Role,
    /// The file name of the native library that made the calls.
    pub library: Option<String>,
    /// The name that the library's users know it by.
    pub package: Option<String>,
    /// Innermost first. Where several stacks share the user's lines, the heaviest.
    pub stack: Vec<Place>,
    /// The index in `stack` of the line to blame.
    pub blamed: Option<usize>,
    /// Where the line to blame only calls a library: the library's lines that hold most.
    pub library_lines: Vec<LibraryLine>,
    /// All the stacks behind `bytes`.
    #[serde(skip)]
    pub stacks: FxHashSet<StackId>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct LibraryLine {
    pub bytes: u64,
    #[serde(flatten)]
    pub place: Place,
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
    LastCall,
    Context,
    Nearest,
    SameSize,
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

impl From<Request> for Share {
    fn from(request: Request) -> Self {
        Self { library: request.library, ..Self::one(request.stack, request.size) }
    }
}

impl From<(&CallSite, &Load)> for Share {
    fn from((site, load): (&CallSite, &Load)) -> Self {
        Self { stack: site.stack, library: site.library, bytes: load.bytes, count: load.calls }
    }
}

impl From<&Frame<'_>> for Place {
    fn from(frame: &Frame) -> Self {
        Self { file: frame.file.into(), line: frame.line, function: frame.function.into() }
    }
}

impl Culprit {
    pub fn new(timeline: &Timeline, role: Role, share: Share) -> Self {
        let frames = timeline.frames(share.stack);
        let path = timeline.symbols.string(share.library);
        let library = path.rsplit('/').next();
        let inner = library_line(&frames);
        Self {
            bytes: share.bytes,
            count: share.count,
            role,
            library: library
                .filter(|name| !name.is_empty())
                .map(|name| sites::library_name(name).to_owned()),
            package: frameworks::package(path).map(|package| package.name.to_owned()),
            blamed: sites::blamed(&frames),
            stack: frames.iter().map(Place::from).collect(),
            library_lines: Vec::from_iter(
                inner.map(|frame| LibraryLine { bytes: share.bytes, place: Place::from(&frame) }),
            ),
            stacks: FxHashSet::from_iter([share.stack]),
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
        Location { line, caller, library: self.package.clone().or(self.library.clone()) }
    }
}

/// The innermost line of a model or a library below the user's own. All of a backward pass has one
/// line in the framework that began it, which tells nothing.
fn library_line<'a>(frames: &[Frame<'a>]) -> Option<Frame<'a>> {
    let inner = &frames[..sites::blamed(frames)?];
    let mut within = inner.iter().take_while(|frame| !starts_backward(frame));
    within.find(|frame| !frameworks::is_plumbing(frame.file)).copied()
}

fn starts_backward(frame: &Frame) -> bool {
    frameworks::any_means(once(*frame), Meaning::Backward)
}

/// Merges the shares whose stacks pass through the same lines of the user's code. Largest first.
pub(crate) fn by_line(
    timeline: &Timeline,
    role: Role,
    shares: impl IntoIterator<Item = impl Into<Share>>,
    most: usize,
) -> Vec<Culprit> {
    merge(timeline, role, shares, most, sites::blamed)
}

/// `blamed` chooses the frame from which on stacks must agree.
fn merge(
    timeline: &Timeline,
    role: Role,
    shares: impl IntoIterator<Item = impl Into<Share>>,
    most: usize,
    blamed: fn(&[Frame]) -> Option<usize>,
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
    let mut by_lines: BTreeMap<_, Vec<Share>> = BTreeMap::new();
    for share in shares {
        let mut frames = timeline.frames(share.stack);
        let lines = sites::own_lines(frames.split_off(blamed(&frames).unwrap_or(0)));
        by_lines.entry((lines, timeline.symbols.string(share.library))).or_default().push(share);
    }
    let total = |group: &[Share]| {
        let mut total = group[0];
        group[1..].iter().for_each(|share| add(&mut total, share));
        total
    };
    let mut groups: Vec<Vec<Share>> = by_lines.into_values().collect();
    groups.sort_by_cached_key(|group| std::cmp::Reverse(total(group).bytes));
    let culprit = |group: &Vec<Share>| Culprit {
        blamed: blamed(&timeline.frames(group[0].stack)),
        library_lines: library_lines(timeline, group),
        stacks: group.iter().map(|share| share.stack).collect(),
        ..Culprit::new(timeline, role, total(group))
    };
    groups.iter().take(most).map(culprit).collect()
}

fn library_lines(timeline: &Timeline, shares: &[Share]) -> Vec<LibraryLine> {
    let mut by_frame: BTreeMap<Frame, u64> = BTreeMap::new();
    for share in shares {
        if let Some(frame) = library_line(&timeline.frames(share.stack)) {
            let bytes = by_frame.entry(frame).or_default();
            *bytes = bytes.saturating_add(share.bytes);
        }
    }
    let mut lines: Vec<_> = by_frame.into_iter().collect();
    lines.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    let least: u64 = shares.iter().map(|share| share.bytes / NEGLIGIBLE).sum();
    lines.retain(|&(_, bytes)| bytes >= least);
    let line = |(frame, bytes): &(Frame, u64)| LibraryLine { bytes: *bytes, place: frame.into() };
    lines.iter().take(LIBRARY_LINES).map(line).collect()
}

/// What was live, by line.
pub(crate) fn live_sites(timeline: &Timeline, moment: &Moment) -> Vec<Culprit> {
    let shares = moment.live().map(Share::from).chain(moment.direct.iter().map(Share::from));
    by_line(timeline, Role::Live, shares, SITES)
}

/// The few culprits that a finding lists.
pub(super) fn rank(
    timeline: &Timeline,
    role: Role,
    shares: impl IntoIterator<Item = impl Into<Share>>,
) -> Vec<Culprit> {
    without_negligible(by_line(timeline, role, shares, LISTED))
}

/// For what a whole call of a model left: the lines that made the calls, and not those inside it.
pub(super) fn rank_callers(timeline: &Timeline, role: Role, shares: Vec<Share>) -> Vec<Culprit> {
    let caller = |frames: &[Frame]| {
        let calls = |frame: &Frame| frameworks::any_means(once(*frame), Meaning::CallsModel);
        let outside = frames.iter().rposition(calls).map_or(0, |call| call + 1);
        sites::blamed(&frames[outside..]).map(|at| outside + at).or(sites::blamed(frames))
    };
    without_negligible(merge(timeline, role, shares, LISTED, caller))
}

fn without_negligible(mut culprits: Vec<Culprit>) -> Vec<Culprit> {
    let least = culprits.first().map_or(0, |first| first.bytes / NEGLIGIBLE);
    culprits.retain(|culprit| culprit.bytes >= least);
    culprits
}
