#!/usr/bin/env python3
"""Time the analyzer beside PyTorch's `_memory_viz.py` and `pt-snap-cli` on the same trace.

    analyzer.py [--quick] [--no-peers]

Builds release binaries, writes its traces under ~/.cache/ingero/bench, and prints Markdown.
Each time is the best of several interleaved runs, so that a busy moment costs no one.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
ANALYZER = RELEASE / "ingero-analyze"
WORK = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ingero" / "bench"
TORCH = "2.11.0"
MILLION = 1_000_000

# PyTorch shares the frames between entries, and gives each allocation and free a list of its own.
AS_PYTORCH_WRITES_IT = """
import pickle, sys
snapshot = pickle.load(open(sys.argv[1], "rb"))
for trace in snapshot["device_traces"]:
    by_address = {}
    for entry in trace:
        if entry["action"] == "alloc":
            by_address[entry["addr"]] = entry["frames"] = list(entry["frames"])
        elif entry["action"] == "free_requested":
            frames = by_address.get(entry["addr"], entry["frames"])
            by_address[entry["addr"]] = entry["frames"] = list(frames)
        elif entry["action"] == "free_completed":
            entry["frames"] = by_address.get(entry["addr"], entry["frames"])
pickle.dump(snapshot, open(sys.argv[1], "wb"))
"""


@dataclass
class Case:
    name: str
    command: list[str | Path]
    env: dict[str, str] = field(default_factory=dict)
    mapped_mib: float = 0
    seconds: float = float("inf")
    peak_mib: float = 0
    output: bytes = b""

    def run(self) -> None:
        for stale in WORK.glob("*.db"):
            stale.unlink()
        began = time.perf_counter()
        with subprocess.Popen(
            self.command, stdout=subprocess.PIPE, env=os.environ | self.env, cwd=WORK
        ) as process:
            assert process.stdout is not None
            self.output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{self.command} failed")
        self.seconds = min(self.seconds, time.perf_counter() - began)
        self.peak_mib = max(self.peak_mib, usage.ru_maxrss / 1024)


def trace(events: int, *options: str) -> Path:
    path = WORK / f"{events}{''.join(options)}.ingcap"
    if not path.exists():
        partial = path.with_suffix(".partial")
        synthesize = RELEASE / "examples" / "synthesize"
        subprocess.run([synthesize, partial, f"--events={events}", *options], check=True)
        partial.rename(path)
    return path


def as_pickle(capture: Path) -> Path:
    path = capture.with_suffix(".pickle")
    if not path.exists():
        subprocess.run([ANALYZER, "export", capture, "--to", "torch", "-o", path], check=True)
        subprocess.run([sys.executable, "-c", AS_PYTORCH_WRITES_IT, path], check=True)
    return path


def peers(snapshot: Path) -> list[Case]:
    viewer, site = WORK / "_memory_viz.py", WORK / "site"
    if not viewer.exists():
        sys.path.insert(0, str(ROOT / "tests" / "fake-cuda"))
        import fetch  # type: ignore[import-not-found, unused-ignore]

        with fetch.open_wheel(fetch.wheels()[TORCH]) as file, zipfile.ZipFile(file) as wheel:
            viewer.write_bytes(wheel.read("torch/cuda/_memory_viz.py"))
    if not site.exists():
        install = ["install", "--quiet", "--target", str(site), "pt-snap-cli==0.4.1"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    plot: list[str | Path] = [sys.executable, viewer, "trace_plot", snapshot, "-o", "plot.html"]
    load: list[str | Path] = [sys.executable, site / "bin" / "pt-snap", "import", snapshot]
    return [
        Case("`_memory_viz.py trace_plot`, pickle", plot),
        Case("`pt-snap import`, pickle", load, {"PYTHONPATH": str(site)}),
    ]


def explain(name: str, path: Path, *options: str, threads: int = 2) -> Case:
    command: list[str | Path] = [ANALYZER, "explain", path, *options]
    mapped_mib = path.stat().st_size / 2**20 if path.suffix == ".ingcap" else 0
    return Case(name, command, {"RAYON_NUM_THREADS": str(threads)}, mapped_mib)


def table(title: str, cases: list[Case], rounds: int) -> None:
    for _ in range(rounds):
        for case in cases:
            case.run()
    print(f"\n| {title} | Seconds | Peak MiB | Of which mapped file, at most |")
    print("| --- | ---: | ---: | ---: |")
    for case in cases:
        mapped = f"{min(case.mapped_mib, case.peak_mib):.0f}" if case.mapped_mib else ""
        print(f"| {case.name} | {case.seconds:.3f} | {case.peak_mib:.0f} | {mapped} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the events, one round")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    build = ["cargo", "build", "--quiet", "--release", "-p", "ingero-analyze"]
    subprocess.run([*build, "--bins", "--example", "synthesize"], cwd=ROOT, check=True)
    WORK.mkdir(parents=True, exist_ok=True)
    rounds, large = (1, 10 * MILLION) if args.quick else (3, 100 * MILLION)

    healthy, died = trace(MILLION), trace(MILLION, "--oom")
    ours = [
        explain("`explain`, pickle", as_pickle(healthy)),
        explain("`explain`, .ingcap", healthy),
        explain("`explain` with an OOM and its replays, pickle", as_pickle(died)),
        explain("`explain` with an OOM and its replays, .ingcap", died),
    ]
    table("1 million events", ([] if args.no_peers else peers(as_pickle(healthy))) + ours, rounds)

    shapes = {
        "one process": [],
        "100,000 live blocks": ["--live=100000"],
        "64 processes": ["--processes=64"],
        "an OOM and its replays": ["--oom"],
    }
    cases = [
        explain(f"{events // MILLION} million, {name}", trace(events, *options))
        for name, options in shapes.items()
        for events in (large // 10, large)
    ]
    whole = f"{large // MILLION} million, one process"
    cases.append(explain(f"{whole}, one core", trace(large), threads=1))
    # A step of the synthetic job has 3,456 events and takes about 34 ms.
    for percent in (10, 1):
        window = f"{large * percent // 100 * 34 // 3456}ms"
        cases.append(explain(f"{whole}, `--since` {percent}%", trace(large), "--since", window))
    table("`explain` by events", cases, rounds)
    if cases[1].output != cases[-3].output:
        sys.exit("one core and two gave different reports")


if __name__ == "__main__":
    main()
