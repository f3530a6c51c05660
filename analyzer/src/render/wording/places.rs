//! Lines of code, and what they did.

use crate::findings::{Culprit, Location, Place, Role};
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
            Self::SlowestCalls => "most time in CUDA calls",
        }
    }
}

impl Serialize for Role {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        out.serialize_str(self.name())
    }
}
