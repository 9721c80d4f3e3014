"""Resizing and sampling images. Each pixel of the result is a weighted sum of a few that it gathers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size, hint
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import (
    NoLowering,
    as_tensor,
    aten,
    lowers,
    positions,
    reduced,
    to,
    wide,
)
from compiler_lab.prims.lowerings.indexing import replacing

Scale = float | None  # The factor that the caller gave, which then stands in for the ratio of the sizes.
Taps = list[tuple[Value, Any]]  # Positions along one dimension, each with its weight.


def _step(size: Size, count: Size, scale: Scale, like: Value, corners: bool = False) -> Value:
    """The distance in the input between two neighbours of the result. It is rounded as eager rounds it."""
    if corners:
        size, count = size - 1, sizes.maximum(count - 1, 1)
    elif scale:
        return as_tensor(1 / scale, like.dtype, like.device)
    return as_tensor(size, like.dtype, like.device) / count


def _nearest(out: TensorType, x: Value, scales: Sequence[Scale], shift: float) -> Value:
    coordinates: list[Value | int] = list(range(x.ndim))
    for dim in range(2, x.ndim):
        at, size, count = positions(out.shape, dim, x.device), x.shape[dim], out.shape[dim]
        scale = scales[dim - 2] if dim - 2 < len(scales) else None
        if count == size and scale in (None, 1.0):
            source = at
        elif count == 2 * size and scale in (None, 2.0):
            source = e.quotient(at, 2)
        elif scale and hint(count) in (hint(size), 2 * hint(size)):
            raise NoLowering  # Some of eager's kernels ignore the scale at these sizes, and others do not.
        else:
            at = to(at, torch.float32)
            source = to(e.floor((at + shift) * _step(size, count, scale, at)), torch.int64)
        coordinates[dim] = s.broadcast_to(source, out.shape)
    return s.gather(x, coordinates)


for _rank in (1, 2, 3):
    lowers(getattr(aten, f"upsample_nearest{_rank}d").default)(lambda out, x, _, *scales: _nearest(out, x, scales, 0))
    lowers(getattr(aten, f"_upsample_nearest_exact{_rank}d").default)(
        lambda out, x, _, *scales: _nearest(out, x, scales, 0.5)
    )


def _linear_taps(source: Value) -> Taps:
    left = e.floor(source)
    at = to(left, torch.int64)
    return [(at, 1 - (source - left)), (at + 1, source - left)]


def _cubic(distance: Value, a: float) -> Value:
    """Keys' kernel, at a distance of at most 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return e.where(distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a)


def _cubic_taps(source: Value) -> Taps:
    left = e.floor(source)
    at = to(left, torch.int64)
    return [(at + offset, _cubic(e.abs_(source - left - offset), -0.75)) for offset in (-1, 0, 1, 2)]


def _blend(taps: dict[int, Taps], read: Callable[[dict[int, Value]], Value], at: dict[int, Value]) -> Value:
    """The weighted sum over every choice of one tap for each dimension. `at` holds the choices so far."""
    if (dim := next((dim for dim in taps if dim not in at), None)) is None:
        return read(at)
    terms = [_blend(taps, read, at | {dim: position}) * weight for position, weight in taps[dim]]
    return sum(terms[1:], terms[0])


def _interpolate(out: TensorType, x: Value, corners: bool, scales: Sequence[Scale], cubic: bool) -> Value:
    if not x.dtype.is_floating_point:
        raise NoLowering
    x, taps = wide(x), {}
    for dim in range(2, x.ndim):
        size, count = x.shape[dim], out.shape[dim]
        scale = scales[dim - 2] if dim - 2 < len(scales) else None
        if hint(count) == hint(size) and scale not in (None, 1.0) and not corners:
            raise NoLowering  # As for the nearest neighbour.
        if count != size:
            at, step = to(positions(out.shape, dim, x.device), x.dtype), _step(size, count, scale, x, corners)
            source = at * step if corners else _rounded_once(at + 0.5, step, -0.5)
            taps[dim] = _cubic_taps(source) if cubic else _linear_taps(e.maximum(source, 0))

    def read(at: dict[int, Value]) -> Value:  # `gather` clamps, which repeats the border.
        return s.gather(x, [s.broadcast_to(at[dim], out.shape) if dim in at else dim for dim in range(x.ndim)])

    return _blend(taps, read, {}) if taps else x


def _rounded_once(a: Value, b: Value, c: float) -> Value:
    """`a * b + c` as eager's fused multiply-add gives it. In a large image, a second rounding would move weights."""
    return to(to(a, torch.float64) * to(b, torch.float64) + c, a.dtype)


lowers(aten.upsample_linear1d.default, aten.upsample_bilinear2d.default, aten.upsample_trilinear3d.default)(
    lambda out, x, _, corners, *scales: _interpolate(out, x, corners, scales, cubic=False)
)
lowers(aten.upsample_bicubic2d.default)(
    lambda out, x, _, corners, *scales: _interpolate(out, x, corners, scales, cubic=True)
)


def _antialiased(out: TensorType, x: Value, corners: bool, scales: Sequence[Scale], radius: int) -> Value:
    """The filter widens with the step, so each dimension is a reduction over a window."""
    if not x.dtype.is_floating_point:
        raise NoLowering
    x = wide(x)
    for dim in (3, 2):
        size, count = x.shape[dim], out.shape[dim]
        scale = scales[dim - 2] if dim - 2 < len(scales) else None
        if count == size:
            continue
        if hint(count) == hint(size):
            raise NoLowering
        widest = math.ceil(1 / scale) if scale and not corners else sizes.ceil_divide(size, sizes.maximum(count - 1, 1))
        shape = (*x.shape[:dim], count, *x.shape[dim + 1 :], 2 * radius * widest + 1)
        step = _step(size, count, scale, x, corners)
        centre, stretch = step * (to(positions(shape, dim, x.device), x.dtype) + 0.5), e.maximum(step, 1)
        at = e.maximum(to(centre - radius * stretch + 0.5, torch.int64), 0) + positions(shape, 4, x.device)
        distance = e.abs_((to(at, x.dtype) - centre + 0.5) / stretch)
        inside = (distance < radius) & (at < size)
        weights = e.where(inside, 1 - distance if radius == 1 else _cubic(distance, -0.5), 0)
        terms = s.gather(x, replacing(x, dim, s.broadcast_to(at, shape))) * (weights / _window_sum(weights))
        x = s.reshape_to(_window_sum(e.where(inside, terms, 0)), shape[:-1])
    return x


def _window_sum(x: Value) -> Value:
    return reduced(x, "sum", [x.ndim - 1])


lowers(aten._upsample_bilinear2d_aa.default)(lambda out, x, _, corners, *by: _antialiased(out, x, corners, by, 1))
lowers(aten._upsample_bicubic2d_aa.default)(lambda out, x, _, corners, *by: _antialiased(out, x, corners, by, 2))

_LINEAR, _NEAREST, _CUBIC = range(3)  # ATen's codes for the modes of `grid_sample`,
_ZEROS, _BORDER, _REFLECTION = range(3)  # and for what lies outside the image.


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(out: TensorType, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    x, taps = wide(x), {}
    for dim in range(2, x.ndim):
        size = as_tensor(x.shape[dim], x.dtype, x.device)
        column = s.slice_of(wide(grid), grid.ndim - 1, x.ndim - 1 - dim, 1)  # A point lists its last dimension first.
        unit = s.reshape_to(column, (out.shape[0], 1, *out.shape[2:])) + 1
        source = unit * ((size - 1) / 2) if corners else unit * (size / 2) - 0.5
        if mode == _CUBIC:
            moved = ((_inside(to(at, x.dtype), size, padding, corners), weight) for at, weight in _cubic_taps(source))
            taps[dim] = [(to(at, torch.int64), weight) for at, weight in moved]
        else:
            source = _inside(source, size, padding, corners)
            taps[dim] = _linear_taps(source) if mode == _LINEAR else [(to(e.round_(source), torch.int64), 1)]

    def read(at: dict[int, Value]) -> Value:
        value = s.gather(x, [0, 1, *(s.broadcast_to(at[dim], out.shape) for dim in taps)])
        for dim in taps:
            value = e.where((at[dim] >= 0) & (at[dim] < x.shape[dim]), value, 0)
        return value

    return _blend(taps, read, {})


def _inside(at: Value, size: Value, padding: int, corners: bool) -> Value:
    """A coordinate, brought into the image unless zeros surround it."""
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if corners else (-0.5, size)
        extra = e.rem(e.abs_(at - low), 2 * span)
        at = e.minimum(extra, 2 * span - extra) + low
    return e.where(at > 0, e.minimum(at, size - 1), 0)
