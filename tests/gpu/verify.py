"""Compare what record.py wrote with PyTorch's own figures and frames. Needs no GPU.

python verify.py INGERO_ANALYZE FOLDER
"""

import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

AT_OOM = ("allocated_bytes", "reserved_bytes", "inactive_split_bytes")
PEAKS = ("allocated_bytes", "reserved_bytes")


def counters_match(analyzer: str, capture: Path) -> bool:
    own = json.loads(capture.with_suffix(".json").read_text())
    command = [analyzer, "explain", "--json", "--pid", str(own["pid"]), str(capture)]
    report = json.loads(subprocess.check_output(command))
    ours = report["allocators"][0]
    pairs = {f"peak_{name}": (ours[f"peak_{name}"], own[f"{name}.all.peak"]) for name in PEAKS}
    pairs["allocations"] = (ours["allocations"], own["at_end"]["allocation.all.allocated"])
    if own["oom"]:
        pairs |= {name: (ours["focus"][name], own[f"{name}.all.current"]) for name in AT_OOM}
    wrong = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    kinds = " ".join(finding["kind"] for finding in report["findings"])
    print(f"{capture.stem}: {wrong or f'{len(pairs)} counters equal'}; findings: {kinds or 'none'}")
    return not wrong


def allocations(snapshot: Path) -> list[dict[str, Any]]:
    # Unpickling can run code, so this is only for snapshots that record.py made.
    trace = pickle.loads(snapshot.read_bytes())["device_traces"][0]
    return [event for event in trace if event["action"] == "alloc"]


def frames_match(analyzer: str, snapshot: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        exported = Path(folder) / "ours.pickle"
        capture = snapshot.with_suffix(".ingcap")
        subprocess.run([analyzer, "export", capture, "--to", "torch", "-o", exported], check=True)
        pairs = list(zip(allocations(exported), allocations(snapshot), strict=True))
    assert all(ours[key] == own[key] for ours, own in pairs for key in ("addr", "size"))
    equal = [ours["frames"] == own["frames"] for ours, own in pairs if own["frames"]]
    blank = [ours["frames"] for ours, own in pairs if not own["frames"]]
    backward = [any(frame["name"] == "backward" for frame in frames) for frames in blank]
    print(
        f"{snapshot.stem}: frames equal in {sum(equal)} of {len(equal)} allocations; "
        f"{sum(backward)} of the {len(blank)} that PyTorch leaves blank lead to backward()"
    )
    return all(equal) and all(backward)


if __name__ == "__main__":
    analyzer, folder = sys.argv[1], Path(sys.argv[2])
    captures = [path.with_suffix(".ingcap") for path in sorted(folder.glob("*.json"))]
    results = [counters_match(analyzer, capture) for capture in captures]
    results += [frames_match(analyzer, snapshot) for snapshot in sorted(folder.glob("*.pickle"))]
    sys.exit(not results or not all(results))
