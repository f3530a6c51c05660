//! A recording's requests as a value that can be played any number of times.
//!
//! They are kept in memory if that takes little, as it does for a long job that repeats itself.
//! Otherwise they are read from the recording anew.

use super::baseline::Baseline;
use super::passage::{Cutter, Passage};
use super::requests::{Contents, Request};
use super::translate;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

/// Their list takes 32 MiB, and covers some billions of events.
const MOST_PASSAGES: usize = 1 << 22;
/// Where they are not kept, this many requests are held at a time.
const BATCH: usize = 1 << 15;

pub(super) struct Tape {
    kept: Option<Vec<Arc<Passage>>>,
    contents: Option<Contents>,
    /// The most tensors alive at once, as far as the recording has been read.
    tensors: usize,
}

impl Tape {
    pub fn new(baseline: &Baseline) -> Self {
        let mut kept = Vec::new();
        let contents = read(baseline, |passage, cutter| {
            kept.push(passage);
            let too_long = cutter.has_overflowed() || kept.len() > MOST_PASSAGES;
            if too_long { Break(()) } else { Continue(()) }
        });
        let tensors = if contents.is_some() { 0 } else { most_tensors(&kept) };
        Self { kept: contents.is_some().then_some(kept), contents, tensors }
    }

    /// Known once the requests have been read to their end.
    pub fn contents(&self) -> Option<&Contents> {
        self.contents.as_ref()
    }

    pub fn kept(&self) -> Option<&[Arc<Passage>]> {
        self.kept.as_deref()
    }

    /// For a tape that is not kept: at least this many tensors are alive at once.
    pub fn tensors(&self) -> usize {
        self.tensors
    }

    /// Reads the recording, and hands over its passages in batches until `take` returns false.
    pub fn stream(&mut self, baseline: &Baseline, mut take: impl FnMut(&[Arc<Passage>]) -> bool) {
        let (mut batch, mut requests) = (Vec::new(), 0);
        let contents = read(baseline, |passage, _| {
            requests += passage.requests.len();
            batch.push(passage);
            if requests < BATCH {
                return Continue(());
            }
            let wanted = take(&batch) || self.contents.is_none();
            (requests, batch) = (0, Vec::new());
            if wanted { Continue(()) } else { Break(()) }
        });
        take(&batch);
        self.contents = self.contents.take().or(contents);
    }
}

fn read(
    baseline: &Baseline,
    mut take: impl FnMut(Arc<Passage>, &Cutter) -> ControlFlow<()>,
) -> Option<Contents> {
    let mut cutter = Cutter::default();
    let contents = translate::read(baseline, |requests| {
        requests.iter().try_for_each(|&request| match cutter.push(request) {
            Some(passage) => take(passage, &cutter),
            None => Continue(()),
        })
    })?;
    let _ = take(cutter.finish(), &cutter);
    Some(contents)
}

/// Keys are as low as they can be, so the highest tells how many tensors were alive.
fn most_tensors(passages: &[Arc<Passage>]) -> usize {
    let keys = passages.iter().flat_map(|passage| &passage.requests).map(|request| match request {
        Request::Alloc(alloc) => alloc.tensor.key,
        Request::Inherit(tensor) => tensor.key,
        _ => 0,
    });
    keys.max().unwrap_or(0) as usize + 1
}
