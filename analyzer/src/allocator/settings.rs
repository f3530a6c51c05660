//! `PYTORCH_CUDA_ALLOC_CONF`, read as each PyTorch release reads it.
//!
//! Up to 2.9 the parser is `c10/cuda/CUDAAllocatorConfig.cpp`. From 2.10 most of it is
//! `c10/core/AllocatorConfig.cpp`, which is a rewrite with slightly different limits.

use super::rules::OWN_SEGMENT;
use super::tokens::{Tokens, entries};
use super::version::Version;
use crate::units::MIB;

/// Size classes of `roundup_power2_divisions`: powers of two from 1 MiB.
const INTERVALS: usize = 16;

/// Each setting, with the minor version of PyTorch 2 that introduced it.
const KEYS: &[(&str, u32)] = &[
    ("backend", 0),
    ("expandable_segments", 0),
    ("expandable_segments_reserve", 15),
    ("expandable_segments_reserve_by_class", 15),
    ("garbage_collection_threshold", 0),
    ("graph_capture_record_stream_reuse", 9),
    ("large_segment_size_mb", 11),
    ("max_non_split_rounding_mb", 6),
    ("max_split_size_mb", 0),
    ("per_process_memory_fraction", 10),
    ("pinned_free_catch_all", 12),
    ("pinned_max_cached_size_mb", 13),
    ("pinned_max_round_threshold_mb", 13),
    ("pinned_num_register_threads", 0),
    ("pinned_reserve_segment_size_mb", 10),
    ("pinned_use_background_threads", 6),
    ("pinned_use_cuda_host_register", 0),
    ("pinned_use_hip_host_register", 0),
    ("release_lock_on_cudamalloc", 0),
    ("release_lock_on_hipmalloc", 0),
    ("roundup_power2_divisions", 0),
    ("throw_on_cudamalloc_oom", 12),
];

/// The settings that change where GPU memory goes. Sizes are in bytes.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    /// `u64::MAX` when there is no limit.
    pub max_split_size: u64,
    pub max_non_split_rounding: u64,
    pub large_segment_size: u64,
    /// Zero when off.
    pub garbage_collection_threshold: f64,
    pub expandable_segments: bool,
    /// `per_process_memory_fraction`, which counts only when the allocator starts.
    pub memory_fraction: Option<f64>,
    /// `throw_on_cudamalloc_oom`: fail at once, without releasing the cache.
    pub throw_at_fraction: bool,
    /// `backend:cudaMallocAsync`, under which the caching allocator is not used.
    pub async_backend: bool,
    pub(crate) expandable_reserve: Option<Reserve>,
    divisions: [u64; INTERVALS],
}

/// The address space of one expandable segment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Reserve {
    OfDevice(f64),
    Gib(f64),
}

/// A setting that PyTorch would refuse.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("allocator setting {setting:?} {problem}")]
pub struct SettingsError {
    pub setting: String,
    pub problem: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_split_size: u64::MAX,
            max_non_split_rounding: 20 * MIB,
            large_segment_size: 20 * MIB,
            garbage_collection_threshold: 0.0,
            expandable_segments: false,
            memory_fraction: None,
            throw_at_fraction: false,
            async_backend: false,
            expandable_reserve: None,
            divisions: [0; INTERVALS],
        }
    }
}

impl Settings {
    /// The settings of a process that starts with `text`.
    pub fn parse(text: &str, version: Version) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        settings.apply(text, version)?;
        Ok(settings)
    }

    /// Changes settings at run time. As in PyTorch, some that `text` leaves out go back to their
    /// defaults and others stay. On an error nothing changes.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDAAllocatorConfig.cpp#L260-L353>
    pub fn apply(&mut self, text: &str, version: Version) -> Result<(), SettingsError> {
        let mut next = Self {
            max_split_size: u64::MAX,
            garbage_collection_threshold: 0.0,
            divisions: [0; INTERVALS],
            ..self.clone()
        };
        let tokens = Tokens::new(text, version);
        if version >= Version::v2(11) {
            // The lower limits of other sizes depend on this one, wherever it stands.
            next.read(tokens.clone(), version, Some("large_segment_size_mb"))?;
            next.max_non_split_rounding = next.large_segment_size;
        }
        next.read(tokens, version, None)?;
        *self = next;
        Ok(())
    }

    /// The settings in force after a process applied `texts` in order. `torch` is its version as
    /// recorded, and may be empty.
    pub(crate) fn recorded<'a>(texts: impl IntoIterator<Item = &'a str>, torch: &str) -> Self {
        let version = Version::parse(torch).unwrap_or(Version::NEWEST);
        let mut settings = Self::default();
        texts.into_iter().for_each(|text| settings.apply_recorded(text, version));
        settings
    }

    /// Like [`apply`](Self::apply), but passes over the entries that it cannot read: the job may
    /// have run a PyTorch that has more settings than we know.
    pub(crate) fn apply_recorded(&mut self, text: &str, version: Version) {
        if self.apply(text, version).is_err() {
            let known: Vec<_> =
                entries(text).filter(|entry| Self::parse(entry, version).is_ok()).collect();
            self.apply(&known.join(","), version).ok();
        }
    }

    /// Whether `version` has the setting `key`.
    pub fn knows(key: &str, version: Version) -> bool {
        KEYS.iter()
            .any(|&(known, since)| known == key && (since == 0 || version >= Version::v2(since)))
    }

    pub(crate) fn rounds_up(&self) -> bool {
        self.divisions.iter().any(|&count| count > 1)
    }

    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDAAllocatorConfig.cpp#L26-L43>
    #[inline]
    pub(crate) fn divisions_for(&self, size: u64) -> u64 {
        self.divisions[((size / MIB).max(1).ilog2() as usize).min(INTERVALS - 1)]
    }

    fn read(
        &mut self,
        mut tokens: Tokens,
        version: Version,
        only: Option<&str>,
    ) -> Result<(), SettingsError> {
        while let Some(key) = tokens.take() {
            let outcome = match only {
                Some(only) if key != only => continue,
                Some(_) => self.read_value(&key, &mut tokens, version),
                None if !Self::knows(&key, version) => Err(unknown(&key, version)),
                None => {
                    self.read_value(&key, &mut tokens, version).and_then(|()| tokens.end_of_value())
                }
            };
            outcome.map_err(|problem| SettingsError { setting: key, problem })?;
        }
        Ok(())
    }

    fn read_value(
        &mut self,
        key: &str,
        tokens: &mut Tokens,
        version: Version,
    ) -> Result<(), String> {
        tokens.separator(":")?;
        let least_mb = self.large_segment_size / MIB + u64::from(version < Version::v2(10));
        match key {
            "max_split_size_mb" => self.max_split_size = megabytes(tokens, least_mb)?,
            "max_non_split_rounding_mb" => {
                self.max_non_split_rounding = megabytes(tokens, least_mb)?
            }
            "large_segment_size_mb" => {
                self.large_segment_size = megabytes(tokens, OWN_SEGMENT / MIB + 1)?
            }
            "roundup_power2_divisions" => self.read_divisions(tokens, version)?,
            "expandable_segments" => self.expandable_segments = tokens.boolean()?,
            "throw_on_cudamalloc_oom" => self.throw_at_fraction = tokens.boolean()?,
            "garbage_collection_threshold" => {
                let value = tokens.real()?;
                require(value > 0.0 && value < 1.0, "must be above 0 and below 1", value)?;
                self.garbage_collection_threshold = value;
            }
            "per_process_memory_fraction" => {
                let value = tokens.real()?;
                require((0.0..=1.0).contains(&value), "must be from 0 to 1", value)?;
                self.memory_fraction = Some(value);
            }
            "backend" => {
                let value = tokens.value()?;
                self.async_backend = value == "cudaMallocAsync";
                let known = self.async_backend || value == "native";
                require(known, "must be native or cudaMallocAsync", value)?;
            }
            "expandable_segments_reserve" => {
                // PyTorch only warns about a value that it cannot read.
                self.expandable_reserve = reserve(&tokens.value()?).or(self.expandable_reserve);
            }
            "expandable_segments_reserve_by_class" => tokens.skip_value()?,
            "pinned_num_register_threads" => {
                let value = tokens.integer()?;
                require(
                    value.is_power_of_two() && value <= 128,
                    "must be a power of two up to 128",
                    value,
                )?;
            }
            "pinned_reserve_segment_size_mb" => _ = megabytes(tokens, 1)?,
            "pinned_max_cached_size_mb" | "pinned_max_round_threshold_mb" => {
                _ = tokens.integer()?
            }
            _ => _ = tokens.boolean()?,
        }
        Ok(())
    }

    /// Reads `4`, or `[256:1,512:2,>:4]` with a count of divisions for each size class in MiB.
    /// <https://github.com/pytorch/pytorch/blob/v2.6.0/c10/cuda/CUDAAllocatorConfig.cpp#L138-L217>
    fn read_divisions(&mut self, tokens: &mut Tokens, version: Version) -> Result<(), String> {
        if !tokens.skip("[") {
            let value = tokens.integer()?;
            require(value.is_power_of_two(), "must be a power of two", value)?;
            self.divisions.fill(value);
            return Ok(());
        }
        let mut last = None;
        while !tokens.skip("]") {
            let class = if tokens.skip(">") { None } else { Some(tokens.integer()?) };
            tokens.separator(":")?;
            let value = tokens.integer()?;
            require(
                value == 0 || value.is_power_of_two(),
                "needs powers of two as divisions",
                value,
            )?;
            if let Some(class) = class {
                require(class.is_power_of_two(), "needs powers of two as sizes", class)?;
                let index = (class.ilog2() as usize).min(INTERVALS - 1);
                self.divisions[if last.is_none() { 0 } else { index }..=index].fill(value);
                last = Some(index);
            } else {
                // Before 2.10, `>` also overwrote the class before it.
                self.divisions[last.unwrap_or(0) + usize::from(version >= Version::v2(10))..]
                    .fill(value);
            }
            if tokens.peek() != Some("]") {
                tokens.separator(",").map_err(|_| "has a list that lacks a ',' or its ']'")?;
            }
        }
        Ok(())
    }
}

fn require(holds: bool, rule: &str, found: impl std::fmt::Debug) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("{rule}, not {found:?}")) }
}

fn megabytes(tokens: &mut Tokens, least: u64) -> Result<u64, String> {
    let value = tokens.integer()?;
    require(value >= least, &format!("must be at least {least}"), value)?;
    Ok(value.min(u64::MAX / MIB) * MIB)
}

fn reserve(text: &str) -> Option<Reserve> {
    let gib = text.strip_suffix(['G', 'g']);
    let value =
        gib.unwrap_or(text).parse().ok().filter(|value: &f64| value.is_finite() && *value > 0.0)?;
    Some(if gib.is_some() { Reserve::Gib(value) } else { Reserve::OfDevice(value) })
}

fn unknown(key: &str, version: Version) -> String {
    if let Some((_, since)) = KEYS.iter().find(|(known, _)| *known == key) {
        return format!("needs PyTorch 2.{since}, and this job ran {version}");
    }
    if key.contains('=') {
        return "is unknown: write name:value, with a colon".to_owned();
    }
    let shared = |known: &str| known.bytes().zip(key.bytes()).take_while(|(a, b)| a == b).count();
    match KEYS.iter().rev().map(|(known, _)| *known).max_by_key(|known| shared(known)) {
        Some(known) if shared(known) >= 5 => format!("is unknown: did you mean {known}?"),
        _ => "is unknown".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(text: &str, minor: u32) -> String {
        Settings::parse(text, Version::v2(minor)).unwrap_err().to_string()
    }

    #[test]
    fn errors_name_the_setting() {
        let cases = [
            (
                "max_split_size:128",
                "\"max_split_size\" is unknown: did you mean max_split_size_mb?",
            ),
            (
                "max_split_size_mb=128",
                "\"max_split_size_mb=128\" is unknown: write name:value, with a colon",
            ),
            ("max_split_size_mb:8", "\"max_split_size_mb\" must be at least 20, not 8"),
            (
                "expandable_segments:true",
                "\"expandable_segments\" must be True or False, not \"true\"",
            ),
            (
                "roundup_power2_divisions:3",
                "\"roundup_power2_divisions\" must be a power of two, not 3",
            ),
            ("backend:native,max_split_size_mb", "\"max_split_size_mb\" needs a ':' and a value"),
        ];
        for (text, expected) in cases {
            assert_eq!(error(text, 11), format!("allocator setting {expected}"));
        }
        assert!(
            error("max_non_split_rounding_mb:64", 4)
                .ends_with("needs PyTorch 2.6, and this job ran 2.4")
        );
    }

    #[test]
    fn a_list_of_divisions_fills_the_classes_around_it() {
        let at = |minor| {
            let text = "roundup_power2_divisions:[256:2, 1024:4, >:8]";
            let settings = Settings::parse(text, Version::v2(minor)).unwrap();
            [1, 256, 512, 1024, 2048].map(|mib| settings.divisions_for(mib * MIB))
        };
        assert_eq!(at(11), [2, 2, 0, 4, 8]);
        assert_eq!(at(8), [2, 2, 0, 8, 8]);
    }

    #[test]
    fn a_later_change_resets_the_split_size_but_not_expandable_segments() {
        let mut settings =
            Settings::parse("max_split_size_mb:64,expandable_segments:True", Version::NEWEST)
                .unwrap();
        settings.apply("garbage_collection_threshold:0.5", Version::NEWEST).unwrap();
        assert_eq!((settings.max_split_size, settings.expandable_segments), (u64::MAX, true));
    }
}
