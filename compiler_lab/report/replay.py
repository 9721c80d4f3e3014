"""Running a compiled graph again on its recorded inputs, without a trace on the user's tensors or generators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from compiler_lab.pipeline.compiled import CompiledGraph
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
