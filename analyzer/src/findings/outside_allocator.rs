//! Another library in the same process holds memory that PyTorch cannot see.

use super::case::Case;
use super::culprits::{first_location, rank};
use super::fixes::Fix;
use super::growth::Growth;
use super::{Finding, Kind, Severity, leak};
use crate::units::{GIB, MIB, bytes, counted, percent, ratio};

/// CUDA's context, kernels and library handles take up to about this much in any job.
const CONTEXT: u64 = GIB;

pub(super) fn detect(case: &Case) -> Option<Finding> {
    if !case.allocator.has_tensors && case.allocator.own_calls == 0 {
        return None;
    }
    recorded(case).or_else(|| unseen(case))
}

/// Memory that recorded CUDA calls allocated.
fn recorded(case: &Case) -> Option<Finding> {
    let moment = case.crisis.as_ref().map_or(&case.at_last_request, |crisis| &crisis.moment);
    let direct: u64 = moment.direct.iter().map(crate::timeline::resident).sum();
    let growth = Growth::of_calls(case);
    let growing = growth.bytes >= MIB;
    let in_use = direct + moment.counters.allocated;
    let severity = (case.blame(direct))
        .max(growing.then(|| leak::severity(case, &growth, in_use).unwrap_or(Severity::Low)))
        .max((ratio(direct, case.scale()) >= 0.25).then_some(Severity::Low))?;

    let calls = counted(moment.direct.len() as u64, "CUDA allocation");
    let title = format!("{} was held outside PyTorch's allocator, in {calls}", bytes(direct));
    let mut finding = Finding::new(Kind::OutsideAllocator, severity, direct, title);
    finding.culprits = rank(case.timeline, "held", &moment.direct);
    finding.since_ns = moment.direct.iter().map(|call| call.time_ns).min();
    let line = first_location(&finding.culprits);
    finding.root = format!(
        "{line} has allocated straight from CUDA{}. PyTorch's counters and empty_cache() do not reach that memory.",
        case.since(finding.since_ns)
    );
    finding.effect = case.consequence();
    finding.grows = growth.bytes > direct / 2;
    if growing {
        let never_freed = counted(growth.blocks, "allocation");
        finding.effect +=
            &format!(" {never_freed} piled up without a free. {}", growth.outlook(case));
        let leaking = first_location(&rank(case.timeline, "held", growth.shares.iter().copied()));
        finding.fixes.push(Fix::advice(format!("Free what {leaking} allocates.")));
    }
    finding.fixes.push(Fix::advice(
        "Make that library allocate through PyTorch (torch.cuda.caching_allocator_alloc), or cap its own pool, so that the two do not each keep their peak.",
    ));
    Some(finding)
}

/// Memory that is missing from the GPU, though no recorded call took it.
fn unseen(case: &Case) -> Option<Finding> {
    let crisis = case.crisis.as_ref().filter(|_| !case.process.uses_driver_pool())?;
    let ledger = &crisis.ledger;
    let room = ledger.reserved() + ledger.free?;
    let earlier_peak = &case.allocator.peak_reserved;
    let (amount, whose, evidence) = match (ledger.total, ledger.outside) {
        (Some(total), outside) => {
            let amount = outside.map_or(ledger.unattributed, |outside| outside - ledger.direct);
            let whose =
                if outside.is_some() { "by this process" } else { "by another library or process" };
            let evidence = format!(
                "That is {} of the GPU, and no recorded call allocated it.",
                percent(amount, total)
            );
            let least = (total / 8).clamp(CONTEXT, 2 * CONTEXT);
            (Some(amount).filter(|&amount| amount > least)?, whose, evidence)
        }
        (None, _) if earlier_peak.at < crisis.moment.at => {
            let peak = earlier_peak.counters.reserved;
            let evidence = format!(
                "PyTorch had reserved {} earlier, and could now get only {}.",
                bytes(peak),
                bytes(room)
            );
            (peak.checked_sub(room)?, "by another library or process", evidence)
        }
        (None, _) => return None,
    };
    let at_least = if ledger.total.is_none() { "At least " } else { "" };
    let title =
        format!("{at_least}{} was held outside PyTorch's allocator, {whose}", bytes(amount));
    let mut finding = Finding::new(Kind::OutsideAllocator, case.blame(amount)?, amount, title);
    finding.root = format!("{evidence} The capture does not show who holds it.");
    finding.effect = case.consequence();
    finding.fixes.push(Fix::advice("Record the job from its start with ingero-record, on a node with NVML, to name the holder."));
    Some(finding)
}
