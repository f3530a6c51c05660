//! Memory goes back to the driver and is asked for again, over and over. Slow, not fatal.

use super::culprits::{Role, Share, rank};
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::{CallSite, Load, Releases, is_allocator};
use crate::units::ratio;
use crate::whatif::Change;
use ingcap::{Effect, StackId};

/// A call or two between a job's stages is no habit.
const RECURRING_CALLS: u64 = 3;
/// cuDNN empties the cache for each new shape that it tunes, which ends within this share of a run.
const WARM_UP_SHARE: f64 = 0.5;
/// Libraries make up to a few hundred allocations as they start.
const MANY_ALLOCATIONS: u64 = 500;
/// Memory that is allocated this many times over could have been reused.
const TURNOVER: u64 = 4;
/// Under this share of the run, the time is lost in the noise of a step.
const NOTICEABLE_TIME: f64 = 0.01;
/// A library that holds more than one part in this many of PyTorch's peak may need the room.
const RIVAL_LIBRARY: u64 = 10;

#[derive(Debug, Clone)]
pub(crate) enum Churn {
    EmptyCache { calls: u64, released: u64, peak_reserved: u64, driver_calls: u64, time: Time },
    DirectCalls { allocations: u64, time: Time, slowest_ns: u64 },
}

/// Time that was spent, and the length of the run.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Time {
    pub ns: u64,
    pub run_ns: u64,
}

impl Time {
    pub(super) fn of(evidence: &Evidence, ns: u64) -> Self {
        let history = evidence.history;
        Self { ns, run_ns: history.end.at.time_ns.saturating_sub(history.start.at.time_ns).max(ns) }
    }

    pub(super) fn share(self) -> f64 {
        ratio(self.ns, self.run_ns)
    }
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    empty_cache(evidence).or_else(|| direct_calls(evidence))
}

fn empty_cache(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    // A snapshot has no event for the call, but its releases carry the call's frame.
    let is_emptying = |stack: StackId, releases: &Releases| {
        let innermost = evidence.timeline.symbols.frames(stack).next();
        releases.by_empty_cache || innermost.is_some_and(|frame| frame.function == "empty_cache")
    };
    let recurs = |r: &Releases| {
        r.count >= RECURRING_CALLS
            && evidence.progress(r.last_ns) - evidence.progress(r.first_ns) >= WARM_UP_SHARE
    };
    let sites: Vec<_> =
        history.releases.iter().filter(|(stack, r)| is_emptying(**stack, r) && recurs(r)).collect();
    let mut all = Releases::default();
    sites.iter().for_each(|(_, releases)| all.add(releases));
    let peak = history.peak_reserved.counters.reserved;
    let obtained_twice = history.obtained_bytes.max(all.bytes) >= peak * 2;
    if all.count == 0 || all.bytes < peak / 2 || !obtained_twice {
        return None;
    }

    let own = load(memory_calls(evidence, true));
    let cause = Churn::EmptyCache {
        calls: all.count,
        released: all.bytes,
        peak_reserved: peak,
        driver_calls: own.calls,
        time: Time::of(evidence, own.total_ns),
    };
    let mut finding = Finding::new(evidence, cause, Severity::Medium, all.bytes.min(peak));
    let shares =
        sites.iter().map(|(stack, r)| Share { count: r.count, ..Share::one(**stack, r.bytes) });
    finding.culprits = rank(evidence.timeline, Role::Released, shares);
    finding.since_ns = Some(all.first_ns);
    let others_allocate = history.peak_direct.direct > peak / RIVAL_LIBRARY;
    let remove = Fix::change(Action::RemoveEmptyCache { others_allocate }, Change::NoEmptyCache);
    finding.fixes.push(remove.at(finding.line()));
    Some(finding)
}

fn direct_calls(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    let (all, allocations) = (load(memory_calls(evidence, false)), history.direct_allocations);
    if allocations < MANY_ALLOCATIONS
        || all.bytes < history.peak_direct.direct.saturating_mul(TURNOVER)
    {
        return None;
    }
    let time = Time::of(evidence, all.total_ns);
    let severity = if time.share() >= NOTICEABLE_TIME { Severity::Medium } else { Severity::Low };
    let cause = Churn::DirectCalls { allocations, time, slowest_ns: all.max_ns };
    let mut finding = Finding::new(evidence, cause, severity, 0);
    let allocating = memory_calls(evidence, false).filter(|(_, load)| load.bytes > 0);
    finding.culprits = rank(evidence.timeline, Role::Allocated, allocating);
    finding.fixes.push(Fix::advice(Action::ReuseBuffers).at(finding.line()));
    Some(finding)
}

/// The calls that allocate or free on this device: PyTorch's `own`, or everyone else's.
fn memory_calls<'a>(
    evidence: &'a Evidence,
    own: bool,
) -> impl Iterator<Item = (&'a CallSite, &'a Load)> {
    (evidence.process.calls.iter())
        .filter(|((device, op), _)| {
            *device == evidence.history.device && op.effect() != Effect::Neither
        })
        // The stream-ordered calls draw on a pool already.
        .filter(|((_, op), _)| !op.name().ends_with("Async"))
        .flat_map(|(_, stats)| &stats.sites)
        .filter(move |(site, _)| {
            !site.nested && is_allocator(&evidence.timeline.symbols, site.library) == own
        })
}

fn load<'a>(sites: impl Iterator<Item = (&'a CallSite, &'a Load)>) -> Load {
    let mut all = Load::default();
    sites.for_each(|(_, load)| all.add(load));
    all
}
