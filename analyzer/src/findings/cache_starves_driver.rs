//! Another library's CUDA call failed while PyTorch sat on idle cache.

use super::culprits::{Culprit, Role, Share, rank};
use super::fixes::{Action, Fix};
use super::{Evidence, Finding, Severity};
use crate::timeline::{Failure, Moment};
use crate::whatif::Change;
use ingcap::Op;

#[derive(Debug, Clone)]
pub(crate) enum CacheStarvesDriver {
    Refused {
        call: Op,
        /// Zero where the call states none.
        size: u64,
        refusals: u64,
        /// `None` where the layout of most of the cache is unknown, and it may not have been idle.
        releasable: Option<u64>,
    },
    /// No call was seen to fail, but the job ended with an error while the cache filled the GPU.
    EndedFull { free: u64 },
}

pub(super) fn detect(evidence: &Evidence) -> Option<Finding> {
    refused(evidence).or_else(|| ended_full(evidence))
}

fn ended_full(evidence: &Evidence) -> Option<Finding> {
    let ending = evidence.crash()?;
    let cause = CacheStarvesDriver::EndedFull { free: ending.scarce()? };
    let idle = ending.ledger.releasable + ending.ledger.pinned;
    let mut finding =
        evidence.is_material(idle).then(|| Finding::suspect(evidence, cause, idle))?;
    let caller =
        ending.last_caller.map(|call| Culprit::new(evidence.timeline, Role::LastCall, call));
    finding.culprits.extend(caller);
    finding.related = creators(evidence, &ending.moment);
    finding.fixes = vec![
        Fix::advice(Action::EmptyCacheFirst).at(finding.line()),
        Fix::advice(Action::LeaveRoom),
    ];
    if finding.culprits.is_empty() {
        std::mem::swap(&mut finding.culprits, &mut finding.related);
    }
    Some(finding)
}

fn creators(evidence: &Evidence, moment: &Moment) -> Vec<Culprit> {
    let idle = (moment.segments.iter())
        .map(|view| Share::one(view.segment.stack, view.holes().map(|hole| hole.size).sum()));
    rank(evidence.timeline, Role::IdleInSegments, idle.filter(|share| share.bytes > 0))
}

fn refused(evidence: &Evidence) -> Option<Finding> {
    let history = evidence.history;
    let starved = |failure: &&Failure| {
        let ledger = history.ledger(&failure.mark);
        let idle = ledger.releasable + ledger.pinned + ledger.unknown;
        evidence.is_material(idle) && idle + ledger.free.unwrap_or(0) >= failure.request().size
    };
    let failure = history.refusals.kept.iter().rfind(starved)?;
    let ledger = history.ledger(&failure.mark);
    let (idle, call) = (ledger.releasable + ledger.pinned, failure.request());
    let fatal = history.fatal().is_some_and(|fatal| fatal.mark.at == failure.mark.at);
    let laid_out = ledger.unknown <= idle;
    let cause = CacheStarvesDriver::Refused {
        call: call.op,
        size: call.size,
        refusals: history.refusals.count,
        releasable: laid_out.then_some(ledger.releasable),
    };
    let severity = if fatal { Severity::High } else { Severity::Medium };
    let amount = if laid_out { idle } else { ledger.unknown + idle };
    let mut finding = Finding::new(evidence, cause, severity, amount);
    finding.culprits = vec![Culprit::new(evidence.timeline, Role::Refused, Share::from(call))];
    if fatal {
        finding.related = creators(evidence, &evidence.at_fatal_or_peak);
    }
    let enough = ledger.releasable + ledger.free.unwrap_or(0) >= call.size;
    let first = match enough || !laid_out {
        true if fatal => Fix::change(Action::EmptyCacheFirst, Change::EmptyCacheFirst),
        true => Fix::advice(Action::EmptyCacheFirst),
        false => Fix::advice(Action::CallEarlier),
    };
    finding.fixes = vec![first.at(finding.line()), Fix::advice(Action::LeaveRoom)];
    Some(finding)
}
