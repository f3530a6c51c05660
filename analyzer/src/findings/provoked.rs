//! Tells OOMs that a job provokes, to learn how much fits, from those that befall it.

use super::situation::{factor, shapes};
use crate::program::frameworks::{self, Meaning};
use crate::program::{Phase, Program, Step, StepKind};
use crate::timeline::{History, Position, Process, Timeline};

/// A search raises the batch by at least this factor at a time,
const RAISE: f64 = 1.2;
/// and has shown itself by this many raises.
const RAISES: usize = 2;
/// It tries one size for at most this many steps.
const STEPS_A_TRIAL: usize = 10;
/// The second pass is the first beside the gradients, so a batch that is too large fails by then.
const OPENING_PASSES: usize = 2;

/// Whether all of the job's OOMs belong to a search that it got through.
pub(super) fn is_search(
    timeline: &Timeline,
    history: &History,
    process: &Process,
    program: &Program,
) -> bool {
    let ooms = &history.ooms.kept;
    let Some((first, last)) = ooms.first().zip(ooms.last()) else { return false };
    let is_known = |stack| frameworks::any_means(timeline.symbols.frames(stack), Meaning::Searches);
    history.fatal().is_none()
        && (ooms.iter().all(|oom| is_known(oom.request().stack))
            || (!process.failed() && opens_the_job(program, history, first.mark.at, last.mark.at)))
}

/// Whether the job came to its first OOM by raising its batch, or met all of them before it settled
/// to work.
fn opens_the_job(program: &Program, history: &History, first: Position, last: Position) -> bool {
    let steps = || program.steps().iter().filter(|step| step.kind != StepKind::Loop);
    if steps().next().is_some_and(|step| step.number != Some(1)) {
        return false;
    }
    let before: Vec<&Step> = steps().filter(|step| step.end < first).collect();
    if before.len() > 1 {
        let shapes: Vec<_> = before.iter().map(|step| shapes(program, step)).collect();
        let trials = shapes.chunk_by(|a, b| factor(b, a) == Some(1.0));
        let raises = shapes.windows(2).filter_map(|pair| factor(&pair[1], &pair[0]));
        let changes: Vec<f64> = raises.filter(|&factor| factor != 1.0).collect();
        return changes.len() >= RAISES
            && changes.iter().all(|&factor| factor >= RAISE)
            && trials.map(<[_]>::len).all(|steps| steps <= STEPS_A_TRIAL);
    }
    // Accumulation makes a step of many passes, and the second step is the first with the optimizer's
    // state. Otherwise a job that has got through several passes was already at work.
    let passes = || steps().flat_map(|step| &step.passes).filter(|pass| pass.start < first);
    let calls = passes().filter(|pass| matches!(pass.phase, Phase::Forward | Phase::Inference));
    if calls.count() > OPENING_PASSES && !passes().any(|pass| pass.phase == Phase::Optimizer) {
        return false;
    }
    let between = |from: Position, to: Position| {
        steps().filter(|step| step.start > from && step.end < to).count()
    };
    let gaps = history.ooms.kept.windows(2).map(|pair| between(pair[0].mark.at, pair[1].mark.at));
    let longest_gap = gaps.max().unwrap_or(0);
    match steps().next() {
        // cuDNN's own probing is no search for a batch size.
        Some(_) if history.ooms.kept.iter().all(|oom| oom.retried_in_place) => false,
        Some(_) => longest_gap <= STEPS_A_TRIAL && steps().any(|step| step.start > last),
        // Without a model, only a request that is repeated ever smaller shows a search.
        None => {
            let mut pairs =
                history.ooms.kept.windows(2).map(|two| (two[0].request(), two[1].request()));
            history.ooms.count > 1 && pairs.all(|(a, b)| a.stack == b.stack && b.size < a.size)
        }
    }
}
