//! Editing a value of `PYTORCH_CUDA_ALLOC_CONF`. Entries that are not touched keep their spelling.

use super::tokens::entries;

/// The settings that are ever added to a job's own, or taken from them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Setting {
    ExpandableSegments,
    MaxSplitSize,
    MaxNonSplitRounding,
    RoundupDivisions,
    GarbageCollection,
    MemoryFraction,
}

impl Setting {
    fn key(self) -> &'static str {
        match self {
            Self::ExpandableSegments => "expandable_segments",
            Self::MaxSplitSize => "max_split_size_mb",
            Self::MaxNonSplitRounding => "max_non_split_rounding_mb",
            Self::RoundupDivisions => "roundup_power2_divisions",
            Self::GarbageCollection => "garbage_collection_threshold",
            Self::MemoryFraction => "per_process_memory_fraction",
        }
    }
}

pub(crate) fn spelled(values: &[(Setting, &str)]) -> String {
    let entries = values.iter().map(|(setting, value)| format!("{}:{value}", setting.key()));
    entries.collect::<Vec<_>>().join(",")
}

/// `conf` without the `dropped` settings, and with the entries of `added` in place of its own.
pub(crate) fn replaced(conf: &str, dropped: &[Setting], added: &str) -> String {
    fn key(entry: &str) -> &str {
        entry.split(':').next().unwrap_or(entry).trim()
    }
    let stays = |entry: &&str| {
        let mut gone = dropped.iter().map(|setting| setting.key()).chain(entries(added).map(key));
        gone.all(|gone| gone != key(entry))
    };
    entries(conf).filter(stays).chain(entries(added)).collect::<Vec<_>>().join(",")
}

/// One string with the effect of applying `texts` in order.
pub(crate) fn merged<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    const RESET_EACH_TIME: &[Setting] =
        &[Setting::MaxSplitSize, Setting::RoundupDivisions, Setting::GarbageCollection];
    texts.fold(String::new(), |conf, text| replaced(&conf, RESET_EACH_TIME, text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replacing_keeps_unrelated_settings() {
        let conf = "roundup_power2_divisions:[64:2,>:4], pinned_num_register_threads:8";
        let added = spelled(&[(Setting::ExpandableSegments, "True")]);
        assert_eq!(
            replaced(conf, &[Setting::RoundupDivisions], &added),
            "pinned_num_register_threads:8,expandable_segments:True"
        );
    }

    #[test]
    fn later_settings_reset_only_what_pytorch_resets() {
        let texts =
            ["max_split_size_mb:64,expandable_segments:True", "garbage_collection_threshold:0.5"];
        assert_eq!(
            merged(texts.into_iter()),
            "expandable_segments:True,garbage_collection_threshold:0.5"
        );
    }
}
