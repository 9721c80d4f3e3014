"""A sum of which one term at most is not zero, as a cross-entropy's gradient has, becomes a lookup.

    sum(where(iota == label, g, 0))   ->   its element at `label`

A label that is out of range is clamped, and there the element is zero, as the sum is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler_lab.ir.sizes import Size, surely_nonnegative
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value

RULE = "one-hot-sum"
REASON = "All but one of the terms of this sum are zero, so that one is looked up."


def look_up(op: Prim, target: Target, x: Value, kind: str, dims: Sequence[int]) -> Value | None:
    chosen = x
    while chosen.op in (s.cast, s.narrow):
        chosen = chosen.args[0]
    if kind != "sum" or len(dims) != 1 or chosen.op is not e.where or not is_zero(chosen.args[2]):
        return None
    (dim,) = dims
    if not surely_nonnegative(x.shape[dim] - 1) or (label := _only_position(chosen.args[0], dim)) is None:
        return None
    picked = s.gather(x, [s.slice_of(label, dim, 0, 1) if n == dim else n for n in range(x.ndim)])
    return s.reshape_to(picked, (*x.shape[:dim], *x.shape[dim + 1 :]))


def is_zero(x: Any) -> bool:
    while isinstance(x, Value) and x.op in (s.full, s.broadcast, s.cast):
        x = x.args[0]
    return not isinstance(x, Value) and x == 0


def _only_position(condition: Value, dim: int) -> Value | None:
    """The one position along `dim` at which `condition` may hold."""
    if not all(isinstance(operand, Value) for operand in condition.args):
        return None
    if condition.op is e.and_:
        return _only_position(condition.args[0], dim) or _only_position(condition.args[1], dim)
    for counter, label in (condition.args, condition.args[::-1]) if condition.op is e.eq else ():
        if _counts_along(counter, dim) and label.op is s.broadcast and _padded_shape(label)[dim] == 1:
            return label  # type: ignore[no-any-return]
    return None


def _counts_along(x: Value, dim: int) -> bool:
    line = tuple(size if n == dim else 1 for n, size in enumerate(x.shape))
    if x.op is not s.broadcast or _padded_shape(x) != line:
        return False
    source = x.args[0]
    return (source.args[0] if source.op is s.reshape else source).op is s.iota


def _padded_shape(broadcast: Value) -> tuple[Size, ...]:
    """That of its operand, with as many dimensions as it has itself."""
    return (*[1] * (broadcast.ndim - broadcast.args[0].ndim), *broadcast.args[0].shape)
