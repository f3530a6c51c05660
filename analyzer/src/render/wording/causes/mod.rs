//! A finding in words, as a chain: what it is, its root, and its effect.

mod cache;
mod outside;
mod piles;
mod shortage;
mod slowdown;

use super::places::line;
use crate::findings::{Cause, Consequence, Culprit, Finding, Fix, Kind, Severity};
use crate::units::{bytes, counted, duration, percent};
use serde::{Serialize, Serializer};

/// For a job whose failure was not seen.
const HOW_TO_CONFIRM: &str =
    "To be sure, give the job's log to explain: an error that says \"out of memory\" confirms it.";

struct Chain {
    /// One clause, without a full stop.
    title: String,
    root: String,
    effect: String,
}

/// The phrases that most chains have.
struct Phrases {
    /// The finding's bytes.
    amount: String,
    /// Where its first culprit is.
    line: String,
    /// The same, with the line of a model or library below it.
    lines: String,
    /// Where the first of the related lines is.
    related: String,
    /// " since 1.20 s", or nothing where the capture has no times.
    since: String,
    /// A sentence on what the shortfall cost the job.
    consequence: String,
}

impl Finding {
    fn chain(&self) -> Chain {
        let since = self.since_ns.filter(|_| self.timed);
        let phrases = Phrases {
            amount: bytes(self.bytes),
            line: line(self.line().as_ref()),
            lines: self.culprits.first().map_or_else(|| line(None), Culprit::both_lines),
            related: line(self.related.first().map(Culprit::site).as_ref()),
            since: since.map_or(String::new(), |ns| format!(" since {}", duration(ns))),
            consequence: consequence(self.consequence),
        };
        match &self.cause {
            Cause::Capacity(cause) => shortage::capacity(cause, phrases),
            Cause::FractionCap(cause) => shortage::fraction_cap(cause, phrases),
            Cause::Fragmentation(cause) => cache::fragmentation(cause, self, phrases),
            Cause::StreamPools(cause) => cache::stream_pools(cause, phrases),
            Cause::PendingFrees(cause) => cache::pending_frees(cause, self, phrases),
            Cause::PrivatePools(cause) => cache::private_pools(cause, phrases),
            Cause::Leak(cause) => piles::leak(cause, self, phrases),
            Cause::Sawtooth(cause) => piles::sawtooth(cause, self, phrases),
            Cause::OutsideAllocator(cause) => outside::outside_allocator(cause, self, phrases),
            Cause::CacheStarvesDriver(cause) => outside::cache_starves_driver(cause, self, phrases),
            Cause::OtherProcesses(cause) => outside::other_processes(cause, self, phrases),
            Cause::Churn(cause) => slowdown::churn(cause, phrases),
            Cause::HostContention(cause) => slowdown::host_contention(cause, phrases),
        }
    }

    pub fn title(&self) -> String {
        self.chain().title
    }

    pub fn root(&self) -> String {
        self.chain().root
    }

    pub fn effect(&self) -> String {
        self.chain().effect
    }

    pub fn compounding(&self) -> Vec<String> {
        let host = self.host_memory_stalls.map(|stalls| {
            let share = percent(stalls.ns, stalls.period_ns);
            format!("The host was short of memory: tasks stalled on it {share} of the time.")
        });
        self.compounded_by.iter().map(|other| format!("{}.", other.title())).chain(host).collect()
    }
}

impl Serialize for Finding {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Json<'a> {
            kind: Kind,
            severity: Severity,
            title: String,
            bytes: u64,
            root: String,
            since_ns: Option<u64>,
            effect: String,
            compounding: Vec<String>,
            culprits: &'a [Culprit],
            related: &'a [Culprit],
            fixes: &'a [Fix],
        }
        let Chain { title, root, effect } = self.chain();
        let Self { kind, severity, bytes, since_ns, ref culprits, ref related, ref fixes, .. } =
            *self;
        let compounding = self.compounding();
        Json {
            kind,
            severity,
            title,
            bytes,
            root,
            since_ns,
            effect,
            compounding,
            culprits,
            related,
            fixes,
        }
        .serialize(out)
    }
}

fn consequence(consequence: Consequence) -> String {
    let with = |free: Option<u64>| {
        free.map_or(String::new(), |free| format!(", with {} free on the GPU", bytes(free)))
    };
    match consequence {
        Consequence::Nothing => "No request failed.".into(),
        Consequence::Failed { size: 0, free } => format!("A CUDA call failed{}.", with(free)),
        Consequence::Failed { size, free } => {
            format!("A request for {} failed{}.", bytes(size), with(free))
        }
        Consequence::GotPast { failures, size: 0, .. } => {
            format!("The job got past {}.", counted(failures, "failed request"))
        }
        Consequence::GotPast { failures, size, free } => format!(
            "The job got past {}, the last for {}{}.",
            counted(failures, "failed request"),
            bytes(size),
            with(free)
        ),
        Consequence::Retried { times } => format!(
            "No request failed, but the allocator had to release cache and try again {}, which stalls the GPU.",
            counted(times, "time")
        ),
    }
}
