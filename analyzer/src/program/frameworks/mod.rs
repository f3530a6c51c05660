//! All that is known of particular frameworks. Adding a framework adds rows here and nothing else.

mod frames;
mod packages;
mod spellings;

pub(crate) use packages::{is_plumbing, package};

pub(crate) use spellings::{Edit, pool_limit, spelling};

use super::Category;
use ingcap::Frame;

/// A framework whose frames were on a stack. The order is the one in which a user meets them, so
/// the first that can spell a change is the one to spell it for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Framework {
    Trainer,
    Lightning,
    Vllm,
    DeepSpeed,
    Fsdp,
    Ddp,
    Accelerate,
    Peft,
    Diffusers,
    Transformers,
    Timm,
}

/// What a frame on the stack says of an allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Meaning {
    Of(Framework),
    /// Makes a model's weights, or moves them to the GPU.
    Builds,
    /// Reads tensors from a file, which may become weights or only be copied into them.
    Loads,
    /// Calls a module, or code that was compiled from one.
    CallsModel,
    /// Its `forward` only passes the call on.
    Wraps,
    /// Its `forward` calls one child after another from a single line.
    Sequences,
    Backward,
    Optimizes,
    Holds(Category),
    Trains,
    Evaluates,
    Decodes,
    Checkpoints,
    Embeds,
    /// Applies a weight matrix or a kernel to its input.
    Multiplies,
    Compiled,
    /// Tries batch sizes until one fits.
    Searches,
}

/// `function` may be a qualified name.
pub(super) fn meanings(file: &str, function: &str) -> Vec<Meaning> {
    let file = format!("/{}", file.replace('\\', "/"));
    let function = bare_name(function);
    let matches = |part: &str, functions: &str| {
        file.contains(part) && (functions.is_empty() || functions.split(' ').any(|f| f == function))
    };
    let rows = frames::ROWS.iter().filter(|(part, functions, _)| matches(part, functions));
    rows.map(|(.., meaning)| *meaning).collect()
}

pub(crate) fn any_means<'a>(mut frames: impl Iterator<Item = Frame<'a>>, meaning: Meaning) -> bool {
    frames.any(|frame| meanings(frame.file, frame.function).contains(&meaning))
}

pub(super) fn bare_name(function: &str) -> &str {
    function.rsplit('.').next().unwrap_or(function)
}

/// What PyTorch gives each cuBLAS handle: on Hopper and later, before it, and for cuBLASLt.
/// <https://github.com/pytorch/pytorch/blob/v2.8.0/aten/src/ATen/cuda/CublasHandlePool.cpp>
pub(super) const WORKSPACE_SIZES: [u64; 3] = [32 << 20, (8 << 20) + (128 << 10), 1 << 20];
