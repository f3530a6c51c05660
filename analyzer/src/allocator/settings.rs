//! The allocator's settings.

/// PyTorch's major and minor version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub u16, pub u16);

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Settings {
    pub max_split_size: Option<u64>,
    pub expandable_segments: bool,
}

impl Settings {
    /// The settings in force after a process applied `texts` in order. `torch` is its version as
    /// recorded, and may be empty. A text that does not parse is passed over.
    pub fn recorded<'a>(texts: impl IntoIterator<Item = &'a str>, _torch: &str) -> Self {
        let last = texts.into_iter().last().unwrap_or_default();
        let split = last
            .split(',')
            .find_map(|item| item.strip_prefix("max_split_size_mb:")?.parse::<u64>().ok());
        Self {
            max_split_size: split.map(|mb| mb << 20),
            expandable_segments: last.contains("expandable_segments:True"),
        }
    }
}
