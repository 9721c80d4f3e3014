"""Reading and writing at positions that a tensor holds. Each position is checked, as in eager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import NoLowering, along, aten, dim_of, filled, lowers, to, truth, wide


def checked(index: Value, size: Size, wraps: bool = False) -> Value:
    """`index` as int64 positions in a dimension of this size. If it `wraps`, negatives count from the end."""
    if size == 0:
        raise NoLowering
    index = to(index, torch.int64)
    if index.type.numel != 0:
        s.check((index >= (-size if wraps else 0)) & (index < size), "index out of range")
    return e.where(index < 0, index + size, index) if wraps else index


def _at_least_1d(x: Value) -> Value:
    return x if x.ndim else s.reshape_to(x, (1,))


def _replacing(x: Value, dim: int, index: Value) -> list[Value | int]:
    return [index if d == dim else d for d in range(x.ndim)]


@lowers(aten.embedding)
def embedding(out: TensorType, table: Value, ids: Value, *options: Any) -> Value:
    rows = s.reshape_to(checked(ids, table.shape[0]), (*ids.shape, 1))
    return s.gather(table, [s.broadcast_to(rows, out.shape), ids.ndim])


@lowers(aten.gather.default)
def gather(out: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x = _at_least_1d(x)
    return s.gather(x, _replacing(x, dim % x.ndim, checked(_at_least_1d(index), x.shape[dim])))


def _rows(x: Value, dim: int, index: Value) -> tuple[list[Value | int], tuple[Size, ...]]:
    """The coordinates that a vector of positions along `dim` selects, and the shape of the selection."""
    shape = (*x.shape[:dim], index.type.numel, *x.shape[dim + 1 :])
    vector = checked(_at_least_1d(index), x.shape[dim])
    return _replacing(x, dim, s.broadcast_to(along(vector, dim, x.ndim), shape)), shape


@lowers(aten.index_select.default)
def index_select(out: TensorType, x: Value, dim: int, index: Value) -> Value:
    return s.gather(_at_least_1d(x), _rows(_at_least_1d(x), dim_of(dim, x), index)[0])


def _subscript(x: Value, indices: Sequence[Value | None], check: bool) -> tuple[list[Value | int], tuple[Size, ...]]:
    """The coordinates that `x[indices]` selects, and the shape of the selection.

    The indices' common shape takes their place if they are neighbours, and otherwise goes first.
    """
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise NoLowering
    common = s.common_shape(index.shape for index in given.values())
    others = [dim for dim in range(x.ndim) if dim not in given]
    place = min(given) if max(given) - min(given) + 1 == len(given) else 0
    before, after = others[:place], others[place:]
    shape = (*(x.shape[dim] for dim in before), *common, *(x.shape[dim] for dim in after))
    coordinates: dict[int, Value | int] = {dim: position for position, dim in enumerate(before)}
    coordinates |= {dim: place + len(common) + position for position, dim in enumerate(after)}
    for dim, index in given.items():
        at = checked(index, x.shape[dim], wraps=True) if check and 0 not in common else to(index, torch.int64)
        coordinates[dim] = s.broadcast_to(s.reshape_to(at, (*at.shape, *[1] * len(after))), shape)
    return [coordinates[dim] for dim in range(x.ndim)], shape


@lowers(aten.index.Tensor)
def index(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Value:
    return s.gather(x, _subscript(x, indices, check=True)[0])


@lowers(aten._unsafe_index.Tensor)
def unsafe_index(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Value:
    return s.gather(x, _subscript(x, indices, check=False)[0])


def scattered(x: Value, coordinates: Sequence[Value | int], values: Value, add: bool) -> Value:
    if values.type.numel == 0:
        return x
    if x.device.type == "cuda" and torch.are_deterministic_algorithms_enabled():
        raise NoLowering  # Our kernel's writes race.
    if not add:
        return s.scatter(x, coordinates, values, False)
    dtype = e.computed_in(x.dtype) if x.dtype.is_floating_point or x.dtype.itemsize >= 4 else torch.int32
    return s.scatter(to(x, dtype), coordinates, to(values, dtype), True)  # GPUs add atomically only in 32 bits or more.


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(out: TensorType, x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False) -> Value:
    masks = [index for index in indices if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if len(masks) == len(indices) == 1 and values.type.numel == 1:
        mask = s.reshape_to(truth(masks[0]), (*masks[0].shape, *[1] * (x.ndim - masks[0].ndim)))
        value = s.reshape_to(values, ())
        return e.where(mask, to(wide(x) + wide(value), x.dtype) if accumulate and x.dtype != torch.bool else value, x)
    coordinates, shape = _subscript(x, indices, check=True)
    values = s.reshape_to(values, values.shape[max(values.ndim - len(shape), 0) :])
    return scattered(x, coordinates, s.broadcast_to(values, shape), accumulate)


def _scatter(x: Value, dim: int, index: Value, source: Any, add: bool) -> Value:
    if index.type.numel == 0:
        return x
    x, index = _at_least_1d(x), _at_least_1d(index)
    if isinstance(source, Value):
        source = _at_least_1d(source)
        for d, size in enumerate(index.shape):
            source = s.slice_of(source, d, 0, size)
    values = filled(source, TensorType(index.shape, x.dtype, x.device))
    return scattered(x, _replacing(x, dim % x.ndim, checked(index, x.shape[dim])), values, add)


lowers(aten.scatter.src, aten.scatter.value)(lambda out, x, dim, index, source: _scatter(x, dim, index, source, False))
lowers(aten.scatter_add.default)(lambda out, x, dim, index, source: _scatter(x, dim, index, source, True))


def _write_rows(x: Value, dim: int, index: Value, source: Any, add: bool) -> Value:
    dim, x = dim_of(dim, x), _at_least_1d(x)
    coordinates, shape = _rows(x, dim, index)
    return scattered(x, coordinates, filled(source, TensorType(shape, x.dtype, x.device)), add)


@lowers(aten.index_add.default)
def index_add(out: TensorType, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Value:
    if alpha != 1 and x.dtype == torch.bool:
        raise NoLowering
    return _write_rows(x, dim, index, source if alpha == 1 else source * alpha, True)


@lowers(aten.index_copy.default)
def index_copy(out: TensorType, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _write_rows(x, dim, index, source, False)
