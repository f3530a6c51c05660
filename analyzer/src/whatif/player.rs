//! Plays passages on one replay, and skips those whose result it knows.
//!
//! A passage that begins in the same allocator state as before ends in the same state, with the
//! same readings on the way. The simulator is then left where it is, and only the readings are
//! counted. When something new comes, it catches up on what it skipped, less every stretch that
//! led back to an earlier state. So a million equal steps cost it about two.

use super::Change;
use super::passage::Passage;
use super::replay::{Effect, Figures, Replay};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Enough for steps of several million requests, in a few MiB.
const MOST_KNOWN: usize = 1 << 14;

/// A fingerprint of the allocator's blocks.
type State = u64;

pub(super) struct Player {
    replay: Replay,
    change: Option<Change>,
    /// By passage and the state before it: its effect, and the state after it.
    known: FxHashMap<(u64, State), (Effect, State)>,
    /// The passages that the simulator has yet to see, each with the state before it.
    skipped: Vec<(Arc<Passage>, State)>,
    /// Where in `skipped` each of those states is.
    skipped_from: FxHashMap<State, usize>,
    /// The state after them.
    state: State,
}

impl Player {
    pub fn new(replay: Replay, change: Option<Change>) -> Self {
        let (known, skipped, skipped_from) = Default::default();
        Self { state: replay.fingerprint(), replay, change, known, skipped, skipped_from }
    }

    pub fn has_stopped(&self) -> bool {
        self.replay.has_stopped()
    }

    pub fn play(&mut self, passages: &[Arc<Passage>]) {
        for passage in passages {
            if self.has_stopped() {
                break;
            }
            match self.known.get(&(passage.id, self.state)) {
                Some(&(ref effect, after)) => {
                    self.replay.count(effect);
                    self.skip(passage, after);
                }
                None => self.learn(passage),
            }
        }
    }

    pub fn finish(mut self) -> Figures {
        self.catch_up();
        self.replay.finish()
    }

    fn skip(&mut self, passage: &Arc<Passage>, after: State) {
        self.skipped_from.insert(self.state, self.skipped.len());
        self.skipped.push((passage.clone(), self.state));
        if let Some(&start) = self.skipped_from.get(&after) {
            for (_, state) in self.skipped.drain(start..) {
                self.skipped_from.remove(&state);
            }
        }
        self.state = after;
    }

    fn learn(&mut self, passage: &Passage) {
        self.catch_up();
        let effect = self.simulate(passage);
        self.replay.count(&effect);
        let before = std::mem::replace(&mut self.state, self.replay.fingerprint());
        if effect.repeatable && self.known.len() < MOST_KNOWN {
            self.known.insert((passage.id, before), (effect, self.state));
        } else {
            self.known.clear();
        }
    }

    fn catch_up(&mut self) {
        self.skipped_from.clear();
        for (passage, _) in std::mem::take(&mut self.skipped) {
            self.simulate(&passage);
        }
        debug_assert_eq!(self.state, self.replay.fingerprint());
    }

    fn simulate(&mut self, passage: &Passage) -> Effect {
        match self.change {
            Some(change) => self.replay.simulate(&change.apply(&passage.requests)),
            None => self.replay.simulate(&passage.requests),
        }
    }
}

#[cfg(test)]
mod tests;
