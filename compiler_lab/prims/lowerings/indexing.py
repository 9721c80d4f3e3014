"""Reading at positions that a tensor holds, and the steps that writing shares. Positions are checked, as in eager."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import NoLowering, along, aten, dim_of, flat, is_nan, lowers, positions, to


def checked(index: Value, size: Size, wraps: bool = False) -> Value:
    """`index` as int64 positions in a dimension of this size. If it `wraps`, negatives count from the end."""
    if size == 0:  # There is no position to clamp to.
        raise NoLowering
    index = to(index, torch.int64)
    if index.type.numel != 0:
        s.check((index >= (-size if wraps else 0)) & (index < size), "index out of range")
    return e.where(index < 0, index + size, index) if wraps else index


def at_least_1d(x: Value) -> Value:
    return x if x.ndim else s.reshape_to(x, (1,))


def replacing(x: Value, dim: int, index: Value) -> list[Value | int]:
    """Coordinates that take `index` along `dim`, and follow the result along every other dimension."""
    return [index if d == dim else d for d in range(x.ndim)]


@lowers(aten.embedding)
def embedding(out: TensorType, table: Value, ids: Value, *options: Any) -> Value:
    rows = s.reshape_to(checked(ids, table.shape[0]), (*ids.shape, 1))
    return s.gather(table, [s.broadcast_to(rows, out.shape), ids.ndim])


@lowers(aten.gather.default)
def gather(out: TensorType, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x = at_least_1d(x)
    return s.gather(x, replacing(x, dim % x.ndim, checked(at_least_1d(index), x.shape[dim])))


def rows_at(x: Value, dim: int, index: Value) -> tuple[list[Value | int], tuple[Size, ...]]:
    """The coordinates that a vector of positions along `dim` selects, and the shape of the selection."""
    shape = (*x.shape[:dim], index.type.numel, *x.shape[dim + 1 :])
    vector = checked(at_least_1d(index), x.shape[dim])
    return replacing(x, dim, s.broadcast_to(along(vector, dim, x.ndim), shape)), shape


@lowers(aten.index_select.default)
def index_select(out: TensorType, x: Value, dim: int, index: Value) -> Value:
    return s.gather(at_least_1d(x), rows_at(at_least_1d(x), dim_of(dim, x), index)[0])


def subscript(x: Value, indices: Sequence[Value | None], check: bool) -> tuple[list[Value | int], tuple[Size, ...]]:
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
        at = checked(index, x.shape[dim], wraps=True) if check and 0 not in shape else to(index, torch.int64)
        coordinates[dim] = s.broadcast_to(s.reshape_to(at, (*at.shape, *[1] * len(after))), shape)
    return [coordinates[dim] for dim in range(x.ndim)], shape


@lowers(aten.index.Tensor)
def index(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Value:
    return s.gather(x, subscript(x, indices, check=True)[0])


@lowers(aten._unsafe_index.Tensor)
def unsafe_index(out: TensorType, x: Value, indices: Sequence[Value | None]) -> Value:
    return s.gather(x, subscript(x, indices, check=False)[0])


@lowers(aten.take)
def take(out: TensorType, x: Value, index: Value) -> Value:
    return s.gather(flat(x), [checked(index, x.type.numel, wraps=True)])


def scattered(x: Value, coordinates: Sequence[Value | int], values: Value, combine: str) -> Value:
    """`scatter` for any dtype. A combined result may be left in a wider one."""
    if values.type.numel == 0:
        return x
    if not combine and (chosen := _one_in_each_row(x, coordinates, values)) is not None:
        return e.where(chosen, values, x)
    if x.device.type == "cuda" and torch.are_deterministic_algorithms_enabled():
        raise NoLowering  # Our kernel's writes race.
    if not combine:
        return s.scatter(x, coordinates, values, "")
    dtype = e.computed_in(x.dtype) if x.dtype.is_floating_point or x.dtype.itemsize >= 4 else torch.int32
    x, values = to(x, dtype), to(values, dtype)  # GPUs combine atomically only in 32 bits or more.
    result = s.scatter(x, coordinates, values, combine)
    if combine in ("max", "min") and dtype.is_floating_point:  # An atomic maximum may lose a NaN.
        nans = s.scatter(to(is_nan(x), torch.int32), coordinates, to(is_nan(values), torch.int32), "sum")
        return e.where(nans > 0, math.nan, result)
    return result


def _one_in_each_row(x: Value, coordinates: Sequence[Value | int], values: Value) -> Value | None:
    """The places that a new tensor is given, if they are as for the gradient of `max(dim)`. A choice fuses."""
    dims = [dim for dim, at in enumerate(coordinates) if isinstance(at, Value) or at != dim]
    if x.op is not s.full or len(dims) != 1 or values.shape != (*x.shape[: dims[0]], 1, *x.shape[dims[0] + 1 :]):
        return None
    return e.eq(positions(x.shape, dims[0], x.device), coordinates[dims[0]])


def spread(x: Value, dim: int, size: Size, at: Value) -> Value:
    """The derivative of gathering windows along `dim`: `x`'s last dimension is added at `at`, into `size` places."""
    zeros = s.full(0.0, (*x.shape[:dim], size, *x.shape[dim + 1 : -1]), x.dtype, x.device)
    return scattered(zeros, replacing(zeros, dim, s.broadcast_to(at, x.shape)), x, "sum")
