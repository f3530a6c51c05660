//! What to try: allocator settings, each perhaps with a change to the code.

use super::baseline::Baseline;
use super::{Breadth, Change, Options};
use crate::allocator::conf::Setting::{self, *};
use crate::allocator::conf::{replaced, spelled};
use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use anyhow::{Result, ensure};

type Values = &'static [(Setting, &'static str)];

const EXPANDABLE: Values = &[(ExpandableSegments, "True")];

/// With the narrowest search that tries each, in order of preference among equals.
const SEARCHED: &[(Breadth, Values)] = &[
    (Breadth::Likeliest, &[]),
    (Breadth::Likeliest, EXPANDABLE),
    (Breadth::Likeliest, &[(MaxSplitSize, "128")]),
    (Breadth::All, &[(MaxSplitSize, "64")]),
    (Breadth::All, &[(MaxSplitSize, "256")]),
    (Breadth::All, &[(MaxSplitSize, "512")]),
    (Breadth::All, &[(MaxSplitSize, "128"), (MaxNonSplitRounding, "512")]),
    (Breadth::All, &[(GarbageCollection, "0.6")]),
    (Breadth::All, &[(RoundupDivisions, "16")]),
    (Breadth::All, &[(RoundupDivisions, "4")]),
];

/// The settings that the search replaces. The job's others stay.
const TUNED: &[Setting] =
    &[ExpandableSegments, MaxSplitSize, MaxNonSplitRounding, RoundupDivisions];

#[derive(Debug, Clone)]
pub(super) struct Scenario {
    pub conf: String,
    pub settings: Settings,
    pub change: Option<Change>,
    /// The job's own settings, with no change.
    pub recorded: bool,
}

impl Scenario {
    pub fn recorded(baseline: &Baseline) -> Self {
        let (conf, settings) = (baseline.conf.clone(), baseline.settings.clone());
        Self { conf, settings, change: None, recorded: true }
    }

    pub fn adds_expandable(&self, baseline: &Baseline) -> bool {
        self.settings.expandable_segments && !baseline.settings.expandable_segments
    }

    fn new(baseline: &Baseline, conf: String, change: Option<Change>) -> Self {
        let mut settings = Settings::default();
        settings.apply_recorded(&conf, baseline.parser());
        Self { recorded: change.is_none() && settings == baseline.settings, conf, settings, change }
    }
}

/// A job's settings with expandable segments in the place of any other tuning.
pub(crate) fn with_expandable(conf: &str) -> String {
    replaced(conf, TUNED, &spelled(EXPANDABLE))
}

/// Settings first. Each change comes alone, and then with expandable segments if the job died or
/// emptied its cache, since they keep a cache small by themselves.
pub(super) fn list(baseline: &Baseline, options: &Options) -> Vec<Scenario> {
    let given = options.confs.iter().map(|conf| Scenario::new(baseline, conf.clone(), None));
    let mut scenarios = match options.confs.is_empty() {
        true => searched(baseline, options.breadth),
        false => given.collect(),
    };
    for &change in &options.changes {
        let dropped: &[_] = if change == Change::NoFraction { &[MemoryFraction] } else { &[] };
        let conf = replaced(&baseline.conf, dropped, "");
        let expandable = with_expandable(&conf);
        scenarios.push(Scenario::new(baseline, conf, Some(change)));
        if !baseline.settings.expandable_segments
            && (baseline.fatal.is_some() || change == Change::NoEmptyCache)
        {
            scenarios.push(Scenario::new(baseline, expandable, Some(change)));
        }
    }
    scenarios
}

fn searched(baseline: &Baseline, breadth: Breadth) -> Vec<Scenario> {
    let mut scenarios = vec![Scenario::recorded(baseline)];
    for (_, values) in SEARCHED.iter().filter(|(narrowest, _)| *narrowest <= breadth) {
        let added = spelled(values);
        // The job's PyTorch may be too old for it.
        let Ok(alone) = Settings::parse(&added, baseline.parser()) else { continue };
        let idle = alone.garbage_collection_threshold > 0.0 && !baseline.has_fraction();
        let scenario = Scenario::new(baseline, replaced(&baseline.conf, TUNED, &added), None);
        if !idle && scenarios.iter().all(|other| other.settings != scenario.settings) {
            scenarios.push(scenario);
        }
    }
    scenarios
}

/// Checks that a settings string can be replayed for a version of PyTorch.
pub(crate) fn check_conf(conf: &str, version: Version) -> Result<Settings> {
    let settings = Settings::parse(conf, version)?;
    ensure!(
        !settings.async_backend,
        "allocator setting \"backend\" cannot be simulated: cudaMallocAsync replaces PyTorch's allocator with the driver's"
    );
    Ok(settings)
}
