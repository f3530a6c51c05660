//! Tells what each tensor of a step is for, from where it was made and how long it lived.

use super::frameworks::{Meaning, WORKSPACE_SIZES};
use super::roles::Activity;
use super::steps::{Pass, Step, StepKind};
use super::usual::Usual;
use super::{Category, Phase, Sizes, Window, setup, survivors};
use rustc_hash::{FxHashMap, FxHashSet};

/// A tensor that a backward pass holds across this many allocations and to its end is a gradient,
/// even if no parameter of its size is known. Its own temporaries are dropped within a few.
const GRADIENT_AGE: usize = 32;

/// Labels every life, and gives what is usual for tensors outside the window.
pub(super) fn label(window: &mut Window, steps: &[Step], first_step_ns: u64) -> Usual {
    let setup_end = steps.first().map_or(window.lives.len(), |step| step.lives.start);
    let setup_end = window.lives[..setup_end].partition_point(|l| l.born.time_ns < first_step_ns);
    let parameters = setup::label(window, setup_end);
    let mut labeller = Labeller {
        window,
        steps,
        parameters,
        gradients: Sizes::default(),
        usual: Usual::default(),
    };
    (0..steps.len()).for_each(|index| labeller.step(index));
    labeller.adopt_inherited(setup_end);

    let Labeller { window, parameters, gradients, mut usual, .. } = labeller;
    setup::adopt_differentiated(window, setup_end, gradients.without(&parameters));
    survivors::excuse_one_offs(window, steps);
    survivors::excuse_long_lived(window, steps);
    window.lives[..setup_end].iter().for_each(|life| usual.learn_if_new(life));
    steps.last().into_iter().flat_map(|step| &window.lives[step.lives.clone()]).for_each(|life| {
        usual.learn_if_new(life);
    });
    usual
}

struct Labeller<'a> {
    window: &'a mut Window,
    steps: &'a [Step],
    parameters: Sizes,
    /// The most that one backward pass has left of each size.
    gradients: Sizes,
    usual: Usual,
}

/// What the passes of one step have in common.
struct Bounds {
    end: usize,
    /// A tensor that is still alive here has outlived its step.
    horizon: Option<usize>,
    /// The recording ends in this step, so what is still alive may be about to go.
    is_last: bool,
}

impl Labeller<'_> {
    fn step(&mut self, index: usize) {
        let (step, next) = (&self.steps[index], self.steps.get(index + 1));
        // What a loop's variables hold is replaced by the time that the next forward pass returns.
        let horizon =
            next.map(|next| next.passes.first().map_or(next.lives.end, |p| p.lives.end - 1));
        let horizon = horizon.map(|horizon| horizon.min(self.window.lives.len() - 1));
        let bounds = Bounds { end: step.lives.end, horizon, is_last: next.is_none() };
        if step.passes.is_empty() {
            for life in step.lives.clone() {
                self.window.lives[life].category = self.plain(life, &bounds);
            }
        }
        let mut made = Sizes::default();
        for (at, pass) in step.passes.iter().enumerate() {
            let later = &step.passes[at + 1..];
            match pass.phase {
                Phase::Backward => self.backward(pass, &bounds, &mut made),
                Phase::Optimizer => self.optimizer(pass, &bounds),
                _ => self.forward(step, pass, later, &bounds),
            }
        }
        self.regrown(step, next);
        if !bounds.is_last {
            self.window.lives[step.lives.clone()].iter().for_each(|life| self.usual.learn(life));
        }
    }

    fn is_open(&self, index: usize, bounds: &Bounds) -> bool {
        bounds.is_last && self.window.lives[index].freed() >= bounds.end
    }

    fn outlives(&self, index: usize, bounds: &Bounds) -> bool {
        bounds.horizon.is_some_and(|horizon| self.window.lives[index].freed() > horizon)
    }

    /// For a tensor that is neither a model's nor an optimizer's.
    fn plain(&self, index: usize, bounds: &Bounds) -> Category {
        let (life, role) = (&self.window.lives[index], self.window.role(index));
        match role.holds {
            Some(category) => category,
            None if role.activity == Activity::Building => Category::Parameters,
            None if self.outlives(index, bounds) => Category::Retained,
            None if self.is_open(index, bounds) => {
                self.usual.of(life.stack, life.size).unwrap_or(Category::Temporaries)
            }
            None => Category::Temporaries,
        }
    }

    fn forward(&mut self, step: &Step, pass: &Pass, later: &[Pass], bounds: &Bounds) {
        let backward = later.iter().find(|pass| pass.phase == Phase::Backward);
        let backward = backward.filter(|_| pass.phase == Phase::Forward);
        let piling = self.piling_up(pass);
        let following = later.first().or_else(|| {
            self.steps
                .get(self.steps.partition_point(|s| s.lives.start <= step.lives.start))?
                .passes
                .first()
        });
        for index in pass.lives.clone() {
            let (life, role) = (&self.window.lives[index], self.window.role(index));
            let holds =
                role.holds.filter(|&c| c != Category::KvCache || pass.phase != Phase::Forward);
            let piles = life.freed() >= pass.lives.end && piling.contains(&life.role);
            let category = match (holds, backward) {
                (Some(category), _) => category,
                _ if role.activity == Activity::Building => Category::Parameters,
                _ if piles
                    && pass.phase == Phase::Inference
                    && is_swapped(life.freed(), following) =>
                {
                    Category::KvCache
                }
                _ if self.outlives(index, bounds) => Category::Retained,
                (_, Some(backward)) if !self.is_cut(backward) && self.is_workspace(index) => {
                    Category::Workspace
                }
                (_, Some(backward)) if life.freed() > backward.lives.start => Category::Activations,
                (_, Some(_)) => Category::Temporaries,
                _ if self.is_open(index, bounds) => {
                    let unlayered = pass.phase == Phase::Forward && pass.layer_of(index).is_none();
                    let guess = match piles || (unlayered && index + 1 < bounds.end) {
                        true => Category::Activations,
                        false => Category::Temporaries,
                    };
                    self.usual.of(life.stack, life.size).unwrap_or(guess)
                }
                _ if piles => Category::Activations,
                _ => Category::Temporaries,
            };
            self.window.lives[index].category = category;
        }
    }

    /// The roles whose tensors stay from more than one layer to the end of a pass.
    fn piling_up(&self, pass: &Pass) -> FxHashSet<u32> {
        let mut first_layer: FxHashMap<u32, usize> = FxHashMap::default();
        let mut piling = FxHashSet::default();
        for (number, layer) in pass.layers.iter().enumerate() {
            let lives = self.window.lives[layer.lives.clone()].iter();
            for life in lives.filter(|life| life.freed() >= pass.lives.end) {
                if *first_layer.entry(life.role).or_insert(number) != number {
                    piling.insert(life.role);
                }
            }
        }
        piling
    }

    /// `made` counts the gradients that the step's earlier passes left.
    fn backward(&mut self, pass: &Pass, bounds: &Bounds, made: &mut Sizes) {
        let end = pass.lives.end;
        let is_cut = self.is_cut(pass);
        let mut recomputed_until = end;
        let mut categories = vec![Category::Temporaries; pass.lives.len()];
        for (index, category) in pass.lives.clone().zip(&mut categories).rev() {
            let (life, role) = (&self.window.lives[index], self.window.role(index));
            if !(role.is(Meaning::Checkpoints) && role.is(Meaning::CallsModel)) {
                recomputed_until = index;
            } else if life.freed() > recomputed_until {
                *category = Category::Activations;
            }
            *category = role.holds.filter(|&c| c != Category::KvCache).unwrap_or(*category);
        }
        // Oldest first, since a temporary of a parameter's size is always a recent one.
        for (index, category) in pass.lives.clone().zip(categories) {
            let life = self.window.lives[index];
            let known = self.parameters.count(life.size).max(self.gradients.count(life.size));
            let has_owner = made.count(life.size) < known;
            // FSDP keeps a layer's gradients in one buffer, whose size no parameter has.
            let may_lack_owner = self.parameters.is_empty() || category == Category::Communication;
            let is_old = life.freed() > end || (may_lack_owner && end - index > GRADIENT_AGE);
            let is_gradient = life.freed() >= end
                && category != Category::Activations
                && self.window.role(index).activity != Activity::Plain
                && (has_owner || (is_old && !is_cut));
            self.window.lives[index].category = match is_gradient {
                true if !has_owner && self.is_workspace(index) => Category::Workspace,
                true => {
                    made.add(life.size);
                    Category::Gradients
                }
                false if self.window.role(index).activity == Activity::Plain => {
                    self.plain(index, bounds)
                }
                false => category,
            };
        }
        self.gradients.cover(made);
    }

    fn optimizer(&mut self, pass: &Pass, bounds: &Bounds) {
        for index in pass.lives.clone() {
            let (life, role) = (&self.window.lives[index], self.window.role(index));
            let category = match role.activity {
                Activity::Optimizing if self.outlives(index, bounds) => Category::Optimizer,
                Activity::Optimizing if self.is_open(index, bounds) => {
                    let guess = role.holds.unwrap_or(Category::Temporaries);
                    self.usual.of(life.stack, life.size).unwrap_or(guess)
                }
                Activity::Optimizing => Category::Temporaries,
                _ => self.plain(index, bounds),
            };
            self.window.lives[index].category = category;
        }
    }

    fn is_cut(&self, pass: &Pass) -> bool {
        self.window.died && pass.lives.end == self.window.lives.len()
    }

    fn is_workspace(&self, index: usize) -> bool {
        let life = &self.window.lives[index];
        WORKSPACE_SIZES.contains(&life.size) && life.freed() >= self.window.lives.len()
    }

    /// A tensor that lives until its line has made a larger one is a result that is being gathered.
    fn regrown(&mut self, step: &Step, next: Option<&Step>) {
        let Some(next) = next.filter(|next| next.kind != StepKind::Training) else { return };
        for index in step.lives.clone() {
            let life = self.window.lives[index];
            if life.category == Category::Temporaries
                && next.lives.contains(&life.freed().wrapping_sub(1))
                && self.window.is_regrown(&life)
            {
                self.window.lives[index].category = Category::Retained;
            }
        }
    }

    /// Labels what steps before the window left, as far as the window's own steps tell.
    fn adopt_inherited(&mut self, setup_end: usize) {
        let Some(first) = self.steps.first() else { return };
        let horizon = self.steps.get(1).map_or(first.lives.end, |second| second.lives.end) - 1;
        let mut gradients = self.gradients.clone();
        for index in setup_end..first.lives.start {
            let (life, role) = (self.window.lives[index], self.window.role(index));
            let usual = self.usual.of(life.stack, life.size);
            let stays = life.freed() > horizon;
            self.window.lives[index].category = match (role.holds, role.activity) {
                (Some(category), _) => category,
                (_, Activity::Building) => Category::Parameters,
                (_, Activity::Optimizing) if stays => Category::Optimizer,
                (_, Activity::Unrecorded) if stays => Category::Other,
                (_, Activity::Backward) if gradients.take(life.size) => Category::Gradients,
                _ if stays && self.is_workspace(index) && usual != Some(Category::Retained) => {
                    Category::Workspace
                }
                _ if stays && usual.is_some() => Category::Retained,
                _ => usual.unwrap_or(Category::Other),
            };
        }
    }
}

/// A cache of keys and values is replaced layer by layer in the next pass.
fn is_swapped(freed: usize, following: Option<&Pass>) -> bool {
    following.is_some_and(|pass| pass.layer_of(freed.saturating_sub(1)).is_some())
}
