"""PyTorch jobs with one known memory fault each. Needs a CUDA GPU, torch and transformers.

    python workloads.py CASE

The line to blame carries the comment `culprit`. Model jobs first allocate a frozen base model
so large that `room` GiB remain, which makes an 80 GB card run out as a small one would.
"""

import ctypes
import gc
import random
import subprocess
import sys
from typing import Any, TypeAlias

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

MIB, GIB = 1 << 20, 1 << 30
Model: TypeAlias = torch.nn.Module
Optimizer: TypeAlias = torch.optim.Optimizer
Trainable = tuple[Model, Optimizer]


def buffer(size: float) -> torch.Tensor:
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def frozen_base(room: float) -> list[torch.Tensor]:
    """Fill the card with 160 MiB weights until about `room` GiB remain."""
    count = int((torch.cuda.mem_get_info()[1] - room * GIB) // (160 * MIB))
    return [buffer(160 * MIB) for _ in range(count)]


def build(model_class: type, config: object) -> Trainable:
    with torch.device("cuda"):
        model = model_class(config).to(torch.bfloat16)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def gpt2() -> Trainable:
    return build(GPT2LMHeadModel, GPT2Config(n_layer=6, use_cache=False))


def llama() -> Trainable:
    config = LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=6,
        num_attention_heads=16,
        max_position_embeddings=4096,
        use_cache=False,
    )
    return build(LlamaForCausalLM, config)


def train_step(model: Model, optimizer: Optimizer, batch: int, length: int) -> Any:
    tokens = torch.randint(0, 30000, (batch, length), device="cuda")
    output = model(tokens, labels=tokens)
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return output


def healthy() -> None:
    """Fixed shapes with room to spare: nothing to report."""
    model, optimizer = gpt2()
    for _ in range(12):
        train_step(model, optimizer, 8, 512)


def varlen(room: float = 14.6) -> object:
    """Sequence lengths creep upward, so cached segments are always slightly too small."""
    base = frozen_base(room)
    model, optimizer = llama()
    for step in range(24):
        train_step(model, optimizer, 8, 700 + 50 * step + random.randrange(100))
    return base


def too_big() -> object:
    """The batch does not fit, whatever the allocator does."""
    base = frozen_base(12)
    model, optimizer = gpt2()
    for batch in (4, 4, 4, 48):
        train_step(model, optimizer, batch, 1024)
    return base


def leak() -> object:
    """Each step keeps its logits for a metric."""
    base = frozen_base(12)
    model, optimizer = gpt2()
    kept = []
    for _ in range(40):
        logits = train_step(model, optimizer, 4, 512).logits
        kept.append(logits.detach().float())  # culprit
    return base


def pinned_segments() -> object:
    """Small long-lived results land in big cached segments: out of memory at 60% use."""
    base = frozen_base(32.5)
    warmup = [buffer(5 * GIB) for _ in range(6)]
    del warmup
    scratch, kept = [], []
    for _ in range(6):
        scratch.append(buffer(5 * GIB - 32 * MIB))
        kept.append(buffer(30 * MIB))  # culprit
    del scratch
    return base, buffer(6 * GIB)


def serving() -> None:
    """Requests of mixed sizes and lifetimes, never more than 52 GiB of them admitted."""
    live = []
    for _ in range(4000):
        live.append(buffer(2 ** random.uniform(12, 32.6)))  # culprit
        while sum(t.numel() for t in live) > 52 * GIB:
            live.pop(random.randrange(len(live)))


def streams() -> None:
    """Every request runs on a stream of its own and leaves a small result in its segment."""
    kept = []
    for _ in range(24):
        with torch.cuda.stream(torch.cuda.Stream()):
            activations = buffer(5 * GIB)
            del activations
            kept.append(buffer(24 * MIB))  # culprit


def record_stream() -> None:
    """The host runs ahead of a busy side stream, so freed blocks cannot be reused yet."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
    for _ in range(40):
        shard = buffer(3 * GIB)  # culprit
        shard.record_stream(side)
        del shard


def graph_pools() -> object:
    """One CUDA graph for each batch size, each with a private pool."""
    graphs = []
    for batch in range(1, 9):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hidden = torch.zeros(batch * 2 * GIB, dtype=torch.uint8, device="cuda")  # culprit
            result = hidden[:1024].clone()
            del hidden
        graphs.append((graph, result))
    return buffer(16 * GIB)


def driver_bypass() -> object:
    """An extension allocates through the driver, past PyTorch, and never frees."""
    driver = ctypes.CDLL("libcuda.so.1")
    activations = buffer(8 * GIB)
    for step in range(60):
        pointer = ctypes.c_uint64()
        driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(2 * GIB))  # culprit
        scratch = buffer(3 * GIB + step * 256 * MIB)
        del scratch
    return activations


def neighbour() -> None:
    """Another process takes most of the card in the middle of the run."""
    model, optimizer = gpt2()
    for _ in range(3):
        train_step(model, optimizer, 4, 512)
    code = (
        "import torch,sys; x=torch.empty(70<<30,dtype=torch.uint8,device='cuda'); "
        "print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout
        other.stdout.readline()
        train_step(model, optimizer, 24, 1024)


def fraction_cap() -> None:
    """The job's own memory fraction refuses what the card could give."""
    torch.cuda.set_per_process_memory_fraction(0.08)
    model, optimizer = gpt2()
    for batch in (4, 4, 4, 16):
        train_step(model, optimizer, batch, 1024)


def empty_cache_churn() -> None:
    """Emptying the cache each step sends every allocation back to the driver."""
    model, optimizer = gpt2()
    for _ in range(12):
        train_step(model, optimizer, 8, 512)
        torch.cuda.empty_cache()  # culprit


def reference_cycle() -> None:
    """Tensors caught in cycles pile up until Python's collector runs: a sawtooth, not a leak."""
    gc.disable()
    for step in range(60):
        node: dict[str, object] = {"state": buffer(1 * GIB)}  # culprit
        node["self"] = node
        if step % 15 == 14:
            gc.collect(0)


CASES = {
    case.__name__: case
    for case in (
        healthy,
        varlen,
        too_big,
        leak,
        pinned_segments,
        serving,
        streams,
        record_stream,
        graph_pools,
        driver_bypass,
        neighbour,
        fraction_cap,
        empty_cache_churn,
        reference_cycle,
    )
}

if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    CASES[sys.argv[1]]()
