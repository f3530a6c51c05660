#!/usr/bin/env python3
"""Time the analyzer beside PyTorch's `_memory_viz.py` and `pt-snap-cli` on the same trace.

    analyzer.py [--quick] [--no-peers] [--analyzer PATH] [--before PATH] [--write]

Builds release binaries, writes its traces under ~/.cache/ingero/bench, and prints the tables of
docs/speed.md. Each time is the best of several interleaved runs, so a busy moment costs no one.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
WORK = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ingero" / "bench"
# Traces are kept for as long as their generator stays the same.
GENERATOR = ROOT / "analyzer" / "examples" / "synthesize.rs"
TRACES = WORK / f"traces-{zlib.crc32(GENERATOR.read_bytes()):08x}"
TORCH = "2.11.0"
PAGE, HEADING = ROOT / "docs" / "speed.md", "## Measurements\n"
MILLION = 1_000_000
# A step of the synthetic job.
STEP_EVENTS, STEP_MS = 3456, 34
# A command that takes longer than this is run once, since noise is then a small part of its time.
LONG_SECONDS = 10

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
    cpu_seconds: float = float("inf")
    seconds: float = float("inf")
    peak_mib: float = 0
    output: bytes = b""

    def run(self) -> None:
        if LONG_SECONDS < self.seconds < float("inf"):
            return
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
        self.cpu_seconds = min(self.cpu_seconds, usage.ru_utime + usage.ru_stime)
        self.peak_mib = max(self.peak_mib, usage.ru_maxrss / 1024)


# A case, and the one to compare it with.
Row = tuple[Case, Case | None]


def build(*targets: str) -> None:
    command = ["cargo", "build", "--quiet", "--release", "-p", "ingero-analyze", *targets]
    subprocess.run(command, cwd=ROOT, check=True)


def trace(events: int, *options: str) -> Path:
    path = TRACES / f"{events}{''.join(options)}.ingcap"
    if not path.exists():
        partial = path.with_suffix(".partial")
        build("--example", "synthesize")
        synthesize = RELEASE / "examples" / "synthesize"
        subprocess.run([synthesize, partial, f"--events={events}", *options], check=True)
        partial.rename(path)
    return path


def as_pickle(analyzer: Path, capture: Path) -> Path:
    path = capture.with_suffix(".pickle")
    if not path.exists():
        subprocess.run([analyzer, "export", capture, "--to", "torch", "-o", path], check=True)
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


@dataclass
class Bench:
    analyzer: Path
    rounds: int
    # The events of the longest traces.
    large: int
    lines: list[str] = field(default_factory=list)

    def say(self, line: str) -> None:
        print(line, flush=True)
        self.lines.append(line)

    def explain(self, name: str, path: Path, *options: str, threads: int = 2) -> Case:
        command: list[str | Path] = [self.analyzer, "explain", path, *options]
        mapped_mib = path.stat().st_size / 2**20 if path.suffix == ".ingcap" else 0
        return Case(name, command, {"RAYON_NUM_THREADS": str(threads)}, mapped_mib)

    def simulate(self, name: str, path: Path) -> Case:
        """Replays every setting, even those that `explain` rules out."""
        return replace(
            self.explain(name, path), command=[self.analyzer, "simulate", path, "--quick"]
        )

    def table(self, title: str, ratio: str, rows: Sequence[Row], as_speed: bool = False) -> None:
        """The column `ratio` has each case's time over the other's, or the inverse `as_speed`."""
        for _ in range(self.rounds):
            for case, _ in rows:
                case.run()
        self.say(f"\n| {title} | Seconds | CPU seconds | Peak MiB | Mapped file, MiB | {ratio} |")
        self.say("| --- | ---: | ---: | ---: | ---: | ---: |")
        for case, other in rows:
            mapped = f"{case.mapped_mib:.0f}" if case.mapped_mib else ""
            share = case.seconds / other.seconds if other else 0
            times = f"{1 / share if as_speed else share:.2f}×" if other else ""
            figures = f"{case.seconds:.3f} | {case.cpu_seconds:.2f} | {case.peak_mib:.0f}"
            self.say(f"| {case.name} | {figures} | {mapped} | {times} |")

    def beside_peers(self, with_peers: bool) -> None:
        healthy, died = trace(MILLION), trace(MILLION, "--oom")
        snapshot = as_pickle(self.analyzer, healthy)
        others = peers(snapshot) if with_peers else []
        cases = [
            *others,
            self.explain("`explain`, pickle", snapshot),
            self.explain("`explain`, capture", healthy),
            self.explain("`explain` with an OOM, pickle", as_pickle(self.analyzer, died)),
            self.explain("`explain` with an OOM, capture", died),
            self.simulate("`simulate --quick` with an OOM, capture", died),
        ]
        viewer = others[0] if others else None
        self.table(
            "A million events", "As fast as the viewer", [(c, viewer) for c in cases], as_speed=True
        )

    def long_captures(self) -> None:
        large, tenth = self.large, self.large // 10
        short = self.explain(f"{tenth // MILLION} million events", trace(tenth))
        plain = self.explain(f"{large // MILLION} million events", trace(large))
        one_core = self.explain("The same on one core", trace(large), threads=1)
        variants = [
            self.explain("The same with an OOM", trace(large, "--oom")),
            self.explain("The same with 100,000 live tensors", trace(large, "--live=100000")),
            self.explain("The same in 64 processes", trace(large, "--processes=64")),
            one_core,
        ]
        for percent in (10, 1):
            window = f"{large * percent // 100 * STEP_MS // STEP_EVENTS}ms"
            name = f"Its last {percent}%, with `--since`"
            variants.append(self.explain(name, trace(large), "--since", window))
        rows = [(case, plain) for case in [short, plain, *variants]]
        self.table("`explain` on", f"Time beside {plain.name}", rows)
        if plain.output != one_core.output:
            sys.exit("one core and two gave different reports")

    def steps_that_never_repeat(self, before: Path | None) -> None:
        rows: list[Row] = []
        for command, events in [
            (Bench.explain, MILLION),
            (Bench.explain, self.large // 10),
            (Bench.simulate, MILLION),
        ]:
            path = trace(events, "--oom", "--varying")
            name = f"`{command.__name__}`, {events // MILLION} million events"
            old = (
                command(replace(self, analyzer=before), f"{name}, the last release", path)
                if before
                else None
            )
            rows += [(old, None)] if old else []
            rows.append((command(self, name, path), old))
        self.table(
            "An OOM, and no step like another", "As fast as the last release", rows, as_speed=True
        )

    def wide_captures(self) -> None:
        def with_live(live: int, *options: str) -> Path:
            return trace(live, f"--live={live}", *options)

        tenth = self.explain("100,000 live tensors", with_live(MILLION // 10))
        ranks = trace(512 * 4 * STEP_EVENTS, "--processes=512", "--oom")
        many_ranks = self.explain("512 ranks, one with an OOM", ranks)
        rows: list[Row] = [
            (tenth, tenth),
            (self.explain("A million live tensors", with_live(MILLION)), tenth),
            (self.explain("The same with an OOM", with_live(MILLION, "--oom")), tenth),
            (many_ranks, None),
        ]
        self.table("`explain` on", f"Time beside {tenth.name}", rows)
        self.say(f"\nThe report on 512 ranks has {len(many_ranks.output.splitlines())} lines.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the events, one round")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--analyzer", type=Path, help="time this binary, and build none")
    parser.add_argument("--before", type=Path, help="the last release, to compare replays with")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/speed.md")
    args = parser.parse_args()
    if not args.analyzer:
        build("--bins")
    TRACES.mkdir(parents=True, exist_ok=True)
    analyzer = (args.analyzer or RELEASE / "ingero-analyze").resolve()
    bench = Bench(analyzer, 1, 10 * MILLION) if args.quick else Bench(analyzer, 3, 100 * MILLION)
    bench.beside_peers(not args.no_peers)
    bench.long_captures()
    bench.steps_that_never_repeat(args.before and args.before.resolve())
    bench.wide_captures()
    if args.write:
        text = PAGE.read_text().partition(HEADING)[0]
        PAGE.write_text(text + HEADING + "\n".join(bench.lines) + "\n")


if __name__ == "__main__":
    main()
