"""Pooling, as a reduction over windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.layouts import innermost, is_by_rows
from compiler_lab.prims.lowerings.helpers import (
    aten,
    filled,
    is_nan,
    lowers,
    padded,
    positions,
    reduced,
    to,
    wide,
)
from compiler_lab.prims.lowerings.indexing import replacing, scattered
from compiler_lab.prims.reductions import MOST_UNROLLED

_Side = TypeVar("_Side")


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


def _sides(x: Value, each: Sequence[_Side]) -> Sequence[_Side]:
    """In the order to pool them. By rows, the first side takes whole vectors, and leaves less for the last."""
    return each if is_by_rows(x) else each[::-1]


def _unfolded(x: Value, windows: Sequence[Window], border: Any, may_repeat: bool = False) -> Value:
    """`x` with a new last dimension for each window, and `border` wherever one sticks out.

    If it `may_repeat` an element instead, as a maximum allows, it takes the edge again, which needs no mask.
    """
    for w in windows:
        needed = (w.count - 1) * w.step + (w.size - 1) * w.gap + 1
        after = sizes.maximum(needed - w.padding - x.shape[w.dim], 0)
        if may_repeat and w.gap == 1 and (w.padding, after) != (0, 0):
            shape = (*x.shape[: w.dim], needed, *x.shape[w.dim + 1 :])
            x = s.gather(x, replacing(x, w.dim, s.broadcast_to(positions(shape, w.dim, x.device) - w.padding, shape)))
        else:
            x = padded(x, w.dim, w.padding, after, border)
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
    windows = _windows(out[0], rank, kernel, stride, padding, dilation)
    turns = _in_turn(x, windows, pays=_shares_work(x, windows))
    slides = x.device.type == "cpu" and windows[-1].size > MOST_UNROLLED  # In a loop, only a mask keeps loads whole.
    return _largest(x, rank, *(partial(_unfolded, windows=some, may_repeat=not slides) for some in turns))


def _largest(x: Value, rank: int, *unfolds: Callable[..., Value]) -> tuple[Value, Value]:
    """Each window's maximum, and the position in the image of its first maximum or its last NaN.

    The windows may be unfolded a side at a time, in any order, since each maximum takes its position with it.
    """
    area, lowest = sizes.product(x.shape[-rank:]), -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    best, first = x, s.reshape_to(s.iota(area, x.device), (*[1] * (x.ndim - rank), *x.shape[-rank:]))
    for unfold in unfolds:
        values, at = unfold(best, border=lowest), to(unfold(first, border=area), _position_dtype(area))
        inside = range(x.ndim, values.ndim)
        best = to(reduced(values, "max", inside), x.dtype)
        first = reduced(e.where(e.eq(values, best), at, area), "min", inside)
        if x.dtype.is_floating_point:
            first = e.where(is_nan(best), reduced(e.where(is_nan(values), at, 0), "max", inside), first)
        best, first = (s.reshape_to(y, y.shape[: x.ndim]) for y in (best, first))
    return best, to(first, torch.int64)


def _position_dtype(area: Size) -> torch.dtype:
    """For positions in an image. Narrower ones are quicker to compare, and the backward saves them as they are."""
    return torch.int32 if isinstance(area, int) and area < 1 << 31 else torch.int64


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
    windows, x = _windows(out, rank, kernel, stride, padding), wide(x)
    total, can_unroll_sides = x, all(w.size <= MOST_UNROLLED for w in windows) and windows[-1].count != 1
    for some in _in_turn(x, windows, pays=can_unroll_sides or _shares_work(x, windows)):
        unfolded = _unfolded(total, some, 0)
        total = s.reshape_to(reduced(unfolded, "sum", range(x.ndim, unfolded.ndim)), unfolded.shape[: x.ndim])
    divisor = divisor or _counted(windows, x.type, out, count_padding, ceil)
    return total / to(divisor, x.dtype) if x.dtype.is_floating_point else e.quotient(total, divisor)


def _in_turn(x: Value, windows: Sequence[Window], pays: bool) -> list[Sequence[Window]]:
    """A sum or a maximum over a box is one along each side in turn. A small box is unrolled whole instead."""
    is_large = math.prod(w.size for w in windows) > MOST_UNROLLED
    return [[w] for w in _sides(x, windows)] if is_large and pays else [windows]


def _shares_work(x: Value, windows: Sequence[Window]) -> bool:
    """Whether the boxes overlap, on a CPU, where the work that is saved costs more than the passes through memory."""
    return x.device.type == "cpu" and any(w.step < w.size and w.count != 1 for w in windows)


def _counted(windows: Sequence[Window], image: TensorType, out: TensorType, count_padding: bool, ceil: bool) -> Any:
    """How many places of each window count towards its average."""
    area: Any = 1
    for w in windows:
        if not ceil and (count_padding or w.padding == 0):
            area = area * w.size
        else:
            margin, start = w.padding * count_padding, positions(out.shape, w.dim, out.device) * w.step - w.padding
            area = (e.minimum(start + w.size, image.shape[w.dim] + margin) - e.maximum(start, -margin)) * area
    return area


def _average_pool_backward(out: TensorType, rank: int, grad: Value, x: Value, *settings: Any) -> Value:
    kernel, stride, padding, ceil, count_padding, divisor = settings
    windows, grad = _windows(grad.type, rank, kernel, stride, padding), wide(grad)
    grad = grad / to(divisor or _counted(windows, out, grad.type, count_padding, ceil), grad.dtype)
    for w in windows:
        shape = (*grad.shape[: w.dim], out.shape[w.dim], *grad.shape[w.dim + 1 :], -(-w.size // w.step))
        place = positions(shape, w.dim, x.device) + w.padding
        which = e.quotient(place, w.step) - positions(shape, grad.ndim, x.device)
        covers = (which >= 0) & (which < w.count) & (place - which * w.step < w.size)
        terms = e.where(covers, s.gather(grad, replacing(grad, w.dim, s.broadcast_to(which, shape))), 0)
        grad = s.reshape_to(reduced(terms, "sum", [grad.ndim]), shape[:-1])
    return grad


lowers(aten.avg_pool2d)(lambda out, *args: _average_pool(out, 2, *args))
lowers(aten.avg_pool3d)(lambda out, *args: _average_pool(out, 3, *args))
lowers(aten.avg_pool2d_backward)(lambda out, *args: _average_pool_backward(out, 2, *args))
lowers(aten.avg_pool3d_backward)(lambda out, *args: _average_pool_backward(out, 3, *args))


def _adaptive_windows(x: Value, dim: int, count: Size, border: Any) -> tuple[Value, Any]:
    """`count` windows that cover `dim`, in a new last dimension, and their widths. Short ones end in `border`."""
    size = x.shape[dim]
    if (width := sizes.exact_quotient(size, count)) is not None:
        return s.windows(x, dim, count, width, width, 1), width
    shape = (*x.shape[:dim], count, *x.shape[dim + 1 :], _most_covered(size, count))
    start, end = _bounds(positions(shape, dim, x.device), size, count)
    at = s.broadcast_to(start + positions(shape, x.ndim, x.device), shape)
    return e.where(at < end, s.gather(x, replacing(x, dim, at)), border), end - start


def _most_covered(size: Size, count: Size) -> Size:
    """The most places that `_bounds` spans."""
    if isinstance(size, int) and isinstance(count, int):
        return (size + 2 * count - math.gcd(size, count) - 1) // count
    return sizes.ceil_divide(size, count) + 1


def _bounds(which: Value, size: Size, count: Size) -> tuple[Value, Value]:
    """Of one of `count` windows over `size` places. With the two swapped, of the windows that cover one place."""
    return e.quotient(which * size, count), e.quotient((which + 1) * size + (count - 1), count)


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(out: TensorType, x: Value, output_size: Sequence[Size]) -> Value:
    """An average over a box is an average along each of its sides in turn."""
    x = wide(x)
    for dim in _sides(x, range(x.ndim - len(output_size), x.ndim)):
        windows, width = _adaptive_windows(x, dim, out.shape[dim], 0)
        x = s.reshape_to(reduced(windows, "sum", [x.ndim]) / to(width, x.dtype), windows.shape[:-1])
    return x


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(out: Any, x: Value, output_size: Sequence[Size]) -> tuple[Value | None, Value | None]:
    if out[0].numel == 0:
        return None, None

    def unfold(dims: Sequence[int], y: Value, border: Any) -> Value:
        for dim in dims:
            y, _ = _adaptive_windows(y, dim, out[0].shape[dim], border)
        return y

    sides = range(x.ndim - len(output_size), x.ndim)
    turns = [[dim] for dim in sides] if x.device.type == "cpu" else [sides]
    return _largest(x, len(sides), *(partial(unfold, dims) for dims in turns))


def _adaptive_average_pool_backward(out: TensorType, rank: int, grad: Value) -> Value:
    """Each pixel looks up the windows over it. The last side goes first, while there is least to look up for."""
    grad = wide(grad)
    for dim in reversed(range(grad.ndim - rank, grad.ndim)):
        size, count = out.shape[dim], grad.shape[dim]
        shape = (*grad.shape[:dim], size, *grad.shape[dim + 1 :])
        if (width := sizes.exact_quotient(size, count)) is not None:
            which = s.broadcast_to(e.quotient(positions(shape, dim, grad.device), width), shape)
            grad = s.gather(grad, replacing(grad, dim, which)) / width
            continue
        start, end = _bounds(positions(grad.shape, dim, grad.device), size, count)
        shares, over = grad / to(end - start, grad.dtype), (*shape, _most_covered(count, size))
        first, past = _bounds(positions(over, dim, grad.device), count, size)
        which = s.broadcast_to(first + positions(over, grad.ndim, grad.device), over)
        terms = e.where(which < past, s.gather(shares, replacing(shares, dim, which)), 0)
        grad = s.reshape_to(reduced(terms, "sum", [grad.ndim]), shape)
    return grad


lowers(aten._adaptive_avg_pool2d_backward)(lambda out, grad, x: _adaptive_average_pool_backward(out, 2, grad))
lowers(aten._adaptive_avg_pool3d_backward)(lambda out, grad, x: _adaptive_average_pool_backward(out, 3, grad))


def to_the_maxima(out: TensorType, rank: int, grad: Value, x: Value, indices: Value) -> Value:
    """Each gradient, added where its window had its maximum. Channels that lie along memory stay so."""
    lead, area = out.shape[:-rank], sizes.product(out.shape[-rank:])
    if len(lead) == 2 and innermost(x) == 1:
        pixels = filled(0, TensorType((lead[0], area, lead[1]), out.dtype, out.device))
        return s.reshape_to(s.permute(scattered(pixels, [0, indices, 1], grad, "sum"), (0, 2, 1)), out.shape)
    planes = filled(0, TensorType((*lead, area), out.dtype, out.device))
    return s.reshape_to(scattered(planes, [*range(len(lead)), indices], grad, "sum"), out.shape)


lowers(aten.adaptive_max_pool2d_backward)(lambda out, *args: to_the_maxima(out, 2, *args))
lowers(aten.adaptive_max_pool3d_backward, aten.max_pool3d_with_indices_backward)(
    lambda out, grad, x, *args: to_the_maxima(out, 3, grad, x, args[-1])
)
