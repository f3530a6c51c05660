//! What a capture lacks.

use crate::diagnosis::{Analysis, Caveat, Loss};
use crate::timeline::Ignored;
use crate::units::{bytes, counted, duration};
use std::fmt::{Display, Formatter, Result};

impl Display for Loss {
    fn fmt(&self, out: &mut Formatter) -> Result {
        match self {
            Self::Gap(gap) => write!(
                out,
                "{} lost between {} and {} ({}).",
                counted(gap.events, "event"),
                duration(gap.time_ns.start),
                duration(gap.time_ns.end),
                gap.cause
            ),
            Self::MoreGaps(gaps) => write!(out, "{} more like that.", counted(*gaps, "gap")),
            Self::Dropped(events) => write!(
                out,
                "the recorder dropped {}, so totals after that may be off.",
                counted(*events, "event")
            ),
            Self::BeforeWindow => {
                write!(out, "events were lost before this window, so totals may be off.")
            }
            Self::Impossible(events) => write!(
                out,
                "{} with an impossible address or size had to be left out.",
                counted(*events, "event")
            ),
            Self::OpeningCheckpoint => write!(
                out,
                "its opening checkpoint is lost, and with it what was live at the start."
            ),
        }
    }
}

impl Display for Caveat {
    fn fmt(&self, out: &mut Formatter) -> Result {
        match self {
            Self::Lost { recording, loss } => write!(out, "{recording}: {loss}"),
            Self::Stated(detail) => out.write_str(detail),
            Self::EndedBeforeWindow(recordings) => write!(
                out,
                "{} ended before the window that --since chose, and went unexamined.",
                counted(*recordings as u64, "recording")
            ),
            Self::SettingsIgnored(Ignored::UnreadVariable { text, torch }) => write!(
                out,
                "PYTORCH_ALLOC_CONF={text} had no effect: PyTorch {torch} does not read that \
                 variable for CUDA. Set PYTORCH_CUDA_ALLOC_CONF instead."
            ),
            Self::SettingsIgnored(Ignored::Contradicted { text }) => write!(
                out,
                "The job was started with {text}, but its allocator used no expandable segments. \
                 Its code may have turned them off, or this platform may lack them."
            ),
            Self::HostMemoryRefused { times, by } => write!(
                out,
                "CUDA answered \"out of memory\" to {} for pinned memory, the last for {} at {}. \
                 That is the host's RAM and not the GPU's, so no figure here includes it.",
                counted(*times, "request"),
                bytes(by.bytes),
                by.location()
            ),
            Self::OnlyCalls => {
                out.write_str("Where no tensor events were recorded, only CUDA calls are shown.")
            }
            Self::Replay(caveat) => caveat.fmt(out),
        }
    }
}

impl Analysis<'_> {
    /// What was lost, as sentences.
    pub fn losses(&self) -> Vec<String> {
        self.damage().iter().map(Caveat::to_string).collect()
    }
}
