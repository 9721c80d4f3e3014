"""A graph that writes to an input is compiled as if no other input shared that memory. Each call checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab.ir.boundary import reach_of
from compiler_lab.runtime import addresses
from compiler_lab.runtime.calling import Run, atomically

NOTE = "A call ran eagerly, because the graph writes to an input that shares memory with another input."


def unless_overlapping(run: Run, eager: Run, written: Sequence[int], notes: list[str]) -> Run:
    def checked(*inputs: Any) -> Sequence[Any]:
        if not addresses.may_share_memory(inputs) or not _overlap(inputs, written):
            return run(*inputs)
        if NOTE not in notes:
            notes.append(NOTE)
        return atomically(eager, inputs, written)

    return checked if written else run


def _overlap(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    spans = sorted((*_span(x), n in written) for n, x in enumerate(inputs) if isinstance(x, torch.Tensor) and x.numel())
    end_of_any = end_of_written = 0
    for start, end, is_written in spans:
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any, end_of_written = max(end_of_any, end), max(end_of_written, end * is_written)
    return False


def _span(x: torch.Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.data_ptr() + reach_of(x) * x.element_size()


def base_of(x: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or else itself."""
    return x if x._base is None else x._base
