"""Record the GPU jobs, each with PyTorch's own counters beside it. Needs root and an 80 GB GPU.

    python record.py INGERO_RECORD FOLDER [CASE[.SETTING] ...]

Writes FOLDER/CASE.SETTING.ingcap, .json and .log. The setting `history` is the default with
PyTorch's own history on as well, which it writes to a .pickle.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCRIPTS = {
    "workloads.py": "healthy pinned_segments too_big varlen leak serving streams record_stream "
    "graph_pools driver_bypass neighbour fraction_cap empty_cache_churn reference_cycle",
    "more_jobs.py": "cache_starves_driver host_contention vision generation compiled",
}
SCRIPT_OF = {case: script for script, cases in SCRIPTS.items() for case in cases.split()}
SETTINGS = {
    "default": "",
    "history": "",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
}
EXTRA_RUNS = ["healthy.history", "healthy.async"] + [
    f"{case}.expandable" for case in ("healthy", "pinned_segments", "too_big")
]


def record(recorder: Path, folder: Path, run: str) -> None:
    case, _, setting = run.partition(".")
    setting = setting or "default"
    stem = folder / f"{case}.{setting}"
    environment = {**os.environ, "PYTHONPATH": str(HERE / "observer")}
    if setting != "async":  # That backend has no OOM observers.
        environment["COUNTERS_TO"] = f"{stem}.json"
    if SETTINGS[setting]:
        environment["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[setting]
    if setting == "history":
        environment["SNAPSHOT_TO"] = f"{stem}.pickle"
    command = [str(recorder), "-fo", f"{stem}.ingcap", "--", "python", SCRIPT_OF[case], case]
    began = time.monotonic()
    done = subprocess.run(
        command, cwd=HERE, env=environment, capture_output=True, text=True, check=False
    )
    Path(f"{stem}.log").write_text(done.stderr)
    summary = [line.split(": ")[-1] for line in done.stderr.splitlines() if ": wrote " in line]
    seconds = time.monotonic() - began
    print(f"{stem.name}: exit {done.returncode} in {seconds:.0f} s;", *summary, flush=True)


if __name__ == "__main__":
    recorder, folder = (Path(argument).resolve() for argument in sys.argv[1:3])
    folder.mkdir(parents=True, exist_ok=True)
    for run in sys.argv[3:] or [*SCRIPT_OF, *EXTRA_RUNS]:
        record(recorder, folder, run)
