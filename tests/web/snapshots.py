"""Synthetic PyTorch snapshots for the checks beside this file. Usage: snapshots.py FOLDER."""

import pickle
import sys
from pathlib import Path
from typing import Any

MIB = 1 << 20
HOSTILE = [
    "</script><b>",
    "<img src=x onerror=alert(1)>",
    "<!--<script>@@style@@",
    "=1+1",
    "\x1b[2J\u202e",
]


def write(
    path: Path, names: list[str], segments: int, blocks: int, devices: int = 1, churn: int = 0
) -> Path:
    """Each 20 MiB segment gets `blocks` tensors of 64 KiB at its start, and then the job dies.

    The functions in `names` take turns to allocate. Each device has lines of its own. Before the
    last device dies, it allocates and frees `churn` more tensors.
    """
    held: list[dict[str, Any]] = []
    traces: list[list[dict[str, Any]]] = []
    size, segment_size = 64 << 10, 20 * MIB
    for device in range(devices):
        trace: list[dict[str, Any]] = []
        outer = {"filename": "train.py", "line": 1, "name": "main"}
        stacks = [[{"filename": f"{n}.py", "line": device + 2, "name": n}, outer] for n in names]

        def event(action: str, address: int, size: int, frames: Any, to: Any = trace) -> None:
            common = {"stream": 0, "frames": frames, "time_us": 1_700_000_000_000_000 + len(to)}
            to.append({"action": action, "addr": address, "size": size, **common})

        for number in range(segments):
            start = (1 << 44) + (device << 38) + number * segment_size
            event("segment_alloc", start, segment_size, stacks[number % len(stacks)])
            used = []
            for index in range(blocks):
                frames = stacks[(number * blocks + index) % len(stacks)]
                event("alloc", start + index * size, size, frames)
                block = {"address": start + index * size, "size": size, "requested_size": size}
                used.append({**block, "state": "active_allocated", "frames": frames})
            rest = {"address": start + blocks * size, "size": segment_size - blocks * size}
            used.append({**rest, "requested_size": 0, "state": "inactive", "frames": []})
            where = {"device": device, "address": start, "stream": 0, "segment_type": "large"}
            held.append({**where, "total_size": segment_size, "blocks": used})
        for number in range(churn if device == devices - 1 else 0):
            for action in ("alloc", "free_requested", "free_completed"):
                event(action, rest["address"], size * (1 + number % 7), stacks[0])
        event("oom", 0, 2 * segment_size, stacks[0])
        trace[-1]["device_free"] = MIB
        traces.append(trace)
    path.write_bytes(pickle.dumps({"segments": held, "device_traces": traces}))
    return path


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    long_names = [f"layer_{number}_{'x' * 100}" for number in range(20_000)]
    write(folder / "hostile.pickle", HOSTILE, 20, 1)
    write(folder / "blocks.pickle", long_names, 2_100, 50)
    write(folder / "many.pickle", long_names[:300], 20, 5, devices=64, churn=2_000)
