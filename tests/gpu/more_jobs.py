"""More PyTorch jobs with a known cause, and healthy ones of other shapes. Needs a CUDA GPU.

    python more_jobs.py CASE

The line to blame carries the comment `culprit`.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Iterator

import torch

MIB, GIB = 1 << 20, 1 << 30


def buffer(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def cache_starves_driver() -> None:
    """A library asks the driver for memory while PyTorch sits on an idle cache."""
    weights = buffer(8 * GIB)
    count = torch.cuda.mem_get_info()[0] // (2 * GIB) - 1
    activations = [buffer(2 * GIB) for _ in range(count)]
    del activations
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    result = driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(16 * GIB))  # culprit
    if result != 0:
        raise RuntimeError(f"cuMemAlloc failed with {result} beside {weights.numel()} bytes")


class Augmentation(torch.utils.data.IterableDataset):
    """Keeps a CPU busy for every sample."""

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            until = time.process_time() + 0.25
            while time.process_time() < until:
                pass
            yield torch.zeros(64)


def host_contention() -> None:
    """Four busy DataLoader workers share one CPU with the thread that drives the GPU."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    (matrix @ matrix).sum().item()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    loader = torch.utils.data.DataLoader(Augmentation(), num_workers=4, prefetch_factor=1000)
    batches = iter(loader)
    until = time.monotonic() + 5
    while time.monotonic() < until:
        for _ in range(20):
            product = matrix @ matrix
        torch.cuda.synchronize()  # culprit
        del product
    next(batches)


def train(model: torch.nn.Module, batch: Callable[[], torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch()).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())


def vision() -> None:
    """ResNet-50 training, with cuDNN trying its algorithms and their workspaces."""
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().cuda()
    train(model, lambda: torch.randn(64, 3, 224, 224, device="cuda"), 15)


def generation() -> None:
    """Text generation: the key-value cache grows with each token and is then released."""
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(n_layer=6)).to(torch.bfloat16).eval()
    for length in (100, 400, 200, 600):
        prompt = torch.randint(0, 30000, (32, length), device="cuda")
        model.generate(prompt, min_new_tokens=60, max_new_tokens=60, pad_token_id=0)


def compiled() -> None:
    """A model under torch.compile."""
    layers = [torch.nn.Linear(2048, 2048) if i % 2 == 0 else torch.nn.GELU() for i in range(8)]
    model = torch.nn.Sequential(*layers).cuda()
    model.compile()
    train(model, lambda: torch.randn(16384, 2048, device="cuda"), 30)


CASES = {
    case.__name__: case
    for case in (cache_starves_driver, host_contention, vision, generation, compiled)
}

if __name__ == "__main__":
    torch.manual_seed(0)
    CASES[sys.argv[1]]()
