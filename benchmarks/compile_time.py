"""Times compiling, ours beside `torch.compile`, each in a new process: first with empty caches and then with warm ones.

    python -m benchmarks.compile_time --device cpu 'kernel/*' latency/bert

A compile is timed from the call of `compile` until steps run at their steady speed, less those steps' own time, so
that putting work off gains nothing. Inductor keeps its precompiled header, which is built before anything is timed.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.run import chosen, synchronise
from benchmarks.workloads import WORKLOADS

CONTENDERS = ("torch", "lab")
STATES = ("cold", "warm")
STEPS = {"cpu": 2, "cuda": 8}  # The last is at the steady speed. On a GPU, CUDA graphs are recorded on the way.


def seconds_to_compile(name: str, contender: str, device: str) -> float:
    workload = WORKLOADS[name](device)
    workload.step(workload.fn)  # The libraries set themselves up.
    synchronise(device)
    clock = [time.perf_counter()]
    if contender == "lab":
        import compiler_lab as lab

        fast = lab.compile(workload.fn)
    else:
        fast = torch.compile(workload.fn)
    for _ in range(STEPS[device]):
        workload.step(fast)
        synchronise(device)
        clock.append(time.perf_counter())
    if contender == "lab" and ((report := lab.report_of(fast)).errors or not report.kernels):
        raise RuntimeError(f"Compiler Lab ran it eagerly: {report.errors}")
    return clock[-1] - clock[0] - STEPS[device] * (clock[-1] - clock[-2])


def in_a_new_process(name: str, contender: str, device: str, caches: Path) -> float:
    names = ("COMPILER_LAB_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    environment = os.environ | {variable: str(caches / variable) for variable in names}
    command = [sys.executable, "-m", "benchmarks.compile_time", name, "--device", device, "--measure", contender]
    return float(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def race(name: str, device: str) -> dict[str, float]:
    caches = Path(tempfile.mkdtemp(prefix="compile-time-"))
    try:
        times = {
            f"{state} {contender}": in_a_new_process(name, contender, device, caches)
            for state in STATES
            for contender in CONTENDERS
        }
    finally:
        shutil.rmtree(caches, ignore_errors=True)
    figures = "  ".join(f"{label} {seconds:6.2f}" for label, seconds in times.items())
    speeds = " ".join(f"{speed(times, state):5.1f}" if is_measured(times, state) else "    -" for state in STATES)
    print(f"{name:28} {figures}  speed {speeds}", flush=True)
    return times


def speed(times: dict[str, float], state: str) -> float:
    return times[f"{state} torch"] / times[f"{state} lab"]


def is_measured(times: dict[str, float], state: str) -> bool:
    """A time is a difference, which is negative when steps vary by more than the compile takes."""
    return all(times[f"{state} {contender}"] > 0 for contender in CONTENDERS)


def summary(results: dict[str, dict[str, float]], state: str) -> str:
    speeds = [speed(times, state) for times in results.values() if is_measured(times, state)]
    line = f"{state}:"
    if speeds:
        line += f" our speed is {statistics.geometric_mean(speeds):.1f}, and {min(speeds):.1f} at worst."
    if lost := [name for name, times in results.items() if not is_measured(times, state)]:
        line += f" Left out, because steps varied by more than the compile took: {', '.join(lost)}."
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="+", help="names of workloads, with * for any text")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads are timed at once")
    parser.add_argument("--json", type=Path, help="a file for the results")
    parser.add_argument("--measure", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return print(seconds_to_compile(arguments.patterns[0], arguments.measure, arguments.device))
    names = chosen(parser, arguments.patterns)
    if arguments.device == "cpu":
        with tempfile.TemporaryDirectory() as folder:
            in_a_new_process("kernel/trig", "torch", "cpu", Path(folder))
    print(f"torch {torch.__version__} on {arguments.device}. Times are seconds.", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = dict(zip(names, pool.map(race, names, [arguments.device] * len(names)), strict=True))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    for state in STATES:
        print(summary(results, state))


if __name__ == "__main__":
    main()
