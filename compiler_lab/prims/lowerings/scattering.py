"""Writing at positions that a tensor holds, or where a mask is true. Each position is checked, as in eager."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import TensorType
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.lowerings.helpers import (
    NoLowering,
    along,
    as_number,
    aten,
    dim_of,
    filled,
    flat,
    is_nan,
    lowers,
    reduced,
    to,
    truth,
    wide,
)
from compiler_lab.prims.lowerings.indexing import at_least_1d, checked, replacing, rows_at, scattered, subscript

Target = Sequence[Value | int]  # The coordinates that are written to.

_KINDS = {"add": "sum", "sum": "sum", "mean": "sum", "amax": "max", "amin": "min"}


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(out: TensorType, x: Value, indices: Sequence[Any], values: Value, accumulate: bool = False) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    is_masked = len(given) == 1 and given[0][1].dtype in (torch.bool, torch.uint8)
    if is_masked and not accumulate and values.type.numel == 1 and values.device.type == "cpu":
        values = as_number(values, out)  # Eager takes this for `masked_fill`.
    if values.dtype != x.dtype:
        raise NoLowering
    if is_masked:
        return _put_where(x, *given[0], values, accumulate)
    coordinates, shape = subscript(x, indices, check=True)
    values = s.reshape_to(values, values.shape[max(values.ndim - len(shape), 0) :])
    return scattered(x, coordinates, s.broadcast_to(values, shape), "sum" if accumulate else "")


def _put_where(x: Value, dim: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """`x[:, mask] = values`, for a mask that starts at `dim`. The nth true place takes the nth row of values."""
    before, after = x.shape[:dim], x.shape[dim + mask.ndim :]
    rank = dim + 1 + len(after)
    shape = ((1,) * rank + values.shape)[-rank:]
    fits = all(size in (1, wanted) for size, wanted in zip(shape, (*before, shape[dim], *after), strict=True))
    if not fits or sizes.product(shape) != values.type.numel or x.shape != (*before, *mask.shape, *after):
        raise NoLowering  # Nothing has checked these yet, and eager will.
    values = s.reshape_to(values, shape)
    rows, mask = s.reshape_to(x, (*before, mask.type.numel, *after)), flat(truth(mask))
    if values.shape[dim] != 1:
        if values.shape[dim] == 0:
            raise NoLowering
        turn, total = _turns(mask)
        s.check(e.eq(total, values.shape[dim]), "the values do not fit the mask")
        values = s.broadcast_to(values, (*before, values.shape[dim], *after))
        values = s.gather(values, replacing(values, dim, s.broadcast_to(along(turn, dim, rank), rows.shape)))
    if accumulate:
        values = rows | values if x.dtype == torch.bool else rows + values
    return s.reshape_to(e.where(along(mask, dim, rank), values, rows), x.shape)


def _turns(mask: Value) -> tuple[Value, Value]:
    """For a vector of truths: how many come before each true one, and how many there are."""
    ones = to(mask, torch.int64)
    return s.scan_of(ones, "sum", 0) - 1, reduced(ones, "sum", [0])


@lowers(aten.masked_scatter)
def masked_scatter(out: TensorType, x: Value, mask: Value, source: Value) -> Value:
    if source.type.numel == 0:
        raise NoLowering
    turn, total = _turns(flat(s.broadcast_to(mask, out.shape)))
    s.check(total <= source.type.numel, "the source has fewer elements than the mask selects")
    return e.where(mask, s.reshape_to(s.gather(flat(source), [turn]), out.shape), x)


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(out: TensorType, grad: Value, mask: Value, shape: Any) -> Value:
    if grad.type.numel == 0:
        return filled(0, out)
    mask = flat(s.broadcast_to(mask, grad.shape))
    source = scattered(flat(filled(0, out)), [_turns(mask)[0]], e.where(mask, flat(grad), 0), "sum")
    return s.reshape_to(source, out.shape)


@lowers(aten.put)
def put(out: TensorType, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    if index.type.numel == 0:
        return x
    at = checked(flat(index), x.type.numel, wraps=True)
    return s.reshape_to(scattered(flat(x), [at], flat(source), "sum" if accumulate else ""), x.shape)


def _reduced_into(x: Value, target: Target, values: Value, reduce: str, include_self: bool) -> Value:
    """An empty `reduce` overwrites. Without `include_self`, a place that is written to forgets its old value."""
    if not reduce:
        return scattered(x, target, values, "")
    if reduce not in _KINDS:  # GPUs have no atomic product.
        raise NoLowering
    if not include_self:  # A maximum may start from any one of its terms.
        x = scattered(x, target, filled(0, values.type) if _KINDS[reduce] == "sum" else values, "")
    total = scattered(x, target, values, _KINDS[reduce])
    if reduce != "mean":
        return total
    counts = scattered(filled(include_self, total.type), target, filled(1, values.type), "sum")
    counts = e.maximum(counts, 1)
    if total.dtype.is_floating_point:
        return total / counts
    total = to(to(total, x.dtype), counts.dtype)
    return e.quotient(total, counts) - to(e.rem(total, counts) < 0, counts.dtype)


@lowers(aten.scatter, aten.scatter_reduce)
def scatter(
    out: TensorType, x: Value, dim: int, index: Value, source: Any, reduce: str = "", include_self: bool = True
) -> Value:
    if index.type.numel == 0:
        return x
    x, index = at_least_1d(x), at_least_1d(index)
    if isinstance(source, Value):
        source = at_least_1d(source)
        for d, size in enumerate(index.shape):
            source = s.slice_of(source, d, 0, size)
    values = filled(source, TensorType(index.shape, x.dtype, x.device))
    return _reduced_into(x, replacing(x, dim % x.ndim, checked(index, x.shape[dim])), values, reduce, include_self)


lowers(aten.scatter_add)(lambda out, x, dim, index, source: scatter(out, x, dim, index, source, "sum"))


@lowers(aten.index_copy, aten.index_reduce)
def write_rows(
    out: TensorType, x: Value, dim: int, index: Value, source: Any, reduce: str = "", include_self: bool = True
) -> Value:
    if index.type.numel == 0:
        return x
    dim, x = dim_of(dim, x), at_least_1d(x)
    target, shape = rows_at(x, dim, index)
    return _reduced_into(x, target, filled(source, TensorType(shape, x.dtype, x.device)), reduce, include_self)


@lowers(aten.index_add)
def index_add(out: TensorType, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1) -> Value:
    if alpha != 1:
        source = source & alpha if x.dtype == torch.bool else source * alpha
    return write_rows(out, x, dim, index, source, "sum")


@lowers(aten.index_fill)
def index_fill(out: TensorType, x: Value, dim: int, index: Value, value: Any) -> Value:
    return write_rows(out, x, dim, checked(index, at_least_1d(x).shape[dim], wraps=True), as_number(value, out))


@lowers(aten.histc)
def histc(out: TensorType, x: Value, bins: int = 100, min: Any = 0, max: Any = 0) -> Value:
    if x.type.numel == 0 or min == max or x.dtype in (torch.float16, torch.bfloat16):  # Equal limits mean the data's.
        raise NoLowering
    x = flat(x if x.dtype.is_floating_point else to(x, torch.int64))
    scaled = (x - min) * bins
    at = to(scaled / (max - min), torch.int64) if x.dtype.is_floating_point else e.quotient(scaled, max - min)
    inside = to((x >= min) & (x <= max), torch.int64)
    return scattered(filled(0, replace(out, dtype=torch.int64)), [at], inside, "sum")


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    out: Any,
    table: Value,
    ids: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Value | None, ...]:
    """The other results are the notes that eager's kernel leaves for its own backward."""
    if current().results_used != {0}:
        raise NoLowering
    (bags, width), length = out[0].shape, ids.shape[0]
    if 0 in (bags, width, length):
        raise NoLowering
    offsets = to(offsets, torch.int64)
    s.check(e.eq(s.slice_of(offsets, 0, 0, 1), 0), "the first offset is not 0")
    starts = filled(0, TensorType((length + 1,), torch.int64, ids.device))
    starts = scattered(starts, [checked(offsets, length + 1)], filled(1, offsets.type), "sum")
    bag = s.scan_of(s.slice_of(starts, 0, 0, length), "sum", 0) - 1
    bag = e.where(e.ne(ids, padding_idx), bag, bags)  # One more bag takes all that is left out.
    rows = wide(s.gather(table, rows_at(table, 0, ids)[0]))
    rows = rows if weights is None else rows * along(wide(weights), 0, 2)
    if mode == 2:  # Eager starts from a bag's first row, and takes a later one where it is larger, which NaN is not.
        at = s.iota(length, ids.device)
        first = scattered(filled(length, TensorType((bags + 1,), torch.int64, ids.device)), [bag], at, "min")
        rows = e.where(is_nan(rows) & along(e.ne(s.gather(first, [bag]), at), 0, 2), -math.inf, rows)
    empty = filled(0, TensorType((bags + 1, width), rows.dtype, rows.device))
    target: Target = [s.broadcast_to(along(bag, 0, 2), rows.shape), 1]
    pooled = _reduced_into(empty, target, rows, ("sum", "mean", "amax")[mode], include_self=mode == 0)
    return s.slice_of(pooled, 0, 0, bags), None, None, None
