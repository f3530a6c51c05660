//! The first words of a report.

use super::places;
use crate::diagnosis::verdict::{
    Calm, Death, Doubt, Silence, Status, Story, Trouble, Verdict, View,
};
use crate::findings::situation::Situation;
use crate::program::StepKind;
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
            Story::Troubled(Trouble::Suspected) => {
                "The job ended with an error, and may have run out of GPU memory."
            }
            Story::Troubled(Trouble::EndedBadly) => {
                "The job ended with an error or a signal that the capture does not explain, and it had other trouble too."
            }
            Story::Troubled(Trouble::Slowed | Trouble::AtRisk) if self.doubt.is_some() => {
                "The job has trouble, and the capture may not show all of it."
            }
            Story::Calm(calm) if self.doubt.is_some() => match (calm.ended_well, calm.ended_badly) {
                (true, _) => "The job ended well, but the capture does not show all of its memory.",
                (_, true) => "The job ended with an error or a signal, and the capture cannot rule out GPU memory.",
                _ => "The capture cannot tell whether the job ran out of GPU memory.",
            },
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
                _ if calm.ended_badly => "The job ended with an error or a signal, with no sign of GPU memory trouble.",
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
            Story::Troubled(Trouble::Suspected | Trouble::HostMemory) => cause.unwrap_or_default(),
            Story::Troubled(_) => join([cause, self.doubt.as_ref().map(doubt)]),
            Story::Calm(calm) => join([self.doubt.as_ref().map(doubt), Some(peaks(calm))]),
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
            conclusive: bool,
        }
        let (status, conclusive) = (self.status, self.is_conclusive());
        Json { status, headline: self.headline(), reason: self.reason(), conclusive }.serialize(out)
    }
}

fn join(sentences: [Option<String>; 2]) -> String {
    sentences.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn doubt(doubt: &Doubt) -> String {
    const ASK_THE_LOG: &str = "If the job printed an error, give its log to explain.";
    match doubt {
        Doubt::LostEvents => format!(
            "Events were lost, and a failed request may have been among them. {ASK_THE_LOG}"
        ),
        Doubt::Unread => format!(
            "Part of the input is cut off or damaged, and a failed request may have been in it. {ASK_THE_LOG}"
        ),
        Doubt::OpaquePool { package, bytes: held } => format!(
            "{package} held {} in a pool of its own, and only its own tools can see into that.",
            bytes(*held)
        ),
        Doubt::StoppedFull { free } => format!(
            "The GPU had only {} free at the end, and not every call that can fail for that is recorded. {ASK_THE_LOG}",
            bytes(*free)
        ),
    }
}

fn died(death: &Death) -> String {
    let Situation { kind, step, .. } = death.situation;
    let step =
        death.situation.step_name().filter(|_| step.is_some() && kind != Some(StepKind::Loop));
    let places = death.who.iter().map(|who| who.label.clone()).chain(step);
    let place = places.map(|place| format!(" in {place}")).collect::<Vec<_>>().join(",");
    let what = death.call.map_or("a request", places::call);
    let size = if death.size == 0 { String::new() } else { format!(" for {}", bytes(death.size)) };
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
    format!("Out of memory{place}: {what}{size} failed{state}.")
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
            calm.steps.map_or(counted(calm.allocations, "allocation"), |n| counted(n, "step")),
        ),
        None => format!("CUDA allocations peaked at {}{of_total}.", bytes(calm.peak_calls)),
    };
    if let Some(window) = calm.window_ns.map(duration) {
        reason += &format!(" Only the last {window} of the capture was examined.");
    }
    if calm.provoked_ooms > 0 {
        let ooms = counted(calm.provoked_ooms, "OOM");
        reason += &format!(" The job provoked {ooms} to find a size that fits, and went on.");
    }
    if calm.ended_badly && calm.window_ns.is_some() {
        reason += " The process did end with an error or a signal, for a reason that the window does not show.";
    } else if calm.still_running {
        reason += " The capture ends before the process did.";
    }
    reason
}
