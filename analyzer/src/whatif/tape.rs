//! A recording's requests as a value that can be played any number of times.
//!
//! They are kept in memory if that takes little, and are otherwise read from the recording anew.

use super::baseline::Baseline;
use super::requests::{Contents, Request};
use super::translate;
use std::ops::ControlFlow;

/// About 56 MiB.
const MOST_KEPT: usize = 1 << 20;

pub(super) struct Tape {
    kept: Option<Vec<Request>>,
    contents: Option<Contents>,
}

impl Tape {
    pub fn new(baseline: &Baseline) -> Self {
        let mut kept = Vec::new();
        let contents = translate::read(baseline, |requests| {
            kept.extend_from_slice(requests);
            if kept.len() > MOST_KEPT { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        Self { kept: contents.is_some().then_some(kept), contents }
    }

    /// Known once the requests have been read to their end.
    pub fn contents(&self) -> Option<&Contents> {
        self.contents.as_ref()
    }

    /// Hands over the requests in batches. `take` returns whether it wants more.
    pub fn play(&mut self, baseline: &Baseline, mut take: impl FnMut(&[Request]) -> bool) {
        if let Some(kept) = &self.kept {
            take(kept);
            return;
        }
        let first_reading = self.contents.is_none();
        let contents =
            translate::read(baseline, |requests| match take(requests) || first_reading {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            });
        self.contents = self.contents.take().or(contents);
    }
}
