//! What is inside each capture, and whether it is whole.

use super::{Analysis, SCHEMA_VERSION};
use ingcap::Source;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub(crate) struct Info {
    pub schema_version: u32,
    /// Nothing was lost or damaged.
    pub whole: bool,
    pub losses: Vec<String>,
    pub captures: Vec<CaptureInfo>,
}

#[derive(Debug, Serialize)]
pub(crate) struct CaptureInfo {
    pub name: String,
    /// `recorder`, `snapshot`, `synthetic` or `unknown`.
    pub source: &'static str,
    pub writer: String,
    pub host: String,
    pub kernel: String,
    /// RFC 3339.
    pub started: Option<String>,
    pub start_ns: u64,
    pub end_ns: u64,
    pub events: u64,
    pub lost_events: u64,
    pub chunks: usize,
    pub checkpoints: usize,
    /// As an `.ingcap`.
    pub bytes: u64,
    /// Whether the writer closed it. One that is still being written, or was cut, is not closed.
    pub closed: bool,
    pub gpus: Vec<GpuInfo>,
    /// Those that used the GPU.
    pub processes: Vec<ProcessInfo>,
    pub other_processes: usize,
    pub missing: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct GpuInfo {
    pub index: u32,
    pub name: String,
    pub uuid: String,
    pub total_bytes: u64,
    pub driver: String,
}

#[derive(Debug, Serialize)]
pub(crate) struct ProcessInfo {
    pub pid: u32,
    pub name: String,
    pub rank: Option<u32>,
    pub container: String,
    pub command: Vec<String>,
    pub python: String,
    pub torch: String,
    pub settings: Vec<String>,
    pub devices: Vec<u8>,
    pub allocations: u64,
    pub cuda_calls: u64,
    pub ooms: u64,
    pub exit_code: Option<i32>,
    pub exit_signal: Option<i32>,
}

/// `unread` is what opening the files already found damaged.
pub(crate) fn info(analysis: &Analysis, unread: &[String]) -> Info {
    let losses: Vec<String> = unread.iter().cloned().chain(analysis.losses()).collect();
    let captures = analysis.parts.iter().map(|(recording, timeline)| {
        let capture = timeline.capture.clone().unwrap_or_default();
        let mut missing: Vec<String> =
            timeline.coverage.iter().map(|coverage| coverage.detail.clone()).collect();
        let mut processes = Vec::new();
        for (index, process) in timeline.gpu_processes() {
            let own = || timeline.allocators.iter().filter(|allocator| allocator.process == index);

            missing.extend(process.coverage.iter().map(|coverage| coverage.detail.clone()));
            let (info, exit) =
                (process.info.clone(), process.exit.map(|(_, exit)| exit).unwrap_or_default());
            processes.push(ProcessInfo {
                pid: info.pid,
                rank: info.rank(),
                name: info.name,
                container: info.container,
                command: info.command,
                python: info.python,
                torch: info.torch,
                settings: process.settings.iter().map(|(_, text)| text.clone()).collect(),
                devices: own().map(|allocator| allocator.device).collect(),
                allocations: own().map(|allocator| allocator.allocations).sum(),
                cuda_calls: process.calls.values().map(|stats| stats.all.calls).sum(),
                ooms: own().map(|allocator| allocator.ooms.count).sum(),
                exit_code: exit.code,
                exit_signal: exit.signal,
            });
        }
        missing.sort();
        missing.dedup();
        let started =
            std::time::UNIX_EPOCH + std::time::Duration::from_nanos(capture.started_unix_ns);
        CaptureInfo {
            name: timeline.name.clone(),
            source: match capture.source {
                Source::Recorder => "recorder",
                Source::Snapshot => "snapshot",
                Source::Synthetic => "synthetic",
                _ => "unknown",
            },
            started: (capture.started_unix_ns > 0)
                .then(|| humantime::format_rfc3339_seconds(started).to_string()),
            writer: capture.writer,
            host: capture.host,
            kernel: capture.kernel,
            start_ns: timeline.start_ns,
            end_ns: timeline.end_ns,
            events: timeline.events,
            lost_events: timeline.lost_events,
            chunks: recording.whole().len(),
            checkpoints: recording
                .headers()
                .filter(|header| header.kind == ingcap::ChunkKind::Checkpoint)
                .count(),
            bytes: recording.whole().map(|chunk| recording.stored(chunk).len() as u64).sum(),
            closed: recording.headers().next_back().is_some_and(|header| header.closing),
            gpus: (timeline.gpus.values().cloned())
                .map(|g| GpuInfo {
                    index: g.index,
                    name: g.name,
                    uuid: g.uuid,
                    total_bytes: g.total_bytes,
                    driver: g.driver,
                })
                .collect(),
            other_processes: timeline.processes.len() - processes.len(),
            processes,
            missing,
        }
    });
    Info {
        schema_version: SCHEMA_VERSION,
        whole: losses.is_empty(),
        captures: captures.collect(),
        losses,
    }
}
