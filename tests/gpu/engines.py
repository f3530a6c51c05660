"""Record real jobs under both engines. Needs root and an 80 GB GPU.

    python engines.py INGERO_RECORD FOLDER [CASE ...]

Writes FOLDER/CASE.ebpf.ingcap as root, and FOLDER/CASE.preload.ingcap as `nobody` with no
capabilities, each with a .log. `ingero-analyze explain` should give each pair one verdict.
"""

import fcntl
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

NOBODY = 65534
GIB = 1 << 30
SETTINGS = {"expandable": "expandable_segments:True", "async_backend": "backend:cudaMallocAsync"}


def take_gpu(whole: bool) -> None:
    """Jobs start side by side, and one that is to fill the GPU waits here for the others."""
    fcntl.flock(os.open(__file__, os.O_RDONLY), fcntl.LOCK_EX if whole else fcntl.LOCK_SH)


def small_model() -> torch.nn.Module:
    layers = [torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.Linear(512, 512)]
    return torch.nn.Sequential(*layers).cuda()


def train(model: Any, workers: int = 0) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    samples: Any = torch.randn(640, 512)
    for batch in torch.utils.data.DataLoader(samples, 64, num_workers=workers, pin_memory=True):
        model(batch.cuda()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def trainer() -> None:
    """Fine-tuning with a batch that is too large. It dies when the long samples come."""
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    take_gpu(whole=True)
    shape = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 16}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**shape, num_attention_heads=16, use_cache=False))
    lengths = [256] * 32 + [2048] * 32
    samples = [{"input_ids": it, "labels": it} for it in (torch.ones(n).long() for n in lengths)]
    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=16,
        dataloader_num_workers=2,
        report_to=[],
        disable_tqdm=True,
    )
    made = Trainer(model, arguments, train_dataset=samples)
    made._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(samples)
    made.train()


def starved_nccl() -> None:
    """NCCL, which has a CUDA runtime of its own, finds the GPU full of PyTorch's idle cache."""
    take_gpu(whole=True)
    value = torch.ones(1024, device="cuda")
    store = f"file://{tempfile.mkdtemp()}/store"
    torch.distributed.init_process_group("nccl", init_method=store, rank=0, world_size=1)
    torch.empty(torch.cuda.mem_get_info()[0] - (24 << 20), dtype=torch.uint8, device="cuda")
    torch.distributed.all_reduce(value)


def profiled() -> None:
    take_gpu(whole=False)
    with torch.profiler.profile(profile_memory=True) as profile:
        train(small_model(), workers=2)
    events = profile.events() or []
    assert any(event.device_type.name == "CUDA" for event in events), "no kernel was profiled"
    assert any(event.device_memory_usage for event in events), "no tensor was profiled"


def ranks() -> None:
    take_gpu(whole=False)
    if "RANK" not in os.environ:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        subprocess.run([*launcher, "--nproc-per-node=2", __file__, "ranks"], check=True)
        return
    torch.distributed.init_process_group("gloo")
    train(torch.nn.parallel.DistributedDataParallel(small_model()))
    torch.distributed.destroy_process_group()


def expandable() -> None:
    take_gpu(whole=False)
    train(small_model())
    model, sample = small_model(), torch.randn(64, 512, device="cuda")
    torch.cuda.make_graphed_callables(model, (sample,))(sample).sum().backward()
    torch.cuda.empty_cache()


def async_backend() -> None:
    take_gpu(whole=False)
    train(small_model())


def other_libraries() -> None:
    import cupy
    import jax.numpy

    take_gpu(whole=False)
    kept = [torch.ones(GIB // 4, device="cuda"), cupy.empty(GIB, "uint8"), jax.numpy.ones(GIB // 4)]
    assert float(kept[2].sum()) == GIB // 4


CASES = [trainer, starved_nccl, profiled, ranks, expandable, async_backend, other_libraries]


def record(recorder: str, folder: Path, case: str, engine: str) -> None:
    stem = folder / f"{case}.{engine}"
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if case in SETTINGS:
        environment["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[case]
    user: dict[str, Any] = {}
    if engine == "preload":
        user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        environment |= {"HOME": tempfile.mkdtemp(), "USER": "nobody", "LOGNAME": "nobody"}
        os.chown(environment["HOME"], NOBODY, NOBODY)
    command = [recorder, "-fo", f"{stem}.ingcap", "--", sys.executable, __file__, case]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=False, **user
    )
    Path(f"{stem}.log").write_text(done.stderr)
    said = [line for line in done.stderr.splitlines() if line.startswith("ingero-record:")]
    print(f"{stem.name}: exit {done.returncode}", *said[:-1], sep="\n    ", flush=True)


def main(recorder: str, folder: Path, cases: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o1777)
    runs = [(case, engine) for case in cases for engine in ("ebpf", "preload")]
    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(lambda run: record(recorder, folder, *run), runs))


if __name__ == "__main__":
    by_name = {case.__name__: case for case in CASES}
    if len(sys.argv) == 2:
        torch.manual_seed(0)
        by_name[sys.argv[1]]()
    else:
        main(sys.argv[1], Path(sys.argv[2]).resolve(), sys.argv[3:] or list(by_name))
