//! What concerns the whole capture: where it came from, and the findings with their stacks.

use super::stacks::{Stack, Stacks};
use crate::findings::{Culprit, Fix, Kind, Role, Severity};
use crate::report::Analysis;
use crate::report::explain::Reported;
use serde::Serialize;

/// Lines that only bear on a finding are listed after its culprits, and less fully.
const RELATED_LINES: usize = 2;

#[derive(Serialize)]
pub(super) struct Source<'a> {
    name: &'a str,
    recordings: usize,
    events: u64,
    started_unix_ms: Option<u64>,
    version: &'static str,
}

#[derive(Serialize)]
pub(super) struct Cause<'a> {
    kind: Kind,
    severity: Severity,
    title: String,
    label: &'a str,
    also: usize,
    root: String,
    effect: String,
    compounding: Vec<String>,
    fixes: Vec<Remedy<'a>>,
    sites: Vec<Site>,
}

#[derive(Serialize)]
struct Remedy<'a> {
    #[serde(flatten)]
    fix: &'a Fix,
    only_settings: bool,
    remark: bool,
}

#[derive(Serialize)]
pub(super) struct Site {
    bytes: u64,
    count: u64,
    role: Role,
    location: String,
    stack: Stack,
}

impl<'a> Source<'a> {
    pub fn new(analysis: &'a Analysis) -> Self {
        let starts = analysis.timelines().filter_map(|timeline| timeline.capture.as_ref());
        Self {
            name: file_name(analysis),
            recordings: analysis.parts.len(),
            events: analysis.timelines().map(|timeline| timeline.events).sum(),
            started_unix_ms: starts
                .map(|c| c.started_unix_ns / 1_000_000)
                .filter(|&ms| ms > 0)
                .min(),
            version: env!("CARGO_PKG_VERSION"),
        }
    }
}

/// Without its folder, which says nothing to a colleague and may name the user.
pub(super) fn file_name<'a>(analysis: &'a Analysis) -> &'a str {
    let name = analysis.timelines().next().map_or("", |timeline| &timeline.name);
    name.rsplit(['/', '\\']).next().unwrap_or(name)
}

impl<'a> Cause<'a> {
    pub fn new(reported: &'a Reported, stacks: &mut Stacks) -> Self {
        let finding = &reported.finding;
        let remedy = |fix: &'a Fix| Remedy {
            fix,
            only_settings: fix.changes_only_settings(),
            remark: fix.is_remark(),
        };
        let culprits = finding.culprits.iter().chain(finding.related.iter().take(RELATED_LINES));
        Self {
            kind: finding.kind,
            severity: finding.severity,
            title: finding.title(),
            label: &reported.label,
            also: reported.also.len(),
            root: finding.root(),
            effect: finding.effect(),
            compounding: finding.compounding(),
            fixes: finding.fixes.iter().map(remedy).collect(),
            sites: culprits.map(|culprit| Site::new(culprit, stacks)).collect(),
        }
    }
}

impl Site {
    pub fn new(culprit: &Culprit, stacks: &mut Stacks) -> Self {
        Self {
            bytes: culprit.bytes,
            count: culprit.count,
            role: culprit.role,
            location: culprit.both_lines(),
            stack: stacks.of_culprit(culprit),
        }
    }
}
