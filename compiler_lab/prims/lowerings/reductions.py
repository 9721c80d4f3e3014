"""Reductions and scans. All are made of sums, products, maxima and minima."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import (
    aten,
    count,
    dim_of,
    dims_of,
    is_nan,
    lowers,
    mean,
    positions,
    reduced,
    to,
    truth,
    wide,
)
from compiler_lab.prims.reductions import MOST_UNROLLED

Dims = int | Sequence[int] | None


@lowers(aten.sum)
def sum_(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _from_zero(reduced(to(x, out.dtype), "sum", dims := dims_of(dims, x)), count(x, dims))


def _from_zero(total: Value, terms: Size) -> Value:
    """A short sum is written out with no accumulator. Eager's starts from 0, so it is never -0."""
    is_short = isinstance(terms, int) and terms <= MOST_UNROLLED
    return total + 0 if is_short and total.dtype.is_floating_point else total


@lowers(aten.prod)
def prod(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    """Factors that balance in eager's order may overflow in ours, so they are given the range of float64."""
    x = to(x, out.dtype)
    return reduced(to(x, torch.float64) if x.dtype.is_floating_point else x, "prod", dims_of(dims, x))


@lowers(aten.mean)
def mean_(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _from_zero(mean(wide(x, out.dtype), dims := dims_of(dims, x)), count(x, dims))


@lowers(aten.amax, aten.max.default)
def amax(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reduced(x, "max", dims_of(dims, x))


@lowers(aten.amin, aten.min.default)
def amin(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reduced(x, "min", dims_of(dims, x))


def _dims_or_none(dims: Dims, x: Value) -> tuple[int, ...]:
    """For `any` and `all`, an empty list means no dimension."""
    return () if isinstance(dims, list | tuple) and not dims else dims_of(dims, x)


@lowers(aten.any, aten._is_any_true)
def any_(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return reduced(truth(x), "max", _dims_or_none(dims, x))


@lowers(aten.all, aten._is_all_true)
def all_(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ~truth(reduced(~truth(x), "max", _dims_or_none(dims, x)))


def extreme(x: Value, kind: str, dim: int | None) -> tuple[Value, Value]:
    """The largest or smallest element, and the first position that holds it. NaN wins."""
    if dim is None or x.ndim == 0:
        x, dim = s.reshape_to(x, (x.type.numel,)), 0
    dim = dim_of(dim, x)
    best = to(reduced(x, kind, [dim]), x.dtype)
    hit = e.eq(x, best) | is_nan(x) if x.dtype.is_floating_point else e.eq(x, best)
    return best, reduced(e.where(hit, positions(x.shape, dim, x.device), x.shape[dim] - 1), "min", [dim])


lowers(aten.max.dim)(lambda out, x, dim, keepdim=False: extreme(x, "max", dim))
lowers(aten.min.dim)(lambda out, x, dim, keepdim=False: extreme(x, "min", dim))
lowers(aten.argmax)(lambda out, x, dim=None, keepdim=False: extreme(x, "max", dim)[1])
lowers(aten.argmin)(lambda out, x, dim=None, keepdim=False: extreme(x, "min", dim)[1])


@lowers(aten.logsumexp.default)
def logsumexp(out: TensorType, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    x, dims = wide(x, out.dtype), dims_of(dims, x)
    top = reduced(x, "max", dims)
    shift = e.where(e.eq(e.abs_(top), math.inf), 0, top)
    return e.log(reduced(e.exp(x - shift), "sum", dims)) + shift


@lowers(aten.linalg_vector_norm)
def vector_norm(
    out: TensorType, x: Value, order: Any = 2, dims: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    return norm(wide(x, out.dtype), order, dims_of(dims, x))


def norm(x: Value, order: float, dims: Sequence[int]) -> Value:
    if order == 0:
        return reduced(to(e.ne(x, 0), x.dtype), "sum", dims)
    if abs(order) == math.inf or count(x, dims) == 1:
        return reduced(e.abs_(x), "max" if order > 0 else "min", dims)
    if order == 1:
        return reduced(e.abs_(x), "sum", dims)
    if order == 2:
        return e.sqrt(reduced(x * x, "sum", dims))
    return e.pow_(reduced(e.pow_(e.abs_(x), order), "sum", dims), 1 / order)


def _scan(out: TensorType, x: Value, kind: str, dim: int) -> Value:
    x = to(x, out.dtype)
    if x.ndim == 0 or x.shape[dim] == 1 or x.type.numel == 0:
        return x
    return s.scan(wide(x) if x.dtype.is_floating_point else to(x, torch.int64), kind, dim % x.ndim)


lowers(aten.cumsum)(lambda out, x, dim, dtype=None: _scan(out, x, "sum", dim))


@lowers(aten.cumprod)
def cumprod(out: TensorType, x: Value, dim: int, dtype: Any = None) -> Value:
    """A float32 product is kept in float64. On the CPU eager's is too, so that it comes back from an underflow.

    A GPU multiplies neighbours first. Near 1, `(1 + a) * (1 + b)` would lose all of `a * b`, and those losses add up.
    """
    if out.dtype == torch.float32:
        x, out = to(x, out.dtype), replace(out, dtype=torch.float64)
    return _scan(out, x, "prod", dim)


def _running_extreme(out: Any, x: Value, kind: str, dim: int) -> tuple[Value, Value | None]:
    """The best so far, and the last position that held it. NaN wins."""
    best = to(_scan(out[0], x, kind, dim), x.dtype)
    if x.ndim == 0:
        return best, None
    here = e.where(e.eq(x, best) | is_nan(x), positions(x.shape, dim % x.ndim, x.device), 0)
    return best, _scan(out[1], here, "max", dim)


lowers(aten.cummax.default)(lambda out, x, dim: _running_extreme(out, x, "max", dim))
lowers(aten.cummin.default)(lambda out, x, dim: _running_extreme(out, x, "min", dim))


@lowers(aten.aminmax)
def aminmax(out: Any, x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(out, x, dim), amax(out, x, dim)


@lowers(aten.nansum)
def nansum(out: TensorType, x: Value, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return sum_(out, e.where(is_nan(x), 0, x), dims)


lowers(aten.count_nonzero)(lambda out, x, dims=None: sum_(out, truth(x), dims))
