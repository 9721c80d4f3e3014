"""Pooling, as a reduction over windows, and nearest-neighbour resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.lowerings.helpers import (
    NoLowering,
    aten,
    filled,
    is_nan,
    lowers,
    mean,
    padded,
    positions,
    reduced,
    to,
    wide,
)


@dataclass(frozen=True)
class Window:
    """How one dimension is pooled."""

    dim: int
    count: Size
    size: int
    step: int
    padding: int
    gap: int


def _windows(out: TensorType, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[Window]:
    def each(numbers: Any) -> list[int]:
        numbers = [numbers] if isinstance(numbers, int) else list(numbers)
        return numbers * rank if len(numbers) == 1 else numbers

    dims = range(len(out.shape) - rank, len(out.shape))
    settings = zip(dims, *map(each, (kernel, stride or kernel, padding, dilation)), strict=True)
    return [Window(dim, out.shape[dim], *rest) for dim, *rest in settings]


def _unfolded(x: Value, windows: Sequence[Window], border: Any) -> Value:
    """`x` with a new last dimension for each window, and `border` wherever one sticks out."""
    for w in windows:
        needed = (w.count - 1) * w.step + (w.size - 1) * w.gap + 1
        x = padded(x, w.dim, w.padding, sizes.maximum(needed - w.padding - x.shape[w.dim], 0), border)
        x = s.windows(x, w.dim, w.count, w.step, w.size, w.gap)
    return x


def _max_pool(
    out: Any,
    rank: int,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> tuple[Value, Value]:
    windows, inside = _windows(out[0], rank, kernel, stride, padding, dilation), range(x.ndim, x.ndim + rank)
    values = _unfolded(x, windows, -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min)
    best = to(reduced(values, "max", inside), x.dtype)

    # The position of the first maximum in each window, or of its last NaN.
    area = sizes.product(x.shape[-rank:])
    plane = s.reshape_to(s.iota(area, x.device), (*[1] * (x.ndim - rank), *x.shape[-rank:]))
    at = _unfolded(plane, windows, area)
    first = reduced(e.where(e.eq(values, best), at, area), "min", inside)
    if x.dtype.is_floating_point:
        first = e.where(is_nan(best), reduced(e.where(is_nan(values), at, 0), "max", inside), first)
    return best, first


lowers(aten.max_pool2d_with_indices)(lambda out, *args: _max_pool(out, 2, *args))
lowers(aten.max_pool3d_with_indices)(lambda out, *args: _max_pool(out, 3, *args))


def _average_pool(
    out: TensorType,
    rank: int,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: Any = None,
) -> Value:
    if not x.dtype.is_floating_point:
        raise NoLowering
    windows, x = _windows(out, rank, kernel, stride, padding), wide(x)
    total = s.reshape_to(reduced(_unfolded(x, windows, 0), "sum", range(x.ndim, x.ndim + rank)), out.shape)
    if divisor is None:
        divisor = 1
        for w in windows:
            divisor = _counted(w, x, out, count_padding, ceil) * divisor
    return total / to(divisor, x.dtype)  # type: ignore[no-any-return]


def _counted(w: Window, x: Value, out: TensorType, count_padding: bool, ceil: bool) -> Any:
    """How many places of each window along one dimension count towards its average."""
    if not ceil and (count_padding or w.padding == 0):
        return w.size
    margin = w.padding if count_padding else 0
    start = positions(out.shape, w.dim, x.device) * w.step - w.padding
    return e.minimum(start + w.size, x.shape[w.dim] + margin) - e.maximum(start, -margin)


lowers(aten.avg_pool2d)(lambda out, *args: _average_pool(out, 2, *args))
lowers(aten.avg_pool3d)(lambda out, *args: _average_pool(out, 3, *args))


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(out: TensorType, x: Value, output_size: Sequence[Size]) -> Value:
    """An average over a box is an average along each of its sides in turn."""
    x = wide(x)
    for dim in reversed(range(x.ndim - len(output_size), x.ndim)):
        size, count = x.shape[dim], out.shape[dim]
        shape = (*x.shape[:dim], count, *x.shape[dim + 1 :])
        if (width := sizes.exact_quotient(size, count)) is not None:
            x = mean(s.windows(x, dim, count, width, width, 1), [x.ndim])
        else:
            boxes = (*shape, sizes.ceil_divide(size, count) + 1)
            which = positions(boxes, dim, x.device)
            start, end = e.quotient(which * size, count), e.quotient((which + 1) * size + (count - 1), count)
            at = start + positions(boxes, x.ndim, x.device)
            taken = s.gather(x, [s.broadcast_to(at, boxes) if d == dim else d for d in range(x.ndim)])
            x = reduced(e.where(at < end, taken, 0), "sum", [x.ndim]) / to(end - start, x.dtype)
        x = s.reshape_to(x, shape)
    return x


def _nearest(out: TensorType, x: Value, scales: Sequence[float | None], shift: float) -> Value:
    coordinates: list[Value | int] = list(range(x.ndim))
    for dim in range(2, x.ndim):
        at, size, count = positions(out.shape, dim, x.device), x.shape[dim], out.shape[dim]
        scale = scales[dim - 2] if dim - 2 < len(scales) else None
        if count == size and shift == 0:
            source = at
        elif count == 2 * size and (shift == 0 or scale in (None, 2.0)):
            source = e.quotient(at, 2)
        else:  # Eager finds the source in float32, so we must too.
            ratio = 1 / scale if scale else filled(size, TensorType((), torch.float32, x.device)) / count
            source = to(e.floor((to(at, torch.float32) + shift) * ratio), torch.int64)
        coordinates[dim] = s.broadcast_to(source, out.shape)
    return s.gather(x, coordinates)


lowers(aten.upsample_nearest1d.default, aten.upsample_nearest2d.default, aten.upsample_nearest3d.default)(
    lambda out, x, size, *scales: _nearest(out, x, scales, 0.0)
)
lowers(*(getattr(aten, f"_upsample_nearest_exact{rank}d").default for rank in (1, 2, 3)))(
    lambda out, x, size, *scales: _nearest(out, x, scales, 0.5)
)
