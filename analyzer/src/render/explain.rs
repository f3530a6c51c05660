//! The report of `explain`, for people: the verdict, the line and the fix, then the evidence.

mod finding;
mod memory;
mod ranks;

pub(super) use finding::stack;

use super::document::{Document, Tone};
use super::processes;
use super::wording::steps::capitalised;
use crate::findings::{Culprit, Finding, Kind, Role};
use crate::report::allocator::AllocatorReport;
use crate::report::explain::{Report, Reported, Status};
use crate::units::counted;
use finding::Detail;

/// The first screen has room for this many fixes.
const FIRST_FIXES: usize = 2;
/// Many ranks may each have findings of their own. This many are given in full, and as many in a line.
const LISTED_FINDINGS: usize = 4;

/// With `stacks`, every finding is given in full, with whole stacks.
pub(crate) fn explain(report: &Report, stacks: bool) -> Document {
    let mut doc = Document::default();
    let detail = Detail { who: report.allocators.len() > 1, stacks };
    let tone = match report.verdict.status {
        Status::Oom => Tone::Bad,
        Status::Warning => Tone::Warning,
        Status::Healthy if report.verdict.is_conclusive() => Tone::Good,
        Status::Healthy | Status::Empty => Tone::Plain,
    };
    doc.heading(tone, report.verdict.headline());
    doc.text(report.verdict.reason());
    let subject = report.subject.map(|index| &report.allocators[index]);
    let cause = report.verdict.cause.as_ref();
    subject.into_iter().for_each(|allocator| failure(&mut doc, allocator));
    if let Some(need) = subject.and_then(|allocator| allocator.need)
        && cause.is_some_and(|cause| cause.kind == Kind::Capacity)
        && need.expected.unwrap_or(0).max(need.at_least) > need.capacity
    {
        doc.field("Needs", need.sentences());
    }
    if let Some(allocator) = subject.filter(|_| report.verdict.status == Status::Healthy) {
        memory::room_left(&mut doc, allocator);
    }
    let given = cause.map(|cause| remedy(&mut doc, cause, subject));

    if let Some(allocator) = subject {
        memory::memory(&mut doc, allocator);
        if cause.is_some_and(|cause| matches!(cause.kind, Kind::Fragmentation | Kind::StreamPools))
        {
            memory::layout(&mut doc, allocator);
        }
        if let Some(request) = &allocator.failed_request {
            finding::show_stack(&mut doc, "Stack of the failed request", &request.site, detail);
        }
    }
    if let Some(comparison) = &report.ranks {
        ranks::first_to_fail(&mut doc, comparison);
    }
    if detail.who {
        ranks::overview(&mut doc, report);
    }
    findings(&mut doc, &report.findings, detail, given);
    if let Some(reports) = &report.processes {
        processes::processes(&mut doc, reports);
    }
    if !report.caveats.is_empty() || report.synthetic {
        doc.heading(Tone::Plain, "How far to trust this");
        if report.synthetic {
            doc.bullets(&[
                "This capture is synthetic: a generator wrote it, and no job ran.".into()
            ]);
        }
        doc.bullets(&report.caveats);
    }
    doc
}

/// When and where the job died.
fn failure(doc: &mut Document, allocator: &AllocatorReport) {
    let Some(request) = &allocator.failed_request else { return };
    let situation = &allocator.situation;
    if let Some(phrase) = situation.phrase() {
        let layer = situation.layer_phrase().map_or(String::new(), |layer| format!(", {layer}"));
        let size = situation.size_sentence().map_or(String::new(), |size| format!(" {size}"));
        doc.field("When", format!("{}{layer}.{size}", capitalised(&phrase)));
    }
    doc.field(
        "Failed at",
        match &request.nearest_line {
            Some(nearest) => {
                format!("No recorded line. The nearest before it is {}.", nearest.both_lines())
            }
            None => request.site.both_lines(),
        },
    );
    if let Some(twin) = &request.same_size_as {
        doc.field("", format!("It asked for the size of a tensor from {}.", twin.innermost_line()));
    }
}

/// The line to look at and the best fixes. Gives how many of those it showed.
fn remedy(doc: &mut Document, cause: &Finding, subject: Option<&AllocatorReport>) -> usize {
    let lines = |it: &Culprit| (it.site(), it.library_lines.first().map(|line| line.place.clone()));
    let failed_at = subject.and_then(|it| it.failed_request.as_ref()).map(|it| lines(&it.site));
    let named = cause.culprits.first().filter(|it| !it.stack.is_empty() || it.library.is_some());
    match named.map(|culprit| (culprit, culprit.role, Some(lines(culprit)) == failed_at)) {
        None | Some((_, Role::Live | Role::AskedFor | Role::Refused, true)) => {}
        Some((_, _, true)) => doc.field("Look at", "The same line."),
        Some((culprit, Role::Live, _)) => doc.field("Holds most", culprit.both_lines()),
        Some((culprit, ..)) => doc.field("Look at", culprit.both_lines()),
    }
    let given = cause.fixes.iter().take(FIRST_FIXES).take_while(|fix| !fix.is_remark()).count();
    finding::fixes(doc, &cause.fixes, 0..given);
    given
}

fn findings(doc: &mut Document, all: &[Reported], detail: Detail, given: Option<usize>) {
    let serious = all.iter().take_while(|reported| reported.finding.is_serious()).count();
    let (full, rest) =
        all.split_at(if detail.stacks { all.len() } else { serious.min(LISTED_FINDINGS) });
    for (index, reported) in full.iter().enumerate() {
        finding::full(doc, reported, detail, given.filter(|_| index == 0));
    }
    if !rest.is_empty() {
        doc.heading(Tone::Plain, if serious > full.len() { "Also found" } else { "Worth knowing" });
        let briefs = rest.iter().take(LISTED_FINDINGS).map(|it| finding::brief(it, detail));
        let more = rest.len().checked_sub(LISTED_FINDINGS).filter(|&more| more > 0);
        let more =
            more.map(|more| format!("--stacks lists {}.", counted(more as u64, "more finding")));
        doc.bullets(&briefs.chain(more).collect::<Vec<_>>());
    }
}
