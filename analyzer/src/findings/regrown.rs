//! Finds a tensor that is replaced by a larger one again and again, as by `torch.cat` in a loop.

use super::Evidence;
use super::culprits::Share;
use super::growth::Growth;
use super::situation::{factor, shapes};
use crate::program::{Category, Life, Program, StepKind};
use crate::timeline::Moment;
use crate::units::{SECOND, ratio};
use ingcap::StackId;
use rustc_hash::FxHashMap;

/// Inputs of random length grow this many times in a row about once in a thousand steps.
const FEWEST_TIMES: u64 = 5;
/// The old tensor goes within this many allocations of the new one. Tuples are replaced together.
const HANDOVER: usize = 8;

/// A line of tensors, each replaced by the next.
#[derive(Clone, Copy)]
struct Lineage {
    first: usize,
    times: u64,
}

/// The growth, and how many times its largest tensor was replaced.
pub(super) fn find(evidence: &Evidence, now: &Moment) -> Option<(Growth, u64)> {
    let (program, lives) = (&evidence.program, evidence.program.lives());
    let mut lineages: FxHashMap<usize, Lineage> = FxHashMap::default();
    for (index, life) in lives.iter().enumerate().filter(|(_, life)| life.freed() <= lives.len()) {
        let recent = life.freed().saturating_sub(HANDOVER).max(index + 1)..life.freed();
        let heirs = recent.filter(|&i| lives[i].stack == life.stack && lives[i].size > life.size);
        if let Some(heir) = heirs.min_by_key(|&heir| lives[heir].size) {
            let own = lineages.remove(&index).unwrap_or(Lineage { first: index, times: 0 });
            lineages.insert(heir, Lineage { times: own.times + 1, ..own });
        }
    }
    let mut lineages: Vec<_> = lineages.into_iter().collect();
    lineages.retain(|&(last, Lineage { first, times })| {
        times >= FEWEST_TIMES
            && lives[last].freed() >= lives.len()
            && lives[last].stack != StackId::NONE
            && lives[last].category != Category::KvCache
            && !follows_the_input(program, &lives[first], &lives[last])
    });
    lineages.sort_by_key(|&(last, _)| (std::cmp::Reverse(lives[last].size), last));
    let times = lineages.first()?.1.times;

    let mut largest_live: FxHashMap<StackId, u64> = FxHashMap::default();
    for block in now.live() {
        let largest = largest_live.entry(block.tensor.stack).or_default();
        *largest = block.size.max(*largest);
    }
    let mut growth = Growth { first_ns: u64::MAX, ..Growth::default() };
    for (last, Lineage { first, .. }) in lineages {
        let (first, last) = (&lives[first], &lives[last]);
        let Some(&held) = largest_live.get(&last.stack) else { continue };
        let (bytes, elapsed_ns) =
            (held.min(last.size), last.born.time_ns.abs_diff(first.born.time_ns));
        let began = evidence.history.sites.get(&last.stack).map(|site| site.first_ns);
        growth.shares.push(Share::one(last.stack, bytes));
        growth.bytes += bytes;
        growth.blocks += 1;
        growth.first_ns = growth.first_ns.min(began.unwrap_or(first.born.time_ns));
        growth.bytes_per_second += ratio(last.size - first.size, elapsed_ns) * SECOND as f64;
    }
    (growth.bytes > 0).then_some((growth, times))
}

/// Whether the tensor grew because the steps did, as the outputs for ever longer inputs do.
fn follows_the_input(program: &Program, first: &Life, last: &Life) -> bool {
    let steps = [first, last].map(|life| program.locate(life.born).step);
    let [Some(early), Some(late)] = steps else { return false };
    let input = factor(&shapes(program, late), &shapes(program, early)).unwrap_or(1.0);
    // Half of the tensor's growth is enough, since it may be quadratic in the input.
    late.kind == StepKind::Decoding || input * input >= ratio(last.size, first.size)
}
