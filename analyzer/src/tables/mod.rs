//! A capture as relational tables, read a chunk at a time. SQL and Parquet both draw on these.

mod columns;
mod context;
mod cursor;
mod lives;
pub(crate) mod outline;
mod sources;

pub(crate) use columns::TABLES;
pub(crate) use cursor::Cursor;

use crate::input::recording::Recording;
use context::LazyOutlines;
use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Instant;

/// A badly damaged file would bury the answer under its warnings.
const MAX_WARNINGS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cell<'a> {
    Null,
    Integer(i64),
    Text(&'a str),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Type {
    Integer,
    Text,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Heading {
    pub name: &'static str,
    pub kind: Type,
    pub about: &'static str,
    /// Its first value costs passes over the whole recording.
    pub costly: bool,
}

pub(crate) trait Table: Sync {
    fn name(&self) -> &'static str;
    fn about(&self) -> &'static str;
    fn headings(&self) -> Vec<Heading>;
    /// Gives at least the rows whose `timestamp` is in `window`, and skips what chunks it can.
    fn scan<'a>(&'a self, data: &'a Data, window: RangeInclusive<u64>) -> Box<dyn Cursor + 'a>;
}

/// What the tables are read from.
pub(crate) struct Data {
    recordings: Vec<Arc<Recording>>,
    /// One for each recording.
    outlines: Vec<Arc<LazyOutlines>>,
    deadline: Option<Instant>,
    warnings: Mutex<BTreeSet<String>>,
}

#[derive(Debug, thiserror::Error)]
#[error("the time limit was reached")]
pub(crate) struct TimedOut;

impl Data {
    pub fn new(recordings: &[Recording], deadline: Option<Instant>) -> Self {
        let recordings: Vec<_> = recordings.iter().cloned().map(Arc::new).collect();
        let lazy =
            |recording: &Arc<Recording>| Arc::new(LazyOutlines::new(recording.clone(), deadline));
        Self {
            outlines: recordings.iter().map(lazy).collect(),
            recordings,
            deadline,
            warnings: Mutex::default(),
        }
    }

    pub fn check_time(&self) -> Result<(), TimedOut> {
        self.deadline.is_none_or(|deadline| Instant::now() < deadline).then_some(()).ok_or(TimedOut)
    }

    /// The losses that scans have met, as whole sentences.
    pub fn warnings(&self) -> Vec<String> {
        let met = self.warnings.lock().map(|all| all.clone()).unwrap_or_default();
        let unread = self.outlines.iter().filter_map(|outlines| outlines.failure());
        met.into_iter().chain(unread.take(MAX_WARNINGS)).collect()
    }

    fn warn(&self, warning: String) {
        if let Ok(mut warnings) = self.warnings.lock()
            && warnings.len() < MAX_WARNINGS
        {
            warnings.insert(warning);
        }
    }
}
