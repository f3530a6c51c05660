//! Fixes, and their test by replay. Only a replay may say that a fix works.

use super::leak::Shape;
use super::{Evidence, Finding, Kind, Location, edits};
use crate::forecast::{CodeChange, Prospect};
use crate::program::Framework;
use crate::whatif::{Change, Outcome, Replayer, Trial, Unavailable, WhatIf};

/// How many settings are offered for one finding.
const OFFERED: usize = 2;

#[derive(Debug, Clone)]
pub(crate) struct Fix {
    pub action: Action,
    /// The line that the action concerns.
    pub line: Option<Location>,
    /// The change to the requests that imitates the action, if there is one.
    pub change: Option<Change>,
    pub replay: Option<Replay>,
    /// For what the recorded requests alone cannot show.
    pub prospect: Option<Prospect>,
}

/// A change to the job's code, and what it takes to spell it.
#[derive(Debug, Clone)]
pub(crate) struct Edit {
    pub change: CodeChange,
    /// Other settings than the job's, without which it would not fit.
    pub conf: Option<String>,
    pub trains: bool,
    /// The capture does not show whether the job trains.
    pub is_conditional: bool,
    /// What the job keeps, if that is the cause.
    pub kept: Option<Shape>,
    pub frameworks: Vec<Framework>,
}

/// What the user is told to do.
#[derive(Debug, Clone)]
pub(crate) enum Action {
    /// The settings of the replay. Until that has run, it stands for the best that a search finds.
    Settings,
    /// Only a remark: that the search found none.
    NoSetting(Search),

    Edit(Edit),
    UseLess,
    CheckShapes,
    RaiseFraction {
        needed: u64,
    },

    AllocateFirst,
    PadInputs,
    OneStream,
    DropRecordStream,
    Synchronise,
    SharePool,
    CaptureLargestFirst,
    DeletePools,

    DropReference,
    Free,
    BreakCycle,
    Collect,

    EmptyCacheFirst,
    CallEarlier,
    LeaveRoom,
    ShareAllocator,
    /// Sets this variable, so that a package takes memory only as it needs it.
    LimitPool(&'static str),
    NoCudaInWorkers,
    MoveNeighbour,

    RemoveEmptyCache {
        others_allocate: bool,
    },
    ReuseBuffers,
    FewerWorkers,
    OwnCpus,
    LessHostMemory,

    RecordTensors,
    RecordLayout,
    RecordHolder,
}

/// How a search for settings came to nothing.
#[derive(Debug, Clone)]
pub(crate) enum Search {
    Unavailable(Unavailable),
    Marginal { tried: usize, best: Box<Replay> },
    AllFail { tried: usize },
    NoneBetter { tried: usize },
}

/// A replay, and what it is to be held against.
#[derive(Debug, Clone)]
pub(crate) struct Replay {
    pub run: Trial,
    /// Under the job's own settings.
    pub own: Option<Trial>,
    pub job_died: bool,
    pub changes_settings: bool,
    /// The job applies settings as it runs, which would override these.
    pub overridden: bool,
}

impl Replay {
    fn new(run: &Trial, what_if: &WhatIf) -> Self {
        let changes_settings = run.conf != what_if.recorded_conf;
        Self {
            run: run.clone(),
            own: what_if.runs.iter().find(|run| run.recorded).cloned(),
            job_died: what_if.died,
            changes_settings,
            overridden: what_if.sets_own_settings && changes_settings,
        }
    }
}

impl Fix {
    /// Something that a replay cannot imitate.
    pub(super) fn advice(action: Action) -> Self {
        Self { action, line: None, change: None, replay: None, prospect: None }
    }

    pub(super) fn settings() -> Self {
        Self::advice(Action::Settings)
    }

    pub(super) fn change(action: Action, change: Change) -> Self {
        Self { change: Some(change), ..Self::advice(action) }
    }

    pub(super) fn at(self, line: Option<Location>) -> Self {
        Self { line, ..self }
    }

    pub(super) fn is_settings(&self) -> bool {
        matches!(self.action, Action::Settings)
    }

    pub fn edit(&self) -> Option<&Edit> {
        if let Action::Edit(edit) = &self.action { Some(edit) } else { None }
    }

    pub fn outcome(&self) -> Option<Outcome> {
        let replayed = self.replay.as_ref().map(|replay| replay.run.outcome);
        replayed.or(self.prospect.as_ref().map(|prospect| prospect.outcome))
    }

    pub fn changes_only_settings(&self) -> bool {
        self.is_settings() && self.replay.as_ref().is_some_and(|replay| !replay.overridden)
    }

    /// Whether it only says that no setting helps.
    pub fn is_remark(&self) -> bool {
        matches!(self.action, Action::NoSetting(_))
    }
}

/// Replays the fixes that can be, and puts those that work first. Gives the search, if one was needed.
pub(crate) fn test(evidence: &Evidence, findings: &mut [&mut Finding]) -> Option<WhatIf> {
    edits::add(evidence, findings.first_mut()?);
    let what_if = replay(evidence, findings);
    findings.iter_mut().for_each(|finding| edits::rank(&mut finding.fixes));
    what_if
}

fn replay(evidence: &Evidence, findings: &mut [&mut Finding]) -> Option<WhatIf> {
    let fixes = || findings.iter().flat_map(|finding| &finding.fixes);
    let wants_settings = fixes().any(Fix::is_settings);
    let wanted = |change: &Change| fixes().any(|fix| fix.change == Some(*change));
    let changes: Vec<Change> = Change::ALL.into_iter().filter(wanted).collect();
    if changes.is_empty() && !wants_settings {
        return None;
    }
    let ledger = evidence.ledger();
    let wasteful = evidence.is_material(ledger.pinned + ledger.releasable + ledger.rounding);
    let mut replayer = Replayer::new(evidence.recording, evidence.timeline, evidence.history)
        .with_steps(evidence.program.steps());
    let what_if = replayer.fixes(&changes, wants_settings, wasteful);
    findings.iter_mut().for_each(|finding| apply(&what_if, finding));
    Some(what_if)
}

fn apply(what_if: &WhatIf, finding: &mut Finding) {
    let mut remarks = Vec::new();
    for mut fix in std::mem::take(&mut finding.fixes) {
        if fix.is_settings() {
            let mut found = settings(what_if);
            // A narrow escape is worth a try only where the allocator's waste is the cause.
            if !any_fits(&found) && !matches!(finding.kind, Kind::Fragmentation | Kind::StreamPools)
            {
                found.clear();
            }
            remarks.extend(found.is_empty().then(|| no_setting(what_if)));
            finding.fixes.extend(found);
        } else {
            let run = what_if.changes.iter().find(|run| run.change == fix.change);
            fix.replay = run.map(|run| Replay::new(run, what_if));
            finding.fixes.extend((!run.is_some_and(Trial::backfires)).then_some(fix));
        }
    }
    finding.fixes.extend(remarks);
}

/// For findings that get no replay: drops the place that was kept for tested settings.
pub(crate) fn leave_untested(finding: &mut Finding) {
    finding.fixes.retain(|fix| !fix.is_settings() || fix.replay.is_some());
}

fn any_fits(fixes: &[Fix]) -> bool {
    fixes.iter().any(|fix| fix.outcome() == Some(Outcome::Fits))
}

/// The settings that do better than the job's own.
fn settings(what_if: &WhatIf) -> Vec<Fix> {
    let best = what_if.improvements().next().map(|run| run.outcome);
    let offered = what_if.improvements().filter(|run| Some(run.outcome) == best);
    let most = if best == Some(Outcome::Fits) { OFFERED } else { 1 };
    let fix = |run| Fix { replay: Some(Replay::new(run, what_if)), ..Fix::settings() };
    offered.take(most).map(fix).collect()
}

fn no_setting(what_if: &WhatIf) -> Fix {
    let tried = what_if.runs.iter().filter(|run| !run.recorded).count();
    let narrow = what_if.runs.iter().find(|run| !run.recorded && run.outcome == Outcome::Marginal);
    Fix::advice(Action::NoSetting(match (&what_if.unavailable, what_if.died, narrow) {
        (Some(why), ..) => Search::Unavailable(*why),
        (_, true, Some(run)) => {
            Search::Marginal { tried, best: Box::new(Replay::new(run, what_if)) }
        }
        (_, true, None) => Search::AllFail { tried },
        (_, false, _) => Search::NoneBetter { tried },
    }))
}
