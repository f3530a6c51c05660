//! Runs a scripted job on the simulator and records it. Running the same script under other
//! settings then gives the truth that a prediction is held to.

use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use crate::input::recording::Recording;
use crate::simulator::{Action, Key, OutOfMemory, Request, Simulator, Stats};
use crate::timeline::{Filter, Timeline};
use crate::units::{MIB, SECOND};
use crate::whatif::{Options, Replayer, WhatIf};
use ingcap::{
    Capture, Event, Exit, Gpu, GpuSample, GpuUser, MemoryCap, Note, Op, Process, Source, Writer,
};

const PID: u32 = 7;
pub const CARD_MIB: u64 = 16_000;

pub type Ended<T = ()> = Result<T, OutOfMemory>;

pub struct Job {
    pub stream: u64,
    pub pool: u64,
    /// The version that the capture names.
    pub torch: &'static str,
    pub since_ns: Option<u64>,
    allocator: Simulator,
    writer: Writer<Vec<u8>>,
    now_ns: u64,
    tensors: Vec<Event>,
    outside: u64,
}

impl Job {
    pub fn new(conf: &str) -> Self {
        Self::on(conf, "2.11.0")
    }

    pub fn on(conf: &str, torch: &'static str) -> Self {
        let version = Version::parse(torch).unwrap();
        let capture = Capture { source: Source::Synthetic, ..Capture::default() };
        let mut job = Self {
            stream: 0,
            pool: 0,
            torch,
            since_ns: None,
            allocator: Simulator::new(
                Settings::parse(conf, version).unwrap(),
                version,
                CARD_MIB * MIB,
            ),
            writer: Writer::new(Vec::new(), 1, capture).unwrap(),
            now_ns: 0,
            tensors: Vec::new(),
            outside: 0,
        };
        job.allocator.take_journal();
        job.note(Note::Settings(ingcap::Settings { pid: PID, text: conf.to_owned() }));
        job
    }

    pub fn note(&mut self, note: Note) {
        self.writer.note(self.now_ns, note).unwrap();
    }

    pub fn write(&mut self, op: Op, event: Event) {
        self.now_ns += SECOND;
        self.writer
            .event(&Event { op, time_ns: self.now_ns, pid: PID, device: Some(0), ..event })
            .unwrap();
    }

    fn write_journal(&mut self) {
        for action in self.allocator.take_journal() {
            let (memory, ops) = match action {
                Action::Obtained(memory) => (memory, [Op::SegmentAlloc, Op::SegmentMap]),
                Action::Released(memory) => (memory, [Op::SegmentFree, Op::SegmentUnmap]),
                Action::Completed(key) => {
                    self.write(Op::FreeCompleted, self.tensors[key as usize]);
                    continue;
                }
                Action::Refused(_) => continue,
            };
            let (address, size, stream, pool) =
                (memory.address, memory.size, memory.stream, memory.pool);
            self.write(
                ops[usize::from(memory.expandable)],
                Event { address, size, stream, pool, ..Event::default() },
            );
        }
    }

    fn free_bytes(&self) -> u64 {
        CARD_MIB * MIB - self.outside - self.stats().reserved
    }

    pub fn stats(&self) -> Stats {
        self.allocator.stats()
    }

    /// Someone else now holds `mib`, and the job looks at the free memory.
    pub fn share_with(&mut self, mib: u64) {
        self.outside = mib * MIB;
        self.allocator.set_capacity((CARD_MIB - mib) * MIB);
        self.now_ns += 100 * SECOND;
        self.write(
            Op::CudaMemGetInfo,
            Event { address: self.free_bytes(), size: CARD_MIB * MIB, ..Event::default() },
        );
    }

    /// NVML's reading, which tells the job's context from a neighbour.
    pub fn share_with_neighbour(&mut self, context_mib: u64, neighbour_mib: u64) {
        self.outside = (context_mib + neighbour_mib) * MIB;
        self.allocator.set_capacity(CARD_MIB * MIB - self.outside);
        let (uuid, total_bytes) = ("GPU-0".to_owned(), CARD_MIB * MIB);
        self.note(Note::Gpu(Gpu { uuid: uuid.clone(), total_bytes, ..Gpu::default() }));
        self.describe();
        let user = |pid, bytes| GpuUser { pid, bytes, matched: true, ..GpuUser::default() };
        let own = context_mib * MIB + self.stats().reserved;
        let users = vec![user(PID, own), user(PID + 1, neighbour_mib * MIB)];
        self.now_ns += 100 * SECOND;
        let (free_bytes, began_ns) = (self.free_bytes(), self.now_ns);
        self.note(Note::GpuSample(GpuSample { uuid, began_ns, used_bytes: 0, free_bytes, users }));
    }

    fn describe(&mut self) {
        let (torch, devices) = (self.torch.to_owned(), vec!["GPU-0".to_owned()]);
        self.note(Note::Process(Process { pid: PID, torch, devices, ..Process::default() }));
    }

    /// A library other than PyTorch's allocator gets the memory for the next segment.
    pub fn supply_from_library(&mut self, mib: u64) {
        let library = self.writer.string("cumem_allocator.so");
        self.write(Op::CuMemAlloc, Event { size: mib * MIB, library, ..Event::default() });
    }

    pub fn limit_to(&mut self, fraction: f64) {
        self.allocator.set_memory_fraction(fraction);
        self.note(Note::MemoryCap(MemoryCap {
            pid: PID,
            device: 0,
            fraction: Some(fraction),
            bytes: None,
        }));
    }

    pub fn alloc(&mut self, mib: u64) -> Ended<Key> {
        let (key, size, stream, pool) =
            (self.tensors.len() as Key, mib * MIB, self.stream, self.pool);
        let outcome = self.allocator.alloc(
            key,
            &Request { size, stream, pool, capturing: pool != 0, ..Request::default() },
        );
        self.write_journal();
        let event = Event {
            address: outcome.unwrap_or(self.free_bytes()),
            size,
            stream,
            pool,
            ..Event::default()
        };
        self.write(if outcome.is_ok() { Op::Alloc } else { Op::Oom }, event);
        self.tensors.push(event);
        outcome.map(|_| key)
    }

    /// Allocates and frees at once.
    pub fn scratch(&mut self, mib: u64) -> Ended {
        self.alloc(mib).map(|key| self.free(key))
    }

    pub fn free(&mut self, key: Key) {
        self.allocator.free(key);
        self.write(Op::FreeRequested, self.tensors[key as usize]);
        self.write(Op::FreeCompleted, self.tensors[key as usize]);
    }

    /// Frees a tensor that a stream which never catches up still uses.
    pub fn defer(&mut self, key: Key) {
        self.allocator.defer(key);
        self.write(Op::FreeRequested, self.tensors[key as usize]);
    }

    pub fn empty_cache(&mut self) {
        self.write(Op::EmptyCache, Event::default());
        self.allocator.empty_cache();
        self.write_journal();
    }

    /// A library asks the driver for more than is free.
    pub fn refused_outside(&mut self, mib: u64) {
        assert!(mib * MIB > self.free_bytes());
        self.write(Op::CuMemAlloc, Event { size: mib * MIB, result: 2, ..Event::default() });
    }

    /// Ends the job, and replays its capture.
    pub fn what_if(self, ended: Ended, options: &Options) -> anyhow::Result<WhatIf> {
        self.replay(ended, |mut replayer| replayer.search(options))
    }

    pub fn replay<T>(mut self, ended: Ended, ask: impl FnOnce(Replayer) -> T) -> T {
        self.describe();
        self.note(Note::Exit(Exit {
            pid: PID,
            code: Some(ended.is_err().into()),
            ..Exit::default()
        }));
        let recording = Recording::from_memory("job", self.writer.finish().unwrap()).unwrap();
        let timeline = Timeline::build(
            &recording,
            &Filter { since_ns: self.since_ns, ..Filter::default() },
            &|_| {},
        )
        .unwrap();
        ask(Replayer::new(&recording, &timeline, &timeline.allocators[0]))
    }
}
