//! The thread that empties an engine's ring and writes the capture.

mod allocator;
mod calls;
mod capture;
mod devices;
mod held;
mod host;
mod libraries;
mod lines;
mod processes;
mod stacks;
#[cfg(test)]
mod tests;

pub use processes::{Details, Environ};

use crate::engine::Feed;
use crate::gpus;
use crate::kernel::monotonic_ns;
use crate::status::Progress;
use capture::Capture;
use ingcap::Note;
use ingero_probes as abi;
use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

pub use capture::{Setup, read, text};

/// At a million events a second, the default ring takes about 180 ms to fill. Both are well within it.
const BUSY_SLEEP: Duration = Duration::from_millis(5);
const IDLE_SLEEP: Duration = Duration::from_millis(25);
/// With the sleeps, this bounds what `kill -9` can lose.
const FLUSH_NS: u64 = 500_000_000;
/// The period of the notes on CPU waits and pressure: long beside a time slice, short beside a stall.
const HOST_PERIOD_NS: u64 = 1_000_000_000;
/// A few milliseconds of work, so that a ring which never empties does not put off the flush.
const RECORDS_A_BATCH: usize = 8192;

/// A fact from another thread.
pub enum Message {
    Details(Box<Details>),
    Note(Note),
    /// A process has ended, whether or not its exit record found room in the ring.
    Gone(u32),
    /// The same, from an engine that has no exit records.
    Exit(ingcap::Exit),
    Gpus(Vec<gpus::Identity>),
    Sample(ingcap::GpuSample),
    Stop,
}

/// Stamps messages with the time, by which they are merged with the ring's records.
#[derive(Clone)]
pub struct Mailbox(mpsc::Sender<(u64, Message)>);

impl Mailbox {
    /// Gives false once the recording has ended.
    pub fn send(&self, message: Message) -> bool {
        self.0.send((monotonic_ns(), message)).is_ok()
    }
}

pub struct Inbox {
    receiver: mpsc::Receiver<(u64, Message)>,
    waiting: VecDeque<(u64, Message)>,
}

pub fn mailbox() -> (Mailbox, Inbox) {
    let (sender, receiver) = mpsc::channel();
    (Mailbox(sender), Inbox { receiver, waiting: VecDeque::new() })
}

impl Inbox {
    fn next_before(&mut self, time: u64) -> Option<(u64, Message)> {
        self.waiting.extend(self.receiver.try_iter());
        self.waiting.pop_front_if(|(sent, _)| *sent <= time)
    }
}

/// What other threads may know of the drain's work.
#[derive(Clone, Default)]
pub struct SharedProgress {
    counts: Arc<Mutex<Progress>>,
    gpu_is_in_use: Arc<AtomicBool>,
}

impl SharedProgress {
    pub fn get(&self) -> Progress {
        *self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, progress: Progress) {
        *self.counts.lock().unwrap_or_else(PoisonError::into_inner) = progress;
    }

    /// Whether a process that has used a GPU is still running.
    pub fn gpu_is_in_use(&self) -> bool {
        self.gpu_is_in_use.load(Ordering::Relaxed)
    }
}

/// Runs until [`Message::Stop`], or until the capture cannot be written.
pub fn run(
    feed: Box<dyn Feed>,
    inbox: Inbox,
    setup: Setup,
    progress: &SharedProgress,
) -> io::Result<()> {
    let host = host::Host::new(monotonic_ns());
    let capture = Capture::new(setup)?;
    let mut drain = Drain {
        feed,
        inbox,
        capture,
        host,
        stopped: false,
        counters: bytemuck::Zeroable::zeroed(),
    };
    let outcome = drain.until_stopped(progress);
    let mut last = drain.capture.progress();
    let store = drain.capture.store();
    let outcome = outcome.and_then(|()| drain.capture.finish());
    last.bytes = store.bytes_kept();
    progress.set(last);
    outcome
}

struct Drain {
    feed: Box<dyn Feed>,
    inbox: Inbox,
    capture: Capture,
    host: host::Host,
    stopped: bool,
    counters: abi::Counters,
}

impl Drain {
    fn until_stopped(&mut self, progress: &SharedProgress) -> io::Result<()> {
        self.capture.flush()?;
        let (mut flushed, mut sampled) = (monotonic_ns(), monotonic_ns());
        while !self.stopped {
            let began = monotonic_ns();
            let counters = self.feed.counters().unwrap_or(self.counters);
            let records = self.batch()?;
            let caught_up = records < RECORDS_A_BATCH;
            if caught_up {
                // All that happened before `began` has been through the ring by now.
                self.deliver(began)?;
                self.report_losses(counters)?;
            }
            if self.stopped || began - sampled >= HOST_PERIOD_NS {
                sampled = began;
                for note in self.host.sample(began, &self.feed.take_waits()) {
                    self.capture.note(if caught_up { began } else { 0 }, note)?;
                }
            }
            self.capture.stacks.age(&mut *self.feed, &mut self.capture.writer);
            if began - flushed >= FLUSH_NS {
                flushed = began;
                self.capture.flush()?;
            }
            self.capture.rotate_if_due()?;
            progress.set(self.capture.progress());
            let in_use = self.capture.processes.values().any(|process| process.has_events);
            progress.gpu_is_in_use.store(in_use, Ordering::Relaxed);
            if caught_up && !self.stopped {
                std::thread::sleep(if records > 0 { BUSY_SLEEP } else { IDLE_SLEEP });
            }
        }
        Ok(())
    }

    /// Gives the number of records taken.
    fn batch(&mut self) -> io::Result<usize> {
        let (mut count, mut record) = (0, Vec::new());
        while count < RECORDS_A_BATCH && !self.stopped && self.feed.next(&mut record) {
            let header: abi::Header = capture::read(&record);
            self.deliver(header.time)?;
            if !self.stopped {
                for message in self.feed.messages_in(&header, &record) {
                    accept(&mut self.capture, header.time, message)?;
                }
                self.capture.record(&header, &record)?;
            }
            count += 1;
        }
        Ok(count)
    }

    fn deliver(&mut self, time: u64) -> io::Result<()> {
        self.stopped = self.stopped || deliver(&mut self.inbox, &mut self.capture, time)?;
        Ok(())
    }

    fn report_losses(&mut self, now: abi::Counters) -> io::Result<()> {
        let before = std::mem::replace(&mut self.counters, now);
        self.capture.ring_has_lost(now.events as u32)?;
        self.capture
            .lost(now.threads - before.threads, "more threads used CUDA than the probes follow")?;
        if now.processes + now.wakeups > 0 && before.processes + before.wakeups == 0 {
            let detail =
                "Processes began faster than the recorder could follow, so some may be missing.";
            self.capture.coverage(0, ingcap::Missing::Other, detail)?;
        }
        Ok(())
    }
}

/// Hands over the messages sent up to `time`. Gives whether one of them was to stop.
fn deliver(inbox: &mut Inbox, capture: &mut Capture, time: u64) -> io::Result<bool> {
    while let Some((sent, message)) = inbox.next_before(time) {
        if accept(capture, sent, message)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives whether the message was to stop.
fn accept(capture: &mut Capture, sent: u64, message: Message) -> io::Result<bool> {
    match message {
        Message::Stop => return Ok(true),
        Message::Details(details) => capture.describe(sent, *details)?,
        Message::Note(Note::Coverage(gap)) => {
            capture.coverage(gap.pid, gap.missing, &gap.detail)?
        }
        Message::Note(note) => capture.note(sent, note)?,
        Message::Gone(pid) => capture.exit(sent, ingcap::Exit { pid, ..Default::default() })?,
        Message::Exit(exit) => capture.exit(sent, exit)?,
        Message::Gpus(gpus) => capture.gpus_found(sent, gpus)?,
        Message::Sample(sample) => capture.gpu_sample(sent, sample)?,
    }
    Ok(false)
}
