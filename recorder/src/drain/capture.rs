//! The capture being written, and the way of each record into it.

use super::processes::Tracked;
use super::stacks::Stacks;
use crate::cli::Level;
use crate::status::Progress;
use crate::store::Store;
use crate::{gpus, kernel};
use ingcap::{Coverage, Event, Flags, Lost, Missing, Note, Op, Source, Writer};
use ingero_probes as abi;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::SystemTime;

/// Finer times would be most of a capture's size, and a probe itself takes longer than this.
const TIME_STEP_NS: u64 = 1000;

pub struct Setup {
    pub store: Store,
    pub level: Level,
    pub stacks: bool,
    /// The probes' clock at the capture's zero.
    pub zero: u64,
}

pub struct Capture {
    pub(super) writer: Writer<Store>,
    pub(super) stacks: Stacks,
    pub(super) processes: FxHashMap<u32, Tracked>,
    /// The identities of the latest processes to end.
    pub(super) ended: VecDeque<u64>,
    pub(super) gpus: Vec<gpus::Identity>,
    pub(super) samples: FxHashMap<String, ingcap::GpuSample>,
    pub(super) level: Level,
    pub(super) wants_stacks: bool,
    pub(super) progress: Progress,
    pub(super) zero: u64,
    store: Store,
    ring_lost: u32,
}

/// The structure at the start of a record.
pub fn read<T: bytemuck::Pod>(record: &[u8]) -> T {
    bytemuck::pod_read_unaligned(&record[..size_of::<T>()])
}

/// The text before the first NUL.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or(bytes)).into()
}

impl Capture {
    pub fn new(Setup { store, level, stacks, zero }: Setup) -> io::Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let about = ingcap::Capture {
            source: Source::Recorder,
            started_unix_ns: now.saturating_sub(kernel::monotonic_ns() - zero),
            host: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            kernel: kernel::release_name(),
            writer: concat!("ingero-record ", env!("CARGO_PKG_VERSION")).into(),
            cpus: std::thread::available_parallelism().map_or(0, |count| count.get() as u32),
        };
        let mut capture = Self {
            writer: Writer::new(store.clone(), RandomState::new().hash_one(now), about)?,
            stacks: Stacks::default(),
            processes: FxHashMap::default(),
            ended: VecDeque::new(),
            gpus: Vec::new(),
            samples: FxHashMap::default(),
            level,
            wants_stacks: stacks,
            progress: Progress::default(),
            store,
            zero,
            ring_lost: 0,
        };
        if level == Level::Driver {
            let detail =
                "Recorded with --level driver, so PyTorch's tensors and its cache are not shown.";
            capture.coverage(0, Missing::Tensors, detail)?;
        }
        if !stacks {
            capture.coverage(
                0,
                Missing::Stacks,
                "Recorded with --no-stack, so no Python line is known.",
            )?;
        }
        Ok(capture)
    }

    pub fn record(&mut self, header: &abi::Header, record: &[u8]) -> io::Result<()> {
        self.ring_has_lost(header.lost)?;
        match u32::from(header.kind) {
            abi::RECORD_ALLOCATOR => return self.allocator_record(&read(record)),
            abi::RECORD_CALL => return self.call_record(&read(record)),
            abi::RECORD_BYTES => return self.bytes_record(header, &record[size_of_val(header)..]),
            abi::RECORD_START => return self.start_record(&read(record)),
            abi::RECORD_EXIT => return self.exit_record(&read(record)),
            abi::RECORD_STACK => self.stacks.add_stack(record),
            abi::RECORD_CODE => self.stacks.add_code(record),
            abi::RECORD_MAPPING => {
                if let Some(process) = self.processes.get_mut(&header.pid) {
                    process.libraries.mapped(&read(record));
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn time(&self, monotonic_ns: u64) -> u64 {
        monotonic_ns.saturating_sub(self.zero) / TIME_STEP_NS * TIME_STEP_NS
    }

    /// An event with what every record says.
    pub(super) fn blank_event(&mut self, header: &abi::Header, stacks: abi::Stacks) -> Event {
        let flag = |bit, flag| if u32::from(header.flags) & bit != 0 { flag } else { Flags::NONE };
        let mut event = Event {
            time_ns: self.time(header.time),
            pid: header.pid,
            tid: header.tid,
            device: Some(header.device).filter(|&device| u32::from(device) != abi::NO_DEVICE),
            flags: flag(abi::FLAG_NESTED, Flags::NESTED)
                | flag(abi::FLAG_IN_EMPTY_CACHE, Flags::IN_EMPTY_CACHE)
                | flag(abi::FLAG_IN_GC, Flags::IN_GC),
            ..Event::default()
        };
        if stacks.own | stacks.backward != 0
            && let Some(layout) = self.processes.get(&header.pid).and_then(|process| process.layout)
        {
            event.stack = self.stacks.resolve(header.pid, layout, stacks, &mut self.writer);
            if stacks.backward != 0 {
                event.flags = event.flags | Flags::BORROWED_STACK;
            }
        }
        event
    }

    pub(super) fn event(&mut self, event: &Event) -> io::Result<()> {
        if !self.processes.get(&event.pid).is_some_and(|process| process.has_events) {
            self.before_first_event(event)?;
        }
        self.progress.events += 1;
        if let Some(process) = self.processes.get_mut(&event.pid) {
            process.held.apply(event);
        }
        if event.op == Op::Oom {
            self.incident();
        }
        self.writer.event(event)
    }

    /// Something ran out of memory, so the files around this moment are kept longest.
    pub(super) fn incident(&mut self) {
        self.progress.ooms += 1;
        self.store.mark_incident();
    }

    /// A time of 0 stands for that of the last thing written.
    pub fn note(&mut self, monotonic_ns: u64, note: Note) -> io::Result<()> {
        self.writer.note(self.time(monotonic_ns), note)
    }

    pub fn coverage(&mut self, pid: u32, missing: Missing, detail: &str) -> io::Result<()> {
        if pid != 0 && !self.processes.contains_key(&pid) {
            return Ok(());
        }
        self.note(0, Note::Coverage(Coverage { pid, missing, detail: detail.into() }))
    }

    /// Takes the probes' running count, which two threads may report out of order.
    pub fn ring_has_lost(&mut self, count: u32) -> io::Result<()> {
        let more = count.wrapping_sub(self.ring_lost) as i32;
        if more <= 0 {
            return Ok(());
        }
        self.ring_lost = count;
        self.lost(more as u64, "the ring buffer was full")
    }

    pub fn lost(&mut self, events: u64, cause: &str) -> io::Result<()> {
        if events == 0 {
            return Ok(());
        }
        self.progress.lost += events;
        self.note(0, Note::Lost(Lost { events, cause: cause.into() }))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }

    pub fn rotate_if_due(&mut self) -> io::Result<()> {
        if self.store.wants_next_file() {
            self.writer.rotate(self.store.clone())?;
            self.store.next_file();
        }
        Ok(())
    }

    pub fn progress(&self) -> Progress {
        let held = super::held::total(self.processes.values().map(|process| &process.held));
        Progress { bytes: self.store.bytes_kept(), held, ..self.progress }
    }

    pub fn store(&self) -> Store {
        self.store.clone()
    }

    pub fn finish(mut self) -> io::Result<()> {
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            self.say_what_it_lacked(pid)?;
        }
        self.writer.finish().map(drop)
    }
}
