//! Finds the peers of the allocator that failed first, and what each held at the same point.

use crate::findings::{Culprit, Evidence, live_sites};
use crate::timeline::{Ledger, Mark, Moment, Position, resident};
use rayon::prelude::*;
use std::collections::BTreeSet;

/// An allocator this many times smaller is a rank that only touches a second device.
const SMALLER: u64 = 50;

pub(crate) struct Peer {
    /// Into the diagnosis's evidence.
    pub index: usize,
    /// Or else it was taken at its own failure or peak.
    pub at_same_step: bool,
    pub ledger: Ledger,
    pub live_sites: Vec<Culprit>,
}

pub(super) fn peers(evidence: &[Evidence], subject: usize) -> Vec<Peer> {
    let first = &evidence[subject];
    if evidence.len() < 2 || first.fatal().is_none() {
        return Vec::new();
    }
    let lines = |it: &Evidence| -> BTreeSet<_> {
        live_sites(it.timeline, &it.at_fatal_or_peak).iter().map(Culprit::site).collect()
    };
    let (own_lines, size) =
        (lines(first), |it: &Evidence| it.history.peak_reserved.counters.reserved);
    let is_ranked = |it: &Evidence| it.process.info.rank().is_some();
    let is_peer = |&index: &usize| {
        let other = &evidence[index];
        index != subject
            && size(other) >= size(first) / SMALLER
            && ((is_ranked(first) && is_ranked(other)) || !lines(other).is_disjoint(&own_lines))
    };
    let indexes: Vec<usize> = (0..evidence.len()).into_par_iter().filter(is_peer).collect();

    let same_recording =
        |&a: &usize, &b: &usize| std::ptr::eq(evidence[a].timeline, evidence[b].timeline);
    let read = |group: &[usize]| {
        let Evidence { recording, timeline, .. } = evidence[group[0]];
        let wanted = group.iter().map(|&index| &evidence[index]).map(|peer| {
            (peer.history, same_point(first, peer).unwrap_or(peer.at_fatal_or_peak.at))
        });
        let digest = |moment: Moment| {
            let direct = moment.direct.iter().map(resident).sum();
            (
                Mark { at: moment.at, counters: moment.counters, direct },
                live_sites(timeline, &moment),
            )
        };
        let digests = timeline.map_moments(recording, &wanted.collect::<Vec<_>>(), digest);
        let peer = |(&index, (mark, live_sites)): (&usize, (Mark, _))| Peer {
            index,
            at_same_step: same_point(first, &evidence[index]).is_some(),
            ledger: evidence[index].history.ledger(&mark),
            live_sites,
        };
        group.iter().zip(digests).map(peer).collect::<Vec<_>>()
    };
    indexes.par_chunk_by(same_recording).flat_map_iter(read).collect()
}

/// As far into the same step as the first had got, or into the step before for a peer that lagged.
/// `None` for a peer that failed too, or has no such step.
fn same_point(first: &Evidence, peer: &Evidence) -> Option<Position> {
    let own = first.program.locate(first.at_fatal_or_peak.at).step?;
    let number = own.number.filter(|_| peer.fatal().is_none())?;
    let steps = peer.program.steps().iter().filter(|step| step.kind == own.kind);
    let step =
        { steps }.rfind(|step| step.number == Some(number) || step.number == Some(number - 1))?;
    let index = (step.lives.start + own.lives.len()).min(step.lives.end) - 1;
    Some(peer.program.lives()[index].born)
}
