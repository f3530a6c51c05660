//! What is known of one process: who it is, its settings, and what it holds straight from CUDA.

use crate::allocator::settings::Settings;
use crate::allocator::version::Version;
use ingcap::{Coverage, Exit, Holdings};

/// Of the settings that a process applied, this many are kept. A job that toggles one in its loop
/// must not grow the state.
const MAX_SETTINGS: usize = 64;
/// More distinct remarks on coverage than anyone would read.
const MAX_REMEMBERED: usize = 64;

#[derive(Default)]
pub(crate) struct ProcessState {
    pub info: ingcap::Process,
    pub first_ns: u64,
    pub exit: Option<(u64, Exit)>,
    pub settings_texts: Vec<(u64, String)>,
    pub coverage: Vec<Coverage>,
    pub holdings: Holdings,
    pub(super) described: bool,
    pub(super) settings: Settings,
    /// Each replaced setting, with the time at which it ended.
    earlier_settings: Vec<(u64, Settings)>,
    /// Each device's number, and its index in the state.
    pub(super) devices: Vec<(u8, usize)>,
}

impl ProcessState {
    pub(super) fn new(pid: u32, first_ns: u64) -> Self {
        Self { info: ingcap::Process { pid, ..Default::default() }, first_ns, ..Default::default() }
    }

    pub(super) fn device_index(&self, number: u8) -> Option<usize> {
        self.devices.iter().find(|(known, _)| *known == number).map(|(_, index)| *index)
    }

    /// Indexes into the state's `devices`.
    pub fn device_indexes(&self) -> impl Iterator<Item = usize> {
        self.devices.iter().map(|(_, index)| *index)
    }

    pub(super) fn describe(&mut self, info: &ingcap::Process) {
        let version_changed = self.info.torch != info.torch;
        (self.info, self.described) = (info.clone(), true);
        if version_changed {
            for (time_ns, text) in self.take_settings() {
                self.configure(time_ns, &text);
            }
        }
    }

    pub(super) fn take_settings(&mut self) -> Vec<(u64, String)> {
        (self.settings, self.earlier_settings) = Default::default();
        std::mem::take(&mut self.settings_texts)
    }

    pub(super) fn configure(&mut self, time_ns: u64, text: &str) {
        let text =
            if self.settings_texts.is_empty() { applied_at_start(&self.info, text) } else { text };
        let before = self.settings.clone();
        self.settings
            .apply_recorded(text, Version::parse(&self.info.torch).unwrap_or(Version::NEWEST));
        if self.settings_texts.len() == MAX_SETTINGS {
            self.settings_texts.remove(MAX_SETTINGS / 2);
            self.earlier_settings.pop();
        }
        if !self.settings_texts.is_empty() {
            self.earlier_settings.push((time_ns, before));
        }
        self.settings_texts.push((time_ns, text.to_owned()));
    }

    /// A restated block was sized under the settings of its own time.
    pub(super) fn settings_at(&self, time_ns: u64) -> &Settings {
        let earlier = self.earlier_settings.iter().find(|(until, _)| time_ns < *until);
        earlier.map_or(&self.settings, |(_, settings)| settings)
    }
}

/// The value of `PYTORCH_ALLOC_CONF`, if it was set for a PyTorch whose CUDA allocator never reads
/// it. Version 2.9 has the name, and asks users to switch to it, but only 2.10 reads it.
/// <https://github.com/pytorch/pytorch/issues/183387>
pub(crate) fn unread_variable(info: &ingcap::Process) -> Option<&str> {
    let variable = |wanted: &str| {
        info.environment.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.as_str())
    };
    let too_old = Version::parse(&info.torch)? < Version::v2(10);
    variable("PYTORCH_ALLOC_CONF").filter(|&text| {
        too_old && !text.is_empty() && variable("PYTORCH_CUDA_ALLOC_CONF") != Some(text)
    })
}

/// What took effect of a process's first settings. Early recorders believed either variable.
pub(crate) fn applied_at_start<'a>(info: &ingcap::Process, text: &'a str) -> &'a str {
    if unread_variable(info) == Some(text) { "" } else { text }
}

/// Keeps the first few distinct items.
pub(crate) fn remember<T: PartialEq + Clone>(items: &mut Vec<T>, item: &T) {
    if items.len() < MAX_REMEMBERED && !items.contains(item) {
        items.push(item.clone());
    }
}
