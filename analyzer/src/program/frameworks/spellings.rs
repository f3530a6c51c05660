//! How each change to a job is written in each framework.

use super::Framework::{self, *};
use Edit::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Edit {
    TrainingBatch,
    Accumulation,
    EvaluationBatch,
    Checkpointing,
    ChunkedLoss,
    GatherOnCpu,
    FactoredOptimizer,
    Sharding,
    Quantising,
}

/// The first row whose framework the job uses counts.
const ROWS: &[(Edit, Framework, &str)] = &[
    (TrainingBatch, Trainer, "per_device_train_batch_size"),
    (TrainingBatch, DeepSpeed, "train_micro_batch_size_per_gpu"),
    (Accumulation, Trainer, "gradient_accumulation_steps"),
    (Accumulation, Lightning, "accumulate_grad_batches"),
    (Accumulation, DeepSpeed, "gradient_accumulation_steps"),
    (Accumulation, Accelerate, "gradient_accumulation_steps"),
    (EvaluationBatch, Trainer, "per_device_eval_batch_size"),
    (EvaluationBatch, Vllm, "max_num_batched_tokens"),
    (Checkpointing, Trainer, "gradient_checkpointing=True in TrainingArguments"),
    (Checkpointing, Diffusers, "model.enable_gradient_checkpointing()"),
    (Checkpointing, Transformers, "model.gradient_checkpointing_enable()"),
    (Checkpointing, Timm, "model.set_grad_checkpointing()"),
    (ChunkedLoss, Trainer, "use_liger_kernel=True in TrainingArguments"),
    (ChunkedLoss, Transformers, "liger_kernel's fused linear cross-entropy"),
    (GatherOnCpu, Trainer, "eval_accumulation_steps=1 in TrainingArguments"),
    (FactoredOptimizer, Trainer, "optim=\"adafactor\" in TrainingArguments"),
    (Sharding, Trainer, "fsdp=\"full_shard auto_wrap\" in TrainingArguments"),
    (Sharding, Lightning, "Trainer(strategy=\"fsdp\")"),
    (Sharding, Vllm, "tensor_parallel_size"),
    (Sharding, Accelerate, "accelerate launch --use_fsdp"),
    (Quantising, Vllm, "quantization=\"fp8\""),
    (Quantising, Transformers, "quantization_config=BitsAndBytesConfig(load_in_8bit=True)"),
];

pub(crate) fn spelling(edit: Edit, used: &[Framework]) -> Option<&'static str> {
    let row = ROWS.iter().find(|(known, framework, _)| *known == edit && used.contains(framework));
    row.map(|(.., spelling)| *spelling)
}

/// How a package, by its name, is kept from taking a pool of memory before it needs one.
pub(crate) fn pool_limit(package: &str) -> Option<&'static str> {
    match package {
        "JAX" => Some("XLA_PYTHON_CLIENT_PREALLOCATE=false"),
        "TensorFlow" => Some("TF_FORCE_GPU_ALLOW_GROWTH=true"),
        _ => None,
    }
}
