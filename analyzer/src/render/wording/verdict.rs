//! The first words of a report.

use crate::diagnosis::verdict::{Calm, Death, Silence, Status, Story, Trouble, Verdict, View};
use crate::units::{bytes, counted, duration, percent, ratio};
use serde::{Serialize, Serializer};

/// With a smaller share of the GPU in live tensors, an OOM is a surprise.
const NEARLY_FULL: f64 = 0.8;

impl Verdict {
    /// What happened.
    pub fn headline(&self) -> String {
        match &self.story {
            Story::Died(death) => return died(death),
            Story::Troubled(Trouble::HostMemory) => "Out of host memory, not GPU memory.",
            Story::Troubled(Trouble::DiedLater) => {
                "The job got past an OOM, and later ended with an error or a signal."
            }
            Story::Troubled(Trouble::Slowed) => {
                "The job did not die of GPU memory, but it is being slowed down."
            }
            Story::Troubled(Trouble::AtRisk) => {
                "The job did not die of GPU memory in this capture, but it is at risk."
            }
            Story::Calm(calm) => match calm.view {
                View::OneMoment => {
                    "The snapshot shows one moment, and cannot tell whether a request failed."
                }
                _ if calm.window_ns.is_some() => "No GPU memory trouble found in this window.",
                View::Whole => "All clear: no GPU memory trouble found.",
                View::Partial => "No GPU memory trouble found in what the capture shows.",
            },
            Story::Silent(_) => "The capture shows no use of GPU memory.",
        }
        .into()
    }

    /// Why.
    pub fn reason(&self) -> String {
        let cause = self.cause.as_ref().map(|finding| format!("{}.", finding.title()));
        match &self.story {
            Story::Died(death) => {
                let mut reason = cause.unwrap_or("The capture holds too little to say why.".into());
                if death.exited_well {
                    reason += " The process allocated no more, and exited with 0.";
                }
                reason
            }
            Story::Troubled(_) => cause.unwrap_or_default(),
            Story::Calm(calm) => peaks(calm),
            Story::Silent(Silence::Window) => "No process held any in the window that --since chose. Earlier events were not examined.".into(),
            Story::Silent(Silence::Unrecorded) => "Part of what happened was not recorded, so the job may have used some all the same.".into(),
            Story::Silent(Silence::NoCuda) => "No process allocated any while it was recorded. The job may have ended before it reached CUDA.".into(),
        }
    }
}

impl Serialize for Verdict {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Json {
            status: Status,
            headline: String,
            reason: String,
        }
        Json { status: self.status, headline: self.headline(), reason: self.reason() }
            .serialize(out)
    }
}

fn died(death: &Death) -> String {
    let place = death.who.as_ref().map_or(String::new(), |who| format!(" in {}", who.label));
    let what = death.call.map_or("a request", |call| call.name());
    let state = match (death.live, death.gpu_bytes, death.free) {
        (Some(live), Some(total), _) => {
            let only = if ratio(live, total) < NEARLY_FULL { "only " } else { "" };
            let share = percent(live, total);
            format!(" with {only}{share} of the {} GPU in live tensors", bytes(total))
        }
        (Some(live), None, Some(free)) => {
            format!(" with {} in live tensors and {} free", bytes(live), bytes(free))
        }
        (.., Some(free)) => format!(" with {} free", bytes(free)),
        _ => String::new(),
    };
    format!("Out of memory{place}: {what} for {} failed{state}.", bytes(death.size))
}

fn peaks(calm: &Calm) -> String {
    let of_total =
        calm.gpu_bytes.map_or(String::new(), |total| format!(", on a GPU of {}", bytes(total)));
    let reserved = bytes(calm.peak_reserved);
    let mut reason = match calm.peak_tensors.map(bytes) {
        Some(held) if calm.view == View::OneMoment => {
            format!("Tensors held {held} of {reserved} reserved.")
        }
        Some(peak) => format!(
            "Over {}, tensors peaked at {peak} and reserved memory at {reserved}{of_total}.",
            counted(calm.allocations, "allocation"),
        ),
        None => format!("CUDA allocations peaked at {}{of_total}.", bytes(calm.peak_calls)),
    };
    if let Some(window) = calm.window_ns.map(duration) {
        reason += &format!(" Only the last {window} of the capture was examined.");
    }
    if calm.ended_badly {
        let seen = if calm.window_ns.is_some() { "window" } else { "capture" };
        reason += &format!(
            " The process did end with an error or a signal, for a reason that the {seen} does not show."
        );
    } else if calm.still_running {
        reason += " The capture ends before the process did.";
    }
    reason
}
