"""Softmax and the normalisation layers."""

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
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import along, aten, dims_of, lowers, mean, reduced, to, wide
from compiler_lab.prims.lowerings.statistics import variance


@lowers(aten._softmax)
def softmax(out: TensorType, x: Value, dim: int, half_to_float: bool = False) -> Value:
    x, dims = wide(x), dims_of(dim, x)
    weights = e.exp(x - reduced(x, "max", dims))
    return weights * (1 / reduced(weights, "sum", dims))


@lowers(aten._safe_softmax)
def safe_softmax(out: TensorType, x: Value, dim: int, dtype: Any = None) -> Value:
    """Zeros for a row that is masked out entirely."""
    x = wide(to(x, out.dtype))
    return e.where(e.eq(reduced(x, "max", dims_of(dim, x)), -math.inf), 0, softmax(out, x, dim))


@lowers(aten._log_softmax)
def log_softmax(out: TensorType, x: Value, dim: int, half_to_float: bool = False) -> Value:
    x, dims = wide(x), dims_of(dim, x)
    shifted = x - reduced(x, "max", dims)
    return shifted - e.log(reduced(e.exp(shifted), "sum", dims))


def _standardised(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1 along `dims`, its mean, and the reciprocal of its deviation."""
    centre, scale = mean(x, dims), e.rsqrt(variance(x, dims) + eps)
    return (x - centre) * scale, centre, scale


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * to(weight, x.dtype)
    return x if bias is None else x + to(bias, x.dtype)


def _per_channel(vector: Value | None, x: Value) -> Any:
    return None if vector is None else along(to(vector, x.dtype), 1, x.ndim)


@lowers(aten.native_layer_norm)
def layer_norm(out: Any, x: Value, shape: Sequence[Size], weight: Any, bias: Any, eps: float) -> tuple[Value, ...]:
    y, centre, scale = _standardised(wide(x), range(x.ndim - len(shape), x.ndim), eps)
    return _affine(y, weight, bias), centre, scale


@lowers(aten._fused_rms_norm)
def rms_norm(out: Any, x: Value, shape: Sequence[Size], weight: Any, eps: float | None) -> tuple[Value, Value]:
    x = wide(x)
    squares = mean(x * x, range(x.ndim - len(shape), x.ndim))
    scale = e.rsqrt(squares + (torch.finfo(x.dtype).eps if eps is None else eps))
    return _affine(x * scale, weight, None), scale


@lowers(aten.native_group_norm)
def group_norm(
    out: Any, x: Value, weight: Any, bias: Any, batch: Size, channels: Size, pixels: Size, groups: int, eps: float
) -> tuple[Value, ...]:
    grouped = s.reshape_to(wide(x), (batch, groups, channels // groups, pixels))
    y, centre, scale = _standardised(grouped, (2, 3), eps)
    if x.ndim > 2 and innermost(x) == 1:  # A scale and a shift for each channel keep the groups out of the inner loop.
        shape, kept = (*grouped.shape[:3], 1), (batch, channels, *[1] * (x.ndim - 2))
        moments = (centre, variance(grouped, (2, 3)))
        centres, spreads = (s.reshape_to(s.broadcast_to(moment, shape), kept) for moment in moments)
        scales = _affine(e.rsqrt(spreads + eps), _per_channel(weight, y := wide(x)), None)
        return y * scales + _affine(-centres * scales, None, _per_channel(bias, y)), centre, scale
    y = s.reshape_to(y, x.shape)
    return _affine(y, _per_channel(weight, y), _per_channel(bias, y)), centre, scale


def _all_but_channels(x: Value) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@lowers(aten.native_batch_norm, aten.cudnn_batch_norm)
def batch_norm(
    out: Any, x: Value, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> tuple[Value | None, ...]:
    x = wide(x)
    if training:
        centre, spread = (s.reshape_to(f(x, _all_but_channels(x)), x.shape[1:2]) for f in (mean, variance))
    else:
        centre, spread = to(means, x.dtype), to(variances, x.dtype)
    scale = e.rsqrt(spread + eps)
    y = (x - _per_channel(centre, x)) * _per_channel(_affine(scale, weight, None), x)
    return (_affine(y, None, _per_channel(bias, x)), centre, scale, None)[: len(out)]


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_of_the_batch(out: Any, x: Value, weight: Any, bias: Any, *settings: Any) -> tuple[Value | None, ...]:
    return batch_norm(out, x, weight, bias, None, None, *settings)


@lowers(aten._native_batch_norm_legit_functional)
def batch_norm_with_update(
    out: Any, x: Value, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> tuple[Value | None, ...]:
    y, centre, scale = batch_norm(out[:3], x, weight, bias, means, variances, training, momentum, eps)
    if not training:
        return y, centre, scale, means, variances
    assert centre is not None
    unbiased = s.reshape_to(variance(x, _all_but_channels(x), correction=1), centre.shape)
    pairs = ((means, centre), (variances, unbiased))
    return y, centre, scale, *(to(old, new.dtype) * (1 - momentum) + new * momentum for old, new in pairs)
