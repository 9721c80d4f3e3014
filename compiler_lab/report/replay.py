"""Running a compiled graph again on its recorded inputs, without a trace on the user's tensors or generators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.report.agreement import difference
from compiler_lab.runtime.executor import Executable
from compiler_lab.timing import Timing


@dataclass
class ForeignGraph(CompiledGraph):
    """A graph that another engine compiled. It has no plan of ours, so it replays itself."""

    generated: bool = False
    replays: bool = True

    def steps(self, backward: bool) -> int:
        """How many kernels and library calls `measure` times."""
        raise NotImplementedError

    def measure(self, inputs: Sequence[Any], backwards: float) -> Iterator[Timing | None]:
        """As `timing.measure`. None is a chance to pause."""
        raise NotImplementedError

    def disagreement(self, inputs: Sequence[Any]) -> str | None:
        raise NotImplementedError


def device_of(inputs: Sequence[Any]) -> torch.device:
    devices = (value.device for value in inputs if isinstance(value, torch.Tensor))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


@contextmanager
def replaying(executable: Executable, inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Inputs to run it on, in the modes that it was compiled for. The generators are put back afterwards."""
    with torch.random.fork_rng(list(executable.gpus)), executable.modes.restored():
        yield executable.safe_to_replay(inputs)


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
