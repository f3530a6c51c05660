//! The thread that asks NVML for each GPU's identity and use.
//!
//! While NVML is open, the driver cannot be upgraded, nor a GPU reset or repartitioned. So it is
//! open only while some process uses a GPU.

mod nvml;

pub use nvml::Identity;

use crate::drain::{Mailbox, Message};
use ingcap::{Coverage, Gpu, GpuSample, Missing, Note};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Neighbours change over seconds, and a reading takes a lock that the job's CUDA calls need too.
const INTERVAL: Duration = Duration::from_millis(250);
/// However often allocations fail, NVML gets this long between readings.
const LEAST_INTERVAL: Duration = Duration::from_millis(20);
/// NVML starts within this unless a GPU is broken, and then the job should not wait for it.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// Bridges the gap between the short processes of one job, and is less than an operator needs to
/// type the next command.
const IDLE_BEFORE_CLOSING: Duration = Duration::from_secs(2);
/// A driver that is being loaded takes seconds, and a failed start is not free.
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

pub fn list(library: Option<&Path>) -> Result<Vec<Gpu>, String> {
    Ok(nvml::identify(&nvml::open(library)?)?.into_iter().map(|it| it.identity.gpu).collect())
}

/// Dropping it ends the thread, which is never waited for: NVML can hang on a broken GPU.
pub struct Sampler {
    requests: mpsc::SyncSender<()>,
    started: mpsc::Receiver<()>,
}

impl Sampler {
    /// `is_wanted` says whether a recorded process is using a GPU, or may at any moment.
    pub fn start(
        library: Option<PathBuf>,
        mailbox: Mailbox,
        is_wanted: impl Fn() -> bool + Send + 'static,
    ) -> Self {
        let (requests, requested) = mpsc::sync_channel(1);
        let (starting, started) = mpsc::channel();
        let (is_wanted, starting) = (Box::new(is_wanted), Some(starting));
        let reader = Reader { library, mailbox, is_wanted, requested, starting, said: Vec::new() };
        std::thread::spawn(move || reader.run());
        Self { requests, started }
    }

    /// Waits a little for the first reading, so that it shows the GPU before the job.
    pub fn wait_until_started(&self) {
        let _ = self.started.recv_timeout(LONGEST_WAIT);
    }

    pub fn sample_now(&self) {
        let _ = self.requests.try_send(());
    }
}

struct Reader {
    library: Option<PathBuf>,
    mailbox: Mailbox,
    is_wanted: Box<dyn Fn() -> bool + Send>,
    requested: mpsc::Receiver<()>,
    /// Dropped after the first reading, or the first failure.
    starting: Option<mpsc::Sender<()>>,
    said: Vec<String>,
}

impl Reader {
    fn run(mut self) {
        loop {
            let mut next_try = Instant::now();
            if let Err(reason) = self.read_while_in_use() {
                let unknown = "the GPU's identity and its other users are unknown";
                self.say(Missing::GpuSamples, format!("{reason}, so until it works {unknown}."));
                next_try = Instant::now() + RETRY_INTERVAL;
            }
            self.starting = None;
            loop {
                let Some(was_requested) = self.wait() else { return };
                if (was_requested || (self.is_wanted)()) && Instant::now() >= next_try {
                    break;
                }
            }
        }
    }

    /// Gives whether a reading was asked for, or None once the recording has ended.
    fn wait(&self) -> Option<bool> {
        match self.requested.recv_timeout(INTERVAL) {
            Err(RecvTimeoutError::Disconnected) => None,
            outcome => Some(outcome.is_ok()),
        }
    }

    fn say(&mut self, missing: Missing, detail: String) {
        if !self.said.contains(&detail) {
            self.said.push(detail.clone());
            self.mailbox.send(Message::Note(Note::Coverage(Coverage { pid: 0, missing, detail })));
        }
    }

    fn read_while_in_use(&mut self) -> Result<(), String> {
        let nvml = nvml::open(self.library.as_deref())?;
        let gpus = nvml::identify(&nvml)?;
        self.mailbox.send(Message::Gpus(gpus.iter().map(|it| it.identity.clone()).collect()));
        if gpus.iter().any(|gpu| gpu.shares_host_memory) {
            let detail = "NVML gives no memory figures for this GPU, as where it shares the host's \
                          memory. Its total and free bytes are the host's, which all programs use.";
            self.say(Missing::Other, detail.into());
        }
        let mut last: Vec<Option<GpuSample>> = vec![None; gpus.len()];
        let (mut was_requested, mut last_used) = (false, Instant::now());
        while last_used.elapsed() < IDLE_BEFORE_CLOSING {
            for (gpu, last) in gpus.iter().zip(&mut last) {
                let Ok(sample) = gpu.sample() else {
                    *last = None;
                    continue;
                };
                let is_same = |it: &GpuSample| {
                    (it.free_bytes, &it.users) == (sample.free_bytes, &sample.users)
                };
                if was_requested || !last.as_ref().is_some_and(is_same) {
                    self.mailbox.send(Message::Sample(last.insert(sample).clone()));
                }
            }
            self.starting = None;
            if was_requested {
                std::thread::sleep(LEAST_INTERVAL);
            }
            let Some(requested) = self.wait() else { break };
            was_requested = requested;
            if (self.is_wanted)() || last.iter().flatten().any(|it| !it.users.is_empty()) {
                last_used = Instant::now();
            }
        }
        Ok(())
    }
}
