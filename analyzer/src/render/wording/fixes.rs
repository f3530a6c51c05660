//! What to do, and what its replay showed.

use super::places::line;
use crate::findings::fixes::{Action, Edit, Fix, Replay, Search};
use crate::forecast::{Basis, Prospect};
use crate::units::{bytes, count};
use crate::whatif::Outcome;
use serde::{Serialize, Serializer};

pub(crate) const OWN_SETTINGS: &str =
    "Remove the job's own call of _set_allocator_settings(), which overrides the environment.";

impl Fix {
    pub fn text(&self) -> String {
        match &self.replay {
            Some(replay) if replay.overridden => format!("{OWN_SETTINGS} {}", action(self)),
            Some(replay) if replay.changes_settings && self.change.is_some() => {
                format!("{} Do it only together with {}.", action(self), replay.run.conf)
            }
            _ => action(self),
        }
    }

    /// A shell line to paste, where the fix changes the settings.
    pub fn command(&self) -> Option<String> {
        match &self.action {
            Action::LimitPool(variable) => Some(format!("export {variable}")),
            Action::Edit(edit) => edit.conf.as_deref().map(export),
            _ => {
                self.replay.as_ref().filter(|it| it.changes_settings).map(|it| export(&it.run.conf))
            }
        }
    }

    /// What the replay showed.
    pub fn result(&self) -> Option<String> {
        let Action::NoSetting(search) = &self.action else {
            return self
                .replay
                .as_ref()
                .map(result)
                .or(self.prospect.as_ref().map(Prospect::result));
        };
        Some(match search {
            Search::Unavailable(why) => why.to_string(),
            Search::Marginal { tried, best } => {
                let conf = if best.run.conf.is_empty() { "the default" } else { &best.run.conf };
                format!("The best of the {tried} that were replayed is {conf}. {}", result(best))
            }
            Search::AllFail { tried } => {
                format!("The job also runs out of memory under the {tried} that were replayed.")
            }
            Search::NoneBetter { tried } => {
                format!("None of the {tried} that were replayed does better.")
            }
        })
    }

    pub fn side_effects(&self) -> Vec<String> {
        let effects = self.replay.iter().flat_map(|replay| &replay.run.side_effects);
        let of_edit = self.edit().and_then(Edit::side_effect).map(str::to_owned);
        effects.map(ToString::to_string).chain(of_edit).collect()
    }
}

impl Serialize for Fix {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Json<'a> {
            text: String,
            /// The whole value of `PYTORCH_CUDA_ALLOC_CONF` in the replay.
            conf: Option<&'a str>,
            outcome: Option<&'static str>,
            command: Option<String>,
            replay: Option<String>,
            side_effects: Vec<String>,
            change: serde_json::Value,
            basis: Option<Basis>,
            peak_allocated_bytes: Option<u64>,
            headroom_bytes: Option<i64>,
        }
        let (trial, prospect) = (self.replay.as_ref().map(|it| &it.run), self.prospect.as_ref());
        Json {
            text: self.text(),
            conf: trial.map(|trial| trial.conf.as_str()).or(prospect.map(|it| it.conf.as_str())),
            outcome: self.outcome().map(Outcome::name),
            command: self.command(),
            replay: self.result(),
            side_effects: self.side_effects(),
            change: self
                .edit()
                .map_or(serde_json::json!(self.change), |it| it.change.name().into()),
            basis: trial.map(|_| Basis::Replayed).or(prospect.map(|it| it.basis)),
            peak_allocated_bytes: (trial.map(|it| it.peak_allocated))
                .or(prospect.map(|it| it.peak_allocated)),
            headroom_bytes: (trial.and_then(|it| it.headroom))
                .or(prospect.and_then(|it| it.headroom?.try_into().ok())),
        }
        .serialize(out)
    }
}

fn action(fix: &Fix) -> String {
    let line = line(fix.line.as_ref());
    match &fix.action {
        Action::Settings => match fix.replay.as_ref().map_or("", |replay| &replay.run.conf) {
            "" => "Use the allocator's default settings.".into(),
            conf => format!("Set PYTORCH_CUDA_ALLOC_CONF={conf}."),
        },
        Action::NoSetting(Search::Unavailable(_)) => "No allocator setting could be tested.".into(),
        Action::NoSetting(Search::Marginal { .. }) => "No allocator setting was found to help enough.".into(),
        Action::NoSetting(_) => "No allocator setting was found to help.".into(),

        Action::Edit(edit) => edit.text(fix.line.as_ref()),
        Action::LimitPool(variable) => format!("Set {variable}, so that the library takes memory only as it needs it."),
        Action::UseLess => "Use a smaller batch with gradient accumulation, activation checkpointing or lower precision, or spread the model over more GPUs.".into(),
        Action::CheckShapes => format!("Check the shapes at {line}: a size like this often comes from unintended broadcasting or a wrong length. If it is right, work in chunks."),
        Action::RaiseFraction { needed } => format!("Remove the memory fraction, or raise it: this request alone needs {} in all.", bytes(*needed)),

        Action::AllocateFirst => format!("Allocate the long-lived tensors of {line} before the large short-lived ones, or move them to the CPU."),
        Action::PadInputs => "Pad inputs to a few fixed sizes, or run the largest first.".into(),
        Action::OneStream => "Reuse one stream instead of making new ones.".into(),
        Action::DropRecordStream => "Drop record_stream, and make the allocating stream wait for the other one (wait_stream) before the tensor is freed.".into(),
        Action::Synchronise => "Synchronise with the other stream every few steps, so that the host cannot run far ahead.".into(),
        Action::SharePool => "Capture all graphs into one pool (pool=torch.cuda.graph_pool_handle()).".into(),
        Action::CaptureLargestFirst => "Share one pool and capture the largest graph first, so that the others fit inside its segments.".into(),
        Action::DeletePools => "Delete graphs and pools that are no longer needed, with their outputs.".into(),

        Action::DropReference => format!("Drop the reference that keeps the result of {line}: look for a list, a running sum or a stored exception. Keep .item() or .detach().cpu() instead."),
        Action::Free => format!("Free what {line} allocates."),
        Action::BreakCycle => format!("Break the cycle that holds the result of {line}. torch.utils.viz._cycles.warn_tensor_cycles() shows it."),
        Action::Collect => "Until then, call gc.collect() every step.".into(),

        Action::EmptyCacheFirst => format!("Call torch.cuda.empty_cache() before {line}."),
        Action::CallEarlier => format!("Make the call at {line} earlier, before the cache grows. Too much of it is pinned for empty_cache() to be enough."),
        Action::LeaveRoom => "Leave room for that library with torch.cuda.set_per_process_memory_fraction().".into(),
        Action::ShareAllocator => "Make that library allocate through PyTorch (torch.cuda.caching_allocator_alloc), or cap its own pool, so that the two do not each keep their peak.".into(),
        Action::NoCudaInWorkers => "Keep CUDA out of worker processes, or use fewer: each one that touches the GPU gets a context and a cache of its own.".into(),
        Action::MoveNeighbour => "Stop the other process, give it another GPU (CUDA_VISIBLE_DEVICES), or cap it with set_per_process_memory_fraction().".into(),

        Action::RemoveEmptyCache { others_allocate: false } => format!("Remove empty_cache() from the loop at {line}."),
        Action::RemoveEmptyCache { others_allocate: true } => format!("Remove empty_cache() from the loop at {line}. Another library allocates in this process, and may rely on the memory being released."),
        Action::ReuseBuffers => format!("Reuse the buffers of {line}, or take them from a pool (cudaMallocAsync, or PyTorch's allocator)."),
        Action::FewerWorkers => "Use fewer workers (num_workers), or give the job more CPUs, so that one stays free for the thread that drives the GPU.".into(),
        Action::OwnCpus => "Give the job CPUs of its own (taskset, or a cpuset), or move the other work off this node.".into(),
        Action::LessHostMemory => "Use fewer DataLoader workers or a smaller prefetch_factor, or raise the job's memory limit.".into(),

        Action::RecordTensors => "Record at the tensor level, or take a PyTorch snapshot, to see inside the cache.".into(),
        Action::RecordLayout => "Record the job from its start, to see the layout and test a setting.".into(),
        Action::RecordHolder => "Record the job from its start with ingero-record, on a node with NVML, to name the holder.".into(),
    }
}

fn result(Replay { run, own, job_died, .. }: &Replay) -> String {
    let reason = run.reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"));
    match (run.outcome, run.margin(), own) {
        (Outcome::Fails, ..) => format!("In replay this is not enough{reason}."),
        (Outcome::Marginal, ..) if *job_died => format!("Replay cannot promise it{reason}."),
        (Outcome::Fits, Some(margin), _) if *job_died => {
            format!("In replay the job gets past its OOM, with {margin}.")
        }
        (.., Some(own)) if !job_died => format!(
            "In replay: {} reserved at the peak (was {}), {} retries (was {}), {} driver calls (was {}).{}",
            bytes(run.peak_reserved),
            bytes(own.peak_reserved),
            count(run.retries),
            count(own.retries),
            count(run.driver_calls),
            count(own.driver_calls),
            match run.outcome {
                Outcome::Marginal => format!(" It is marginal{reason}."),
                _ => String::new(),
            },
        ),
        _ => format!(
            "In replay the job fits, with {} reserved at the peak.",
            bytes(run.peak_reserved)
        ),
    }
}

/// A value may hold the job's own settings, and so text from the capture: it is quoted.
pub(crate) fn export(conf: &str) -> String {
    if conf.is_empty() {
        "unset PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF".into()
    } else if conf.chars().all(|c| c.is_ascii_alphanumeric() || "_:,.".contains(c)) {
        format!("export PYTORCH_CUDA_ALLOC_CONF={conf}")
    } else {
        format!("export PYTORCH_CUDA_ALLOC_CONF='{}'", conf.replace('\'', r"'\''"))
    }
}
