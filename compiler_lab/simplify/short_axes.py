"""A reduction beside a very short axis, such as three coordinates, as one reduction for each place along it.

    (apart * weight[..., None]).sum(1)    ->    stack([(apart[..., k] * weight).sum(1) for k in range(3)])

Those then share a loop, which computes each weight once and never stores it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.lowerings.helpers import joined
from compiler_lab.prims.products import is_pointwise

RULE = "split-short-axis"
REASON = (
    "Its last axis is very short, and repeats a costly value. With a reduction for each place, one loop serves all."
)

_LONGEST, _FEWEST_TERMS, _DEEPEST = 4, 32, 8


def split(op: Prim, target: Target, x: Value, kind: str, dims: Sequence[int]) -> Value | None:
    last, length = x.ndim - 1, x.shape[-1]
    if last in dims or not isinstance(length, int) or not 1 < length <= _LONGEST:
        return None
    if hint(x.shape[dims[-1]]) < _FEWEST_TERMS or not any(_computed_for_all_places(x, x, _DEEPEST)):
        return None
    parts = [s.reduce(s.slice_of(x, last, place, 1), kind, dims) for place in range(length)]
    return joined(parts, last - len(dims))


def _computed_for_all_places(x: Any, whole: Value, depth: int) -> Iterator[Value]:
    """What goes into `x`, and differs along every axis but the last."""
    if x.op is s.broadcast and x.args[0].shape == (*whole.shape[:-1], 1) and is_pointwise(s.viewed(x)):
        yield x
    elif is_pointwise(x) and depth:
        for operand in x.inputs:
            yield from _computed_for_all_places(operand, whole, depth - 1)
