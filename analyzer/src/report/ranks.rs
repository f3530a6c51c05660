//! How the allocator that failed first differs from its peers.

use super::Who;
use super::allocator::{AllocatorReport, rows};
use crate::diagnosis::Peer;
use crate::findings::Culprit;
use serde::Serialize;

/// Ranks differ by less than one part in this many of their memory for no reason of note.
const NOTICEABLE: u64 = 50;
const LISTED_SITES: usize = 5;

#[derive(Debug, Serialize)]
pub(crate) struct Ranks {
    pub first: Who,
    /// How many failed, this one included.
    pub failed: usize,
    pub peers: usize,
    /// How many of them were taken in the same step. The rest were taken at their own OOM or peak.
    pub peers_at_same_step: usize,
    /// How long after it the next one failed, by the nodes' own clocks.
    pub next_failure_after_ns: Option<u64>,
    /// Its ledger rows and call sites at its OOM, where they stand out from the median of its peers.
    pub differences: Vec<Difference>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Difference {
    pub what: String,
    pub bytes: u64,
    pub peers_median_bytes: u64,
}

pub(super) fn ranks(all: &[AllocatorReport], subject: usize, peers: &[Peer]) -> Option<Ranks> {
    let first = &all[subject];
    let failed_ns = first.failed_unix_ns.filter(|_| !peers.is_empty())?;
    let noticeable = first.peak_reserved_bytes / NOTICEABLE;
    let compare = |what: String, bytes: u64, of_peer: &dyn Fn(&Peer) -> Option<u64>| {
        let peers_median_bytes = median(peers.iter().filter_map(of_peer))?;
        let differs = bytes.abs_diff(peers_median_bytes) > noticeable;
        differs.then_some(Difference { what, bytes, peers_median_bytes })
    };
    let in_ledger = first.ledger.rows.iter().filter_map(|row| {
        compare(row.label.into(), row.bytes?, &|peer| {
            let rows = rows(&peer.ledger, all[peer.index].row("live").is_some());
            rows.iter().find(|other| other.name == row.name)?.bytes
        })
    });
    let mut lines: Vec<_> = Vec::new();
    for site in
        first.live_sites.iter().take_while(|site| site.bytes > noticeable).map(Culprit::site)
    {
        if !lines.contains(&site) {
            lines.push(site);
        }
    }
    let at_lines = lines.iter().filter_map(|line| {
        let held = |sites: &[Culprit]| {
            sites.iter().filter(|site| site.site() == *line).map(|site| site.bytes).sum()
        };
        compare(format!("Live from {line}"), held(&first.live_sites), &|peer| {
            Some(held(&peer.live_sites))
        })
    });
    let later = || peers.iter().filter_map(|peer| all[peer.index].failed_unix_ns);
    Some(Ranks {
        first: first.who.clone(),
        failed: 1 + later().count(),
        peers: peers.len(),
        peers_at_same_step: peers.iter().filter(|peer| peer.at_same_step).count(),
        next_failure_after_ns: later().min().map(|next| next.saturating_sub(failed_ns)),
        differences: in_ledger.chain(at_lines.take(LISTED_SITES)).collect(),
    })
}

/// The allocators whose peaks stand out from the median, the furthest first.
pub(super) fn outliers(all: &[AllocatorReport]) -> Vec<usize> {
    let peak = |report: &AllocatorReport| {
        report.peak_allocated_bytes.unwrap_or(report.peak_reserved_bytes)
    };
    let usual = median(all.iter().map(peak)).unwrap_or(0);
    let distance = |index: usize| peak(&all[index]).abs_diff(usual);
    let mut outliers: Vec<_> =
        (0..all.len()).filter(|&i| distance(i) > usual / NOTICEABLE).collect();
    outliers.sort_by_key(|&index| std::cmp::Reverse(distance(index)));
    outliers
}

fn median(values: impl Iterator<Item = u64>) -> Option<u64> {
    let mut values: Vec<u64> = values.collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied()
}
