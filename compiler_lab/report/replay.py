"""Running a compiled graph again on its recorded inputs, without a trace on the user's tensors or generators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from compiler_lab.compiled import CompiledGraph
from compiler_lab.ir.boundary import copy_with_strides
from compiler_lab.report.agreement import difference
from compiler_lab.runtime.executor import Executable
from compiler_lab.timing import Timing


@dataclass
class ForeignGraph(CompiledGraph):
    """A graph that another engine compiled. It has no plan of ours, so it replays itself."""

    generated: bool = False
    replays: bool = True

    @property
    def steps(self) -> int:
        """How many kernels and library calls `measure` times."""
        raise NotImplementedError

    def measure(self, inputs: Sequence[Any]) -> Iterator[Timing | None]:
        """As `timing.measure`. None is a chance to pause."""
        raise NotImplementedError

    def disagreement(self, inputs: Sequence[Any]) -> str | None:
        raise NotImplementedError


def device_of(inputs: Sequence[Any]) -> torch.device:
    devices = (value.device for value in inputs if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def executables(compiled: CompiledGraph) -> list[Executable]:
    """The forward's, then the backward's, as far as they were built."""
    return [found for found in (compiled.executable, compiled.backward and compiled.backward.executable) if found]


@contextmanager
def replaying(executable: Executable, inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """The inputs, with a copy in place of each that the graph writes to."""
    copies = list(inputs)
    for position in executable.written:
        copies[position] = copy_with_strides(inputs[position].detach(), inputs[position].stride())
    with torch.random.fork_rng(list(executable.gpus)), executable.modes.restored():
        yield copies


def disagreement(compiled: CompiledGraph, inputs: Sequence[Any]) -> str | None:
    """How the generated code's outputs and writes differ from those of the captured graph run eagerly."""
    if isinstance(compiled, ForeignGraph):
        return compiled.disagreement(inputs)
    if (executable := compiled.executable) is None:
        return None
    results = []
    for run in (executable.whole, executable.eager):
        with replaying(executable, inputs) as copies:
            outputs = list(run(*copies))
            results.append({"output": outputs, "written input": [copies[at] for at in executable.written]})
    return difference(results[0], results[1])
