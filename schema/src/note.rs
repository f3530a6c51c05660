//! Notes: the rare facts that surround events. An empty string means unknown throughout.

/// A fact that takes its place in the stream of events.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Note {
    Capture(Capture),
    Process(Process),
    Exit(Exit),
    Gpu(Gpu),
    GpuSample(GpuSample),
    Settings(Settings),
    MemoryCap(MemoryCap),
    Coverage(Coverage),
    Lost(Lost),
    CpuWait(CpuWait),
    Pressure(Pressure),
}

/// Where a capture came from.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Capture {
    pub source: Source,
    /// Wall-clock time of the capture's zero, or 0.
    pub started_unix_ns: u64,
    pub host: String,
    pub kernel: String,
    /// Name and version of the program that wrote it.
    pub writer: String,
    pub cpus: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    #[default]
    Unknown = 0,
    Recorder = 1,
    /// Converted from PyTorch's memory snapshot.
    Snapshot = 2,
    Synthetic = 3,
}

/// A process. It is written again, whole, whenever more is learnt.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    /// Differs between two holders of one pid, and must change on `exec`. A new identity ends
    /// everything that the pid held, so a process's first note comes before its first event.
    pub identity: u64,
    pub name: String,
    pub command: Vec<String>,
    /// Allow-listed variables only: allocator settings, visible devices, rank and job ids.
    pub environment: Vec<(String, String)>,
    pub container: String,
    pub python: String,
    pub torch: String,
    /// `native` or `cudaMallocAsync`.
    pub backend: String,
    /// The GPU's UUID for each of the process's device numbers.
    pub devices: Vec<String>,
}

impl Process {
    /// The rank that a launcher gave the process.
    pub fn rank(&self) -> Option<u32> {
        ["RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"].iter().find_map(|wanted| {
            let (_, value) = self.environment.iter().find(|(name, _)| name == wanted)?;
            value.parse().ok()
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Exit {
    pub pid: u32,
    pub code: Option<i32>,
    pub signal: Option<i32>,
    /// The kernel killed it for lack of host memory.
    pub host_oom_kill: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gpu {
    pub uuid: String,
    /// NVML's index.
    pub index: u32,
    pub name: String,
    /// What CUDA programs can use: NVML's total less what the driver reserves.
    pub total_bytes: u64,
    pub driver: String,
}

/// One reading of NVML, which stands until the next. The note's time is when the reading ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpuSample {
    pub uuid: String,
    /// When the reading began. Memory may have moved in between.
    pub began_ns: u64,
    /// Without what the driver reserves.
    pub used_bytes: u64,
    pub free_bytes: u64,
    pub users: Vec<GpuUser>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpuUser {
    pub pid: u32,
    pub name: String,
    pub bytes: u64,
    /// Whether `pid` is in the same namespace as the pids of events.
    pub matched: bool,
}

/// An allocator settings string that a process applied, at start or later.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    pub pid: u32,
    pub text: String,
}

/// `set_per_process_memory_fraction` was called. Either value may be unknown.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct MemoryCap {
    pub pid: u32,
    pub device: u8,
    pub fraction: Option<f64>,
    pub bytes: Option<u64>,
}

/// Something that the capture cannot show.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Coverage {
    /// 0 for the whole capture.
    pub pid: u32,
    pub missing: Missing,
    /// A whole sentence for the report: what is missing, and why.
    pub detail: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Missing {
    #[default]
    Other = 0,
    /// Recording began after the job did.
    Start = 1,
    Stacks = 2,
    /// The allocator's events.
    Tensors = 3,
    /// The allocator's segments, though its tensors are seen.
    Segments = 4,
    /// Runtime and driver calls.
    Calls = 5,
    GpuSamples = 6,
    Pools = 7,
    /// Times only give the order of events.
    Times = 8,
    Settings = 9,
    /// There is a state and no history.
    Trace = 10,
    Host = 11,
}

/// Events dropped at this point. In a checkpoint, the count of all dropped before it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Lost {
    pub events: u64,
    pub cause: String,
}

/// How long a thread that drives a GPU was runnable without a CPU, in the period just ended.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CpuWait {
    pub pid: u32,
    pub tid: u32,
    pub period_ns: u64,
    pub waited_ns: u64,
    /// The part that fell inside a recorded call. Kernel launches are not recorded.
    pub in_calls_ns: u64,
    pub waits: u64,
    pub rivals: Vec<Rival>,
}

/// A process that ran in a waiting thread's place.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Rival {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
    pub ran_ns: u64,
}

/// The kernel's pressure stall times in the period just ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pressure {
    pub period_ns: u64,
    pub cpu_some_ns: u64,
    pub memory_some_ns: u64,
    pub memory_full_ns: u64,
}
