//! Collects the frames of one process's traceback, as Python, IPython, Rich and pytest print them.

use super::{Frame, pattern};
use regex_lite::Regex;
use std::sync::LazyLock;

/// Between the last frame and the error stand its source line, and in IPython and Rich a few more.
const LINES_TO_ERROR: u32 = 16;
/// NCCL's error gives its cause three lines below its first.
const LINES_IN_NCCL_ERROR: u32 = 6;
/// No frame's line is longer, even before a terminal wraps it.
const MAX_FRAME_BYTES: usize = 1024;

static FRAMES: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    [
        r#"File ?"(?P<file>[^"]+)", ?line ?(?P<line>\d+), ?in ?(?P<function>\S+)"#,
        r"^File (?P<file>.+?):(?P<line>\d+), in (?P<function>[^\s(]+)",
        r"^(?P<file>Cell In ?\[\d+\]), line (?P<line>\d+)(?:, in (?P<function>[^\s(]+))?",
        // A relative path after Rich's border is the second half of a wrapped one.
        r"^(?:│ (?P<file>(?:[/~<]|\w:\\)\S+)|(?P<path>\S+\.py)):(?P<line>\d+):? in (?P<function>\S+)",
        // Old IPython, as in Colab, marks the line with an arrow further down.
        r"^(?P<file>[/~]\S+\.py|<ipython-input-\S+>) in (?P<function><[^>]+>|[^\s(]+)",
    ]
    .map(pattern)
});
static ARROW: LazyLock<Regex> = LazyLock::new(|| pattern(r"^-+> *(\d+)"));
static ERROR: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[\w.]*(?:Error|Exception)(?::|$)"));

#[derive(Default)]
pub(super) struct Traceback {
    /// Outermost first.
    frames: Vec<Frame>,
    /// The start of a frame's line that was wrapped.
    unfinished: String,
    /// For how many more lines a message may still be this traceback's.
    patience: u32,
    raised: bool,
}

impl Traceback {
    /// Says whether the line opens a traceback or is one of its frames.
    pub fn hear(&mut self, line: &str) -> bool {
        let trimmed = line.trim();
        if trimmed.contains("Traceback (most recent call") {
            *self = Self::default();
            return true;
        }
        let start = std::mem::take(&mut self.unfinished);
        let whole = if line.contains("File \"") { trimmed.into() } else { start + trimmed };
        let whole = &whole[..whole.floor_char_boundary(MAX_FRAME_BYTES)];
        if let Some(frame) = frame(whole) {
            if self.raised || self.patience == 0 {
                *self = Self::default();
            }
            if self.frames.len() == ingcap::MAX_STACK_DEPTH {
                self.frames.remove(0);
            }
            self.frames.push(frame);
            self.patience = LINES_TO_ERROR;
            return true;
        }
        let is_begun = whole == "File" || whole.contains("File \"") || whole.starts_with("File\"");
        if is_begun && !whole.contains("Error") && whole.len() < MAX_FRAME_BYTES {
            self.unfinished = whole.into();
        }
        self.patience = self.patience.saturating_sub(1);
        let Some(last) = self.frames.last_mut().filter(|_| self.patience > 0) else { return false };
        if last.line == 0 {
            last.line = ARROW.captures(trimmed).and_then(|at| at[1].parse().ok()).unwrap_or(0);
        }
        if !self.raised && ERROR.is_match(trimmed) {
            // Any other error's message begins in this line, or in the next if that was wrapped.
            let is_cut = trimmed.ends_with(':') || trimmed.contains("CUDA");
            self.raised = true;
            self.patience =
                if trimmed.contains("NCCL") { LINES_IN_NCCL_ERROR } else { 1 + u32::from(is_cut) };
        }
        false
    }

    /// Whether the next line may be the rest of this one.
    pub fn is_open(&self) -> bool {
        !self.unfinished.is_empty() || self.raised && self.patience > 1
    }

    /// The frames of a message that begins in the line last heard, innermost first.
    pub fn stack(&self) -> Vec<Frame> {
        self.frames
            .iter()
            .rev()
            .filter(|frame| self.patience > 0 && frame.line > 0)
            .cloned()
            .collect()
    }
}

fn frame(line: &str) -> Option<Frame> {
    (line.contains("in") || line.starts_with("Cell")).then_some(())?;
    let found = FRAMES.iter().find_map(|form| form.captures(line))?;
    let text = |name| found.name(name).map(|part| part.as_str());
    Some(Frame {
        file: text("file").or(text("path"))?.into(),
        line: text("line").map_or(Some(0), |line| line.parse().ok())?,
        function: text("function").unwrap_or("<module>").into(),
    })
}
