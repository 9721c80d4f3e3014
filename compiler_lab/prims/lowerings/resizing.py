"""Resizing and sampling images. Each pixel of the result is a weighted sum of a few that it gathers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size, hint
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.layouts import is_by_rows
from compiler_lab.prims.lowerings.helpers import (
    NoLowering,
    as_tensor,
    aten,
    joined,
    lowers,
    positions,
    reduced,
    to,
    wide,
    with_window,
)
from compiler_lab.prims.lowerings.indexing import replacing, spread
from compiler_lab.prims.reductions import MOST_UNROLLED

Scale = float | None  # The factor that the caller gave, which then stands in for the ratio of the sizes.
Taps = list[tuple[Value, Any]]  # Positions along one dimension, each with its weight, which is a tensor or 1.
_MOST_LOOKED_UP = 5 * MOST_UNROLLED  # Terms of one pixel's gradient that are written out.


def _step(size: Size, count: Size, scale: Scale, like: Value, corners: bool = False) -> Value:
    """The distance in the input between two neighbours of the result. It is rounded as eager rounds it."""
    if corners:
        size, count = size - 1, sizes.maximum(count - 1, 1)
    elif scale:
        return as_tensor(1 / scale, like.dtype, like.device)
    return as_tensor(size, like.dtype, like.device) / count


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


def _weighted(x: Value, weight: Any) -> Value:
    return x * weight if isinstance(weight, Value) else x


def _blend(taps: dict[int, Taps], read: Callable[[dict[int, Value]], Value], at: dict[int, Value]) -> Value:
    """The weighted sum over every choice of one tap for each dimension. `at` holds the choices so far."""
    if (dim := next((dim for dim in taps if dim not in at), None)) is None:
        return read(at)
    terms = [_weighted(_blend(taps, read, at | {dim: position}), weight) for position, weight in taps[dim]]
    return sum(terms[1:], terms[0])


def _rounded_once(a: Value, b: Value, c: float) -> Value:
    """`a * b + c` as eager's fused multiply-add gives it. In a large image, a second rounding would move weights."""
    return to(to(a, torch.float64) * to(b, torch.float64) + c, a.dtype)


def _taps(mode: str, shape: Sequence[Size], dim: int, size: Size, corners: bool, scale: Scale, like: Value) -> Taps:
    """Where the elements of a result of this shape come from, along a dimension that had `size`."""
    at, count = positions(shape, dim, like.device), shape[dim]
    is_nearest, is_ratio = mode.startswith("nearest"), corners or scale is None
    if count == size and (is_ratio or scale == 1):
        return [(at, 1)]
    if is_nearest and count == 2 * size and (is_ratio or scale == 2):
        return [(e.quotient(at, 2), 1)]
    if not is_ratio and (hint(count) == hint(size) or (is_nearest and hint(count) == 2 * hint(size) and scale != 2)):
        raise NoLowering  # Some of eager's kernels ignore the scale at these sizes, and others do not.
    at = to(at, torch.float32 if is_nearest else like.dtype)
    step = _step(size, count, scale, at, corners)
    if is_nearest:
        return [(to(e.floor((at + 0.5 if mode == "nearest-exact" else at) * step), torch.int64), 1)]
    source = at * step if corners else _rounded_once(at + 0.5, step, -0.5)
    return _cubic_taps(source) if mode == "cubic" else _linear_taps(e.maximum(source, 0))


def _settings(mode: str, rank: int, options: Sequence[Any]) -> tuple[bool, list[Scale]]:
    """Whether corners are aligned, and a scale for each dimension of the tensor."""
    corners, *scales = (False, *options) if mode.startswith("nearest") else options
    return corners, [None, None, *scales, *[None] * rank]


def _resize(mode: str, out: TensorType, x: Value, output_size: Any, *options: Any) -> Value:
    if not mode.startswith("nearest"):
        if not x.dtype.is_floating_point:
            raise NoLowering
        x = wide(x)
    corners, scales = _settings(mode, x.ndim, options)
    for dims in _in_turn(x, out):
        shape = tuple(out.shape[dim] if dim in dims else size for dim, size in enumerate(x.shape))
        taps = {dim: _taps(mode, shape, dim, x.shape[dim], corners, scales[dim], x) for dim in dims}
        x = _blend(taps, partial(_read, x, shape), {})
    return x


def _in_turn(x: Value, out: TensorType) -> list[Sequence[int]]:
    """A CPU gathers along a row an element at a time, so it does that apart, while there are fewest rows."""
    *others, last = sides = range(2, x.ndim)
    if not others or not is_by_rows(x):
        return [sides]
    grows = hint(sizes.product(out.shape[2:-1])) > hint(sizes.product(x.shape[2:-1]))
    return [[last], others] if grows else [others, [last]]


def _read(x: Value, shape: Sequence[Size], at: dict[int, Value]) -> Value:
    """`gather` clamps, which repeats the border."""
    return s.gather(x, [s.broadcast_to(at[dim], shape) if dim in at else dim for dim in range(x.ndim)])


def _resize_backward(
    mode: str, out: TensorType, grad: Value, output_size: Any, input_size: Any, *options: Any
) -> Value:
    scatters = is_by_rows(grad)  # A CPU would look up an element at a time, and scatters whole rows quickly.
    grad, (corners, scales) = wide(grad), _settings(mode, grad.ndim, options)
    for dim in range(2, grad.ndim):
        size, count = out.shape[dim], grad.shape[dim]
        factor = sizes.exact_quotient(count, size)
        if factor in (1, 2, 4) and scales[dim] in (None, factor) and (factor == 1 or mode.startswith("nearest")):
            terms = reduced(s.windows(grad, dim, size, factor, factor, 1), "sum", [grad.ndim])
            grad = s.reshape_to(terms, terms.shape[:-1])
        elif not scatters and (found := _looked_up(mode, grad, dim, size, corners, scales[dim])) is not None:
            grad = found
        else:
            taps = _taps(mode, grad.shape, dim, size, corners, scales[dim], grad)
            at = joined([with_window(at) for at, _ in taps], grad.ndim - dim)
            terms = joined([with_window(_weighted(grad, weight)) for _, weight in taps], grad.ndim)
            grad = spread(terms, dim, size, at)
    return grad


def _looked_up(mode: str, grad: Value, dim: int, size: Size, corners: bool, scale: Scale) -> Value | None:
    """Each pixel sums the gradients of those that read it. They are neighbours, since a resize keeps the order.

    Its window is found in real numbers, with a margin for rounding. The taps then say who in it really read the pixel.
    """
    count = grad.shape[dim]
    if not (isinstance(size, int) and isinstance(count, int) and min(size, count) > 1):
        return None
    step = (size - 1) / (count - 1) if corners else 1 / scale if scale else size / count
    before = 0.5 * (mode != "nearest" and not corners)  # The source of `n` is `(n + before) * step - after`.
    after, margin = before * (mode != "nearest-exact"), count * 2**-20
    if count * step > size + 1e-9:  # A scale that does not suit the sizes sends any number to the last pixel.
        return None
    taps = _taps(mode, (count,), 0, size, corners, scale, grad)
    reach, width = len(taps) // 2, int((len(taps) + after) / step + 2 * margin) + 1
    shape = (*grad.shape[:dim], size, *grad.shape[dim + 1 :], width)
    pixel = positions(shape, dim, grad.device)
    first = e.floor((to(pixel, torch.float64) + (after - reach)) / step + (1 - before - margin))
    which = e.where(pixel > reach, to(first, torch.int64), 0) + positions(shape, grad.ndim, grad.device)
    hits = [e.eq(e.minimum(e.maximum(s.gather(at, [which]), 0), size - 1), pixel) for at, _ in taps]
    terms = s.gather(grad, replacing(grad, dim, s.broadcast_to(which, shape)))
    if len(taps) > 1:
        weights = (e.where(hit, s.gather(weight, [which]), 0) for hit, (_, weight) in zip(hits, taps, strict=True))
        terms = terms * reduce(e.add, weights)
    terms = e.where(reduce(e.or_, hits) & (which < count), terms, 0)
    piece = MOST_UNROLLED if width <= _MOST_LOOKED_UP else width  # Pieces are written out, and need no loop.
    pieces = (s.slice_of(terms, grad.ndim, at, min(piece, width - at)) for at in range(0, width, piece))
    return s.reshape_to(reduce(e.add, map(_window_sum, pieces)), shape[:-1])


_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}
for _name, _mode in _MODES.items():
    lowers(getattr(aten, _name).default)(partial(_resize, _mode))
    lowers(getattr(aten, f"{_name}_backward").default)(partial(_resize_backward, _mode))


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
        if padding == _ZEROS and mode != _CUBIC and (x.device.type == "cuda" or x.ndim == 5):
            source = e.where(e.abs_(source) < 2**31, source, -100)  # To those kernels, NaN and inf are outside.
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
