//! Fixes, and their test by replay. Only a replay may say that a fix works.

use super::{Case, Finding, Kind};
use crate::units::{bytes, count};
use crate::whatif::{self, Breadth, Change, Options, Outcome, Run, WhatIf};
use serde::Serialize;

/// How many settings are offered for one finding.
const OFFERED: usize = 2;
pub(crate) const OWN_SETTINGS: &str =
    "Remove the job's own call of _set_allocator_settings(), which overrides the environment.";

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Fix {
    pub text: String,
    /// The whole value of `PYTORCH_CUDA_ALLOC_CONF` in the replay.
    pub conf: Option<String>,
    pub outcome: Option<&'static str>,
    /// A shell line to paste, where the fix changes the settings.
    pub command: Option<String>,
    /// What the replay showed, as a sentence.
    pub replay: Option<String>,
    pub side_effects: Vec<String>,
    #[serde(skip)]
    pub changes_only_settings: bool,
    /// It only says that no setting helps.
    #[serde(skip)]
    pub is_remark: bool,
    #[serde(skip)]
    test: Option<Test>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Test {
    /// Stands for the best settings that the search finds.
    Settings,
    Change(Change),
}

impl Fix {
    /// Something that a replay cannot imitate.
    pub(super) fn advice(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            conf: None,
            outcome: None,
            command: None,
            replay: None,
            side_effects: Vec::new(),
            changes_only_settings: false,
            is_remark: false,
            test: None,
        }
    }

    pub(super) fn settings() -> Self {
        Self { test: Some(Test::Settings), ..Self::advice("") }
    }

    pub(super) fn is_settings(&self) -> bool {
        self.test == Some(Test::Settings)
    }

    pub(super) fn change(text: impl Into<String>, change: Change) -> Self {
        Self { test: Some(Test::Change(change)), ..Self::advice(text) }
    }

    fn replayed(text: String, run: &Run, what_if: &WhatIf) -> Self {
        let command = (run.conf != what_if.recorded_conf).then(|| export(&run.conf));
        let overridden = what_if.sets_own_settings && command.is_some();
        let text = if overridden { format!("{OWN_SETTINGS} {text}") } else { text };
        Self {
            conf: Some(run.conf.clone()),
            outcome: Some(run.outcome.name()),
            command,
            replay: Some(describe(run, what_if)),
            side_effects: run.side_effects.clone(),
            changes_only_settings: run.change.is_none() && !overridden,
            ..Self::advice(text)
        }
    }
}

/// Replays the fixes that can be, and puts those that work first. Gives the search, if one was needed.
pub(crate) fn test_fixes(case: &Case, findings: &mut [&mut Finding]) -> Option<WhatIf> {
    let tests: Vec<Test> =
        findings.iter().flat_map(|f| &f.fixes).filter_map(|fix| fix.test).collect();
    if tests.is_empty() {
        return None;
    }
    let changes = Change::ALL.into_iter().filter(|&change| tests.contains(&Test::Change(change)));
    let changes: Vec<Change> = changes.collect();
    let search = |breadth| {
        let options = Options { changes: changes.clone(), breadth, ..Options::default() };
        whatif::search(case.recording, case.timeline, case.allocator, &options).unwrap_or_else(
            |error| WhatIf { unavailable: Some(format!("{error:#}.")), ..WhatIf::default() },
        )
    };
    let wants_settings = tests.contains(&Test::Settings);
    let mut what_if = search(if wants_settings { Breadth::Likeliest } else { Breadth::Recorded });
    // Settings only win back what the allocator wastes, so without waste there is no more to find.
    let ledger = case.ledger();
    let wasteful = case.is_material(ledger.pinned + ledger.releasable + ledger.rounding);
    let found = settings(&what_if).iter().any(|fix| fix.outcome == Some(Outcome::Fits.name()));
    if wants_settings && wasteful && !found && what_if.unavailable.is_none() {
        what_if = search(Breadth::All);
    }

    for finding in findings {
        let mut remarks = Vec::new();
        for fix in std::mem::take(&mut finding.fixes) {
            match fix.test {
                Some(Test::Settings) => {
                    let mut found = settings(&what_if);
                    let fits = found.iter().any(|fix| fix.outcome == Some(Outcome::Fits.name()));
                    // A narrow escape is worth a try only where the allocator's waste is the cause.
                    if !fits && !matches!(finding.kind, Kind::Fragmentation | Kind::StreamPools) {
                        found.clear();
                    }
                    remarks.extend(found.is_empty().then(|| no_setting(&what_if)));
                    finding.fixes.extend(found);
                }
                Some(Test::Change(change)) => {
                    let run = what_if.changes.iter().find(|run| run.change == Some(change));
                    finding.fixes.push(
                        run.map_or(fix.clone(), |run| Fix::replayed(fix.text, run, &what_if)),
                    );
                }
                None => finding.fixes.push(fix),
            }
        }
        let is = |fix: &Fix, outcome: Outcome| fix.outcome == Some(outcome.name());
        // Where the job died, a replay that promises nothing is worth less than advice on the cause.
        finding.fixes.sort_by_key(|fix| {
            let doubtful = is(fix, Outcome::Marginal) && what_if.died && fix.command.is_some();
            (!is(fix, Outcome::Fits), is(fix, Outcome::Fails), doubtful)
        });
        finding.fixes.extend(remarks);
    }
    Some(what_if)
}

/// For findings that get no replay: drops the place that was kept for tested settings.
pub(crate) fn leave_untested(finding: &mut Finding) {
    finding.fixes.retain(|fix| !fix.is_settings());
}

/// The settings that do better than the job's own.
fn settings(what_if: &WhatIf) -> Vec<Fix> {
    let own = what_if.runs.iter().find(|run| run.recorded);
    let better = |run: &&Run| match own {
        _ if run.recorded || run.outcome == Outcome::Fails => false,
        Some(own) if !what_if.died => {
            run.outcome <= own.outcome
                && ((run.retries < own.retries && run.driver_calls * 4 <= own.driver_calls * 5)
                    || run.peak_reserved < own.peak_reserved - own.peak_reserved / 20)
        }
        _ => true,
    };
    let best = what_if.runs.iter().find(better).map(|run| run.outcome);
    let offered = what_if.runs.iter().filter(better).filter(|run| Some(run.outcome) == best);
    let text = |run: &Run| match run.conf.as_str() {
        "" => "Use the allocator's default settings.".to_owned(),
        conf => format!("Set PYTORCH_CUDA_ALLOC_CONF={conf}."),
    };
    let most = if best == Some(Outcome::Fits) { OFFERED } else { 1 };
    offered.take(most).map(|run| Fix::replayed(text(run), run, what_if)).collect()
}

fn no_setting(what_if: &WhatIf) -> Fix {
    let tried = what_if.runs.iter().filter(|run| !run.recorded).count();
    let narrow = what_if.runs.iter().find(|run| !run.recorded && run.outcome == Outcome::Marginal);
    if let Some(run) = narrow.filter(|_| what_if.died) {
        let conf = if run.conf.is_empty() { "the default" } else { &run.conf };
        let replay = format!(
            "The best of the {tried} that were replayed is {conf}. {}",
            describe(run, what_if)
        );
        return Fix {
            replay: Some(replay),
            is_remark: true,
            ..Fix::advice("No allocator setting was found to help enough.")
        };
    }
    let (text, replay) = match &what_if.unavailable {
        Some(why) => ("No allocator setting could be tested.", why.clone()),
        None if what_if.died => (
            "No allocator setting was found to help.",
            format!("The job also runs out of memory under the {tried} that were replayed."),
        ),
        None => (
            "No allocator setting was found to help.",
            format!("None of the {tried} that were replayed does better."),
        ),
    };
    Fix { replay: Some(replay), is_remark: true, ..Fix::advice(text) }
}

fn describe(run: &Run, what_if: &WhatIf) -> String {
    let reason = run.reason.as_deref().map_or(String::new(), |reason| format!(": {reason}"));
    let own = what_if.runs.iter().find(|run| run.recorded);
    match (run.outcome, run.spare_at_oom, own) {
        (Outcome::Fails, ..) => format!("In replay this is not enough{reason}."),
        (Outcome::Marginal, ..) if what_if.died => format!("Replay cannot promise it{reason}."),
        (Outcome::Fits, Some(spare), _) => {
            format!("In replay the failed request fits, with {} to spare.", bytes(spare))
        }
        (.., Some(own)) if !what_if.died => format!(
            "In replay: {} reserved at the peak (was {}), {} retries (was {}), {} driver calls (was {}).{}",
            bytes(run.peak_reserved),
            bytes(own.peak_reserved),
            count(run.retries),
            count(own.retries),
            count(run.driver_calls),
            count(own.driver_calls),
            if run.outcome == Outcome::Marginal {
                format!(" It is marginal{reason}.")
            } else {
                String::new()
            },
        ),
        _ => format!(
            "In replay the job fits, with {} reserved at the peak.",
            bytes(run.peak_reserved)
        ),
    }
}

/// A value may hold the job's own settings, and so text from the capture: it is quoted.
pub(crate) fn export(conf: &str) -> String {
    if conf.is_empty() {
        "unset PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF".into()
    } else if conf.chars().all(|c| c.is_ascii_alphanumeric() || "_:,.".contains(c)) {
        format!("export PYTORCH_CUDA_ALLOC_CONF={conf}")
    } else {
        format!("export PYTORCH_CUDA_ALLOC_CONF='{}'", conf.replace('\'', r"'\''"))
    }
}
