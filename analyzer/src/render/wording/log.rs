//! The sentences about a log. None of them promises anything: nothing was replayed.

use crate::findings::log::{Cause, Hint};
use crate::input::log::{EXBIBYTE, Library};
use crate::report::log::{Failure, LogReport};
use crate::units::{bytes, counted, percent};

pub(crate) const RECORD: &str = "ingero-record -o capture.ingcap -- python train.py";
pub(crate) const WHY_RECORD: &str = "Put your own command after the two dashes. A capture shows \
    what the memory was for and which line put it there, and fixes are then tested by replay.";
pub(crate) const EXPANDABLE: &str = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True";
const CAP: &str = "Raise or remove the cap. Look for set_per_process_memory_fraction(), in the \
    job or its framework, and for per_process_memory_fraction in PYTORCH_CUDA_ALLOC_CONF.";
const CUPY_CAP: &str =
    "Raise or remove the limit: CUPY_GPU_MEMORY_LIMIT, or set_limit() on the pool.";
const NEIGHBOURS: &str = "Run nvidia-smi beside the job to see who else is on the GPU. Stop \
    them, or choose another GPU with CUDA_VISIBLE_DEVICES.";

pub(crate) fn headline(report: &LogReport) -> String {
    let failure = &report.failures[0];
    let figures = &failure.figures;
    let request = match figures.request {
        Some(EXBIBYTE..) => "a request for more than 1 EB".into(),
        Some(size) => format!("a request for {}", bytes(size)),
        None => "a request".into(),
    };
    let place = failure.speaker.rank.map_or(String::new(), |rank| format!(" in rank {rank}"));
    match (failure.library, figures.allocated.zip(figures.total)) {
        (Library::Host, _) => "Out of host memory, not GPU memory.".into(),
        (_, Some((live, total))) if !failure.reading.overcommitted => format!(
            "Out of memory{place}: {request} failed with {} of the {} GPU in live tensors.",
            percent(live, total),
            bytes(total)
        ),
        (library, _) => format!("Out of memory{place}: {request} failed in {}.", name(library)),
    }
}

pub(crate) fn reason(failure: &Failure) -> String {
    if let Some(&(cause, amount)) = failure.reading.causes.first() {
        let likely = if cause == Cause::HostMemory { "" } else { "Likely cause: " };
        return format!("{likely}{}.", title(failure, cause, amount));
    }
    let figures = &failure.figures;
    match (failure.library, figures.free) {
        (_, Some(free)) if failure.reading.had_room => format!(
            "The GPU had {} free, which is enough, so the message does not show why it failed.",
            bytes(free)
        ),
        (Library::Nccl | Library::Cublas | Library::Cudnn, _) => format!(
            "{} allocates outside PyTorch, so it can fail while PyTorch holds idle cache. \
             The message does not say who held the memory.",
            name(failure.library)
        ),
        (Library::Cupy, _) if figures.allocated.is_some() => format!(
            "CuPy's pool held {}. The message does not say what else was on the GPU.",
            bytes(figures.allocated.unwrap_or(0))
        ),
        (Library::Xla, _) => {
            "JAX and TensorFlow allocate from a pool of their own. The message does not say what filled it.".into()
        }
        _ => "The message holds too few figures to say why.".into(),
    }
}

/// The cause as one clause.
pub(crate) fn title(failure: &Failure, cause: Cause, amount: u64) -> String {
    let figures = &failure.figures;
    let (size, total) = (bytes(amount), figures.total.unwrap_or(0));
    let share = format!("{size}, {} of the GPU", percent(amount, total));
    match cause {
        Cause::HugeRequest => "one request was larger than the whole GPU".into(),
        Cause::Shortage if failure.reading.overcommitted => {
            format!(
                "the job needs more than the GPU has: its tensors and this request come to {size}"
            )
        }
        Cause::Shortage => {
            format!(
                "the job needs more than the GPU can give: its tensors and this request come to {share}"
            )
        }
        Cause::Cap => format!("the job capped itself at {}", bytes(figures.allowed.unwrap_or(0))),
        Cause::IdleCache => format!(
            "fragmentation, since PyTorch held {share}, in cache that it could neither use nor release"
        ),
        Cause::IdlePools => {
            format!("the private pools of CUDA graphs or MemPools kept {share}, idle")
        }
        Cause::OutsidePytorch => format!("this process held {share}, outside PyTorch's allocator"),
        Cause::OtherProcesses => format!("other processes held {share}"),
        Cause::HeldElsewhere => format!("other processes or libraries held {share}"),
        Cause::HostMemory => {
            "The job asked for more RAM than the machine or its job limit allows".into()
        }
    }
}

/// What people do about a cause.
pub(crate) fn advice(failure: &Failure, cause: Option<Cause>) -> &'static str {
    match (cause, failure.library) {
        (Some(Cause::HugeRequest), _) => {
            "Print the shapes at the failing line. A size like this often comes from an unintended \
             broadcast or an unbounded length. If it is meant, compute it in pieces."
        }
        (Some(Cause::Shortage), _) => {
            "If it failed in the first steps, use a smaller batch, activation checkpointing or a \
             sharded or quantised model. If it ran for long first, look for a longer input than \
             usual, or for tensors that are kept from step to step."
        }
        (Some(Cause::Cap), Library::Cupy) => CUPY_CAP,
        (Some(Cause::Cap), _) => CAP,
        (Some(Cause::IdleCache), _) => {
            "Keep tensor shapes the same from step to step, and allocate what lives long first. \
             If the job uses many CUDA streams, reuse a few: each has a cache of its own."
        }
        (Some(Cause::IdlePools), _) => {
            "Capture all graphs into one pool, largest first, and delete graphs and pools that are \
             no longer needed."
        }
        (Some(Cause::OutsidePytorch), _) => {
            "Look for a second GPU library in the process, such as JAX, TensorFlow or CuPy, and cap \
             its pool. JAX takes 75% of the GPU unless XLA_PYTHON_CLIENT_PREALLOCATE is false."
        }
        (Some(Cause::OtherProcesses | Cause::HeldElsewhere), _) => NEIGHBOURS,
        (Some(Cause::HostMemory), _) => {
            "Ask for more RAM, use fewer DataLoader workers, or load less of the data at once."
        }
        (None, _) if failure.reading.had_room => {
            "Another process may have held the memory for a moment, or the platform may limit it, \
             as a shared or virtual GPU does. Watch nvidia-smi beside the job."
        }
        (None, Library::Nccl | Library::Cublas | Library::Cudnn) => {
            "Call torch.cuda.empty_cache() just before the failing line, or make the first such \
             call early, before the GPU fills. Check with nvidia-smi that the GPU is yours alone."
        }
        (None, Library::Xla) => {
            "Use a smaller batch. JAX's pool is 75% of the GPU unless \
             XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise."
        }
        (None, _) => NEIGHBOURS,
    }
}

pub(crate) fn hint(failure: &Failure) -> Option<String> {
    let (idle, short) = (bytes(failure.figures.idle?), failure.reading.shortfall);
    let mut text = match (failure.reading.hint?, short.map(bytes)) {
        (Hint::WorthTrying, _) => format!(
            "Worth trying, if they are not on already. {idle} was reserved but unallocated, which is enough for this request."
        ),
        (Hint::Unlikely, _) => format!(
            "Unlikely to be enough. Only {idle} was reserved but unallocated: that might serve this request, but little after it."
        ),
        (Hint::CannotHelp, Some(short)) => format!(
            "The hint does not apply. Only {idle} was reserved but unallocated, and the request lacked {short}."
        ),
        (Hint::CannotHelp, None) => "The hint does not apply: the GPU had room.".into(),
    };
    if failure.figures.before_expandable && failure.reading.hint == Some(Hint::WorthTrying) {
        text +=
            " They need PyTorch 2.1, and this wording is older: upgrade, or try max_split_size_mb.";
    }
    Some(text)
}

pub(crate) fn caveats(report: &LogReport) -> Vec<String> {
    let failure = &report.failures[0];
    let mut all = report.warnings.clone();
    all.push(
        "A log shows one moment. It cannot tell a job that is too large from one that leaks, and no fix was tested.".into(),
    );
    if report.messages > 1 {
        all.push(format!(
            "{} were found. This is about the one at line {} of {}; others may have been caught, or have followed from it.",
            counted(report.messages, "out-of-memory message"),
            failure.line,
            failure.file
        ));
    }
    if report.logs > 1 {
        all.push(
            "The logs' times were not compared, so another process may have failed first.".into(),
        );
    }
    if !failure.site.stack.is_empty() {
        all.push("The failing line only asked last. The memory may be held by others.".into());
    }
    if failure.reading.elsewhere.self_inferred {
        all.push(
            "The message does not say which process is the job, as happens in a container. It was taken to be the only one that is large enough.".into(),
        );
    }
    if failure.reading.overcommitted {
        all.push(
            "PyTorch counts more than the GPU holds, so some of it was not on the GPU, as with memory shared from the host or a pool that sleeps.".into(),
        );
    }
    all
}

pub(crate) fn label(failure: &Failure) -> String {
    let who = match (failure.speaker.rank, failure.speaker.pid) {
        (Some(rank), _) => Some(format!("rank {rank}")),
        (None, pid) => pid.map(|pid| format!("pid {pid}")),
    };
    let device = failure.figures.device.map(|device| format!("device {device}"));
    let parts: Vec<String> = who.into_iter().chain(device).collect();
    if parts.is_empty() { "the job".into() } else { parts.join(", ") }
}

pub(crate) fn name(library: Library) -> &'static str {
    match library {
        Library::Pytorch => "PyTorch",
        Library::PytorchAsync => "PyTorch's cudaMallocAsync backend",
        Library::Cuda => "CUDA",
        Library::Nccl => "NCCL",
        Library::Cublas => "cuBLAS",
        Library::Cudnn => "cuDNN",
        Library::Xla => "JAX or TensorFlow",
        Library::Cupy => "CuPy",
        Library::Host => "the host",
    }
}

/// The ledger's rows as name, label and bytes. They add up to the GPU's total.
pub(crate) fn rows(failure: &Failure) -> Vec<(&'static str, &'static str, Option<u64>)> {
    let (figures, elsewhere) = (&failure.figures, &failure.reading.elsewhere);
    if figures.total.is_none() || figures.free.is_none() || figures.allocated.is_none() {
        return Vec::new();
    }
    let some = |amount: u64| Some(amount).filter(|&amount| amount > 0);
    let unowned =
        if figures.idle.is_some() { "Outside, owner unknown" } else { "Cached or held elsewhere" };
    let rows = [
        ("live", "Live tensors", figures.allocated),
        ("pinned", "Idle but pinned cache", figures.idle),
        ("private_pools", "Idle in private pools", some(figures.idle_in_pools)),
        ("outside", "Outside PyTorch", elsewhere.outside),
        ("others", "Other processes", elsewhere.others),
        ("unattributed", unowned, some(elsewhere.unattributed)),
        ("free", "Free", figures.free),
    ];
    let is_optional = |name| matches!(name, "private_pools" | "unattributed");
    rows.into_iter().filter(|&(name, _, amount)| amount.is_some() || !is_optional(name)).collect()
}
