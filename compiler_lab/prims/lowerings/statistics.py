"""Variances and standard deviations.

Eager finds them by Welford's running update, in float64 on the CPU. That is exact for a row of equal numbers, and
precise for numbers that lie far from 0. Sums do as well if they are taken of the distances from a number nearby.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab.ir.sizes import hint
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import (
    as_tensor,
    aten,
    count,
    dims_of,
    lowers,
    mean,
    reduced,
    to,
    wide,
    with_kept,
)
from compiler_lab.prims.lowerings.reductions import Dims

LONGEST_ROW = 1 << 14  # One more sweep of a row this long finds it in registers or the cache.


def has_bits_to_spare(x: Value) -> bool:
    """Whether it was widened. Its sums are then far more precise than its elements."""
    return x.op is s.cast and x.args[0].dtype.itemsize < x.dtype.itemsize


def variance(x: Value, dims: Sequence[int], correction: Any = 0) -> Value:
    x, n = wide(x), count(x, dims)
    if x.type.numel == 0:
        return mean(x, dims)  # NaN, as 0 / 0.
    spread = x - x if n == 1 else with_kept(s.deviation(x, tuple(dims)), dims, x)
    if correction == 0:
        return spread
    if isinstance(n, int):
        return spread * (n / (n - correction) if n > correction else math.inf)
    return spread * (n / e.maximum(as_tensor(n, x.dtype, x.device) - correction, 0))


def _near_zero(x: Value, dims: Sequence[int]) -> Value:
    """`x` less one number for each row, which leaves its variance as it was."""
    is_on_cpu = x.device.type == "cpu"
    if x.type.numel in (0, 1) or (has_bits_to_spare(x) and (x.dtype == torch.float64 or not is_on_cpu)):
        return x
    if innermost(x) in dims and hint(count(x, dims)) <= LONGEST_ROW:  # Reading one element would undo its fusion.
        return x - reduced(x, "max", dims) if is_on_cpu else x
    first = x
    for dim in dims:
        first = s.slice_of(first, dim, 0, 1)
    return x - first


@lowers(aten.var.correction)
def var(out: Any, x: Value, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> Value:
    dims = dims_of(dims, x)
    return variance(_near_zero(wide(x), dims), dims, 1 if correction is None else correction)


@lowers(aten.std.correction)
def std(out: Any, x: Value, dims: Dims = None, **options: Any) -> Value:
    """The square of a deviation of 1e20 or 1e-25 needs float64. On a GPU, eager does without."""
    return e.sqrt(var(out, to(x, torch.float64) if x.device.type == "cpu" else x, dims, **options))


@lowers(aten.var_mean.correction)
def var_mean(out: Any, x: Value, dims: Dims = None, **options: Any) -> tuple[Value, Value]:
    return var(out, x, dims, **options), _mean_in_range(x, dims_of(dims, x))


@lowers(aten.std_mean.correction)
def std_mean(out: Any, x: Value, dims: Dims = None, **options: Any) -> tuple[Value, Value]:
    return std(out, x, dims, **options), _mean_in_range(x, dims_of(dims, x))


def _mean_in_range(x: Value, dims: Sequence[int]) -> Value:
    """A running mean cannot overflow, as a sum can."""
    return mean(to(x, torch.float64) if x.device.type == "cpu" else x, dims)
