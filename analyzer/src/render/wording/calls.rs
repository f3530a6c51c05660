//! Warnings about a process's CUDA calls.

use crate::report::processes::{Beside, Warning};
use crate::units::{bytes, count, counted, duration, ratio};
use serde::{Serialize, Serializer};
use std::fmt::{Display, Formatter, Result};

impl Display for Warning {
    fn fmt(&self, out: &mut Formatter) -> Result {
        match *self {
            Self::Unfreed { allocations, bytes: size } => write!(
                out,
                "{} ({}) had no matching free by the end. PyTorch's cache is not counted; \
                 libraries do keep a few on purpose.",
                counted(allocations, "allocation"),
                bytes(size)
            ),
            Self::SlowTail { op, p50_ns, p99_ns, calls } => write!(
                out,
                "{} p99 ({}) is {:.0} times its p50 ({}), over {} calls.",
                op.name(),
                duration(p99_ns),
                ratio(p99_ns, p50_ns),
                duration(p50_ns),
                count(calls)
            ),
            Self::Slowdown { op, from_ns, to_ns, beside } => write!(
                out,
                "Mean {} latency climbed from {} to {}. {beside}",
                op.name(),
                duration(from_ns),
                duration(to_ns)
            ),
        }
    }
}

impl Display for Beside {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let percent = |share: f64| format!("{:.0}%", 100.0 * share);
        match *self {
            Self::LargerRequests { times } => {
                write!(out, "Requests also grew {times:.1} times larger, which may explain it.")
            }
            Self::MoreFragmentation { from, to, mostly_pytorchs } => write!(
                out,
                "Fragmentation rose with it, from {} to {}, leaving the driver less room.{}",
                percent(from),
                percent(to),
                if mostly_pytorchs { "" } else { " Most of these calls are not PyTorch's." }
            ),
            Self::SameFragmentation { from, to } => write!(
                out,
                "The layout does not point to fragmentation ({} then, {} later).",
                percent(from),
                percent(to)
            ),
            Self::NoLayout => {
                out.write_str("The capture has no layout to tie that to fragmentation.")
            }
        }
    }
}

impl Serialize for Warning {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}
