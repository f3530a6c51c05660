//! Second thoughts on tensors that outlived their step: not all of them are a fault.

use super::frameworks::WORKSPACE_SIZES;
use super::{Category, Step, StepKind, Window};
use rustc_hash::FxHashMap;

/// What one line made once, and kept for good, is no leak: it is a library's workspace, or a table
/// that the model works out at its first call. What a failed attempt left is not excused.
pub(super) fn excuse_one_offs(window: &mut Window, steps: &[Step]) {
    let mut keepers: FxHashMap<u32, (usize, bool)> = FxHashMap::default();
    let inherited = steps.first().map_or(0..0, |step| 0..step.lives.start);
    let stretches = || [inherited.clone()].into_iter().chain(steps.iter().map(|s| s.lives.clone()));
    for (number, lives) in stretches().enumerate() {
        let failed = window.gave_up_before(lives.end);
        for life in window.lives[lives].iter().filter(|life| life.category == Category::Retained) {
            let excused = number > 0 && (!failed || WORKSPACE_SIZES.contains(&life.size));
            let (first, once) = keepers.entry(life.role).or_insert((number, excused));
            *once &= *first == number;
        }
    }
    let end = window.lives.len();
    // With fewer steps, a line has had no chance to do it twice.
    let had_chance = |number: usize| steps.len() > number + 1;
    for life in &mut window.lives[inherited.end..] {
        if life.category == Category::Retained
            && let Some(&(number, true)) = keepers.get(&life.role)
        {
            life.category = match WORKSPACE_SIZES.contains(&life.size) && life.freed() >= end {
                true if had_chance(number) => Category::Workspace,
                _ if had_chance(number) => Category::Other,
                _ => Category::Retained,
            };
        }
    }
}

/// In a loop that calls no model, a tensor that outlives its turn and is then freed may be in use
/// throughout, as a server's requests are. Nothing shows what it is for.
pub(super) fn excuse_long_lived(window: &mut Window, steps: &[Step]) {
    let Some(first) = steps.first().filter(|step| step.kind == StepKind::Loop) else { return };
    let last = window.lives.len() - 1;
    let mut freed_less_kept: FxHashMap<u32, i64> = FxHashMap::default();
    let lives = &window.lives[first.lives.start..];
    for life in lives.iter().filter(|life| life.category == Category::Retained) {
        *freed_less_kept.entry(life.role).or_default() +=
            if life.freed() > last { -1 } else { i64::from(!window.is_regrown(life)) };
    }
    for life in window.lives.iter_mut().filter(|life| life.category == Category::Retained) {
        if freed_less_kept.get(&life.role).is_some_and(|&balance| balance > 0) {
            life.category = Category::Other;
        }
    }
}
