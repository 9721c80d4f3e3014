"""Views without shared memory: how to read one from its base, and how to put a new value back.

A tensor is a path of view steps from the root of its memory. A write goes up the path and gives the
root a new value, and each later read comes down from that.

    row = grid[1]; row.neg_()   ->   row = select(grid, 0, 1); grid_1 = select_scatter(grid, neg(row), 0, 1)
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.boundary import copy_with_strides, view_of
from compiler_lab.ir.graph import Node, Op, TensorType, Unsupported
from compiler_lab.ir.sizes import Size, hint
from compiler_lab.ir.symbolic import Condition

aten = internals.aten


def _strided_scatter(base: Tensor, value: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    copy = copy_with_strides(base, base.stride())
    view_of(copy, value.shape, strides, offset).copy_(value)
    return copy


# `as_strided` and its inverse, measured from the start of a root rather than of its storage.
STRIDED = Op("strided", lambda base, shape, strides, offset, base_strides: view_of(base, shape, strides, offset))
STRIDED_SCATTER = Op("strided_scatter", _strided_scatter)


@dataclass(frozen=True)
class Step:
    op: Any
    args: tuple[Any, ...]  # All but the tensor that it views.
    kwargs: dict[str, Any]
    type: TensorType


@dataclass(eq=False)
class Memory:
    type: TensorType  # Of the root, which was made with this memory and covers it.
    value: Node
    source: Node | None = None  # The input that it belongs to.


@dataclass(eq=False)
class Place:
    """Where a tensor lives, and its value as of the last time that it was read."""

    memory: Memory
    path: tuple[Step, ...]
    value: Node
    read_from: Node  # The root's value at that time.


Emit = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Node]

_RESHAPES = (aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach)
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}
# A node holds a value, and no flag that changes its meaning. So these compute what the lazy views stand for.
COMPUTED = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}
_INVERSES = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
    **{op: op for op in COMPUTED.values()},
}


def read(place: Place, emit: Emit) -> Node:
    if place.read_from is not place.memory.value:
        place.value, place.read_from = _descend(place, emit)[-1], place.memory.value
    return place.value


def write(place: Place, value: Node, emit: Emit) -> None:
    written = value
    if place.path:
        parents = _descend(place, emit)[:-1]
        for step, parent in zip(reversed(place.path), reversed(parents), strict=True):
            value = _invert(step, parent, value, emit)
    place.memory.value = place.read_from = value
    place.value = written


def _descend(place: Place, emit: Emit) -> list[Node]:
    values = [place.memory.value]
    for step in place.path:
        values.append(emit(step.op, (values[-1], *step.args), step.kwargs, step.type))
    return values


def _invert(step: Step, parent: Node, value: Node, emit: Emit) -> Node:
    """The value of `parent` once the view that `step` takes of it holds `value`."""
    op, kind = step.op, getattr(step.op, "overloadpacket", None)
    if op in _SCATTERS:
        return emit(_SCATTERS[op], (parent, value, *step.args), step.kwargs, parent.type)
    if op in _INVERSES:
        return emit(_INVERSES[op], (value,), {}, parent.type)
    if op is STRIDED:
        return emit(STRIDED_SCATTER, (parent, value, *step.args[1:3]), {}, parent.type)
    if kind in (aten.t, aten.transpose):
        return emit(op, (value, *step.args), step.kwargs, parent.type)
    if kind is aten.permute:
        dims = [dim % len(step.args[0]) for dim in step.args[0]]
        return emit(op, (value, [dims.index(dim) for dim in range(len(dims))]), {}, parent.type)
    same_elements = kind in _RESHAPES or (kind is aten.expand and step.type.numel == parent.type.numel)
    if same_elements and step.type.dtype == parent.type.dtype:
        return emit(aten.reshape.default, (value, list(parent.type.shape)), {}, parent.type)
    raise Unsupported(f"it writes to a tensor through the view {op}")


def may_overlap(type_: TensorType, holds: Callable[[Condition], bool] = Condition.holds_now) -> bool:
    """Whether two elements might share an address. `holds` settles each question about symbolic sizes."""
    reach: Size = 0
    for stride, size in sorted(zip(type_.strides or (), type_.shape, strict=True), key=lambda axis: hint(axis[0])):
        if hint(size) > 1 or holds(Condition(1 - size, "<")):
            if not holds(Condition(reach - stride, "<")):
                return True
            reach += stride * (size - 1)
    return False


def overlap_in_part(*views: tuple[TensorType, Size]) -> bool:
    """Whether two views of one memory, each with its offset, differ and yet share an element."""
    places = {(x.shape, x.strides, offset) for x, offset in views}
    return len(places) > 1 and numpy.shares_memory(*(_addresses(*view) for view in views))


def _addresses(type_: TensorType, offset: Size) -> Any:
    """An array that lies as the view does, and must never be read."""
    size = type_.dtype.itemsize
    shape, strides = tuple(map(hint, type_.shape)), tuple(hint(x) * size for x in type_.strides or ())
    layout = {"shape": shape, "strides": strides, "typestr": f"|V{size}", "data": (64 + hint(offset) * size, True)}
    return numpy.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))
