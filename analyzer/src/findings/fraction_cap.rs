//! The job's own memory fraction refused what the GPU could have given.

use super::case::{Case, Outcome};
use super::culprits::rank;
use super::fixes::Fix;
use super::{Finding, Kind, Severity};
use crate::units::{MIB, bytes};
use crate::whatif::Change;

/// The driver may refuse a request that would leave less than this.
const DRIVER_SLACK: u64 = 64 * MIB;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    let crisis = case
        .crisis
        .as_ref()
        .filter(|crisis| crisis.is_tensor() && crisis.outcome != Outcome::Retried)?;
    let (free, reserved) = (crisis.ledger.free?, crisis.ledger.reserved());
    let cap = case.allocator.cap_bytes();
    let refused_by_cap = match cap {
        Some(cap) => reserved.saturating_add(crisis.wanted) > cap && free >= crisis.wanted,
        // Had the driver refused, the capture would hold that call.
        None => {
            free >= crisis.wanted.saturating_add(DRIVER_SLACK)
                && case.allocator.own_refusals.count == 0
        }
    };
    if !refused_by_cap {
        return None;
    }
    let severity = if crisis.outcome == Outcome::Fatal { Severity::High } else { Severity::Medium };
    let (title, root) = match cap {
        Some(cap) => {
            let fraction = case.allocator.cap.and_then(|cap| cap.fraction);
            let fraction = fraction.map_or(String::new(), |fraction| format!(" of {}", (fraction * 1e4).round() / 1e4));
            (
                format!("The job's own memory fraction capped it at {}, while the GPU had {} free", bytes(cap), bytes(free)),
                format!("A per-process memory fraction{fraction} limits what PyTorch may reserve to {}.", bytes(cap)),
            )
        }
        None => (
            format!("PyTorch refused although the GPU had {} free, as a memory fraction makes it do", bytes(free)),
            "The capture does not hold the fraction's value. Look for set_per_process_memory_fraction.".into(),
        ),
    };
    let mut finding = Finding::new(Kind::FractionCap, severity, free, title);
    finding.root = root;
    finding.effect = format!("{} PyTorch had reserved {}.", case.consequence(), bytes(reserved));
    finding.culprits = rank(case.timeline, "live", crisis.moment.live());
    let needed = bytes(reserved + crisis.wanted);
    let text = format!(
        "Remove the memory fraction, or raise it: this request alone needs {needed} in all."
    );
    finding.fixes.push(Fix::change(text, Change::NoFraction));
    Some(finding)
}
