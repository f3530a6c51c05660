//! The engine that needs no privilege: a library that the loader puts into the job.
//!
//! The library is in `recorder/preload`. It finds its own way with the [`plan`] that it is given,
//! and describes its process through the [`ring`], so the job never waits for the recorder.

mod facts;
mod feed;
mod library;
mod plan;
mod ring;

/// `preload/shared.h`, as Rust.
#[allow(dead_code, reason = "some of it only the library uses")]
mod shared {
    use ingero_probes::{Interpreter, ProcessRecord};

    macro_rules! map_value {
        ($name:ident) => {};
    }
    include!("shared.rs");
}

use crate::discover::Options;
use crate::drain::{Mailbox, Message};
use crate::engine::{Engine, Feed};
use crate::job::{Environment, Owner};
use anyhow::{Context, Result};
use feed::{JobEnd, RingFeed};
use ingcap::{Coverage, Missing, Note};
use ring::{Reader, Segment};
use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;

const RING_VARIABLE: &str = "INGERO_RECORD_RING";
/// Blocks whose events were lost have unknown sizes, so PyTorch's totals are renewed this often.
const TICKS_BETWEEN_TOTALS: u64 = 10;
/// How long the end of a recording waits for the drain to notice which processes have gone.
const LAST_LOOK: Duration = Duration::from_secs(2);

const NOT_SEEN: [(Missing, &str); 2] = [
    (
        Missing::Host,
        "Recorded with the preload engine, which cannot see waits for a CPU or kills for lack of \
         host memory.",
    ),
    (
        Missing::Other,
        "The preload engine misses a process that drops LD_PRELOAD, and a CUDA call that the \
         loader does not route. Their memory shows only in the GPU's totals.",
    ),
];

struct Preload {
    segment: Arc<Segment>,
    library: PathBuf,
    job: u32,
    shortages: PipeReader,
    job_end: mpsc::Sender<JobEnd>,
    ticks: u64,
    lost_events: u64,
}

pub fn start(
    options: Options,
    buffer_bytes: u32,
    owner: Option<&Owner>,
    environment: &Environment,
    mailbox: Mailbox,
) -> Result<(Box<dyn Engine>, Box<dyn Feed>)> {
    let library = library::install(owner, environment)?;
    let segment = Arc::new(new_segment(options, buffer_bytes, owner)?);
    for (missing, detail) in NOT_SEEN {
        let gap = Coverage { pid: 0, missing, detail: detail.into() };
        mailbox.send(Message::Note(Note::Coverage(gap)));
    }
    let (shortages, alarm) =
        nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC | nix::fcntl::OFlag::O_NONBLOCK)?;
    let (job_end, job_ends) = mpsc::channel();
    let feed = RingFeed::new(Reader::new(segment.clone()), mailbox, alarm.into(), job_ends);
    let shortages = shortages.into();
    let engine = Preload { segment, library, job: 0, shortages, job_end, ticks: 0, lost_events: 0 };
    Ok((Box::new(engine), Box::new(feed)))
}

fn new_segment(options: Options, buffer_bytes: u32, owner: Option<&Owner>) -> Result<Segment> {
    let plan = plan::new(options, buffer_bytes)?;
    Segment::create(&plan, owner)
        .context("cannot make the System V shared memory that events pass through")
}

/// Proves that the library can be put in place and memory shared, and gives the library's path.
pub fn try_starting() -> Result<PathBuf> {
    let options = Options { level: crate::cli::Level::Tensor, stacks: true, may_pause: false };
    new_segment(options, 256 << 10, None)?;
    library::install(None, &std::env::vars_os().collect())
}

impl Engine for Preload {
    fn prepare(&mut self, command: &mut Command) -> Result<()> {
        let others = command.get_envs().find(|(name, _)| *name == "LD_PRELOAD");
        let list = library::added_to(others.and_then(|(_, value)| value), &self.library);
        command.env("LD_PRELOAD", list).env(RING_VARIABLE, self.segment.address());
        Ok(())
    }

    fn begin(&mut self, job: Option<u32>) {
        self.job = job.unwrap_or(0);
    }

    fn wakeups(&self) -> BorrowedFd<'_> {
        self.shortages.as_fd()
    }

    fn handle_wakeups(&mut self) -> bool {
        let mut any = false;
        while self.shortages.read(&mut [0; 256]).is_ok_and(|count| count > 0) {
            any = true;
        }
        any
    }

    fn tick(&mut self, lost_events: u64) {
        self.ticks += 1;
        let newly_lost = std::mem::replace(&mut self.lost_events, lost_events) != lost_events;
        if newly_lost || (lost_events > 0 && self.ticks.is_multiple_of(TICKS_BETWEEN_TOTALS)) {
            self.segment.control().totals_round.fetch_add(1, Ordering::Release);
        }
    }

    fn follows_any(&self) -> bool {
        true
    }

    fn job_ended(&mut self, status: ExitStatus) {
        let (noted, was_noted) = mpsc::channel();
        if self.job_end.send(JobEnd { pid: self.job, status, noted }).is_ok() {
            let _ = was_noted.recv_timeout(LAST_LOOK);
        }
    }

    fn stop(self: Box<Self>) {
        self.segment.control().closed.store(1, Ordering::Release);
    }
}
