"""Checks and times Compiler Lab beside eager PyTorch, an earlier commit and `torch.compile`, and saves the figures.

    python -m benchmarks.run 'kernel/*' infer/resnet50 --against HEAD~5 --modes default

Each contender has a process and empty caches of its own for each workload. A batch of workloads compiles at once.
Then, one workload at a time, our result is checked against float64 and the contenders take turns to be timed.
"""

from __future__ import annotations

import argparse
import compileall
import fnmatch
import importlib
import io
import math
import signal
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks import results, tables
from benchmarks.results import EARLIER, ROOT, Figure, Measure, Run
from benchmarks.timing import race
from benchmarks.trial import Contender, Task, Trial
from benchmarks.worker import PROCESSES, Worker

MODULES = ["benchmarks.workloads", "benchmarks.field_workloads"]
WITH_MODELS = [*MODULES, "benchmarks.architectures"]
LIBRARIES = ["timm", "transformers.modeling_utils"]  # What those modules import late.
MODES = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
OURS = Contender("ours", "lab", tree=ROOT, is_checked=True)
NO_COMPILE: dict[Measure, float] = {"compile_seconds": 0.0, "warm_compile_seconds": 0.0}
OUT_OF_MEMORY = "raised OutOfMemoryError"


@dataclass
class Entry:
    """One contender on one workload, and what has been measured of it."""

    task: Task
    contender: Contender
    caches: Path
    limit: float
    values: dict[Measure, float] = field(default_factory=dict)
    kernels: int | None = None
    remark: str = ""
    worker: Worker = field(init=False)

    def start(self) -> Worker:
        trial = partial(Trial, self.task, self.contender, self.caches)
        self.worker = Worker(f"{self.task.label}, {self.contender.name}", trial, self.limit)
        return self.worker

    def compile(self) -> None:
        self.values |= self.worker.ask("compile") or {}
        if self.contender.compiler == "lab":
            self.kernels = self.worker.ask("kernels")

    def compile_again(self) -> None:
        if figures := self.worker.ask("compile"):
            self.values["warm_compile_seconds"] = figures["compile_seconds"]

    def check(self) -> None:
        if errors := self.worker.ask("check"):
            self.remark = "error {:.1e}, eager's {:.1e}".format(*errors)

    def profile(self) -> None:
        if kernels := self.worker.ask("profile"):
            self.values["device_milliseconds"] = sum(kernels.values())
            longest = sorted(kernels, key=kernels.__getitem__, reverse=True)[:8]
            self.remark += "".join(f"\n{kernels[name]:33.3f} ms  {name[:70]}" for name in longest)


def time_one(entries: list[Entry], arguments: argparse.Namespace) -> None:
    for entry in entries:
        if entry.contender.is_checked:
            entry.check()
    times = race({e.contender.name: partial(e.worker.ask, "turn") for e in entries}, arguments.rounds)
    for entry in entries:
        if entry.contender.name in times:
            entry.values["milliseconds"] = times[entry.contender.name]
        if arguments.profile:
            entry.profile()
        entry.worker.close()


def run_batch(tasks: list[Task], contenders: list[Contender], arguments: argparse.Namespace) -> Iterator[list[Entry]]:
    """Yields a workload's entries when it has been timed, and again if its compiles from warm caches have been."""
    with tempfile.TemporaryDirectory(prefix="benchmarks-", ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(arguments.jobs))
        rows = [[Entry(t, c, Path(tempfile.mkdtemp(dir=folder)), arguments.limit) for c in contenders] for t in tasks]
        entries = sorted((entry for row in rows for entry in row), key=lambda e: e.contender.compiler == "eager")
        for entry in entries:
            stack.callback(entry.start().close)
        list(pool.map(Entry.compile, entries))
        for row in rows:
            time_one(row, arguments)
            yield row
        if arguments.warm:
            compiled = [e for e in entries if "compile_seconds" in e.values and not e.worker.problem]
            for entry in compiled:
                stack.callback(entry.start().close)
            list(pool.map(Entry.compile_again, compiled))
            yield from rows


def run_all(tasks: list[Task], contenders: list[Contender], arguments: argparse.Namespace) -> Iterator[list[Entry]]:
    size = math.ceil(arguments.jobs / (len(contenders) - 1))  # Eager compiles nothing.
    for start in range(0, len(tasks), size):
        batch, crowded = tasks[start : start + size], set()
        for row in run_batch(batch, contenders, arguments):
            if len(batch) > 1 and any(entry.worker.problem == OUT_OF_MEMORY for entry in row):
                crowded.add(row[0].task)
            else:
                yield row
        for task in sorted(crowded, key=batch.index):  # Alone, it has the whole GPU.
            yield from run_batch([task], contenders, arguments)


def precompile_header(caches: Path, limit: float) -> None:
    """Inductor keeps its C++ header outside its caches, so only the first workload would pay for it."""
    entry = Entry(Task(MODULES[0], "kernel/trig", "cpu"), Contender("torch", "torch"), caches, limit)
    with closing(entry.start()):
        entry.compile()


def figures_of(row: list[Entry], run: Run) -> Iterator[Figure]:
    ours, *rivals = row
    for rival in rivals:
        figure = partial(Figure, ours.task.label, rival=rival.contender.name, run=run)
        mine, theirs = (entry.values.get("milliseconds", entry.worker.problem) for entry in (ours, rival))
        yield figure(measure="milliseconds", ours=mine, theirs=theirs, kernels=ours.kernels)
        if isinstance(mine, float) and isinstance(theirs, float):
            values = NO_COMPILE | rival.values if rival.contender.compiler == "eager" else rival.values
            for measure in ours.values:
                if measure != "milliseconds" and measure in values:
                    yield figure(measure=measure, ours=ours.values[measure], theirs=values[measure])


def describe(row: list[Entry]) -> str:
    lines, ours = [row[0].task.label], row[0].values.get("milliseconds")
    for entry in row:
        parts = [f"FAILED: {entry.worker.problem}" * bool(entry.worker.problem)]
        if (step := entry.values.get("milliseconds")) is not None:
            parts.append(f"{step:9.3f} ms" + (f" {step / ours:6.3f}x" if ours else ""))
        parts += [f"{value:.2f} {name}" for name, value in entry.values.items() if name != "milliseconds"]
        parts += ["no kernel generated" * (entry.kernels == 0), entry.remark]
        lines.append(f"  {entry.contender.name:22}{'  '.join(filter(None, parts))}")
    return "\n".join(lines)


def summary(figures: list[Figure]) -> str:
    ratios: dict[tuple[str, str, str], dict[str, float]] = {}
    for figure in figures:
        if figure.ratio and figure.measure in ("milliseconds", "compile_seconds"):
            ratios.setdefault((figure.measure, figure.rival, figure.group), {})[figure.workload] = figure.ratio
    lines = ["Theirs over ours, as geometric means:"]
    for (measure, rival, group), found in sorted(ratios.items()):
        mean, worst = statistics.geometric_mean(found.values()), min(found, key=found.__getitem__)
        lines.append(f"  {measure:16}{rival:22}{group + '/*':12}{mean:7.3f}  lowest {found[worst]:.3f}, {worst}")
    return "\n".join(lines)


def earlier(parser: argparse.ArgumentParser, wanted: str, scratch: Path) -> Contender:
    """From a folder that holds a commit's tree and is named after it, or else from git."""
    if (Path(wanted) / "compiler_lab" / "__init__.py").is_file():
        tree = Path(wanted).resolve()
        return Contender(EARLIER + tree.name, "lab", tree=tree)
    try:
        commit = results.git("rev-parse", "--verify", "--short", "--end-of-options", wanted).decode().strip()
        archive = results.git("archive", commit, "compiler_lab")
    except (OSError, subprocess.CalledProcessError):
        parser.error(f"{wanted!r} is neither a commit with compiler_lab/ in it nor a folder that holds one.")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(scratch, filter="data")
    return Contender(EARLIER + commit, "lab", tree=scratch)


def contenders_for(parser: argparse.ArgumentParser, arguments: argparse.Namespace, scratch: Path) -> list[Contender]:
    found = [OURS, Contender("eager", "eager")]
    found += [earlier(parser, arguments.against, scratch)] if arguments.against else []
    found += [Contender(f"torch {mode}", "torch", {"mode": mode}) for mode in dict.fromkeys(arguments.modes)]
    for mode in dict.fromkeys(arguments.our_modes):
        flags = {"options": {"off": ["cuda-graphs"]}} if mode == "no-cudagraphs" else {"mode": mode}
        found.append(Contender(f"our {mode}", "lab", flags, ROOT, is_checked=True))
    return found


def tasks_for(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Task]:
    try:
        homes = {name: module for module in arguments.workloads for name in importlib.import_module(module).WORKLOADS}
    except (ImportError, AttributeError) as error:
        parser.error(f"--workloads takes modules that have a WORKLOADS dictionary: {error}")
    for pattern in (*arguments.patterns, *arguments.skip):
        if not fnmatch.filter(homes, pattern):
            parser.error(f"no workload matches {pattern!r}. They are: {', '.join(homes)}")
    names = dict.fromkeys(name for pattern in arguments.patterns for name in fnmatch.filter(homes, pattern))
    kept = (name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in arguments.skip))
    return [Task(homes[name], name, arguments.device, arguments.float32) for name in kept]


def make_parser() -> argparse.ArgumentParser:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = results.parser_for(__doc__)
    add = parser.add_argument
    add("patterns", nargs="+", help="names of workloads, with * for any text")
    add("--skip", nargs="+", default=[], help="patterns of workloads to leave out")
    add("--workloads", nargs="+", default=MODULES, help="the modules whose WORKLOADS to choose from")
    add("--against", metavar="COMMIT", help="an earlier commit, or a folder that holds its tree and is named after it")
    add("--modes", nargs="+", default=[], choices=MODES, help="the modes of torch.compile to run against")
    add("--our-modes", nargs="+", default=[], choices=[*MODES[1:], "no-cudagraphs"], help="beside our default")
    add("--float32", action="store_true", help="train without autocast, under names such as train-float32/vit")
    add("--warm", action="store_true", help="also time a compile in a new process, from the caches that the first left")
    add("--profile", action="store_true", help="on a GPU, also measure device time and print the longest kernels")
    add("--jobs", type=positive, default=1, help="how many compiles run at once")
    add("--rounds", type=positive, default=5, help="how many turns each contender is timed for")
    add("--limit", type=positive, default=300, help="a contender's seconds to compile, or for any later step")
    return parser


def main(words: list[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(words)
    if arguments.profile and arguments.device != "cuda":
        parser.error("--profile needs --device cuda.")
    tasks = tasks_for(parser, arguments)
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as scratch:
        contenders = contenders_for(parser, arguments, Path(scratch))
        run = results.start_run(parser, arguments)
        print(f"Commit {run.commit} on {run.hardware}, with {run.software}.", flush=True)
        for tree in {contender.tree for contender in contenders if contender.tree}:
            compileall.compile_dir(tree / "compiler_lab", quiet=1)  # Or compile times would include Python's own.
        libraries = LIBRARIES if any(task.module in WITH_MODELS for task in tasks) else []
        PROCESSES.set_forkserver_preload(["benchmarks.trial", *libraries])
        if arguments.device == "cpu" and arguments.modes:
            precompile_header(Path(scratch), arguments.limit)
        figures, failed = [], set()
        for row in run_all(tasks, contenders, arguments):
            figures += (found := list(figures_of(row, run)))
            results.save(arguments.results, found)
            tables.refresh_after(arguments.results)
            print(describe(row), flush=True)
            failed |= {entry.task.label for entry in row if entry.contender.is_checked and entry.worker.problem}
    print(summary(figures))
    if failed:
        print(f"Compiler Lab failed on {', '.join(sorted(failed))}.")
    return int(bool(failed))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped. What was measured is saved."))  # Ends the workers too.
    sys.exit(main())
