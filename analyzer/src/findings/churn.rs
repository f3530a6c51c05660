//! Memory goes back to the driver and is asked for again, over and over. Slow, not fatal.

use super::case::Case;
use super::culprits::{Share, first_location, rank};
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::timeline::{CallSite, Load, Releases, is_allocator};
use crate::units::{bytes, count, counted, duration, percent, ratio};
use crate::whatif::Change;
use ingcap::{Effect, StackId};

pub(super) fn detect(case: &Case) -> Option<Finding> {
    empty_cache(case).or_else(|| direct_calls(case))
}

fn empty_cache(case: &Case) -> Option<Finding> {
    // A snapshot has no event for the call, but its releases carry the call's frame.
    let is_emptying = |stack: StackId, releases: &Releases| {
        releases.by_empty_cache
            || case
                .timeline
                .symbols
                .frames(stack)
                .next()
                .is_some_and(|f| f.function == "empty_cache")
    };
    // cuDNN empties the cache for each new shape that it tunes, which ends with the warm-up.
    let recurs =
        |r: &Releases| r.count >= 3 && case.progress(r.last_ns) - case.progress(r.first_ns) >= 0.5;
    let sites: Vec<_> = case
        .allocator
        .releases
        .iter()
        .filter(|(stack, r)| is_emptying(**stack, r) && recurs(r))
        .collect();
    let mut all = Releases::default();
    sites.iter().for_each(|(_, releases)| all.add(releases));
    let peak = case.allocator.peak_reserved.counters.reserved;
    if all.count == 0
        || all.bytes < peak / 2
        || case.allocator.obtained_bytes.max(all.bytes) < peak * 2
    {
        return None;
    }

    let title = format!(
        "empty_cache() gave {} back to the driver in {}, only to ask for it again",
        bytes(all.bytes),
        counted(all.count, "call")
    );
    let mut finding = Finding::new(Kind::Churn, Severity::Medium, all.bytes.min(peak), title);
    let shares =
        sites.iter().map(|(stack, r)| Share { count: r.count, ..Share::one(**stack, r.bytes) });
    finding.culprits = rank(case.timeline, "released", shares);
    finding.since_ns = Some(all.first_ns);
    let line = first_location(&finding.culprits);
    finding.root =
        format!("{line} has emptied the cache again and again{}.", case.since(finding.since_ns));
    finding.effect =
        format!("That is {:.1} times the peak of reserved memory.", ratio(all.bytes, peak));
    let own = load(memory_calls(case, true));
    if own.calls > 0 {
        finding.effect += &format!(
            " The allocator's {} took {}.",
            counted(own.calls, "CUDA call"),
            time_share(case, own.total_ns)
        );
    }
    let caution = match case.allocator.peak_direct.direct > peak / 10 {
        true => {
            " Another library allocates in this process, and may rely on the memory being released."
        }
        false => "",
    };
    finding.fixes.push(Fix::change(
        format!("Remove empty_cache() from the loop at {line}.{caution}"),
        Change::NoEmptyCache,
    ));
    Some(finding)
}

fn direct_calls(case: &Case) -> Option<Finding> {
    let (all, allocations) = (load(memory_calls(case, false)), case.allocator.direct_allocations);
    let share = ratio(all.total_ns, active_ns(case));
    if allocations < 500 || all.bytes < case.allocator.peak_direct.direct.saturating_mul(4) {
        return None;
    }
    let title = format!(
        "{} CUDA allocations went to the driver, with no pool to reuse memory",
        count(allocations)
    );
    let mut finding = Finding::new(
        Kind::Churn,
        if share >= 0.01 { Severity::Medium } else { Severity::Low },
        0,
        title,
    );
    let shares =
        memory_calls(case, false).filter(|(_, load)| load.bytes > 0).map(|(site, load)| Share {
            stack: site.stack,
            library: site.library,
            bytes: load.bytes,
            count: load.calls,
        });
    finding.culprits = rank(case.timeline, "allocated", shares);
    let line = first_location(&finding.culprits);
    finding.root = format!("{line} goes to the driver for every buffer.");
    finding.effect = format!(
        "Allocating and freeing took {}; the slowest call took {}.",
        time_share(case, all.total_ns),
        duration(all.max_ns)
    );
    finding.fixes.push(Fix::advice(format!("Reuse the buffers of {line}, or take them from a pool (cudaMallocAsync, or PyTorch's allocator).")));
    Some(finding)
}

/// The calls that allocate or free on this device: PyTorch's `own`, or everyone else's.
fn memory_calls<'a>(case: &'a Case, own: bool) -> impl Iterator<Item = (&'a CallSite, &'a Load)> {
    (case.process.calls.iter())
        .filter(|((device, op), _)| {
            *device == case.allocator.device && op.effect() != Effect::Neither
        })
        // The stream-ordered calls draw on a pool already.
        .filter(|((_, op), _)| !op.name().ends_with("Async"))
        .flat_map(|(_, stats)| &stats.sites)
        .filter(move |(site, _)| {
            !site.nested && is_allocator(&case.timeline.symbols, site.library) == own
        })
}

fn load<'a>(sites: impl Iterator<Item = (&'a CallSite, &'a Load)>) -> Load {
    let mut all = Load::default();
    sites.for_each(|(_, load)| all.add(load));
    all
}

pub(super) fn active_ns(case: &Case) -> u64 {
    case.allocator.end.at.time_ns.saturating_sub(case.allocator.start.at.time_ns)
}

pub(super) fn time_share(case: &Case, ns: u64) -> String {
    format!("{}, {} of the run", duration(ns), percent(ns, active_ns(case).max(ns)))
}
