#!/usr/bin/env python3
"""Check `simulate` against real runs of the same jobs under several allocator settings.

FOLDER holds CASE.TAG.pickle or CASE.TAG.ingcap for each run; the tag `default` may be left out.
OUTCOMES has a JSON object a line, with `case`, `tag`, `conf`, `oom` (false or null if the job ran),
`reserved_bytes.all.peak` and `capacity`.

Each run is replayed under its own settings, and the run tagged `default` predicts all the others.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

PEAK = "reserved_bytes.all.peak"
PEAK_TOLERANCE = 0.01


def simulate(analyzer: str, path: Path, confs: list[str], capacity: int | None = None) -> Any:
    command = [analyzer, "simulate", str(path), "--json", "--quick"]
    command += [f"--conf={conf}" for conf in confs]
    if capacity:
        command.append(f"--capacity={capacity}")
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    # A capture may hold a neighbour too. The job is the allocator with the most requests.
    job = max(report["fidelity"], key=lambda row: row["allocations"])
    ours = [r for r in report["runs"] if (r["pid"], r["device"]) == (job["pid"], job["device"])]
    return job, {run["conf"]: run for run in ours}


def find(folder: Path, case: str, tag: str) -> Path | None:
    stems = [f"{case}.{tag}", case] if tag == "default" else [f"{case}.{tag}"]
    paths = (folder / f"{stem}{suffix}" for stem in stems for suffix in (".ingcap", ".pickle"))
    return next((path for path in paths if path.exists()), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("outcomes", type=Path)
    parser.add_argument("--analyzer", default="ingero-analyze")
    parser.add_argument("--skip", action="append", default=[], help="a case to leave out")
    parser.add_argument(
        "--given-capacity",
        action="store_true",
        help="pass the true capacity for snapshots that have no OOM to show it",
    )
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.outcomes.read_text().splitlines()]
    rows = [row for row in rows if row["case"] not in args.skip]
    tally: Counter[str] = Counter()
    problems = []
    worst = 0.0

    for row in rows:
        if path := find(args.folder, row["case"], row["tag"]):
            job, _ = simulate(args.analyzer, path, [row["conf"]])
            tally["runs replayed"] += 1
            tally["allocations"] += job["allocations"]
            tally["allocations at their address"] += job["matched_allocations"]
            if job["matched_allocations"] != job["allocations"]:
                problems.append(f"{path.name}: {job['matched_allocations']}/{job['allocations']}")

    for base in (row for row in rows if row["tag"] == "default"):
        others = [row for row in rows if row["case"] == base["case"] and row is not base]
        path = find(args.folder, base["case"], "default")
        if not path or not others:
            continue
        given = args.given_capacity and not base["oom"] and path.suffix == ".pickle"
        confs = [row["conf"] for row in others]
        _, runs = simulate(args.analyzer, path, confs, base["capacity"] if given else None)
        for row in others:
            run, truth = runs[row["conf"]], "died" if row["oom"] else "ran"
            line = f"{row['case']}.{row['tag']}: {truth}, predicted {run['outcome']}"
            tally[f"{truth}, predicted {run['outcome']}"] += 1
            error = 0.0
            if not row["oom"] and not base["oom"]:
                error = abs(run["peak_reserved_bytes"] / row[PEAK] - 1)
                worst = max(worst, error)
                line += f", peak off by {error:.2%}"
            print(line, f"({run['reason']})" if run["reason"] else "")
            if run["outcome"] == ("fits" if row["oom"] else "fails") or error > PEAK_TOLERANCE:
                problems.append(line)

    print(*(f"{count:>9} {what}" for what, count in sorted(tally.items())), sep="\n")
    print(f"worst error of a predicted peak: {worst:.2%}")
    for problem in problems:
        print("PROBLEM", problem)
    return 1 if problems or not tally else 0


if __name__ == "__main__":
    sys.exit(main())
