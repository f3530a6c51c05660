//! Changes to a job's code in its framework's terms, and what their replay showed.

use super::places::line;
use super::trials::margin;
use crate::findings::Location;
use crate::findings::fixes::Edit;
use crate::findings::leak::Shape;
use crate::findings::stale::Origin;
use crate::forecast::{Basis, CodeChange, Doubt, Need, Prospect, Shrink, Unseen};
use crate::program::Category;
use crate::program::frameworks::{Edit as Spelled, spelling};
use crate::units::bytes;
use crate::whatif::Outcome;

const RECORD_SMALL: &str = "Record one step at batch 1, and give that capture to plan.";

impl CodeChange {
    pub fn name(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::NoGrad => "no_grad",
            Self::SmallerBatch { .. } => "smaller_batch",
            Self::Checkpointing => "checkpointing",
            Self::Chunk { .. } => "chunk",
            Self::ShrinkState(_) => "shrink_state",
        }
    }
}

impl Edit {
    pub(super) fn text(&self, at: Option<&Location>) -> String {
        let text = self.instruction(&line(at));
        match (self.is_conditional, self.trains) {
            (false, _) => text,
            (true, trains) => {
                let condition = if trains { "If the job trains" } else { "If this is inference" };
                format!("{condition}, {}{}", text[..1].to_lowercase(), &text[1..])
            }
        }
    }

    fn instruction(&self, line: &str) -> String {
        let spelled = |edit| spelling(edit, &self.frameworks);
        let or = |edit, plain| spelled(edit).unwrap_or(plain);
        let checkpointing = or(
            Spelled::Checkpointing,
            "call each layer through torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)",
        );
        match self.change {
            CodeChange::Release => self.release(line),
            CodeChange::NoGrad => format!("Run {line} under torch.no_grad(), so that nothing is kept for a backward pass."),
            CodeChange::SmallerBatch { parts, with_checkpointing: false } => format!("{}.", self.smaller_batch(parts)),
            CodeChange::SmallerBatch { parts, .. } => format!("{}, and turn on checkpointing: {checkpointing}.", self.smaller_batch(parts)),
            CodeChange::Checkpointing => format!("Turn on activation checkpointing: {checkpointing}."),
            CodeChange::Chunk { pieces, in_head: true, .. } if self.trains => format!(
                "Work out the logits and the loss in {pieces} pieces or more, each with its backward pass{}.",
                spelled(Spelled::ChunkedLoss).map_or(String::new(), |how| format!(", as {how} does"))
            ),
            CodeChange::Chunk { size, pieces, .. } => format!("Do the operation at {line}, which makes {} at once, in {pieces} pieces.", bytes(size)),
            CodeChange::ShrinkState(Shrink::FactorOptimizer) => format!("Use an optimizer with almost no state: {}.", or(Spelled::FactoredOptimizer, "torch.optim.Adafactor")),
            CodeChange::ShrinkState(Shrink::Freeze) => "Freeze the weights and train adapters: peft.get_peft_model(model, LoraConfig(r=16)).".into(),
            CodeChange::ShrinkState(Shrink::Quantise) => format!("Hold the weights in half the bytes{}.", spelled(Spelled::Quantising).map_or(String::new(), |how| format!(": {how}"))),
            CodeChange::ShrinkState(Shrink::Shard { cards }) => format!("Shard the model's state over {cards} such GPUs: {}.", or(Spelled::Sharding, "fully_shard() from torch.distributed.fsdp, on each layer and then the model")),
        }
    }

    /// Without a full stop.
    fn smaller_batch(&self, parts: u32) -> String {
        let spelled = |edit| spelling(edit, &self.frameworks);
        let edit = if self.trains { Spelled::TrainingBatch } else { Spelled::EvaluationBatch };
        let batch = spelled(edit).unwrap_or("the batch size");
        let divide = if parts == 2 {
            format!("Halve {batch}")
        } else {
            format!("Divide {batch} by {parts}")
        };
        match (self.trains, spelled(Spelled::Accumulation), parts) {
            (false, ..) => divide,
            (true, Some(steps), 2) => format!("{divide} and double {steps}"),
            (true, Some(steps), _) => format!("{divide} and multiply {steps} by {parts}"),
            (true, None, _) => format!("{divide} and accumulate gradients over {parts} batches"),
        }
    }

    fn release(&self, line: &str) -> String {
        match (self.kept, spelling(Spelled::GatherOnCpu, &self.frameworks)) {
            (Some(Shape::Stale(Origin::Checkpoint)), _) => format!("Load the checkpoint at {line} with map_location=\"cpu\", or del it after load_state_dict()."),
            (Some(Shape::Stale(Origin::FailedAttempt)), _) => "Retry after the except block and not inside it, and keep no reference to the exception: it holds the failed attempt's tensors.".into(),
            (Some(Shape::Stale(Origin::EarlierStep)) | None, _) => "Delete each step's outputs, or keep only .item() or .detach().cpu() of them, before the next step begins.".into(),
            (Some(Shape::Regrown(_)), Some(how)) if !self.trains => format!("Gather the results on the CPU: {how}."),
            (Some(Shape::Regrown(_)), _) => format!("Keep the tensor that {line} regrows on the CPU, or bound its length."),
            (Some(Shape::Graphs), _) => format!("Keep .item() or .detach() of the result of {line}: the result itself holds its whole graph."),
            _ => format!("Drop the reference that keeps the result of {line}: look for a list, a running sum or a stored exception. Keep .item() or .detach().cpu() instead."),
        }
    }

    pub(super) fn side_effect(&self) -> Option<&'static str> {
        match self.change {
            CodeChange::Release if matches!(self.kept, Some(Shape::Regrown(_))) => {
                Some("The host then needs room for all of it, so keep only the part that you use.")
            }
            CodeChange::SmallerBatch { with_checkpointing: true, .. }
            | CodeChange::Checkpointing => Some("Each step then runs the forward pass twice."),
            CodeChange::SmallerBatch { .. } => {
                Some("If the batch is too small to divide, shorten the inputs by as much.")
            }
            CodeChange::ShrinkState(Shrink::FactorOptimizer | Shrink::Freeze) => {
                Some("This changes how the model learns, so tune the learning rate again.")
            }
            CodeChange::ShrinkState(Shrink::Quantise) => {
                Some("The model's outputs change slightly.")
            }
            _ => None,
        }
    }
}

impl Prospect {
    pub fn result(&self) -> String {
        let how = if self.basis == Basis::Replayed { "In replay" } else { "Projected:" };
        let peak = bytes(self.peak_allocated);
        let spare = self.headroom.map_or(String::new(), |left| {
            format!(", with {}", margin(left, self.room_for_larger_step))
        });
        match (self.outcome, self.doubt) {
            (Outcome::Fails, _) => format!("{how} it peaks at {peak}, and does not fit."),
            (_, None) if self.unseen == Unseen::OtherLayers => {
                format!(
                    "{how} it fits, and peaks at {peak} with a generous allowance for layers that never ran."
                )
            }
            (_, None) => format!("{how} it fits, and peaks at {peak}{spare}."),
            (_, Some(Doubt::Unseen(unseen))) if !unseen.is_bounded() => {
                format!(
                    "No promise: what was seen then takes {peak}, and {}. {RECORD_SMALL}",
                    unseen.clause()
                )
            }
            (_, Some(doubt)) => {
                format!("{how} it peaks at {peak}{spare}. That is no promise: {}.", doubt.clause())
            }
        }
    }
}

impl Doubt {
    fn clause(self) -> &'static str {
        match self {
            Self::TooClose => "so little is too close to call",
            Self::StepsVary => "steps vary, and a later one may be larger than any recorded",
            Self::Unseen(unseen) => unseen.clause(),
            Self::LostEvents => "events were lost, so the replay may lack tensors",
            Self::UnknownCapacity => "the capture does not show how much the GPU can give",
            Self::ResultMayBeNeeded => "it helps only if the whole result is never needed at once",
        }
    }
}

impl Unseen {
    pub(crate) fn clause(self) -> &'static str {
        match self {
            Self::Nothing => "the whole step is known",
            Self::RestOfUpdate => "the optimizer's step was cut short",
            Self::Optimizer => "the optimizer never ran, and is taken to be Adam",
            Self::Head => "the model's head never ran, nor anything after it",
            Self::Tokens => "the capture does not show how many tokens were to be generated",
            Self::OtherLayers => "layers of another kind never ran",
            Self::RestOfModel => "the rest of the model never ran",
            Self::RestOfJob => "the capture does not show what was still to come",
        }
    }
}

impl Need {
    pub fn sentences(&self) -> String {
        let (least, room) = (bytes(self.at_least), bytes(self.capacity));
        let about = self
            .expected
            .filter(|&expected| expected - self.at_least.min(expected) > self.at_least / 100);
        let figure = match (self.unseen, about) {
            (Unseen::Nothing, _) => {
                format!("{least} to finish this step, and PyTorch could get {room}.")
            }
            (_, Some(about)) => format!(
                "At least {least}, and about {}{}; PyTorch could get {room}. It is an estimate, since {}.",
                bytes(about),
                if self.is_conditional { " if it trains" } else { "" },
                self.unseen.clause()
            ),
            (unseen, None) => format!(
                "At least {least}, and PyTorch could get {room}. It is a bound, since {}.",
                unseen.clause()
            ),
        };
        match (self.state, self.at_peak.sum(Category::is_state)) {
            (state, _) if state > self.capacity => format!("{figure} No batch size fits."),
            (_, state) if state > self.capacity => {
                format!(
                    "{figure} No batch size fits if it trains all its weights with Adam: the model's state alone then needs {}.",
                    bytes(state)
                )
            }
            _ => figure,
        }
    }
}
