//! What the capture lacks, and how far to trust the replay.

use super::Analysis;
use crate::findings::{Culprit, Role, Share};
use crate::input::recording::Gap;
use crate::timeline::{Ignored, Timeline};
use crate::whatif::{self, WhatIf};
use ingcap::Source;

/// Gaps beyond these are only counted.
const LISTED_GAPS: usize = 5;

#[derive(Debug, Clone)]
pub(crate) enum Caveat {
    Lost {
        recording: String,
        loss: Loss,
    },
    /// In the capture's own words.
    Stated(String),
    EndedBeforeWindow(usize),
    OnlyCalls,
    SettingsIgnored(Ignored),
    /// `by` made the last such call.
    HostMemoryRefused {
        times: u64,
        by: Culprit,
    },
    Replay(whatif::Caveat),
}

#[derive(Debug, Clone)]
pub(crate) enum Loss {
    Gap(Gap),
    MoreGaps(u64),
    /// Events that the recorder could not keep up with.
    Dropped(u64),
    BeforeWindow,
    /// Events with an address or a size that no GPU has.
    Impossible(u64),
    OpeningCheckpoint,
}

impl Analysis<'_> {
    /// What was lost. With any of these, a report is partial.
    pub fn damage(&self) -> Vec<Caveat> {
        let lost = |timeline: &Timeline| {
            let recording = timeline.name.clone();
            let named = move |loss| Caveat::Lost { recording: recording.clone(), loss };
            losses(timeline).into_iter().map(named)
        };
        let earlier =
            (self.before_window > 0).then_some(Caveat::EndedBeforeWindow(self.before_window));
        self.timelines().flat_map(lost).chain(earlier).collect()
    }
}

fn losses(timeline: &Timeline) -> Vec<Loss> {
    let mut all: Vec<_> = timeline.gaps.iter().take(LISTED_GAPS).cloned().map(Loss::Gap).collect();
    if timeline.gaps.len() > LISTED_GAPS {
        all.push(Loss::MoreGaps((timeline.gaps.len() - LISTED_GAPS) as u64));
    }
    let in_gaps = timeline.gaps.iter().map(|gap| gap.events).fold(0, u64::saturating_add);
    if timeline.lost_events > in_gaps {
        all.push(Loss::Dropped(timeline.lost_events - in_gaps));
    } else if timeline.lost_earlier {
        all.push(Loss::BeforeWindow);
    }
    if timeline.impossible_events > 0 {
        all.push(Loss::Impossible(timeline.impossible_events));
    }
    if timeline.capture.is_none() {
        all.push(Loss::OpeningCheckpoint);
    }
    all
}

pub(super) fn caveats(analysis: &Analysis, replay: Option<&WhatIf>) -> Vec<Caveat> {
    let mut all = analysis.damage();
    for timeline in analysis.timelines() {
        // A process with no GPU memory, such as a launcher, lacks everything and needs none of it.
        let mut relevant: Vec<_> = timeline.gpu_processes().map(|(_, process)| process).collect();
        if relevant.is_empty() {
            relevant.extend(&timeline.processes);
        }
        let of_processes = relevant.into_iter().flat_map(|process| &process.coverage);
        let stated = timeline.coverage.iter().chain(of_processes);
        all.extend(stated.map(|coverage| Caveat::Stated(coverage.detail.clone())));
        if timeline.source() != Source::Snapshot
            && timeline.allocators.iter().any(|history| !history.has_tensors)
            && all.is_empty()
        {
            all.push(Caveat::OnlyCalls);
        }
        let ignored = timeline.gpu_processes().filter_map(|(_, process)| process.ignored.clone());
        all.extend(ignored.map(Caveat::SettingsIgnored));
        all.extend(timeline.allocators.iter().find_map(|history| {
            let last = history.host_refusals.kept.last()?;
            let share = Share { library: last.library, ..Share::one(last.stack, last.size) };
            let by = Culprit::new(timeline, Role::Refused, share);
            Some(Caveat::HostMemoryRefused { times: history.host_refusals.count, by })
        }));
    }
    all.extend(replay.iter().flat_map(|what_if| &what_if.caveats).copied().map(Caveat::Replay));
    all
}
