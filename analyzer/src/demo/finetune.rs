//! A Llama of three billion parameters, fine-tuned in bfloat16 by a Trainer with AdamW.

use super::job::Tensor;
use super::training::Story;
use crate::units::SECOND;
use ingcap::StackId;

/// The first step fits at this batch. The second does not, since by then the optimizer has its state.
pub(crate) const BATCH: u64 = 8;
const STEPS: usize = 6;
const LAYERS: usize = 28;
const LENGTH: u64 = 2048;
const HIDDEN: u64 = 3072;
const MLP: u64 = 8192;
const VOCABULARY: u64 = 32_000;
const BF16: u64 = 2;
const FP32: u64 = 4;

const LLAMA: &str = "transformers/models/llama/modeling_llama.py";
const CALL: &str = "torch/nn/modules/module.py:1790:Module._call_impl";
const LINEAR: &str = "torch/nn/modules/linear.py:134:Linear.forward";
const TRAIN: [&str; 3] = [
    "transformers/trainer.py:1602:Trainer._inner_training_loop",
    "transformers/trainer.py:1520:Trainer.train",
    "finetune.py:41:<module>",
];

/// One operation of the forward pass.
struct Operation {
    /// Lines of the model's file, innermost first. Each calls a module.
    lines: &'static [&'static str],
    /// The elements of its weight. With any, it is a linear layer or a norm.
    weight: u64,
    /// The bytes of its result for each token.
    result: u64,
    /// Whether the backward pass needs the result.
    saved: bool,
}

const fn saved(lines: &'static [&'static str], weight: u64, result: u64) -> Operation {
    Operation { lines, weight, result, saved: true }
}

const fn passing(lines: &'static [&'static str], weight: u64, result: u64) -> Operation {
    Operation { lines, weight, result, saved: false }
}

const EMBEDDING: Operation = saved(&[], VOCABULARY * HIDDEN, HIDDEN * BF16);
#[rustfmt::skip]
const LAYER: [Operation; 15] = [
    saved(&["64:LlamaRMSNorm.forward", "306:LlamaDecoderLayer.forward"], 0, HIDDEN * FP32),
    saved(&["67:LlamaRMSNorm.forward", "306:LlamaDecoderLayer.forward"], HIDDEN, HIDDEN * BF16),
    saved(&["256:LlamaAttention.forward", "308:LlamaDecoderLayer.forward"], HIDDEN * HIDDEN, HIDDEN * BF16),
    saved(&["257:LlamaAttention.forward", "308:LlamaDecoderLayer.forward"], HIDDEN * HIDDEN, HIDDEN * BF16),
    saved(&["258:LlamaAttention.forward", "308:LlamaDecoderLayer.forward"], HIDDEN * HIDDEN, HIDDEN * BF16),
    saved(&["270:LlamaAttention.forward", "308:LlamaDecoderLayer.forward"], 0, HIDDEN * BF16),
    passing(&["282:LlamaAttention.forward", "308:LlamaDecoderLayer.forward"], HIDDEN * HIDDEN, HIDDEN * BF16),
    saved(&["317:LlamaDecoderLayer.forward"], 0, HIDDEN * BF16),
    saved(&["64:LlamaRMSNorm.forward", "321:LlamaDecoderLayer.forward"], 0, HIDDEN * FP32),
    saved(&["67:LlamaRMSNorm.forward", "321:LlamaDecoderLayer.forward"], HIDDEN, HIDDEN * BF16),
    saved(&["175:LlamaMLP.forward", "322:LlamaDecoderLayer.forward"], HIDDEN * MLP, MLP * BF16),
    saved(&["175:LlamaMLP.forward", "322:LlamaDecoderLayer.forward"], 0, MLP * BF16),
    saved(&["175:LlamaMLP.forward", "322:LlamaDecoderLayer.forward"], HIDDEN * MLP, MLP * BF16),
    saved(&["175:LlamaMLP.forward", "322:LlamaDecoderLayer.forward"], 0, MLP * BF16),
    saved(&["175:LlamaMLP.forward", "322:LlamaDecoderLayer.forward"], HIDDEN * MLP, HIDDEN * BF16),
];
const HEAD: Operation = saved(&[], HIDDEN * VOCABULARY, VOCABULARY * BF16);
/// The logits in full precision, and their log-softmax.
const LOSS: [(&str, Operation); 2] = [
    ("transformers/loss/loss_utils.py:59:ForCausalLMLoss", passing(&[], 0, VOCABULARY * FP32)),
    ("transformers/loss/loss_utils.py:36:fixed_cross_entropy", saved(&[], 0, VOCABULARY * FP32)),
];

/// The job at any batch size. `None` where it dies.
pub(crate) fn finetune(job: &mut Story, batch: u64) -> Option<()> {
    let model = model(job);
    let weights = || model.iter().map(|(_, operation)| operation.weight * BF16).filter(|&w| w > 0);
    let load = job.stack(&[
        "transformers/core_model_loading.py:720:_materialize_copy",
        "transformers/modeling_utils.py:4210:PreTrainedModel.from_pretrained",
        "finetune.py:17:<module>",
    ]);
    weights().try_for_each(|size| job.alloc(load, size).map(drop))?;
    job.wait(4 * SECOND);

    let in_loop = |job: &mut Story, frames: &[&str]| job.stack(&[frames, &TRAIN].concat());
    let input = in_loop(
        job,
        &[
            "accelerate/utils/operations.py:154:send_to_device",
            "transformers/trainer.py:1810:Trainer._run_epoch",
        ],
    );
    let backward = in_loop(
        job,
        &[
            "torch/autograd/graph.py:869:_engine_run_backward",
            "torch/_tensor.py:631:Tensor.backward",
            "accelerate/accelerator.py:2838:Accelerator.backward",
            "transformers/trainer.py:2046:Trainer.training_step",
            "transformers/trainer.py:1842:Trainer._run_epoch",
        ],
    );
    let optimizer = ["178:Adam._init_group", "182:Adam._init_group", "784:_multi_tensor_adam"];
    let [mean, variance, update] = optimizer.map(|line| {
        in_loop(
            job,
            &[
                &format!("torch/optim/adam.py:{line}"),
                "torch/optim/adam.py:238:Adam.step",
                "torch/optim/optimizer.py:533:Optimizer.profile_hook_step.<locals>.wrapper",
                "transformers/trainer.py:1868:Trainer._run_epoch",
            ],
        )
    });

    let tokens = batch * LENGTH;
    for step in 0..STEPS {
        let ids = job.alloc(input, tokens * 8)?;
        let results = forward(job, &model, tokens)?;
        let gradients = differentiate(job, backward, &model, results, tokens)?;
        if step == 0 {
            let moments = weights().flat_map(|size| [(mean, size), (variance, size)]);
            moments.into_iter().try_for_each(|(line, size)| job.alloc(line, size).map(drop))?;
        }
        let roots: Option<Vec<_>> = weights().map(|size| job.alloc(update, size)).collect();
        job.free(roots?.into_iter().chain(gradients).chain([ids]));
        job.wait(SECOND / 5);
    }
    Some(())
}

/// Every operation of one forward pass, in order, with its stack.
fn model(job: &mut Story) -> Vec<(StackId, &'static Operation)> {
    let mut stack = |innermost: Option<&str>, lines: &[&str]| {
        let mut frames: Vec<String> = innermost.map(Into::into).into_iter().collect();
        if innermost.is_some_and(|frame| frame.starts_with("torch/nn/")) {
            frames.push(CALL.into());
        }
        frames.extend(lines.iter().flat_map(|line| [format!("{LLAMA}:{line}"), CALL.into()]));
        let trainer = [
            "transformers/trainer.py:2088:Trainer.compute_loss",
            "transformers/trainer.py:2014:Trainer.training_step",
            "transformers/trainer.py:1842:Trainer._run_epoch",
        ];
        job.stack(
            &frames.iter().map(String::as_str).chain(trainer).chain(TRAIN).collect::<Vec<_>>(),
        )
    };
    let body = "467:LlamaForCausalLM.forward";
    let embed = Some("torch/nn/modules/sparse.py:189:Embedding.forward");
    let mut model = vec![(stack(embed, &["371:LlamaModel.forward", body]), &EMBEDDING)];
    for operation in (0..LAYERS).flat_map(|_| &LAYER) {
        let lines = [operation.lines, &["403:LlamaModel.forward", body]].concat();
        model.push((stack((operation.weight > HIDDEN).then_some(LINEAR), &lines), operation));
    }
    model.push((stack(Some(LINEAR), &["480:LlamaForCausalLM.forward"]), &HEAD));
    for (frame, operation) in &LOSS {
        model.push((stack(Some(frame), &["484:LlamaForCausalLM.forward"]), operation));
    }
    model
}

/// Gives each operation's result, where it is saved.
fn forward(
    job: &mut Story,
    model: &[(StackId, &Operation)],
    tokens: u64,
) -> Option<Vec<Option<Tensor>>> {
    let (mut results, mut passing) = (Vec::new(), None);
    for (stack, operation) in model {
        let result = job.alloc(*stack, tokens * operation.result)?;
        job.free(std::mem::replace(&mut passing, (!operation.saved).then_some(result)));
        results.push(operation.saved.then_some(result));
        job.wait(tokens * 100);
    }
    job.free(passing);
    Some(results)
}

/// Gives the weights' gradients.
fn differentiate(
    job: &mut Story,
    stack: StackId,
    model: &[(StackId, &Operation)],
    results: Vec<Option<Tensor>>,
    tokens: u64,
) -> Option<Vec<Tensor>> {
    let (mut gradients, mut flowing) = (Vec::new(), None);
    for ((_, operation), result) in model.iter().zip(results).rev() {
        let next = job.alloc(stack, tokens * operation.result)?;
        if operation.weight > 0 {
            gradients.push(job.alloc(stack, operation.weight * BF16)?);
        }
        job.free(flowing.replace(next).into_iter().chain(result));
        job.wait(tokens * 200);
    }
    job.free(flowing);
    Some(gradients)
}
