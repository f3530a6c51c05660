"""Jobs in ten styles, each of which runs out of memory on an 80 GB GPU at its default size.

    python trial_jobs.py JOB [SIZE] [FIX]

Each docstring gives the cause. SIZE is the batch, and FIX names a change to apply.
"""

import io
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import lightning
import timm
import torch
import transformers as hf
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint
from truth import observed, watch

STEPS = 3


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(5, 30000, (batch, length))


def on_gpu(build: Callable[[], Any], dtype: torch.dtype = torch.float32) -> Any:
    torch.set_default_dtype(dtype)
    with torch.device("cuda"):
        model = build()
    torch.set_default_dtype(torch.float32)
    return model


def lightning_vit(batch: int = 768, fix: str = "") -> None:
    """A vision transformer under Lightning. Activations fill the card."""

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = timm.create_model("vit_large_patch16_224")
            self.net.set_grad_checkpointing(fix == "checkpointing")

        def training_step(self, pictures: torch.Tensor, _: int) -> torch.Tensor:
            return self.net(pictures).float().square().mean()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return watch(self, torch.optim.AdamW(self.parameters()))

    accumulate = 2 if fix == "accumulate" else 1
    data = [torch.zeros(batch, 3, 224, 224)] * STEPS * accumulate
    trainer = lightning.Trainer(
        max_epochs=1, precision="bf16-mixed", accumulate_grad_batches=accumulate, barebones=True
    )
    trainer.fit(on_gpu(Classifier), torch.utils.data.DataLoader(data, batch_size=None))


def t5_trainer(batch: int = 96, fix: str = "") -> None:
    """An encoder and a decoder under Trainer. Activations fill the card."""
    config = hf.T5Config(d_model=1024, d_ff=4096, num_layers=12, num_heads=16)
    config.decoder_start_token_id = 0
    model = on_gpu(lambda: hf.T5ForConditionalGeneration(config))
    accumulate = 96 // batch if fix == "accumulate" else 1
    row = {"input_ids": tokens(1, 1024)[0], "labels": tokens(1, 256)[0]}
    settings = hf.TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulate,
        gradient_checkpointing=fix == "checkpointing",
        max_steps=STEPS,
        bf16=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = hf.Trainer(model, settings, train_dataset=[row] * batch * STEPS * accumulate)
    trainer.create_optimizer()
    watch(model, trainer.optimizer)
    trainer.train()


def bert_accumulating(batch: int = 384, fix: str = "") -> None:
    """accelerate with accumulation. The third step's sequences are four times as long."""
    config = hf.BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    model = on_gpu(lambda: hf.BertForSequenceClassification(config))
    if fix == "checkpointing":
        model.gradient_checkpointing_enable()
    accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
    optimizer = watch(model, torch.optim.AdamW(model.parameters()))
    model, optimizer = accelerator.prepare(model, optimizer)
    for length in (128, 128, 128, 128, 512, 512, 128, 128):
        with accelerator.accumulate(model):
            ids = tokens(batch, length).cuda()
            accelerator.backward(model(ids, labels=ids[:, 0] % 2).loss)
            optimizer.step()
            optimizer.zero_grad()


def qwen(layers: int, hidden: int) -> Any:
    config = hf.Qwen2Config(
        hidden_size=hidden,
        intermediate_size=hidden * 5,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 128,
        num_key_value_heads=2,
    )
    return on_gpu(lambda: hf.Qwen2ForCausalLM(config), torch.bfloat16)


def train_language(model: Any, optimizer: Any, batch: int, length: int, fix: str) -> None:
    if fix == "checkpointing":
        model.gradient_checkpointing_enable()
    for _ in range(STEPS):
        for _ in range(2 if fix == "accumulate" else 1):
            ids = tokens(batch, length).cuda()
            model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def large_vocabulary(batch: int = 24, fix: str = "") -> None:
    """A small model with 152 thousand words. The loss over the logits fills the card."""
    model = qwen(8, 1024)
    train_language(model, watch(model, torch.optim.AdamW(model.parameters())), batch, 2048, fix)


def resumed(batch: int = 16, fix: str = "") -> None:
    """A checkpoint is loaded onto the GPU and kept, and training then lacks its room: a leak."""
    model = qwen(28, 3072)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    saved = torch.load(file, map_location="cpu" if fix == "release" else None)  # culprit
    model.load_state_dict(saved)
    optimizer = watch(model, torch.optim.AdamW(model.parameters(), fused=True))
    train_language(model, optimizer, batch, 392, fix)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.mix(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self, width: int, depth: int, recompute: bool = False) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(30000, width), nn.Linear(width, 30000)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.recompute = recompute

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def adam_state(batch: int = 1, fix: str = "") -> None:
    """A model of the user's own with 5.5 billion fp32 weights. Adam's state does not fit."""
    model = on_gpu(lambda: Gpt(4096, 26 if batch == 1 else 2))
    kind = torch.optim.Adafactor if fix == "adafactor" else torch.optim.AdamW
    optimizer = watch(model, kind(model.parameters()))
    for _ in range(STEPS):
        model(tokens(batch, 300).cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()


def validation_sum(batch: int = 12, fix: str = "") -> None:
    """Validation adds up losses with autograd on, so every graph is kept: a leak."""
    model = on_gpu(lambda: Gpt(768, 12))
    optimizer = watch(model, torch.optim.AdamW(model.parameters()))
    for _ in range(STEPS):
        model(tokens(batch, 700).cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
    total: Any = 0
    with torch.set_grad_enabled(fix != "no_grad"):
        for _ in range(batch * 4 if batch > 4 else 0):
            loss = model(tokens(batch, 700).cuda())  # culprit
            total += loss.item() if fix == "release" else loss


def long_prompts(batch: int = 400, fix: str = "") -> None:
    """generate on too many prompts at once. The cache of keys and values fills the card."""
    config = hf.GPTNeoXConfig(
        hidden_size=2560, num_hidden_layers=24, num_attention_heads=20, intermediate_size=10240
    )
    model = on_gpu(lambda: hf.GPTNeoXForCausalLM(config), torch.float16).eval()
    watch(model, None)
    prompts = tokens(batch, 900).cuda()
    model.generate(prompts, max_new_tokens=8, min_new_tokens=8, do_sample=False, pad_token_id=0)


def convolutions(batch: int = 1024, fix: str = "") -> None:
    """ConvNeXt with a gradient scaler and SGD. Activations fill the card."""
    model = timm.create_model("convnext_base").cuda()
    model.set_grad_checkpointing(fix == "checkpointing")
    optimizer = watch(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    scaler = torch.amp.GradScaler(init_scale=1.0)
    for _ in range(STEPS):
        for _ in range(2 if fix == "accumulate" else 1):
            pictures = torch.randn(batch, 3, 224, 224, device="cuda")
            with torch.autocast("cuda"):
                loss = model(pictures).float().square().mean()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def gathered_features(batch: int = 256, fix: str = "") -> None:
    """Feature maps of a whole data set are gathered on the GPU: a leak."""
    model = timm.create_model("resnet50", features_only=True, out_indices=[1]).cuda().eval()
    watch(model, None)
    features = []
    with torch.no_grad():
        for _ in range(batch // 2):
            maps = model(torch.randn(batch, 3, 224, 224, device="cuda"))[0]  # culprit
            features.append(maps.mean().cpu() if fix == "release" else maps)


if __name__ == "__main__":
    job, size, fix = [*sys.argv[1:], "", ""][:3]
    with observed():
        globals()[job](**{"batch": int(size)} if size else {}, fix=fix)
