//! How the allocator that failed first differs from its peers.

use super::Who;
use super::allocator::AllocatorReport;
use crate::findings::Culprit;
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Debug, Serialize)]
pub(crate) struct Ranks {
    pub first: Who,
    /// How many failed, this one included.
    pub failed: usize,
    pub peers: usize,
    /// How long after it the next one failed, by the nodes' own clocks.
    pub next_failure_after_ns: Option<u64>,
    /// Its ledger rows and call sites at its OOM, where they stand out from the median of its peers
    /// at their own OOM or peak.
    pub differences: Vec<Difference>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Difference {
    pub what: String,
    pub bytes: u64,
    pub peers_median_bytes: u64,
}

pub(super) fn ranks(allocators: &[AllocatorReport], subject: usize) -> Option<Ranks> {
    let first = &allocators[subject];
    let failed_ns = first.failed_unix_ns?;
    let lines: BTreeSet<_> = first.live_sites.iter().map(Culprit::site).collect();
    let shares_a_line =
        |other: &AllocatorReport| other.live_sites.iter().any(|site| lines.contains(&site.site()));
    // A rank that only touches a second device is no peer there, and neither is an unrelated job.
    let is_peer = |other: &AllocatorReport| {
        let same_job =
            (other.who.rank.is_some() && first.who.rank.is_some()) || shares_a_line(other);
        same_job && other.peak_reserved_bytes >= first.peak_reserved_bytes / 50
    };
    let peers: Vec<_> = allocators
        .iter()
        .enumerate()
        .filter(|&(i, other)| i != subject && is_peer(other))
        .map(|(_, peer)| peer)
        .collect();
    if peers.is_empty() {
        return None;
    }

    let noticeable = first.peak_reserved_bytes / 50;
    let compare = |what: String, bytes: u64, of_peer: &dyn Fn(&AllocatorReport) -> Option<u64>| {
        let mut values: Vec<u64> = peers.iter().filter_map(|peer| of_peer(peer)).collect();
        values.sort_unstable();
        let peers_median_bytes = *values.get(values.len() / 2)?;
        (bytes.abs_diff(peers_median_bytes) > noticeable).then_some(Difference {
            what,
            bytes,
            peers_median_bytes,
        })
    };
    let rows = first
        .ledger
        .rows
        .iter()
        .filter_map(|row| compare(row.label.into(), row.bytes?, &|peer| peer.row(row.name)));
    let sites =
        first.live_sites.iter().take_while(|site| site.bytes > noticeable).filter_map(|site| {
            let location = site.site();
            let same = |peer: &AllocatorReport| {
                Some(peer.live_sites.iter().filter(|s| s.site() == location).map(|s| s.bytes).sum())
            };
            compare(format!("Live from {location}"), same(first)?, &same)
        });
    let later = || peers.iter().filter_map(|peer| peer.failed_unix_ns);
    Some(Ranks {
        first: first.who.clone(),
        failed: 1 + later().count(),
        peers: peers.len(),
        next_failure_after_ns: later().min().map(|next| next.saturating_sub(failed_ns)),
        differences: rows.chain(sites.take(5)).collect(),
    })
}
