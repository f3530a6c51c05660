"""What a trial job really held, from PyTorch itself.

TRUTH_TO names the JSON file. With TRACK set, it also gets MemTracker's split at the peak.
"""

import contextlib
import fcntl
import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pynvml
import torch
from torch.distributed._tools.mem_tracker import MemTracker

watched: dict[str, Any] = {}


class Tracker(MemTracker):
    """MemTracker refuses a second call of a model unless its figures by module are dropped."""

    def _pre_fw_hook(self, module: Any, inputs: Any) -> None:
        try:
            super()._pre_fw_hook(module, inputs)
        except NotImplementedError:
            self.reset_mod_stats()
            super()._pre_fw_hook(module, inputs)


def watch(model: Any, optimizer: Any) -> Any:
    watched.update(model=model, optimizer=optimizer)
    if "TRACK" in os.environ:
        watched["tracker"] = Tracker()
        watched["tracker"].track_external(*[it for it in (model, optimizer) if it is not None])
        watched["tracker"].__enter__()
    return optimizer


def state() -> dict[str, int]:
    def total(tensors: Iterable[Any]) -> int:
        storages = [t.untyped_storage() for t in tensors if torch.is_tensor(t) and t.is_cuda]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    model, optimizer = watched["model"], watched["optimizer"]
    entries = optimizer.state.values() if optimizer else []
    return {
        "parameters": total([*model.parameters(), *model.buffers()]),
        "gradients": total(weight.grad for weight in model.parameters()),
        "optimizer": total(tensor for entry in entries for tensor in entry.values()),
    }


def wait_for_an_empty_gpu() -> None:
    """Jobs import side by side, and then take turns. The lock goes when the process does."""
    lock = os.open(Path(tempfile.gettempdir()) / "trial.lock", os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)
    pynvml.nvmlInit()
    for _ in range(100):
        if not pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0)):
            break
        time.sleep(0.1)


@contextlib.contextmanager
def observed() -> Iterator[None]:
    truth: dict[str, Any] = {"outcome": "dies"}
    if "TRACK" not in os.environ:
        wait_for_an_empty_gpu()
    began = time.monotonic()
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: truth.update(at_oom=state()))
    try:
        yield
        truth["outcome"] = "runs"
    finally:
        truth["peak_allocated_bytes"] = torch.cuda.max_memory_allocated()
        truth["seconds"] = round(time.monotonic() - began, 1)
        if tracker := watched.get("tracker"):
            peak = tracker.get_tracker_snapshot("peak")[torch.device("cuda", 0)]
            truth["tracked"] = {getattr(kind, "value", kind): size for kind, size in peak.items()}
        Path(os.environ["TRUTH_TO"]).write_text(json.dumps(truth) + "\n")
