"""What a report needs to replay a graph of either engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler_lab.pipeline.compiled import CompiledGraph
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
