"""Padding with a constant, which is a `concat`, and from inside the tensor, which is a `gather`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.lowerings.helpers import NoLowering, aten, lowers, padded, positions, reduced, wide

Source = Callable[[Value, Size], Value]  # From a position that may be outside, and the last one inside.


def _amounts(x: Value, pad: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    """Each padded dimension, with what goes before and after it."""
    return [(x.ndim - 1 - i, pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)]


@lowers(aten.constant_pad_nd)
def constant_pad(out: TensorType, x: Value, pad: Sequence[Size], value: Any = 0) -> Value:
    env = current().graph.env
    for dim, before, after in _amounts(x, pad):
        trimmed = sum(-amount for amount in (before, after) if env.wrap(amount) < 0)  # Guards each one's sign.
        if trimmed and env.wrap(trimmed - x.shape[dim]) > 0:
            raise NoLowering
        x = padded(x, dim, before, after, value)
    return x


def _reflected(at: Value, last: Size) -> Value:
    at = e.maximum(at, -at)
    return e.minimum(at, 2 * last - at)


def _replicated(at: Value, last: Size) -> Value:
    return at  # `gather` and `scatter` clamp.


def _pad_from_inside(source: Source, out: TensorType, x: Value, pad: Sequence[Size]) -> Value:
    coordinates: list[Value | int] = list(range(x.ndim))
    for dim, before, _ in _amounts(x, pad):
        at = source(positions(out.shape, dim, x.device) - before, x.shape[dim] - 1)
        coordinates[dim] = s.broadcast_to(at, out.shape)
    return s.gather(x, coordinates)


def _pad_backward(source: Source, out: TensorType, grad: Value, x: Value, pad: Sequence[Size]) -> Value:
    """Each margin is folded back onto what it was copied from."""
    env, grad = current().graph.env, wide(grad)
    if any(env.wrap(amount) < 0 for amount in pad):
        raise NoLowering
    for dim, before, after in _amounts(x, pad):
        size, total = x.shape[dim], s.slice_of(grad, dim, before, x.shape[dim])
        for is_first, start, count in ((True, 0, before), (False, before + size, after)):
            if env.wrap(count) > 0:
                if source is _reflected:
                    margin, gap = s.slice_of(grad, dim, start + count - 1, count, -1), 1
                else:
                    margin, gap = reduced(s.slice_of(grad, dim, start, count), "sum", [dim]), 0
                rest = size - gap - margin.shape[dim]
                total = total + (padded(margin, dim, gap, rest, 0) if is_first else padded(margin, dim, rest, gap, 0))
        grad = total
    return grad


for _kind, _source in {"reflection": _reflected, "replication": _replicated}.items():
    for _rank in (1, 2, 3):
        lowers(getattr(aten, f"{_kind}_pad{_rank}d"))(partial(_pad_from_inside, _source))
        lowers(getattr(aten, f"{_kind}_pad{_rank}d_backward"))(partial(_pad_backward, _source))
