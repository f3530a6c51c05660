"""Has a job write PyTorch's own counters, at its last OOM or else at its end, without editing it.

Python imports this at start when the folder is on PYTHONPATH. COUNTERS_TO names the JSON file.
SNAPSHOT_TO, if set, names a file for PyTorch's own history with Python stacks.
"""

import atexit
import json
import os
import sys
from pathlib import Path

NAMES = (
    "allocation.all.allocated",
    "allocated_bytes.all.current",
    "allocated_bytes.all.peak",
    "reserved_bytes.all.current",
    "reserved_bytes.all.peak",
    "requested_bytes.all.peak",
    "inactive_split_bytes.all.current",
    "inactive_split_bytes.all.peak",
    "num_alloc_retries",
    "num_device_alloc",
    "num_device_free",
    "num_ooms",
)


def observe(path: str, snapshot: str | None) -> None:
    import torch

    def counters() -> dict[str, int]:
        stats = torch.cuda.memory_stats()
        return {name: stats.get(name, 0) for name in NAMES}

    at_ooms = []

    def attach() -> None:
        torch._C._cuda_attach_out_of_memory_observer(lambda *_: at_ooms.append(counters()))

    def write() -> None:
        error = getattr(sys, "last_value", None)
        oom = str(error) if isinstance(error, torch.OutOfMemoryError) else None
        report = {"pid": os.getpid(), "oom": oom, **(at_ooms[-1] if oom else counters())}
        Path(path).write_text(json.dumps({**report, "at_end": counters()}, indent=1) + "\n")
        if snapshot:
            torch.cuda.memory._dump_snapshot(snapshot)

    torch.cuda._lazy_call(attach)
    atexit.register(write)
    if snapshot:
        torch.cuda.memory._record_memory_history(stacks="python")


# Taken out of the environment so that the job's children do not write the file too.
if destination := os.environ.pop("COUNTERS_TO", None):
    observe(destination, os.environ.pop("SNAPSHOT_TO", None))
