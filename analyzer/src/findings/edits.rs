//! Adds to a finding the changes of code that were replayed against it, and ranks all its fixes.

use super::fixes::{Action, Edit, Fix};
use super::leak::{Leak, Shape};
use super::{Cause, Culprit, Evidence, Finding, Kind, Role, Share};
use crate::forecast::{CodeChange, Conditions, Outlook, Remedy};
use crate::program::frameworks::pool_limit;
use crate::whatif::Outcome;

/// For the finding that a report leads with.
pub(super) fn add(evidence: &Evidence, finding: &mut Finding) {
    let package = finding.culprits.first().and_then(|culprit| culprit.package.as_deref());
    if let Some(variable) =
        package.and_then(pool_limit).filter(|_| finding.kind == Kind::OutsideAllocator)
    {
        finding.fixes.insert(0, Fix::advice(Action::LimitPool(variable)));
    }
    let program = &evidence.program;
    let conditions = Conditions::recorded(evidence.timeline, evidence.history);
    let is_wanted = program.died() || finding.kind == Kind::Leak;
    let Some(outlook) = is_wanted.then(|| Outlook::new(program, conditions)).flatten() else {
        return;
    };
    let need = outlook.need();
    let kept = match finding.cause {
        Cause::Leak(Leak { shape, .. }) => Some(shape),
        _ => None,
    };
    let fits = |remedy: &Remedy| remedy.prospect.outcome == Outcome::Fits;
    let mut remedies = match finding.kind {
        Kind::Leak => outlook.against_retention(),
        Kind::Capacity => outlook.against_shortage(),
        Kind::Fragmentation | Kind::OtherProcesses => {
            outlook.smaller_batch(false).filter(fits).into_iter().collect()
        }
        _ => Vec::new(),
    };
    if matches!(kept, Some(Shape::Stale(_))) && program.died() && !remedies.iter().any(fits) {
        remedies = outlook.against_shortage();
    }
    if kept == Some(Shape::Graphs) && remedies.iter().any(|it| it.change == CodeChange::NoGrad) {
        remedies.retain(|remedy| remedy.change != CodeChange::Release);
    }
    remedies.retain(|remedy| remedy.prospect.outcome != Outcome::Fails || kept.is_some());

    let replaces = |fix: &Fix| match fix.action {
        Action::UseLess => !remedies.is_empty() || need.without_batch > need.capacity,
        Action::DropReference => kept.is_some() && !remedies.is_empty(),
        // A setting that gets past the failed request is no fix if the rest of the step cannot fit.
        Action::Settings => program.died() && need.at_least > need.capacity,
        _ => false,
    };
    finding.fixes.retain(|fix| !replaces(fix));
    if let Some(fix) = finding.fixes.iter_mut().find(|f| matches!(f.action, Action::MoveNeighbour))
    {
        fix.prospect = outlook.alone();
    }
    let (line, frameworks) = (finding.line(), program.frameworks());
    let failed_at = evidence.shortfall.as_ref().map(|shortfall| {
        Culprit::new(evidence.timeline, Role::AskedFor, Share::from(shortfall.request)).site()
    });
    for Remedy { change, conf, trains, is_conditional, prospect } in remedies {
        let frameworks = frameworks.clone();
        let edit = Edit { change, conf, trains, is_conditional, kept, frameworks };
        let line = if matches!(change, CodeChange::Chunk { .. }) { &failed_at } else { &line };
        let fix = Fix::advice(Action::Edit(edit)).at(line.clone());
        finding.fixes.push(Fix { prospect: Some(prospect), ..fix });
    }
}

/// What fits comes first, and of that what costs the user least. Advice that was not replayed
/// follows all that replay shows to help.
pub(super) fn rank(fixes: &mut [Fix]) {
    let is_if_inference = |fix: &Fix| fix.edit().is_some_and(|it| it.is_conditional && !it.trains);
    fixes.sort_by_key(|fix| {
        let standing = match fix.outcome() {
            _ if fix.is_remark() => 4,
            Some(Outcome::Fits) => 0,
            Some(Outcome::Marginal) => 1,
            None => 2,
            Some(Outcome::Fails) => 3,
        };
        (standing, is_if_inference(fix), fix.edit().map_or(0, |edit| edit.change.cost()))
    });
    // Where the job may or may not be training, the first two fixes answer for both.
    if let Some(index @ 2..) = fixes.iter().position(is_if_inference) {
        fixes[1..=index].rotate_right(1);
    }
}
