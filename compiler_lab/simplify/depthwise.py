"""A depthwise convolution as a sum over windows, which fuses with its neighbours as a pool does.

    conv2d(x, w, groups=channels)   ->   sum(windows(pad(x)) * w)

It has no use for the tensor cores, and few terms for each element, so its time goes to memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler_lab.ir.sizes import hint, product
from compiler_lab.ir.strides import ALIGNMENT
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import along, padded, positions, reduced, settle, wide
from compiler_lab.prims.lowerings.views import flip
from compiler_lab.prims.reductions import MOST_UNROLLED
from compiler_lab.simplify.convolution_calls import for_each, gradient_of_bias, gradients_by, window_count

RULE = "depthwise-as-sum"
REASON = "Each channel is a short sum over windows, which a kernel computes together with its neighbours."

_FEW_CHANNELS = 64  # For which cuDNN has only slow kernels.


def _applies(x: Value, weight: Value, transposed: bool, groups: int) -> bool:
    is_fixed = all(isinstance(size, int) for size in weight.shape)
    if transposed or not is_fixed or not 1 < groups == x.shape[1] == weight.shape[0]:
        return False
    if x.ndim == 4 and innermost(x) == 1 and groups % ALIGNMENT and groups > _FEW_CHANNELS:
        return False  # Without wide loads, cuDNN's is quicker.
    return hint(product(weight.shape[2:])) <= MOST_UNROLLED and x.dtype.is_floating_point and hint(x.type.numel) > 0


def forward(op: Extern, target: Target, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value | None:
    stride, padding, dilation, transposed, _, groups = settings
    if not _applies(x, weight, transposed, groups):
        return None
    total = _weighted_windows(x, weight, *(for_each(each, x.ndim - 2) for each in (stride, padding, dilation)))
    total = total if bias is None else total + along(wide(bias), 1, x.ndim)
    return settle(total, current().replaced_type)  # type: ignore[no-any-return]


def backward(op: Extern, target: Target, gradient: Value, x: Value, weight: Value, *settings: Any) -> Any:
    """With no stride, the image's gradient is such a sum too. The weights' stays with the library."""
    _, stride, padding, dilation, transposed, _, groups, (of_x, of_weight, of_bias) = settings
    if not (of_x and set(stride) == {1} and _applies(x, weight, transposed, groups)):
        return None
    gaps = for_each(dilation, x.ndim - 2)
    sides = zip(gaps, weight.shape[2:], for_each(padding, len(gaps)), strict=True)
    borders = [gap * (size - 1) - border for gap, size, border in sides]
    flipped = flip(weight.type, weight, range(2, x.ndim))
    return (
        settle(_weighted_windows(gradient, flipped, [1] * len(gaps), borders, gaps), x.type),
        gradients_by(op, gradient, x, weight, *settings[:-1], [False, True])[1] if of_weight else None,
        gradient_of_bias(target, gradient) if of_bias else None,
    )


def _weighted_windows(x: Value, weight: Value, *settings: Sequence[Any]) -> Value:
    rank, inside = x.ndim, None
    windows = list(zip(range(2, rank), weight.shape[2:], *settings, strict=True))
    counts = [window_count(x.shape[dim], *window) for dim, *window in windows]
    shape = (*x.shape[:2], *counts, *weight.shape[2:])
    for (dim, size, step, border, gap), count in zip(windows, counts, strict=True):
        if hint(border) > 0:
            at = positions(shape, dim, x.device) * step + positions(shape, dim + rank - 2, x.device) * gap - border
            inside = (at >= 0) & (at < x.shape[dim]) & (True if inside is None else inside)
        x = s.windows(padded(x, dim, border, border, 0), dim, count, step, size, gap)
    terms = wide(x) * wide(s.reshape_to(weight, (shape[1], *[1] * (rank - 2), *weight.shape[2:])))
    terms = terms if inside is None else e.where(inside, terms, 0)  # An infinite weight must not meet the padding.
    return s.reshape_to(reduced(terms, "sum", range(rank, len(shape))), shape[:rank])
