//! What changed between two runs, and whether a budget held.

use crate::report::budget::Budget;
use crate::report::diff::{CategoryChange, Outcome, Progress, Reason, Side, Verdict};
use crate::units::{bytes, count, counted, ratio};
use serde::{Serialize, Serializer};
use std::fmt::{Display, Formatter, Result};

/// A change of the peak under this share is called none.
const UNCHANGED: f64 = 0.0005;
/// From this share on, a change is given in whole percent.
const WHOLE_PERCENT: f64 = 0.1;

impl Display for Verdict {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let opening = match self.outcome {
            Outcome::Neither => {
                let peak = self.peaks.map_or(String::new(), |peaks| peak(peaks) + " ");
                format!("{peak}Neither run ran out of memory.")
            }
            Outcome::NewOom => "The second run ran out of memory, and the first did not.".into(),
            Outcome::Both(None) => "Both runs ran out of memory.".into(),
            Outcome::Both(Some(Progress::Steps([first, second]))) => {
                format!(
                    "Both runs ran out of memory, in steps {} and {}.",
                    count(first),
                    count(second)
                )
            }
            Outcome::Both(Some(Progress::Allocations([first, second]))) => {
                format!(
                    "Both runs ran out of memory, after {} and {} allocations.",
                    count(first),
                    count(second)
                )
            }
            Outcome::Gone => {
                "The OOM is gone: the second run got past the point where the first one failed."
                    .into()
            }
            Outcome::CauseRemains => "The second run had no OOM, but a cause remains.".into(),
            Outcome::StoppedSooner(progress) => {
                let (made, failed) = match progress {
                    Progress::Steps([first, second]) => {
                        (counted(second, "step"), format!("in step {}", count(first)))
                    }
                    Progress::Allocations([first, second]) => {
                        (counted(second, "allocation"), format!("after {}", count(first)))
                    }
                };
                format!(
                    "The second run had no OOM, but it stopped sooner: {made}, where the first failed {failed}."
                )
            }
            Outcome::Incomparable => {
                "The second run had no OOM, but only one capture holds tensors, \
                so it is unknown whether it got as far."
                    .into()
            }
        };
        out.write_str(&opening)
    }
}

impl Verdict {
    /// Whether the peak is said to have grown.
    pub fn grew(&self) -> bool {
        self.peaks.is_some_and(|[before, after]| {
            after > before && ratio(after - before, before.max(1)) >= UNCHANGED
        })
    }
}

fn peak([before, after]: [u64; 2]) -> String {
    let share = ratio(before.abs_diff(after), before.max(1));
    if share < UNCHANGED {
        return format!("The peak is unchanged, at {}.", bytes(after));
    }
    let (verb, decimals) =
        (if after > before { "grew" } else { "fell" }, usize::from(share < WHOLE_PERCENT));
    format!(
        "The peak {verb} by {:.decimals$}%, from {} to {}.",
        100.0 * share,
        bytes(before),
        bytes(after)
    )
}

impl Display for Reason {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let CategoryChange { category, before_bytes, after_bytes } = self.category;
        let change = signed(before_bytes, after_bytes, bytes);
        let way = if after_bytes > before_bytes { "rise" } else { "fall" };
        write!(out, "The largest {way} is in {} ({change})", category.noun())?;
        if let Some(line) = &self.line {
            let change =
                signed(line.before_bytes.unwrap_or(0), line.after_bytes.unwrap_or(0), bytes);
            write!(out, ", and by line at {} ({change})", line.what)?;
        }
        out.write_str(".")
    }
}

impl Display for Budget {
    fn fmt(&self, out: &mut Formatter) -> Result {
        let (peak, limit) = (self.peak_allocated_bytes, self.limit_bytes);
        let (margin, allowed) = (bytes(peak.abs_diff(limit)), bytes(limit));
        match (peak > limit, self.oom) {
            (true, _) => write!(
                out,
                "Over budget: tensors peaked at {}, which is {margin} more than the {allowed} allowed.",
                bytes(peak)
            ),
            (false, true) => write!(
                out,
                "Over budget: the job ran out of memory, so it never showed that it stays within {allowed}."
            ),
            (false, false) => write!(
                out,
                "Within budget: tensors peaked at {}, which is {margin} under the {allowed} allowed.",
                bytes(peak)
            ),
        }
    }
}

impl Side {
    /// Such as "At the OOM, in the forward pass of step 3 (rank 1, device 0)".
    pub fn place(&self) -> String {
        let moment = if self.at == "oom" { "OOM" } else { self.at };
        let step = self.situation.phrase().map_or(String::new(), |phrase| format!(", {phrase}"));
        format!("At the {moment}{step} ({})", self.label)
    }
}

pub(crate) fn signed(old: u64, new: u64, show: fn(u64) -> String) -> String {
    match new.cmp(&old) {
        std::cmp::Ordering::Equal => String::new(),
        std::cmp::Ordering::Greater => format!("+{}", show(new - old)),
        std::cmp::Ordering::Less => format!("-{}", show(old - new)),
    }
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl Serialize for CategoryChange {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        let Self { category, before_bytes, after_bytes } = *self;
        serde_json::json!({
            "category": category,
            "what": category.label(),
            "before_bytes": before_bytes,
            "after_bytes": after_bytes,
        })
        .serialize(out)
    }
}
