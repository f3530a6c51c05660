//! The state in which a job ended badly, where no request was seen to fail.
//!
//! Not every CUDA call that takes memory is recorded, so such a job may still have run out.

use super::culprits::Share;
use crate::input::recording::Recording;
use crate::program::frameworks;
use crate::timeline::{History, Ledger, Mark, Moment, Process, Timeline};
use crate::units::{GIB, SECOND, ratio};

/// What a line drops on its way to the failing call is freed within this time of the last
/// allocation. Python takes longer than that to print a traceback and begin to tear down.
const SETTLED_NS: u64 = SECOND / 100;
/// A context, a library's kernels or NCCL's buffers take up to about this much,
const LIBRARY_BYTES: u64 = GIB;
/// though on a small card no more than this share.
const LIBRARY_SHARE: f64 = 0.05;
/// SIGHUP, SIGINT, SIGKILL and SIGTERM: someone else stopped the job.
const STOPPED_BY: [i32; 4] = [1, 2, 9, 15];
/// A shell reports a signal as this plus its number.
const SIGNALLED: i32 = 128;

pub(crate) struct Ending {
    pub moment: Moment,
    pub ledger: Ledger,
    /// Whether the job failed by itself.
    pub crashed: bool,
    /// A library other than PyTorch that called CUDA after the last allocation.
    pub last_caller: Option<Share>,
}

impl Ending {
    pub(super) fn read(
        recording: &Recording,
        timeline: &Timeline,
        history: &History,
        process: &Process,
    ) -> Option<Self> {
        let (_, exit) = process.exit.filter(|_| process.failed() && history.fatal().is_none())?;
        let last = history.last_allocation?;
        let at = timeline.position_at(recording, last.at.time_ns.saturating_add(SETTLED_NS));
        let moment = timeline.moments(recording, &[(history, at)]).pop()?;
        let signal = exit.signal.or(exit.code.map(|c| c - SIGNALLED));
        let last_window = last.at.time_ns / timeline.call_window_ns.max(1);
        let callers = (process.calls.iter())
            .filter(|((device, _), stats)| {
                *device == history.device && stats.windows.range(last_window..).next().is_some()
            })
            .flat_map(|(_, stats)| stats.sites.keys())
            .filter(|site| frameworks::package(timeline.symbols.string(site.library)).is_some());
        Some(Self {
            ledger: history.ledger(&Mark { at, counters: moment.counters, ..last }),
            moment,
            crashed: !exit.host_oom_kill && !signal.is_some_and(|s| STOPPED_BY.contains(&s)),
            last_caller: (callers.max_by_key(|site| (!site.nested, **site)))
                .map(|site| Share { library: site.library, ..Share::one(site.stack, 0) }),
        })
    }

    /// What the GPU had free, if that was too little for a library to count on.
    pub fn scarce(&self) -> Option<u64> {
        let total = self.ledger.total?;
        self.ledger.free.filter(|&free| free < LIBRARY_BYTES && ratio(free, total) < LIBRARY_SHARE)
    }
}
