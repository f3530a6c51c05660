//! Finds the job's loop, and the phases of each turn of it.

use super::frameworks::Meaning;
use super::layers::{self, Layer};
use super::roles::{Activity, PathId};
use super::runs::{self, Run, Work};
use super::{Phase, Window, loops};
use crate::state::Position;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum StepKind {
    /// Forward and backward passes up to an update of the weights.
    Training,
    /// A forward pass that is cut short, with nothing to say whether a backward pass would follow.
    Undecided,
    /// One batch through a model with no backward pass, or one whole call of `generate`.
    Inference,
    /// One token of the job's only call of `generate`.
    Decoding,
    /// One turn of a loop that calls no model.
    Loop,
}

#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub kind: StepKind,
    /// Among the recorded steps of its kind, from 1. Unknown in the middle of a long recording.
    pub number: Option<u64>,
    /// Its first and last allocations.
    pub start: Position,
    pub end: Position,
    /// The most and the least that was allocated during it.
    pub peak: u64,
    pub floor: u64,
    /// They cover the step, in order. A loop that calls no model has none.
    pub passes: Vec<Pass>,
    pub lives: Range<usize>,
}

#[derive(Debug, Clone)]
pub(crate) struct Pass {
    pub phase: Phase,
    pub start: Position,
    pub lives: Range<usize>,
    pub layers: Vec<Layer>,
}

impl Pass {
    /// The index of the layer that made a life.
    pub fn layer_of(&self, life: usize) -> Option<usize> {
        let index = self.layers.partition_point(|layer| layer.lives.end <= life);
        self.layers.get(index).filter(|layer| layer.lives.start <= life).map(|_| index)
    }
}

/// A step as its runs, before the allocations between runs are shared out.
struct Draft {
    kind: StepKind,
    runs: Vec<(Phase, Range<usize>)>,
}

pub(super) fn find(window: &Window) -> Vec<Step> {
    let runs = runs::find(window);
    let drafts = drafts(window, &runs);
    let bodies: Vec<Range<usize>> = match drafts.is_empty() {
        true => loops::turns(window),
        false => drafts.iter().map(Draft::span).collect(),
    };
    let mut starts = loops::starts(window, &bodies);
    starts.push(window.lives.len());
    let step = |(index, pair): (usize, &[usize])| {
        let (draft, lives) = (drafts.get(index), pair[0]..pair[1]);
        let all = &window.lives[lives.clone()];
        Step {
            kind: draft.map_or(StepKind::Loop, |draft| draft.kind),
            number: None,
            start: all[0].born,
            end: all[all.len() - 1].born,
            peak: all.iter().map(|life| life.allocated_after).max().unwrap_or(0),
            floor: all.iter().map(|life| life.allocated_before).min().unwrap_or(0),
            passes: draft.map_or(Vec::new(), |draft| passes(window, draft, lives.clone())),
            lives,
        }
    };
    starts.windows(2).enumerate().map(step).collect()
}

impl Draft {
    fn span(&self) -> Range<usize> {
        self.runs[0].1.start..self.runs[self.runs.len() - 1].1.end
    }
}

fn drafts(window: &Window, runs: &[Run]) -> Vec<Draft> {
    let cycles: Vec<&[Run]> = (runs.chunk_by(|before, run| match (before.work, run.work) {
        _ if window.gave_up_before(before.lives.end) => false,
        (Work::Call(_), _) | (_, Work::Optimizer) => true,
        _ => false,
    }))
    .collect();
    let sites = Sites::learn(window, &cycles);
    let updates: Vec<bool> =
        cycles.windows(2).map(|pair| updates(window, pair[0], pair[1])).collect();
    // With neither sign of an update anywhere after the first, accumulation cannot be seen.
    let accumulates = updates.iter().skip(1).any(|&updates| updates) || updates.len() < 2;

    let mut drafts: Vec<Draft> = Vec::new();
    let mut goes_on = false;
    for (index, cycle) in cycles.iter().enumerate() {
        let learns = cycle.iter().any(|run| run.site().is_none());
        let apart = cycle.iter().rposition(|run| !sites.is_part_of_training(window, run, learns));
        let (apart, own) = cycle.split_at(apart.map_or(0, |last| last + 1));
        drafts.extend(without_backward(window, apart));
        let runs = own.iter().map(|run| (sites.phase(window, run), run.lives.clone()));
        match drafts.last_mut() {
            _ if own.is_empty() => {}
            Some(draft) if goes_on && apart.is_empty() => draft.runs.extend(runs),
            _ => drafts.push(Draft { kind: StepKind::Training, runs: runs.collect() }),
        }
        goes_on = learns && accumulates && updates.get(index) == Some(&false);
    }
    drafts
}

/// Whether the weights were updated between two cycles: the optimizer allocated, or what the
/// backward pass left was dropped before the next one began.
fn updates(window: &Window, cycle: &[Run], next: &[Run]) -> bool {
    let last = &cycle[cycle.len() - 1];
    if last.work != Work::Backward || window.gave_up_before(last.lives.end) {
        return true;
    }
    let backward = next.iter().find(|run| run.work == Work::Backward);
    let deadline = backward.map_or(next[next.len() - 1].lives.end - 1, |run| run.lives.start + 1);
    let lives = &window.lives[last.lives.clone()];
    let early = &lives[..lives.len() / 2];
    let bytes = |freed: Range<usize>| -> u64 {
        early.iter().filter(|life| freed.contains(&life.freed())).map(|life| life.size).sum()
    };
    let dropped = bytes(last.lives.end..deadline + 1);
    let remade = backward.is_some_and(|run| {
        let early = &window.lives[run.lives.start..run.lives.start + run.lives.len() / 2];
        early.iter().filter(|life| life.freed() >= run.lives.end).count() > SCALARS_KEPT
    });
    remade || (backward.is_none() && dropped > bytes(deadline + 1..usize::MAX))
}

/// A backward pass holds its seed and a few scalars to its end, even when it only accumulates.
const SCALARS_KEPT: usize = 3;

/// The places in the program from which a training step calls a model.
struct Sites {
    /// What they return is differentiated.
    trained: FxHashSet<PathId>,
    /// They run in most steps, as a teacher or a reference model does.
    regular: FxHashSet<PathId>,
    /// The lines that make the calls in `trained`.
    lines: FxHashSet<Option<(u32, u32)>>,
}

impl Sites {
    fn learn(window: &Window, cycles: &[&[Run]]) -> Self {
        let (mut trained, mut lines) = (FxHashSet::default(), FxHashSet::default());
        let (mut seen, mut complete) = (FxHashMap::<PathId, usize>::default(), 0);
        for cycle in cycles {
            let Some(backward) = cycle.iter().find(|run| run.work == Work::Backward) else {
                continue;
            };
            let calls = || cycle.iter().filter_map(|run| Some((run.site()?, run)));
            let last_call = calls().next_back().map(|(site, _)| site);
            let alive = |run: &Run| {
                let lives = &window.lives[run.lives.clone()];
                lives.iter().filter(|life| life.freed() > backward.lives.start).count()
            };
            let feeds = |run: &Run| run.feeds(window, backward) || alive(run) > SCALARS_KEPT;
            for (site, run) in calls() {
                if !trained.contains(&site) && !run.is(window, Meaning::Decodes) && feeds(run) {
                    trained.insert(site);
                    lines.insert(window.role(run.lives.start).calling_line);
                }
            }
            trained.extend(last_call.filter(|_| trained.is_empty()));
            let distinct: FxHashSet<_> = calls().map(|(site, _)| site).collect();
            distinct.into_iter().for_each(|site| *seen.entry(site).or_default() += 1);
            complete += 1;
        }
        let regular = seen.into_iter().filter(|(_, cycles)| 2 * cycles > complete);
        Self { trained, lines, regular: regular.map(|(site, _)| site).collect() }
    }

    fn is_part_of_training(&self, window: &Window, run: &Run, cycle_learns: bool) -> bool {
        let Some(site) = run.site() else { return true };
        let known = self.regular.contains(&site) || (cycle_learns && self.trained.contains(&site));
        // A function that has trained before may be called from a new place.
        let is_cut = window.died && run.lives.end == window.lives.len();
        let resumes = is_cut && self.lines.contains(&window.role(run.lives.start).calling_line);
        !run.is(window, Meaning::Evaluates) && (known || resumes || run.is(window, Meaning::Trains))
    }

    fn phase(&self, window: &Window, run: &Run) -> Phase {
        match run.work {
            Work::Backward => Phase::Backward,
            Work::Optimizer => Phase::Optimizer,
            Work::Call(_) if run.is(window, Meaning::Decodes) => Phase::Inference,
            Work::Call(site) if self.regular.contains(&site) && !self.trained.contains(&site) => {
                Phase::Inference
            }
            Work::Call(_) => Phase::Forward,
        }
    }
}

/// Steps among calls that no backward pass follows.
fn without_backward(window: &Window, calls: &[Run]) -> Vec<Draft> {
    let decodes = |run: &Run| run.is(window, Meaning::Decodes);
    let same_generation = |before: &Run, run: &Run| {
        let between = before.lives.end..run.lives.start;
        let leaves = |index| !window.role(index).is(Meaning::Decodes);
        let restarts = window.gave_up_before(before.lives.end)
            || (before.site() != run.site() && run.site() == calls[0].site());
        decodes(before) && decodes(run) && !between.into_iter().any(leaves) && !restarts
    };
    let mut groups: Vec<&[Run]> = calls.chunk_by(same_generation).collect();
    let mut kind = StepKind::Inference;
    if groups.len() == 1 && decodes(&calls[0]) {
        (groups, kind) = (calls.chunks(1).collect(), StepKind::Decoding);
    }

    // Several models may run in each step. The first of those that run most often opens it.
    let mut counts: FxHashMap<Option<PathId>, usize> = FxHashMap::default();
    groups.iter().for_each(|group| *counts.entry(group[0].site()).or_default() += 1);
    let most = counts.values().copied().max().unwrap_or(0);
    let opener = groups.iter().map(|group| group[0].site()).find(|site| counts[site] + 1 >= most);
    let mut drafts: Vec<Draft> = Vec::new();
    let mut opened = false;
    for group in groups {
        let opens = Some(group[0].site()) == opener;
        let runs = group.iter().map(|run| (Phase::Inference, run.lives.clone()));
        match drafts.last_mut() {
            Some(draft) if kind != StepKind::Decoding && !(opens && opened) => {
                draft.runs.extend(runs)
            }
            _ => drafts.push(Draft { kind, runs: runs.collect() }),
        }
        opened |= opens;
    }

    if let ([only], Some(last)) = (drafts.as_mut_slice(), calls.last())
        && (window.died || window.gave_up_before(last.lives.end))
        && !decodes(last)
        && !last.is(window, Meaning::Evaluates)
        && let Some(first_kept) = calls.iter().position(|run| keeps_a_graph(window, run, last))
    {
        only.kind = StepKind::Undecided;
        only.runs[first_kept..].iter_mut().for_each(|(phase, _)| *phase = Phase::Forward);
    }
    drafts
}

/// Without autograd, a forward pass holds about this many of its tensors at once at most.
const MOST_HELD_WITHOUT_GRAPH: usize = 12;
/// With autograd, at least one in this many is held, even under checkpointing.
const LEAST_HELD_WITH_GRAPH: usize = 64;

/// Whether a call's tensors pile up as autograd's do, or too few were made to tell.
fn keeps_a_graph(window: &Window, run: &Run, last: &Run) -> bool {
    let is_held = |index: &usize| {
        window.lives[*index].freed() >= last.lives.end && window.role(*index).holds.is_none()
    };
    let held = run.lives.clone().filter(is_held).count();
    let too_short = run.lives.end == last.lives.end && held * 2 >= run.lives.len();
    too_short || held > MOST_HELD_WITHOUT_GRAPH.max(run.lives.len() / LEAST_HELD_WITH_GRAPH)
}

/// Shares out all of a step's allocations. What precedes a backward pass is part of the forward one.
fn passes(window: &Window, draft: &Draft, lives: Range<usize>) -> Vec<Pass> {
    let mut starts: Vec<(Phase, usize)> = Vec::new();
    let mut done = lives.start;
    for (phase, run) in &draft.runs {
        let previous = starts.last().map(|(phase, _)| *phase);
        let is_plain = |index| window.role(index).activity == Activity::Plain;
        match phase {
            Phase::Backward
                if previous != Some(Phase::Forward) && (done..run.start).any(is_plain) =>
            {
                starts.extend([(Phase::Forward, done), (Phase::Backward, run.start)]);
            }
            Phase::Forward | Phase::Optimizer if previous == Some(*phase) => {}
            Phase::Forward => starts.push((*phase, done)),
            _ => starts.push((*phase, if starts.is_empty() { done } else { run.start })),
        }
        done = run.end;
    }
    let ends = starts.iter().skip(1).map(|(_, start)| *start).chain([lives.end]);
    let pass = |(&(phase, start), end): (&(Phase, usize), usize)| Pass {
        phase,
        start: window.lives[start].born,
        lives: start..end,
        layers: match phase {
            Phase::Forward | Phase::Inference => layers::find(window, start..end),
            _ => Vec::new(),
        },
    };
    starts.iter().zip(ends).map(pass).collect()
}
