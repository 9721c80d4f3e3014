"""One contender on one workload: compiling it, checking it and timing it, in a process that does nothing else.

Nothing here imports Compiler Lab until the contender has said which copy of it to take.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks import checks
from benchmarks.timing import seconds

CACHES = ("COMPILER_LAB_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
STEPS = {"cpu": 2, "cuda": 8}  # Until steps run at their steady speed. On a GPU, CUDA graphs are recorded on the way.
TURN_SECONDS = 0.06


@dataclass(frozen=True)
class Contender:
    name: str
    compiler: Literal["eager", "torch", "lab"]
    arguments: dict[str, Any] = field(default_factory=dict)  # Of its `compile`.
    tree: Path | None = None  # The folder that holds its `compiler_lab`.
    is_checked: bool = False


@dataclass(frozen=True)
class Task:
    module: str
    name: str  # A key of the module's WORKLOADS.
    device: str
    float32: bool = False

    @property
    def label(self) -> str:
        return self.name.replace("/", "-float32/", 1) if self.float32 else self.name


def use_caches(folder: Path) -> None:
    os.environ.update({name: str(folder / name) for name in CACHES})


class Trial:
    def __init__(self, task: Task, contender: Contender, caches: Path) -> None:
        use_caches(caches)
        if contender.tree:
            sys.path.insert(0, str(contender.tree))
            os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # For the processes that the compiler starts.
        self.contender, self.device = contender, task.device
        torch.manual_seed(0)
        self.workload = importlib.import_module(task.module).WORKLOADS[task.name](task.device)
        self.workload.autocast &= not task.float32
        self.fn: Callable[..., Any] = self.workload.fn
        self.steps_per_turn = 0

    def step(self) -> None:
        self.workload.step(self.fn)

    def compile(self) -> dict[str, float]:
        """The time until steps run at their steady speed, less those steps' own, so putting work off gains nothing."""
        self.step()  # PyTorch's libraries set themselves up.
        if self.device == "cuda":
            self._release_memory()
            torch.cuda.reset_peak_memory_stats()
        figures = {}
        if self.contender.compiler == "eager":
            self.step()
        else:
            wrapping = seconds(self._wrap)
            steps = [seconds(self.step) for _ in range(STEPS[self.device])]
            figures["compile_seconds"] = wrapping + sum(steps) - len(steps) * min(steps)
        if self.device == "cuda":
            figures["reserved_megabytes"] = torch.cuda.max_memory_reserved() / 1e6
            self._release_memory()
        return figures

    def _wrap(self) -> None:
        compiler = importlib.import_module("compiler_lab" if self.contender.compiler == "lab" else "torch")
        self.fn = compiler.compile(self.workload.fn, **self.contender.arguments)

    def _release_memory(self) -> None:
        """Other processes share the GPU."""
        for leaf in self.workload.leaves:
            leaf.grad = None
        torch.cuda.empty_cache()

    def kernels(self) -> int:
        """How many Compiler Lab generated. An error in its report is a failure, though the result is then eager's."""
        report = importlib.import_module("compiler_lab").report_of(self.fn)
        if report.errors:
            raise RuntimeError(f"the report has errors: {report.errors}")
        return len(report.kernels)

    def check(self) -> tuple[float, float]:
        try:
            return checks.check(self.workload, self.fn)
        finally:
            self._release_memory()

    def turn(self) -> float:
        """Milliseconds a step."""
        if not self.steps_per_turn:
            once = min(seconds(self.step) for _ in range(STEPS[self.device]))
            self.steps_per_turn = max(int(TURN_SECONDS / once), 1)
        if self.steps_per_turn > 1:
            self.step()  # Another process has had the device and its caches.
        return seconds(self.step, self.steps_per_turn) * 1e3

    def profile(self) -> dict[str, float]:
        """Each GPU kernel's milliseconds in one step."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            seconds(self.step)
        return {e.key: e.device_time_total / 1e3 for e in profiler.key_averages() if e.device_time_total}
