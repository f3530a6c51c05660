//! Follows growing captures, and says how each allocator stands.

mod job;
mod trend;
pub(crate) mod view;

use crate::diagnosis::Analysis;
use crate::input::recording::Recording;
use crate::input::tail::Tail;
use crate::report::SCHEMA_VERSION;
use anyhow::{Context, Result};
use job::Job;
use std::path::Path;
use view::{Status, View};

pub(crate) struct Watcher {
    tail: Tail,
    jobs: Vec<Job>,
}

impl Watcher {
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self { tail: Tail::new(path)?, jobs: Vec::new() })
    }

    /// Reads what has been written since the last call.
    pub fn look(&mut self) -> Result<View> {
        let id = |recording: &Recording| recording.header(0).capture_id;
        let (mut grown, mut has_begun) = (Vec::new(), false);
        for recording in self.tail.poll() {
            grown.push(id(&recording));
            match self.jobs.iter_mut().find(|job| id(&job.recording) == id(&recording)) {
                Some(job) => job.recording = recording,
                None => {
                    has_begun |= !recording.is_closed();
                    self.jobs.push(Job::new(recording));
                }
            }
        }
        // A folder keeps old recordings. They are shown only while nothing newer has begun.
        if has_begun {
            let closed = self.jobs.extract_if(.., |job| job.recording.is_closed());
            closed.for_each(|job| self.tail.forget(id(&job.recording)));
        }
        for job in &mut self.jobs {
            let outcome = if grown.contains(&id(&job.recording)) { job.follow() } else { Ok(()) };
            outcome
                .and_then(|()| job.study_if_due())
                .with_context(|| job.recording.name.clone())?;
        }
        Ok(self.view())
    }

    fn view(&mut self) -> View {
        // Naming an allocator takes an analysis of them all, so the jobs lend it their timelines.
        let timelines: Vec<_> =
            self.jobs.iter_mut().map(|job| std::mem::take(&mut job.timeline)).collect();
        let parts = self.jobs.iter().map(|job| &job.recording).zip(timelines).collect();
        let analysis = Analysis { parts, before_window: 0 };
        let jobs = self.jobs.iter().enumerate();
        let mut allocators: Vec<_> =
            jobs.flat_map(|(i, job)| view::watched(job, &analysis, i)).collect();
        allocators.sort_by_key(|each| {
            (!matches!(each.status, Status::Running | Status::Oom), each.who.rank)
        });
        let timelines: Vec<_> = analysis.parts.into_iter().map(|(_, timeline)| timeline).collect();
        self.jobs.iter_mut().zip(timelines).for_each(|(job, timeline)| job.timeline = timeline);
        View {
            schema_version: SCHEMA_VERSION,
            finished: !self.jobs.is_empty()
                && self.jobs.iter().all(|job| job.recording.is_closed()),
            silence_ns: self.jobs.iter().map(|job| job.silence().as_nanos() as u64).min(),
            incomplete: self.jobs.iter().any(|job| job.lost_events),
            allocators,
        }
    }
}
