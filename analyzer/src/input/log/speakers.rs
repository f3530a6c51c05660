//! Follows each process through interleaved lines, and puts its messages back together.

use super::traceback::Traceback;
use super::wordings::{self, Seam};
use super::{Frame, Message, Speaker};
use rustc_hash::FxHashMap;

/// PyTorch's longest message, wrapped at 40 columns.
const MAX_MESSAGE_LINES: usize = 32;
const MAX_SPEAKERS: usize = 1 << 13;

#[derive(Default)]
pub(super) struct Speakers {
    all: FxHashMap<Speaker, Voice>,
    last: Speaker,
    /// The last line held only a prefix.
    last_was_bare: bool,
}

#[derive(Default)]
struct Voice {
    traceback: Traceback,
    seam: Seam,
    draft: Option<Draft>,
}

/// Lines that mention a failure, and those that follow them.
struct Draft {
    line: u64,
    lines: usize,
    squashed: String,
    stack: Vec<Frame>,
}

impl Speakers {
    pub fn hear(&mut self, line: u64, named: Speaker, text: &str, keep: &mut dyn FnMut(Message)) {
        if self.all.len() > MAX_SPEAKERS {
            self.finish(keep);
        }
        let begins = wordings::begins_message(text);
        // A terminal that wraps a line does not repeat its prefix.
        let is_rest = named == Speaker::default()
            && self.all.get(&self.last).is_some_and(|last| match &last.draft {
                Some(draft) => !(text.contains("Traceback") || begins && draft.is_message()),
                None => self.last_was_bare || last.traceback.is_open(),
            });
        let speaker = if is_rest { self.last } else { named };
        (self.last, self.last_was_bare) = (speaker, text.trim().is_empty());

        let voice = self.all.entry(speaker).or_default();
        // A traceback leads to one message.
        if begins && voice.draft.as_ref().is_some_and(Draft::is_message) {
            voice.traceback = Traceback::default();
        }
        let in_traceback = voice.traceback.hear(text);
        let is_over = |draft: &mut Draft| {
            in_traceback || draft.lines == MAX_MESSAGE_LINES || begins && draft.is_message()
        };
        if let Some(draft) = voice.draft.take_if(is_over) {
            draft.finish(speaker, keep);
            voice.seam = Seam::default();
        }
        let mentions = voice.seam.mentions_failure(text.as_bytes());
        match &mut voice.draft {
            Some(draft) => {
                // The draft began at a source line such as `except OutOfMemoryError`.
                if begins && draft.lines > 1 {
                    draft.line = line;
                }
                draft.lines += 1;
                draft.squashed += voice.seam.line();
            }
            None if mentions && (begins || !in_traceback) => {
                let (squashed, stack) = (voice.seam.both().to_owned(), voice.traceback.stack());
                voice.draft = Some(Draft { line, lines: 1, squashed, stack });
            }
            None => {}
        }
    }

    /// Ends every message, and forgets every traceback.
    pub fn finish(&mut self, keep: &mut dyn FnMut(Message)) {
        let drafts = std::mem::take(&mut self.all).into_iter();
        let mut drafts: Vec<_> = drafts.filter_map(|(who, v)| Some((who, v.draft?))).collect();
        drafts.sort_by_key(|(_, draft)| draft.line);
        drafts.into_iter().for_each(|(speaker, draft)| draft.finish(speaker, keep));
    }
}

impl Draft {
    fn is_message(&self) -> bool {
        wordings::messages(&self.squashed).next().is_some()
    }

    fn finish(mut self, speaker: Speaker, keep: &mut dyn FnMut(Message)) {
        for (library, figures) in wordings::messages(&self.squashed) {
            let stack = std::mem::take(&mut self.stack);
            keep(Message { line: self.line, speaker, library, figures, stack });
        }
    }
}
