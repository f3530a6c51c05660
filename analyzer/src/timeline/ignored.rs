//! Finds the settings that a process was given and that its allocator did not follow.

use super::{History, Process, Timeline};
use crate::allocator::conf::{Setting, replaced};
use crate::allocator::settings::Settings;
use crate::state::unread_variable;
use ingcap::Source;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Ignored {
    /// They were in `PYTORCH_ALLOC_CONF`, which this version of PyTorch does not read.
    UnreadVariable { text: String, torch: String },
    /// They ask for expandable segments, and the allocator got only plain ones.
    Contradicted { text: String },
}

impl Timeline {
    pub(super) fn find_ignored_settings(&mut self) {
        // A snapshot holds the allocator's own account of its settings.
        if self.source() == Source::Snapshot {
            return;
        }
        let mut only_plain = vec![None; self.processes.len()];
        for History { process, plain_segments, mapped_pages, .. } in &self.allocators {
            if *mapped_pages {
                only_plain[*process] = Some(false);
            } else if *plain_segments {
                only_plain[*process].get_or_insert(true);
            }
        }
        for (process, only_plain) in self.processes.iter_mut().zip(only_plain) {
            process.ignored = match unread_variable(&process.info) {
                Some(text) => Some(Ignored::UnreadVariable {
                    text: text.into(),
                    torch: process.info.torch.clone(),
                }),
                None if only_plain == Some(true) => take_contradicted(process),
                None => None,
            };
        }
    }
}

/// Only a process's sole settings can be judged: later ones may have come after its last segment.
fn take_contradicted(process: &mut Process) -> Option<Ignored> {
    let [(_, text)] = &mut process.settings[..] else { return None };
    let given = Settings::recorded([text.as_str()], &process.info.torch);
    let from_environment = process.info.environment.iter().any(|(_, value)| value == text);
    if !(from_environment && given.expandable_segments) {
        return None;
    }
    let followed = replaced(text, &[Setting::ExpandableSegments], "");
    Some(Ignored::Contradicted { text: std::mem::replace(text, followed) })
}
