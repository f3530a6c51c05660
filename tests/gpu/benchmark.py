"""What recording costs, beside no tracing and PyTorch's own history. Needs root and a GPU.

    python benchmark.py INGERO_RECORD [--rounds 21] [--seconds 0.4] [--pairs 400] [--events N]

Every way of tracing takes its turn on one running job, round after round, since two starts of a
launch-bound job differ by more than tracing does. That job runs under the preload engine,
which is switched off outside its turns. Prints one line of JSON for each result.
"""

import argparse
import contextlib
import functools
import gc
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from preload_switch import Switch

JOBS = {"gpu-bound": (16, 1024), "launch-bound": (1, 64)}
RECORDINGS = {"ebpf": [], "ebpf-no-stack": ["--no-stack"], "ebpf-driver": ["--level", "driver"]}
LOOPS = 4
LOOP = """
import sys, torch
empty, device = torch.empty, torch.device("cuda")
for i in range(int(sys.argv[1])):
    empty(256 << (i & 7), device=device)
"""

Totals = dict[str, int]


def add_summary(totals: Totals, said: str, capture: Path) -> None:
    found = re.search(r"(\d+) events? from .* (\d+) lost", said)
    assert found, said
    counts = {"events": int(found[1]), "lost": int(found[2]), "bytes": capture.stat().st_size}
    totals.update({name: totals.get(name, 0) + count for name, count in counts.items()})


@contextlib.contextmanager
def recording(command: list[str], capture: Path, totals: Totals) -> Iterator[None]:
    command = [*command, "-fo", str(capture), "--pid", str(os.getpid())]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as recorder:
        assert recorder.stderr
        line = recorder.stderr.readline()
        assert "recording process" in line, line
        yield
        recorder.send_signal(signal.SIGINT)
        add_summary(totals, recorder.stderr.read(), capture)


@contextlib.contextmanager
def history() -> Iterator[None]:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    yield
    torch.cuda.memory._record_memory_history(enabled=None)


@contextlib.contextmanager
def preloaded(switch: Switch) -> Iterator[None]:
    switch.turn(on=True)
    yield
    switch.turn(on=False)


def spread(costs: list[float]) -> dict[str, object]:
    """The median, the quartiles, and where the true median lies with 95% confidence."""
    costs = sorted(costs)
    # The number of costs under the true median is binomial.
    outside = max(int((len(costs) - 1.96 * len(costs) ** 0.5) / 2), 1)
    low, median, high = statistics.quantiles(costs)
    return {
        "overhead_percent": round(median, 2),
        "quartiles": [round(low, 2), round(high, 2)],
        "median_within": [round(costs[outside - 1], 2), round(costs[-outside], 2)],
        "count": len(costs),
    }


def step_by_step(step: Callable[[], None], switch: Switch, pairs: int) -> list[float]:
    """The preload engine can also take turns of one step, in which the machine drifts less."""
    costs = []
    for _ in range(pairs):
        seconds = {}
        for on in random.sample([False, True], 2):
            switch.turn(on)
            seconds[on] = timeit.timeit(step, setup="gc.enable()", number=1, globals={"gc": gc})
        costs.append(100 * (seconds[True] / seconds[False] - 1))
    switch.turn(on=False)
    return costs


def step_time(step: Callable[[], None], seconds: float) -> float:
    """The median of the steps in about `seconds`, after a few that are not counted."""
    for _ in range(2):
        step()
    times = []
    until = time.perf_counter() + seconds
    while (began := time.perf_counter()) < until:
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def overhead(job: str, options: argparse.Namespace, capture: Path, switch: Switch) -> None:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False)).to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(0, 30000, JOBS[job], device="cuda")

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    totals: dict[str, Totals] = {name: {} for name in RECORDINGS}
    ways: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
        "none": contextlib.nullcontext,
        "pytorch-history": history,
        "preload": functools.partial(preloaded, switch),
    }
    for name, flags in RECORDINGS.items():
        ways[name] = functools.partial(recording, [options.recorder, *flags], capture, totals[name])
    step_time(step, 2)
    times: dict[str, list[float]] = {name: [] for name in ways}
    # Steps of the GPU-bound job hardly vary.
    is_noisy = job == "launch-bound"
    for _ in range(options.rounds if is_noisy else max(options.rounds // 3, 2)):
        for name in random.sample(list(ways), len(ways)):
            with ways[name]():
                times[name].append(step_time(step, options.seconds))
    for name, measured in times.items():
        costs = [100 * (it / base - 1) for it, base in zip(measured, times["none"], strict=True)]
        step_ms = round(1000 * statistics.median(measured), 3)
        result = {"job": job, "tracing": name, "step_ms": step_ms} | spread(costs)
        print(json.dumps(result | totals.get(name, {})), flush=True)
    if is_noisy:
        result = {"job": job, "tracing": "preload-step-by-step"}
        print(json.dumps(result | spread(step_by_step(step, switch, options.pairs))), flush=True)


def small_costs(options: argparse.Namespace, capture: Path, switch: Switch) -> None:
    """What is added to a recorded CUDA call, and to any system call on the node."""

    def microseconds(call: Callable[[], object]) -> float:
        return round(1000 * min(timeit.repeat(call, number=1000, repeat=20)), 3)

    calls: dict[str, Callable[[], object]] = {
        "synchronize": torch.cuda.current_stream().synchronize,
        "getppid": os.getppid,
    }
    result: dict[str, object] = {"job": "calls"}
    ways: dict[str, contextlib.AbstractContextManager[None]] = {
        "plain_us": contextlib.nullcontext(),
        "preload_us": preloaded(switch),
        "ebpf_us": recording([options.recorder], capture, {}),
    }
    for way, tracing in ways.items():
        with tracing:
            result[way] = {name: microseconds(call) for name, call in calls.items()}
    print(json.dumps(result), flush=True)


def memory_mib(pid: int) -> float:
    """Resident memory, which holds the ring twice, and the kernel's tables beside it."""
    status = Path(f"/proc/{pid}/status").read_text()
    total = sum(int(size) << 10 for size in re.findall(r"VmRSS:\s+(\d+)", status))
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            table = re.search(r"map_type:\s+(\d+).*memlock:\s+(\d+)", path.read_text(), re.DOTALL)
            total += int(table[2]) if table and table[1] != "27" else 0
    return round(total / (1 << 20), 1)


def endurance(engine: str, options: argparse.Namespace, capture: Path) -> None:
    """Several processes allocate and free as fast as Python can."""
    tensors = options.events // 2 // LOOPS
    script = f'for i in $(seq {LOOPS}); do "$0" -c "$1" {tensors} & done; wait'
    job = ["sh", "-c", script, sys.executable, LOOP]
    command = [options.recorder, "--engine", engine, "-fo", str(capture), "--", *job]
    memory: list[float] = []
    totals: Totals = {}
    began = time.monotonic()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as recorder:
        while recorder.poll() is None:
            with contextlib.suppress(OSError):
                memory.append(memory_mib(recorder.pid))
            time.sleep(1)
        add_summary(totals, recorder.communicate()[1], capture)
    result = {
        "job": "tight-loop",
        "tracing": engine,
        "tensors": tensors * LOOPS,
        "seconds": round(time.monotonic() - began),
        "peak_mib": max(memory),
        "mib_by_tenth": [memory[len(memory) * tenth // 10] for tenth in range(1, 10)],
    }
    print(json.dumps(result | totals), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recorder")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.4)
    parser.add_argument("--pairs", type=int, default=400)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--events", type=int, default=100_000_000, help="0 for no tight loop")
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        capture = Path(folder) / "benchmark.ingcap"
        if "INGERO_RECORD_RING" in os.environ:
            torch.cuda.init()
            switch = Switch(torch.cuda.device_count())
            switch.turn(on=False)
            for job in options.jobs:
                overhead(job, options, capture, switch)
            small_costs(options, capture, switch)
            return
        recorder = [options.recorder, "--engine", "preload", "-o", str(capture)]
        subprocess.run([*recorder, "--", sys.executable, *sys.argv], check=True)
        for engine in ["preload", "ebpf"] if options.events else []:
            endurance(engine, options, capture)


if __name__ == "__main__":
    main()
