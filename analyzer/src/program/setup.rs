//! Tells what the tensors from before the first step are for.

use super::roles::Activity;
use super::{Category, Sizes, Window};
use rustc_hash::FxHashSet;

/// Labels the lives before `end`, and gives the sizes of the parameters.
pub(super) fn label(window: &mut Window, end: usize) -> Sizes {
    let last = end.min(window.lives.len().saturating_sub(1));
    let stays = |index: usize| window.lives[index].freed() > last;
    let builders: FxHashSet<_> = (0..end)
        .map(|index| window.role(index))
        .filter(|role| role.activity == Activity::Building && role.in_constructor)
        .map(|role| role.caller)
        .collect();
    let category = |index: usize| {
        let role = window.role(index);
        match (role.holds, role.activity) {
            (Some(Category::Parameters), _) | (None, Activity::Building) => Category::Parameters,
            _ if !stays(index) => Category::Temporaries,
            (Some(category), _) => category,
            (_, Activity::Optimizing) => Category::Optimizer,
            // A model's own constructor may make a weight without any layer of PyTorch's.
            (_, Activity::Plain) if role.in_constructor && builders.contains(&role.caller) => {
                Category::Parameters
            }
            _ => Category::Other,
        }
    };
    let categories: Vec<Category> = (0..end).map(category).collect();
    let loaded: Vec<usize> = (0..end)
        .filter(|&index| window.role(index).activity == Activity::Loading && stays(index))
        .collect();
    window.lives.iter_mut().zip(categories).for_each(|(life, category)| life.category = category);

    let parameters = |window: &Window| -> Sizes {
        let kept = window.lives[..end].iter().filter(|life| life.freed() > last);
        kept.filter(|life| life.category == Category::Parameters).map(|life| life.size).collect()
    };
    // What a file held is the model, unless the model has tensors of its own to copy it into.
    let built = parameters(window);
    let bytes = |twins: bool| -> u64 {
        let sizes = loaded.iter().map(|&index| window.lives[index].size);
        sizes.filter(|size| (built.count(*size) > 0) == twins).sum()
    };
    let category = match bytes(true) > bytes(false) {
        true => Category::Retained,
        false if built.is_empty() && window.lives.len() > end => Category::Parameters,
        false => Category::Other,
    };
    loaded.into_iter().for_each(|index| window.lives[index].category = category);
    parameters(window)
}

/// A tensor with a gradient of its size is a parameter, however it was made.
pub(super) fn adopt_differentiated(window: &mut Window, end: usize, mut unmatched: Sizes) {
    for index in 0..end {
        let life = window.lives[index];
        if life.category == Category::Other && life.freed() > end && unmatched.take(life.size) {
            window.lives[index].category = Category::Parameters;
        }
    }
}
