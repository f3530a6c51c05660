//! The recordings under examination, and the names of their allocators.

use crate::input::recording::Recording;
use crate::input::window::windows;
use crate::timeline::{Filter, History, Timeline};
use anyhow::{Context, Result, bail};
use ingcap::Source;
use rayon::prelude::*;
use serde::Serialize;

/// How many of the processes that a filter could have chosen are named.
const SUGGESTED: usize = 16;

/// Recordings with their timelines: what every report is made from.
pub(crate) struct Analysis<'a> {
    pub parts: Vec<(&'a Recording, Timeline)>,
    /// How many recordings had ended when the window of `--since` began.
    pub before_window: usize,
}

impl<'a> Analysis<'a> {
    /// `progress` hears of each batch of events read, from any thread.
    pub fn new(
        recordings: &'a [Recording],
        filter: &Filter,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Self> {
        let build = |(recording, since_ns): (&'a Recording, Option<u64>)| {
            Ok((
                recording,
                Timeline::build(recording, &Filter { since_ns, ..*filter }, progress)
                    .with_context(|| recording.name.clone())?,
            ))
        };
        let windows = windows(recordings, filter.since_ns);
        let before_window = recordings.len() - windows.len();
        let parts = windows.into_par_iter().map(build).collect::<Result<_>>()?;
        let analysis = Self { parts, before_window };
        if analysis.allocators().next().is_none()
            && (filter.pid.is_some() || filter.device.is_some())
        {
            let all = Self::new(
                recordings,
                &Filter { since_ns: filter.since_ns, ..Filter::default() },
                &|_| {},
            )?;
            let present: Vec<_> = all
                .allocators()
                .take(SUGGESTED)
                .map(|(_, a)| format!("--pid {} --device {}", a.pid, a.device))
                .collect();
            let present = if present.is_empty() {
                "none that used GPU memory".into()
            } else {
                present.join(", ")
            };
            bail!("no process and device match the filter; the capture has {present}");
        }
        Ok(analysis)
    }

    pub fn timelines(&self) -> impl Iterator<Item = &Timeline> {
        self.parts.iter().map(|(_, timeline)| timeline)
    }

    pub fn allocators(&self) -> impl Iterator<Item = (&Timeline, &History)> {
        self.timelines().flat_map(|timeline| {
            timeline.allocators.iter().map(move |allocator| (timeline, allocator))
        })
    }

    pub fn lost_events(&self) -> u64 {
        self.timelines().map(|timeline| timeline.lost_events).fold(0, u64::saturating_add)
    }

    pub fn who(&self, timeline: &Timeline, allocator: &History) -> Who {
        let info = &timeline.processes[allocator.process].info;
        let host = timeline
            .capture
            .as_ref()
            .map(|capture| capture.host.clone())
            .filter(|host| !host.is_empty());
        let mut label = match (info.rank(), timeline.source()) {
            (Some(rank), _) => format!("rank {rank}, device {}", allocator.device),
            (None, Source::Snapshot) => format!("device {}", allocator.device),
            (None, _) => format!("pid {}, device {}", allocator.pid, allocator.device),
        };
        if self.parts.len() > 1 {
            let first_host = self.parts[0].1.capture.as_ref().map(|capture| &capture.host);
            let distinct =
                self.timelines().any(|other| other.capture.as_ref().map(|c| &c.host) != first_host);
            label += &match host.as_ref().filter(|_| distinct) {
                Some(host) => format!(" on {host}"),
                None if timeline.source() == Source::Snapshot && !info.name.is_empty() => {
                    format!(" in {}", info.name)
                }
                None => format!(" in {}", timeline.name.rsplit(['/', '\\']).next().unwrap_or("")),
            };
        }
        Who { pid: allocator.pid, device: allocator.device, rank: info.rank(), host, label }
    }
}

/// Names a process and a device.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Who {
    pub pid: u32,
    pub device: u8,
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub label: String,
}
