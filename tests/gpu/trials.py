"""Record trial jobs, with PyTorch's own figures beside each. Needs an 80 GB GPU.

    python trials.py INGERO_RECORD FOLDER JOB[.SIZE[.FIX[.track]]]...

Writes FOLDER/RUN.ingcap, .json and .log. A run that ends in `.track` has MemTracker on, and shares
the GPU with others. The fix `expandable` is a setting, and may be joined to another by `+`.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
AT_ONCE = 10


def record(recorder: Path, folder: Path, run: str) -> None:
    job, size, fixes, track = [*run.split("."), "", "", ""][:4]
    fix = fixes.removesuffix("expandable").removesuffix("+")
    stem = folder / run.replace("+", "-")
    environment = {**os.environ, "TRUTH_TO": f"{stem}.json"}
    if track:
        environment["TRACK"] = "1"
    if fix != fixes:
        environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    command = [str(recorder), "-fo", f"{stem}.ingcap", "--", "python", "trial_jobs.py"]
    done = subprocess.run(
        [*command, job, size, fix],
        cwd=HERE,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    Path(f"{stem}.log").write_text(done.stderr)
    truth = Path(f"{stem}.json")
    errors = [line[:150] for line in done.stderr.splitlines() if "Error" in line]
    print(run, truth.read_text().strip() if truth.exists() else "", *errors[-1:], flush=True)


if __name__ == "__main__":
    recorder, folder = (Path(argument).resolve() for argument in sys.argv[1:3])
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(lambda run: record(recorder, folder, run), sys.argv[3:]))
