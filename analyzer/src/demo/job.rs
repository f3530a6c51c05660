//! A make-believe job. It drives the simulator and writes what the recorder would have seen.

use crate::allocator::rules;
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use crate::simulator::{Action, Key, Memory, Request, Simulator};
use crate::units::{MIB, SECOND};
use ingcap::{
    Capture, Event, Exit, Flags, Frame, Gpu, GpuSample, GpuUser, MemoryCap, Note, Op, Source,
    StackId, StringId, Writer,
};
use std::collections::BTreeMap;
use std::io::{self, Write};

/// An H100's memory, as CUDA reports it.
pub const GPU_BYTES: u64 = 85_017_493_504;
const CONTEXT_BYTES: u64 = 620 * MIB;
const PACKAGES: &str = "/opt/venv/lib/python3.12/site-packages";
const INSTALLED: [&str; 3] = ["torch/", "transformers/", "accelerate/"];
const FIRST_PID: u32 = 4100;

#[derive(Debug, Clone, Copy)]
pub struct Tensor {
    key: Key,
    event: Event,
}

/// One process for each GPU. All methods act on the current one.
pub struct Job<W: Write> {
    pub rng: fastrand::Rng,
    pub now_ns: u64,
    /// The stream and the private pool of the allocations that follow.
    pub stream: u64,
    pub pool: u64,
    writer: Writer<W>,
    /// The first error in writing, which `finish` reports.
    written: io::Result<()>,
    allocator_library: StringId,
    ranks: Vec<Rank>,
    current: usize,
}

struct Rank {
    simulator: Simulator,
    next_key: Key,
    free_keys: Vec<Key>,
    lowest_address: u64,
    pending: BTreeMap<Key, Tensor>,
    direct: u64,
    next_direct: u64,
    neighbour: u64,
    sampled: (u64, u64),
}

impl<W: Write> Job<W> {
    pub fn new(out: W, seed: u64, ranks: u32) -> io::Result<Self> {
        let capture = Capture {
            source: Source::Synthetic,
            writer: "ingero-analyze demo".into(),
            cpus: 4,
            ..Capture::default()
        };
        let mut writer = Writer::new(out, seed, capture)?;
        let allocator_library = writer.string(&format!("{PACKAGES}/torch/lib/libc10_cuda.so"));
        let rng = fastrand::Rng::with_seed(seed);
        let mut job = Self {
            rng,
            now_ns: 0,
            stream: 0,
            pool: 0,
            writer,
            written: Ok(()),
            allocator_library,
            ranks: Vec::new(),
            current: 0,
        };
        for rank in 0..ranks {
            job.current = rank as usize;
            job.ranks.push(Rank {
                simulator: Simulator::new(Settings::default(), Version::v2(11), GPU_BYTES),
                next_key: 0,
                free_keys: Vec::new(),
                lowest_address: 0x7f00_0000_0000,
                pending: BTreeMap::new(),
                direct: 0,
                next_direct: 0x1000_0000_0000,
                neighbour: 0,
                sampled: (0, 0),
            });
            // The journal is kept from the first time that it is taken.
            job.rank().simulator.take_journal();
            let name = "Synthetic 80GB".into();
            job.note(Note::Gpu(Gpu {
                uuid: job.uuid(),
                index: rank,
                name,
                total_bytes: GPU_BYTES,
                driver: String::new(),
            }));
            job.note(Note::Process(ingcap::Process {
                pid: job.pid(),
                identity: 1,
                name: "python".into(),
                command: vec!["python".into(), "train.py".into()],
                environment: (ranks > 1)
                    .then(|| ("RANK".into(), rank.to_string()))
                    .into_iter()
                    .collect(),
                python: "3.12".into(),
                torch: "2.11.0".into(),
                backend: "native".into(),
                devices: vec![job.uuid()],
                ..Default::default()
            }));
            job.note(Note::Settings(ingcap::Settings { pid: job.pid(), text: String::new() }));
            job.wait(10_000_000);
        }
        job.current = 0;
        Ok(job)
    }

    pub fn switch_to(&mut self, rank: u32) {
        self.current = rank as usize;
    }

    pub fn pid(&self) -> u32 {
        FIRST_PID + self.current as u32
    }

    /// Frames as `file:line:function`, innermost first. Files of PyTorch and the frameworks are installed ones.
    pub fn stack(&mut self, frames: &[&str]) -> StackId {
        frames.iter().rev().fold(StackId::NONE, |caller, frame| {
            let mut parts = frame.splitn(3, ':');
            let (file, line, function) =
                (parts.next().unwrap_or(""), parts.next(), parts.next().unwrap_or(""));
            let installed = INSTALLED.iter().any(|package| file.starts_with(package));
            let file = if installed { format!("{PACKAGES}/{file}") } else { file.into() };
            let frame = Frame {
                file: &file,
                line: line.and_then(|line| line.parse().ok()).unwrap_or(0),
                function,
            };
            let (file, function) =
                (self.writer.string(frame.file), self.writer.string(frame.function));
            self.writer.frame(caller, file, function, frame.line)
        })
    }

    pub fn note(&mut self, note: Note) {
        if self.written.is_ok() {
            self.written = self.writer.note(self.now_ns, note);
        }
    }

    /// Lets time pass, during which NVML is read about once a second.
    pub fn wait(&mut self, ns: u64) {
        self.now_ns += ns / 2;
        let used = GPU_BYTES - self.free_bytes();
        let (sampled_ns, sampled) = self.rank().sampled;
        if ns >= 10_000_000
            && used != sampled
            && (sampled == 0 || self.now_ns - sampled_ns >= SECOND)
        {
            self.sample();
        }
        self.now_ns += ns / 2;
    }

    /// Gives `None` on an OOM.
    pub fn alloc(&mut self, stack: StackId, size: u64) -> Option<Tensor> {
        let (stream, pool) = (self.stream, self.pool);
        let base = Event { stack, stream, pool, size, ..Event::default() };
        let rank = self.rank();
        let key = rank.free_keys.pop().unwrap_or_else(|| {
            rank.next_key += 1;
            rank.next_key - 1
        });
        rank.simulator.set_capacity(GPU_BYTES - CONTEXT_BYTES - rank.direct - rank.neighbour);
        // The driver hands out addresses downwards.
        let segment_address = Some(rank.lowest_address - size.next_multiple_of(32 * MIB));
        let placed = rank
            .simulator
            .alloc(key, &Request { size, stream, pool, segment_address, capturing: false });
        self.write_journal(stack, Flags::NONE);
        let Ok(address) = placed else {
            let (free, rounded) =
                (self.free_bytes(), rules::round_size(size, &Settings::default()));
            self.event(Event { op: Op::Oom, address: free, size: rounded, ..base });
            self.now_ns += 5_000_000;
            self.sample();
            return None;
        };
        let event = Event { op: Op::Alloc, address, ..base };
        self.event(event);
        Some(Tensor { key, event })
    }

    pub fn free(&mut self, tensors: impl IntoIterator<Item = Tensor>) {
        self.free_with(tensors, Flags::NONE);
    }

    pub fn free_with(&mut self, tensors: impl IntoIterator<Item = Tensor>, flags: Flags) {
        for tensor in tensors {
            self.event(Event {
                op: Op::FreeRequested,
                flags,
                stack: StackId::NONE,
                ..tensor.event
            });
            self.complete(tensor);
        }
    }

    /// Frees a tensor that another stream uses until the allocator next synchronises.
    pub fn defer(&mut self, tensor: Tensor) {
        self.event(Event { op: Op::FreeRequested, stack: StackId::NONE, ..tensor.event });
        self.rank().simulator.defer(tensor.key);
        self.rank().pending.insert(tensor.key, tensor);
    }

    pub fn empty_cache(&mut self, stack: StackId) {
        self.event(Event { op: Op::EmptyCache, stack, ..Event::default() });
        self.rank().simulator.empty_cache();
        self.write_journal(stack, Flags::IN_EMPTY_CACHE);
    }

    pub fn set_fraction(&mut self, fraction: f64) {
        self.rank().simulator.set_memory_fraction(fraction);
        self.note(Note::MemoryCap(MemoryCap {
            pid: self.pid(),
            device: 0,
            fraction: Some(fraction),
            bytes: None,
        }));
    }

    pub fn set_neighbour(&mut self, bytes: u64) {
        self.rank().neighbour = bytes;
    }

    /// A CUDA call from a library other than PyTorch's allocator. Gives it as recorded, unless it failed.
    pub fn call(&mut self, library: &str, mut call: Event) -> Option<Event> {
        call.library = self.writer.string(library);
        let free = self.free_bytes();
        let rank = self.rank();
        match call.op.effect() {
            ingcap::Effect::Allocates if call.size > free => call.result = 2,
            ingcap::Effect::Allocates => {
                call.address = rank.next_direct;
                rank.next_direct += call.size.next_multiple_of(2 * MIB);
                rank.direct += call.size;
            }
            ingcap::Effect::Frees => rank.direct -= std::mem::take(&mut call.size),
            ingcap::Effect::Neither => {}
        }
        self.event(call);
        (call.result == 0).then_some(call)
    }

    /// Ends the current process.
    pub fn exit(&mut self, code: i32) {
        self.note(Note::Exit(Exit { pid: self.pid(), code: Some(code), ..Exit::default() }));
    }

    pub fn finish(self) -> io::Result<W> {
        self.written?;
        self.writer.finish()
    }

    fn rank(&mut self) -> &mut Rank {
        &mut self.ranks[self.current]
    }

    fn uuid(&self) -> String {
        format!("GPU-synthetic-{}", self.current)
    }

    fn free_bytes(&mut self) -> u64 {
        let rank = self.rank();
        GPU_BYTES - CONTEXT_BYTES - rank.direct - rank.neighbour - rank.simulator.stats().reserved
    }

    fn event(&mut self, event: Event) {
        self.now_ns += event.duration_ns + self.rng.u64(2_000..6_000);
        let pid = self.pid();
        if self.written.is_ok() {
            self.written = self.writer.event(&Event {
                time_ns: self.now_ns,
                pid,
                tid: pid,
                device: Some(0),
                ..event
            });
        }
    }

    fn own_call(&mut self, call: Event) {
        let duration_ns = self.rng.u64(150_000..250_000) + call.size / (64 << 10);
        self.event(Event { library: self.allocator_library, duration_ns, ..call });
    }

    fn complete(&mut self, tensor: Tensor) {
        self.event(Event { op: Op::FreeCompleted, stack: StackId::NONE, ..tensor.event });
        self.rank().simulator.free(tensor.key);
        self.rank().free_keys.push(tensor.key);
    }

    /// Writes what the simulator has just done with the driver.
    fn write_journal(&mut self, stack: StackId, flags: Flags) {
        let base = Event { stack, flags, ..Event::default() };
        let segment = |op, Memory { address, size, stream, pool, .. }| Event {
            op,
            address,
            size,
            stream,
            pool,
            ..base
        };
        for action in self.rank().simulator.take_journal() {
            match action {
                Action::Obtained(memory) => {
                    self.rank().lowest_address = memory.address;
                    self.own_call(Event {
                        op: Op::CudaMalloc,
                        address: memory.address,
                        size: memory.size,
                        ..base
                    });
                    self.event(segment(Op::SegmentAlloc, memory));
                }
                Action::Released(memory) => {
                    self.event(segment(Op::SegmentFree, memory));
                    self.own_call(Event { op: Op::CudaFree, address: memory.address, ..base });
                }
                Action::Refused(size) => {
                    self.own_call(Event { op: Op::CudaMalloc, size, result: 2, ..base })
                }
                Action::Completed(key) => {
                    self.rank()
                        .pending
                        .remove(&key)
                        .into_iter()
                        .for_each(|tensor| self.complete(tensor));
                }
            }
        }
    }

    fn sample(&mut self) {
        let (free_bytes, neighbour) = (self.free_bytes(), self.rank().neighbour);
        let used_bytes = GPU_BYTES - free_bytes;
        let user = |pid, bytes| GpuUser { pid, name: "python".into(), bytes, matched: true };
        let users = [user(self.pid(), used_bytes - neighbour), user(FIRST_PID - 1, neighbour)];
        let users = users.into_iter().filter(|user| user.bytes > 0).collect();
        self.rank().sampled = (self.now_ns, used_bytes);
        self.note(Note::GpuSample(GpuSample {
            uuid: self.uuid(),
            began_ns: self.now_ns,
            used_bytes,
            free_bytes,
            users,
        }));
    }
}
