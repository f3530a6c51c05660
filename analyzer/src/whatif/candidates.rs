//! The settings and code changes that are worth trying, and what each one costs.

use super::steps::Seen;
use super::subject::Subject;
use super::{Breadth, Options, check_conf};
use crate::allocator::settings::Settings;
use crate::allocator::tokens::entries;
use crate::allocator::version::Version;
use crate::units::count;
use anyhow::Result;
use ingcap::Op;

const EXPANDABLE: &str = "expandable_segments:True";

/// In order of preference, among those that do equally well.
const SEARCHED: &[&str] = &[
    "",
    EXPANDABLE,
    "max_split_size_mb:128",
    "max_split_size_mb:64",
    "max_split_size_mb:256",
    "max_split_size_mb:512",
    "max_split_size_mb:128,max_non_split_rounding_mb:512",
    "garbage_collection_threshold:0.6",
    "roundup_power2_divisions:16",
    "roundup_power2_divisions:4",
];

const LIKELIEST: &[&str] = &["", EXPANDABLE, "max_split_size_mb:128"];

/// The settings that the search replaces. The job's others stay.
const TUNED: &[&str] = &[
    "expandable_segments",
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "roundup_power2_divisions",
];

/// A change to the job's code, which a replay can imitate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    NoFraction,
    NoEmptyCache,
    /// Every request is made on one stream, so no free is deferred either.
    OneStream,
    /// All private pools are one.
    SharedPool,
    /// Every free completes at once.
    NoDeferral,
    /// `empty_cache()` just before the call from outside the allocator that was refused.
    EmptyCacheFirst,
}

#[derive(Debug, Clone)]
pub(super) struct Trial {
    pub conf: String,
    pub settings: Settings,
    pub change: Option<Change>,
    /// The job's own settings, with no change.
    pub recorded: bool,
}

impl Change {
    pub const ALL: [Change; 6] = [
        Self::NoFraction,
        Self::NoEmptyCache,
        Self::OneStream,
        Self::SharedPool,
        Self::NoDeferral,
        Self::EmptyCacheFirst,
    ];

    /// The name in JSON.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// What to do, as a short phrase.
    pub fn advice(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::NoFraction => (
                "no_fraction",
                "remove the memory fraction",
                "The job may then take memory that the fraction was leaving for others.",
            ),
            Self::NoEmptyCache => (
                "no_empty_cache",
                "stop calling empty_cache()",
                "Other libraries and processes may depend on the memory that empty_cache() gives back.",
            ),
            Self::OneStream => {
                ("one_stream", "use one stream", "Work on one stream does not overlap.")
            }
            Self::SharedPool => (
                "shared_pool",
                "share one private pool",
                "Graphs that share a pool must not run at the same time, and may overwrite each other's outputs.",
            ),
            Self::NoDeferral => (
                "no_deferred_frees",
                "do without record_stream()",
                "The job must then make the streams wait for each other before a tensor is freed.",
            ),
            Self::EmptyCacheFirst => (
                "empty_cache_first",
                "call empty_cache() before the refused call",
                "Each empty_cache() waits for the GPU, and the cache must then be built again.",
            ),
        }
    }

    /// Whether the recording has what this changes.
    pub(super) fn applies(self, subject: &Subject, seen: &Seen) -> bool {
        match self {
            Self::NoEmptyCache => seen.empties_cache,
            Self::OneStream => seen.streams_differ,
            Self::SharedPool => seen.pools_differ,
            Self::NoDeferral => seen.defers,
            Self::NoFraction | Self::EmptyCacheFirst => self.may_apply(subject),
        }
    }

    /// The part of [`Change::applies`] that is known before replaying.
    fn may_apply(self, subject: &Subject) -> bool {
        match self {
            Self::NoFraction => has_fraction(subject),
            Self::EmptyCacheFirst => subject.fatal.is_some_and(|fatal| fatal.event.op != Op::Oom),
            _ => true,
        }
    }
}

impl Trial {
    pub fn recorded(subject: &Subject) -> Self {
        Self {
            conf: subject.conf.clone(),
            settings: subject.settings.clone(),
            change: None,
            recorded: true,
        }
    }

    fn new(subject: &Subject, conf: String, change: Option<Change>) -> Self {
        let mut settings = Settings::default();
        settings.apply_recorded(&conf, subject.parser());
        Self { recorded: change.is_none() && settings == subject.settings, conf, settings, change }
    }
}

/// Settings first. Each change comes alone and then, unless the job has them, with expandable
/// segments.
pub(super) fn trials(subject: &Subject, options: &Options) -> Result<Vec<Trial>> {
    let mut trials = Vec::new();
    for conf in &options.confs {
        check_conf(conf, subject.parser())?;
        trials.push(Trial::new(subject, conf.clone(), None));
    }
    if options.confs.is_empty() {
        trials.push(Trial::recorded(subject));
        let searched = match options.breadth {
            Breadth::Recorded => &[],
            Breadth::Likeliest => LIKELIEST,
            Breadth::All => SEARCHED,
        };
        for candidate in searched {
            let conf = replaced(&subject.conf, TUNED, candidate);
            let idle = candidate.starts_with("garbage") && !has_fraction(subject);
            let known = Settings::parse(candidate, subject.parser()).is_ok();
            let trial = Trial::new(subject, conf, None);
            if known && !idle && trials.iter().all(|other| other.settings != trial.settings) {
                trials.push(trial);
            }
        }
    }
    for &change in options.changes.iter().filter(|change| change.may_apply(subject)) {
        let dropped: &[_] =
            if change == Change::NoFraction { &["per_process_memory_fraction"] } else { &[] };
        let conf = replaced(&subject.conf, dropped, "");
        let expandable = replaced(&conf, TUNED, EXPANDABLE);
        trials.push(Trial::new(subject, conf, Some(change)));
        if !subject.settings.expandable_segments && subject.fatal.is_some() {
            trials.push(Trial::new(subject, expandable, Some(change)));
        }
    }
    Ok(trials)
}

/// One string with the effect of applying `texts` in order.
pub(super) fn merged_conf<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    const RESET_EACH_TIME: &[&str] =
        &["max_split_size_mb", "roundup_power2_divisions", "garbage_collection_threshold"];
    texts.fold(String::new(), |conf, text| replaced(&conf, RESET_EACH_TIME, text))
}

/// `conf` without the `dropped` keys, and with the entries of `added` in place of its own.
fn replaced(conf: &str, dropped: &[&str], added: &str) -> String {
    fn key(entry: &str) -> &str {
        entry.split(':').next().unwrap_or(entry).trim()
    }
    let stays = |entry: &&str| {
        !dropped.contains(&key(entry)) && entries(added).all(|new| key(new) != key(entry))
    };
    entries(conf).filter(stays).chain(entries(added)).collect::<Vec<_>>().join(",")
}

fn has_fraction(subject: &Subject) -> bool {
    subject.allocator.cap.is_some()
        || subject.hidden_cap.is_some()
        || subject.settings.memory_fraction.is_some_and(|fraction| fraction < 1.0)
}

/// What is known to come with a trial's differences from the recorded settings.
pub(super) fn side_effects(
    subject: &Subject,
    trial: &Trial,
    calls: u64,
    recorded_calls: Option<u64>,
) -> Vec<String> {
    let (new, old) = (&trial.settings, &subject.settings);
    let expands = new.expandable_segments && !old.expandable_segments;
    let known = [
        (
            expands && subject.parser() >= Version::v2(5),
            "With expandable segments, sharing CUDA tensors between processes fails in containers that forbid pidfd_getfd.",
        ),
        (
            expands && subject.parser() < Version::v2(5),
            "With expandable segments, this PyTorch cannot share CUDA tensors between processes.",
        ),
        (
            new.max_split_size < old.max_split_size,
            "With max_split_size_mb, a big cached block serves only requests of nearly its size, so other shapes than those recorded may need more memory.",
        ),
        (
            new.max_non_split_rounding != old.max_non_split_rounding && subject.torch.is_none(),
            "max_non_split_rounding_mb needs PyTorch 2.6 or later.",
        ),
        (
            new.rounds_up() && !old.rounds_up(),
            "roundup_power2_divisions pads every tensor, which can itself run a job out of memory.",
        ),
        (
            new.garbage_collection_threshold > 0.0
                && new.memory_fraction.is_none()
                && !has_fraction(subject),
            "garbage_collection_threshold does nothing unless the job also sets a memory fraction.",
        ),
    ];
    let mut effects: Vec<String> =
        trial.change.iter().map(|change| change.words().2.to_owned()).collect();
    effects
        .extend(known.iter().filter(|(applies, _)| *applies).map(|(_, text)| (*text).to_owned()));
    if let Some(before) = recorded_calls.filter(|&before| calls > 2 * before + 100) {
        effects.push(format!(
            "It goes to the driver {} times where the job went {} times, which costs time.",
            count(calls),
            count(before)
        ));
    }
    effects
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_candidate_keeps_unrelated_settings() {
        let conf = "roundup_power2_divisions:[64:2,>:4], pinned_num_register_threads:8";
        assert_eq!(
            replaced(conf, TUNED, EXPANDABLE),
            "pinned_num_register_threads:8,expandable_segments:True"
        );
    }

    #[test]
    fn later_settings_reset_only_what_pytorch_resets() {
        let texts =
            ["max_split_size_mb:64,expandable_segments:True", "garbage_collection_threshold:0.5"];
        assert_eq!(
            merged_conf(texts.into_iter()),
            "expandable_segments:True,garbage_collection_threshold:0.5"
        );
    }
}
