//! What tensors from a stack usually are, for those whose own life was not read to its end.

use super::{Category, Life};
use ingcap::StackId;
use rustc_hash::FxHashMap;

/// How many tensors were of each category.
type Votes = [u32; Category::ALL.len()];

#[derive(Debug, Default)]
pub(super) struct Usual {
    by_size: FxHashMap<(StackId, u64), Votes>,
    by_stack: FxHashMap<StackId, Votes>,
}

impl Usual {
    pub fn learn(&mut self, life: &Life) {
        self.by_size.entry((life.stack, life.size)).or_default()[life.category as usize] += 1;
        self.by_stack.entry(life.stack).or_default()[life.category as usize] += 1;
    }

    pub fn learn_if_new(&mut self, life: &Life) {
        if !self.by_size.contains_key(&(life.stack, life.size)) {
            self.learn(life);
        }
    }

    pub fn of(&self, stack: StackId, size: u64) -> Option<Category> {
        let votes = self.by_size.get(&(stack, size)).or_else(|| self.by_stack.get(&stack))?;
        Category::ALL.into_iter().rev().max_by_key(|&category| votes[category as usize])
    }
}
