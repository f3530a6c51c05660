//! Lines of code, and what they did.

use crate::findings::{Culprit, Location, Place, Role};
use ingcap::Op;
use serde::{Serialize, Serializer};
use std::fmt::{Display, Formatter, Result};

impl Display for Place {
    fn fmt(&self, out: &mut Formatter) -> Result {
        write!(out, "{}:{} in {}", self.file, self.line, self.function)
    }
}

impl Display for Location {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let short = |(file, line): &(String, u32)| format!("{file}:{line}");
        let Some(line) = self.line.as_ref().map(short) else {
            return out.write_str(self.library.as_deref().unwrap_or("code with no recorded stack"));
        };
        let caller = self.caller.as_ref().map(|caller| format!("from {}", short(caller)));
        let library = self.library.as_ref().map(|library| format!("via {library}"));
        match caller.into_iter().chain(library).collect::<Vec<_>>().join(", ").as_str() {
            "" => out.write_str(&line),
            more => write!(out, "{line} ({more})"),
        }
    }
}

impl Culprit {
    pub fn location(&self) -> String {
        self.site().to_string()
    }

    /// The user's line, and the library's line below it that holds most.
    pub fn both_lines(&self) -> String {
        match self.library_lines.as_slice() {
            [] => self.location(),
            [only] => format!("{}, in {}", self.location(), only.place.short()),
            [first, ..] => format!("{}, most of all in {}", self.location(), first.place.short()),
        }
    }

    pub fn innermost_line(&self) -> String {
        self.library_lines.first().map_or_else(|| self.location(), |line| line.place.short())
    }
}

impl Place {
    /// Without the file's folders.
    pub fn short(&self) -> String {
        let file = self.file.rsplit(['/', '\\']).next().unwrap_or("");
        format!("{file}:{} ({})", self.line, self.function)
    }
}

/// A CUDA call, as the subject of a sentence.
pub(super) fn call(op: Op) -> &'static str {
    if op.is_reported_failure() { "a CUDA call" } else { op.name() }
}

pub(super) fn line(location: Option<&Location>) -> String {
    location.map_or("code that the capture does not show".into(), Location::to_string)
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::AskedFor => "asked for",
            Self::Refused => "refused",
            Self::Allocated => "allocated",
            Self::Released => "released",
            Self::Kept => "kept",
            Self::Held => "held",
            Self::Pending => "pending",
            Self::Stranded => "stranded",
            Self::Rounding => "of rounding",
            Self::FreedAtOnce => "freed at once",
            Self::IdleInSegments => "idle in segments created",
            Self::LastCall => "called CUDA last",
            Self::Context => "held by workers that first used CUDA",
            Self::Nearest => "nearest known",
            Self::SameSize => "of the same size",
            Self::SlowestCalls => "most time in CUDA calls",
        }
    }
}

impl Serialize for Role {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        out.serialize_str(self.name())
    }
}
