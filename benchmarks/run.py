"""Times eager PyTorch, `torch.compile` and Compiler Lab on the workloads, taking turns in one process.

    python -m benchmarks.run --device cuda --jobs 8 'kernel/*' infer/resnet50 --json results.json

Each workload gets a process of its own. Several may compile at once, but they are timed one at a time,
after all of that batch have compiled. A result is checked against a float64 run before it is timed.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import compiler_lab as lab
from benchmarks import checks
from benchmarks.workloads import WORKLOADS, Workload

ROUNDS = 5
WARM_STEPS = 7
ROUND_SECONDS = 0.06


@dataclass
class Result:
    name: str
    milliseconds: dict[str, float] = field(default_factory=dict)
    first_call_seconds: dict[str, float] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)  # Without the memory of CUDA graphs.
    device_microseconds: dict[str, dict[str, float]] = field(default_factory=dict)  # By kernel, for one step.
    graphs: int = 0
    kernels: int = 0
    fallbacks: list[str] = field(default_factory=list)
    problem: str = ""

    @property
    def speed(self) -> float:
        """Ours, as a multiple of that of `torch.compile`'s fastest mode among those run."""
        theirs = min(ms for name, ms in self.milliseconds.items() if name.startswith("torch"))
        return theirs / self.milliseconds["lab"]


def prepare(name: str, arguments: argparse.Namespace, result: Result) -> tuple[Workload, dict[str, Any], Any]:
    """Compile each contender, and ours once more for the check, which runs without dropout."""
    workload = WORKLOADS[name](arguments.device)
    workload.autocast &= not arguments.float32
    contenders = {"eager": workload.fn, "lab": lab.compile(workload.fn)}
    contenders |= {f"torch {mode}": torch.compile(workload.fn, mode=mode) for mode in arguments.modes}
    contenders |= {f"lab {mode}": lab.compile(workload.fn, mode=mode) for mode in arguments.our_modes}
    if arguments.device == "cuda":
        contenders["lab unrecorded"] = lab.compile(workload.fn, options={"off": ["cuda-graphs"]})
    workload.step(workload.fn)
    for contender, fn in list(contenders.items())[1:]:
        started = time.perf_counter()
        workload.step(fn)
        synchronise(arguments.device)
        result.first_call_seconds[contender] = time.perf_counter() - started
    with checks.without_dropout(workload) as had_dropout:
        checked = {"eager": workload.fn, "lab": lab.compile(workload.fn)} if had_dropout else contenders
        # So that what is checked is what is timed, CUDA graphs and all.
        for _ in range(WARM_STEPS if arguments.device == "cuda" else 1):
            workload.step(checked["lab"])
    for fn in (checked["lab"], contenders["lab"]):
        report = lab.report_of(fn)
        if report.errors or not report.kernels:
            raise RuntimeError(f"Compiler Lab ran it eagerly: {report.errors}")
    result.graphs, result.kernels, result.fallbacks = len(report.graphs), len(report.kernels), list(report.fallbacks)
    torch.cuda.empty_cache()
    return workload, contenders, checked


def check(workload: Workload, contenders: dict[str, Any], result: Result) -> None:
    with checks.without_dropout(workload):
        result.error = checks.errors(workload, contenders)
    if not checks.is_right(result.error["lab"], result.error["eager"]):
        raise RuntimeError(f"its error is {result.error['lab']:.2g}, and eager's is {result.error['eager']:.2g}")


def profile(workload: Workload, contenders: dict[str, Any], result: Result) -> None:
    """Each contender's device time, and its peak memory: the workload's own tensors, and all that a step adds."""
    model = checks.model_of(workload)
    resident = sum(tensor.nbytes for tensor in (*workload.args, *model.parameters(), *model.buffers()))
    for name, fn in contenders.items():
        for leaf in workload.leaves:
            leaf.grad = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()  # It includes what other contenders' CUDA graphs hold.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            workload.step(fn)
            torch.cuda.synchronize()
        result.peak_bytes[name] = resident + torch.cuda.max_memory_allocated() - before
        events = (event for event in profiler.key_averages() if event.device_time_total)
        result.device_microseconds[name] = {event.key: event.device_time_total for event in events}


def synchronise(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def seconds_per_step(workload: Workload, fn: Callable[..., Any], device: str, steps: int) -> float:
    synchronise(device)
    started = time.perf_counter()
    for _ in range(steps):
        workload.step(fn)
    synchronise(device)
    return (time.perf_counter() - started) / steps


def race(workload: Workload, contenders: dict[str, Any], device: str) -> dict[str, float]:
    """Each contender's median over the rounds, in milliseconds. The order rotates from round to round."""
    for fn in contenders.values():
        seconds_per_step(workload, fn, device, WARM_STEPS if device == "cuda" else 1)
    once = {
        name: seconds_per_step(workload, fn, device, 2 if device == "cuda" else 1) for name, fn in contenders.items()
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(ROUNDS):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            steps = max(int(ROUND_SECONDS / once[name]), 1)
            times[name].append(seconds_per_step(workload, contenders[name], device, steps))
    return {name: statistics.median(samples) * 1e3 for name, samples in times.items()}


def work(name: str, arguments: argparse.Namespace, pipe: Connection) -> None:
    result = Result(name)
    try:
        try:
            workload, contenders, checked = prepare(name, arguments, result)
        finally:
            pipe.send("compiled")
            pipe.recv()
        check(workload, checked, result)
        result.milliseconds = race(workload, contenders, arguments.device)
        if notes := lab.report_of(contenders["lab"]).notes:
            print(name, *notes, file=sys.stderr)
        if arguments.device == "cuda":
            profile(workload, contenders, result)
    except Exception as error:
        traceback.print_exc()
        result.problem = f"{type(error).__name__}: {error}"[:300]
    torch.cuda.empty_cache()
    pipe.send(result)


def new_processes() -> Any:
    """They start with the libraries imported, and with nothing else done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "timm", "transformers.modeling_utils"])
    return context


def chosen(parser: argparse.ArgumentParser, patterns: list[str], skip: Sequence[str] = ()) -> list[str]:
    """The names of the workloads that match."""
    for pattern in patterns:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no workload matches {pattern!r}. They are: {', '.join(WORKLOADS)}")
    names = dict.fromkeys(name for pattern in patterns for name in fnmatch.filter(WORKLOADS, pattern))
    return [name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in skip)]


def run_batch(names: list[str], arguments: argparse.Namespace, done: Callable[[Result], None]) -> None:
    context, workers = new_processes(), []
    for name in names:
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(name, arguments, theirs))
        process.start()
        theirs.close()
        workers.append((name, process, ours))
    for _, _, pipe in workers:
        pipe.poll(None)
    for name, _, pipe in workers:
        try:
            pipe.recv()
            pipe.send("your turn")
            done(pipe.recv())
        except (EOFError, OSError):
            done(Result(name, problem="its process died"))
    for _, process, _ in workers:
        process.join()


def row(result: Result) -> str:
    if result.problem:
        return f"{result.name:28} FAILED  {result.problem}"
    times = "  ".join(f"{name} {ms:8.3f}" for name, ms in result.milliseconds.items())
    compiles = "/".join(f"{seconds:.1f}" for seconds in result.first_call_seconds.values())
    return (
        f"{result.name:28} {times}  speed {result.speed:5.2f}  first call {compiles} s  "
        f"graphs {result.graphs}  fallbacks {len(result.fallbacks)}  "
        f"error {result.error['lab']:.1e} (eager {result.error['eager']:.1e})"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="+", help="names of workloads, with * for any text")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--modes", nargs="+", default=["default"], help="the modes of torch.compile to run against")
    parser.add_argument("--our-modes", nargs="+", default=[], help="modes of ours to time beside the default")
    parser.add_argument("--skip", nargs="+", default=[], help="patterns of workloads to leave out")
    parser.add_argument("--float32", action="store_true", help="train without autocast")
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads compile at once")
    parser.add_argument("--json", type=Path, help="a file for the full results, rewritten after each workload")
    arguments = parser.parse_args()
    names = chosen(parser, arguments.patterns, arguments.skip)

    results: list[Result] = []

    def done(result: Result) -> None:
        results.append(result)
        print(row(result), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps([asdict(result) for result in results], indent=1))

    print(f"torch {torch.__version__} on {arguments.device}. Times are milliseconds per step.", flush=True)
    for start in range(0, len(names), arguments.jobs):
        run_batch(names[start : start + arguments.jobs], arguments, done)
    timed = [result for result in results if not result.problem]
    for group in [*dict.fromkeys(result.name.split("/")[0] + "/" for result in timed), ""] if timed else []:
        speeds = [result.speed for result in timed if result.name.startswith(group)]
        print(f"{group + '*':12} geometric mean of our speed: {statistics.geometric_mean(speeds):.2f}")
    return int(len(timed) < len(results))


if __name__ == "__main__":
    sys.exit(main())
