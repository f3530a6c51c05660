//! What each library prints when memory runs out.
//!
//! Text is matched *squashed*: in lower case, and with nothing but visible ASCII. It then makes no
//! difference where a terminal or an editor broke the lines.
//!
//! PyTorch's wordings are those of `DeviceCachingAllocator::malloc` in
//! `c10/cuda/CUDACachingAllocator.cpp`, and of `mallocAsync` in `CUDAMallocAsyncAllocator.cpp`.

use super::{EXBIBYTE, Figures, Library};
use memchr::memmem;

/// Every opening holds one of these.
const MENTIONS: [&str; 11] = [
    "outofmemory",
    "out_of_memory",
    "triedtoallocate",
    "_alloc_failed",
    "_allocation_failed",
    "allocationondevice",
    "resource_exhausted",
    "oomwhenallocating",
    "oom-killevent",
    "oom_killevent",
    "defaultcpuallocator",
];

/// Where a message begins. Each message has exactly one of these.
const OPENINGS: [(&str, Library); 26] = [
    ("triedtoallocate", Library::Pytorch),
    ("error:cudaoutofmemory", Library::Pytorch),
    ("allocationondevice", Library::PytorchAsync),
    ("cudaerror:outofmemory", Library::Cuda),
    ("cudadrivererror:outofmemory", Library::Cuda),
    ("cudaruntimeerror(2):outofmemory", Library::Cuda),
    ("cudaerrormemoryallocation:outofmemory", Library::Cuda),
    ("[cuda]:outofmemory", Library::Cuda),
    ("cudamallocfailed:outofmemory", Library::Cuda),
    ("cuda_error_out_of_memory", Library::Cuda),
    ("cudafailure'outofmemory'", Library::Nccl),
    ("cudafailure2'outofmemory'", Library::Nccl),
    ("cublas_status_alloc_failed", Library::Cublas),
    ("cudnn_status_alloc_failed", Library::Cudnn),
    ("cudnn_status_internal_error_device_allocation_failed", Library::Cudnn),
    ("resource_exhausted:outofmemory", Library::Xla),
    ("resource_exhausted:failedtoallocate", Library::Xla),
    ("resourceexhausted:outofmemory", Library::Xla),
    ("oomwhenallocatingtensor", Library::Xla),
    ("outofmemoryallocating", Library::Cupy),
    ("error:outofmemorytoallocate", Library::Cupy),
    ("defaultcpuallocator:can'tallocatememory", Library::Host),
    ("defaultcpuallocator:notenoughmemory", Library::Host),
    ("oom-killevent", Library::Host),
    ("oom_killevent", Library::Host),
    ("outofmemory:killedprocess", Library::Host),
];

/// The longest opening, so that one that is broken over lines is still whole in a [`Seam`].
const SEAM_BYTES: usize = 56;
/// A message with a sentence for each of sixty processes.
const MAX_MESSAGE_BYTES: usize = 3000;
const UNITS: [(&str, u32); 7] =
    [("bytes", 0), ("kib", 10), ("mib", 20), ("gib", 30), ("tib", 40), ("pib", 50), ("b", 0)];

/// A squashed line, after the end of those before it.
#[derive(Default)]
pub(super) struct Seam {
    text: String,
    line_start: usize,
}

impl Seam {
    /// Moves on to `line`, and says whether a mention ends in it.
    pub fn mentions_failure(&mut self, line: &[u8]) -> bool {
        self.text.drain(..self.text.len().saturating_sub(SEAM_BYTES));
        self.line_start = self.text.len();
        let visible = line.iter().filter(|byte| byte.is_ascii_graphic());
        self.text.extend(visible.map(|byte| char::from(byte.to_ascii_lowercase())));
        MENTIONS.iter().any(|mention| {
            self.text[self.line_start.saturating_sub(mention.len() - 1)..].contains(mention)
        })
    }

    pub fn line(&self) -> &str {
        &self.text[self.line_start..]
    }

    pub fn both(&self) -> &str {
        &self.text
    }
}

/// Whether a line begins a message, as opposed to going on with one.
pub(super) fn begins_message(line: &str) -> bool {
    let mut seam = Seam::default();
    seam.mentions_failure(line.as_bytes())
        && openings(seam.line()).iter().any(|&(at, library)| {
            library != Library::Pytorch
                || seam.line()[..at].contains("out")
                || seam.line()[at..].starts_with("error")
        })
}

fn openings(text: &str) -> Vec<(usize, Library)> {
    let is_own = |at: usize, opening: &str| {
        let (before, after) = (&text[..at], &text[at + opening.len()..]);
        match opening {
            "triedtoallocate" => {
                before.ends_with("outofmemory.")
                    || !before.ends_with("you") && clipped(after, 64).contains("totalcapac")
            }
            "error:cudaoutofmemory" => !after.starts_with(".triedtoallocate"),
            "allocationondevice" => {
                before.ends_with("error:") || clipped(after, 32).contains("wouldexceed")
            }
            _ => true,
        }
    };
    let mut found = Vec::new();
    for (opening, library) in OPENINGS {
        let places = memmem::find_iter(text.as_bytes(), opening).filter(|&at| is_own(at, opening));
        found.extend(places.map(|at| (at, library)));
    }
    found.sort_by_key(|&(at, _)| at);
    found
}

/// The messages in squashed text. Ranks that write at once may leave several in one line.
pub(super) fn messages(text: &str) -> impl Iterator<Item = (Library, Figures)> {
    let found = openings(text);
    (0..found.len()).map(move |index| {
        let (start, library) = found[index];
        let end = found.get(index + 1).map_or(text.len(), |next| next.0);
        (library, figures(library, clipped(&text[start..end], MAX_MESSAGE_BYTES)))
    })
}

fn figures(library: Library, text: &str) -> Figures {
    let after = |label: &str| size(text.split_once(label)?.1);
    let device = |label: &str| digits(text.split_once(label)?.1).parse().ok();
    match library {
        Library::Pytorch if text.starts_with("triedtoallocatemorethan1eb") => {
            Figures { request: Some(EXBIBYTE), ..Figures::default() }
        }
        Library::Pytorch if text.starts_with("tried") => native(text),
        Library::PytorchAsync => Figures {
            device: device("allocationondevice"),
            request: after("requested:"),
            total: after("devicelimit:"),
            free: after("(accordingtocuda):"),
            allocated: after("currentlyallocated:"),
            allowed: after("memoryfraction):"),
            ..Figures::default()
        },
        Library::Xla => Figures {
            device: device("ondevice"),
            request: after("toallocate").or(after("requestfor")),
            ..Figures::default()
        },
        Library::Cupy => Figures {
            request: after("allocating").or(after("toallocate")),
            allocated: after("allocatedsofar:").or(after("(total")),
            allowed: after("limitsetto:"),
            ..Figures::default()
        },
        Library::Host => Figures { request: after("youtriedtoallocate"), ..Figures::default() },
        _ => Figures::default(),
    }
}

fn native(text: &str) -> Figures {
    let after = |label: &str| size(text.split_once(label)?.1);
    let before = |label: &str| size_at_end(text.split_once(label)?.0);
    let request = after("triedtoallocate");
    let device = text.split_once("gpu").and_then(|(_, rest)| digits(rest).parse().ok());
    if let Some(total) = before("totalcapacity;") {
        let allocated = before("alreadyallocated");
        let reserved = before("reservedintotal").zip(allocated);
        return Figures {
            device,
            request,
            total: Some(total),
            free: before("free;"),
            allowed: before("allowed;"),
            allocated,
            idle: reserved.map(|(all, used)| all.saturating_sub(used)).or(before("cached)")),
            before_expandable: true,
            ..Figures::default()
        };
    }
    let idle_in_pools = before("allocatedinprivatepools").unwrap_or(0);
    let named = text.split("process").skip(1).filter_map(|rest| {
        let pid = Some(digits(rest)).filter(|pid| !pid.is_empty())?;
        size(rest[pid.len()..].strip_prefix("has")?)
    });
    Figures {
        device,
        request,
        // 2.1 misspells it.
        total: after("totalcapacityof").or(after("totalcapactyof")),
        free: before("isfree"),
        allowed: before("allowed;"),
        allocated: before("isallocatedbypytorch").map(|all| all.saturating_sub(idle_in_pools)),
        idle: before("isreservedbypytorch"),
        idle_in_pools,
        this_process: after("thisprocesshas"),
        processes: named.collect(),
        before_expandable: false,
    }
}

fn clipped(text: &str, bytes: usize) -> &str {
    &text[..text.len().min(bytes)]
}

fn digits(text: &str) -> &str {
    &text[..text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len())]
}

fn in_number(c: char) -> bool {
    c.is_ascii_digit() || c == '.' || c == ','
}

/// The size that `text` begins with.
fn size(text: &str) -> Option<u64> {
    let (number, rest) = text.split_at(text.find(|c| !in_number(c))?);
    let (_, shift) = UNITS.iter().find(|(unit, _)| rest.starts_with(unit))?;
    // Only counts of bytes are grouped. A comma elsewhere is a locale's decimal point.
    let number = number.replace(',', if *shift == 0 { "" } else { "." });
    let bytes = number.parse::<f64>().ok()? * (1u64 << shift) as f64;
    (bytes < EXBIBYTE as f64).then_some(bytes.round() as u64)
}

fn size_at_end(text: &str) -> Option<u64> {
    let number = UNITS.iter().find_map(|(unit, _)| text.strip_suffix(unit))?;
    let start = number.trim_end_matches(in_number).len();
    size(text[start..].trim_start_matches(['.', ',']))
}
