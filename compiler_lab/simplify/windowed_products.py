"""A small convolution, or one with few channels, as a generated product that gathers its windows as it goes.

    conv2d(x, w)   ->   w [out, in * window] @ windows(pad(x)) [in * window, pixels]

The library would transpose the image and its result, pad the channels, and take a call of its own. Here the windows are
never stored, and what follows joins the kernel. They are loaded an element at a time, so a large one stays with cuDNN.
"""

from __future__ import annotations

import math
from typing import Any

from compiler_lab.ir.graph import Graph, TensorType
from compiler_lab.ir.sizes import hint, product
from compiler_lab.ir.strides import ALIGNMENT, row_major
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import padded
from compiler_lab.prims.products import WIDEST, of_windows, spare_time
from compiler_lab.simplify.convolution_calls import (
    for_each,
    is_a_network,
    suits_tensor_cores,
    with_bias,
)

RULE = "windowed-products"
REASON = "It is small or has few channels, so a generated product gathers its windows, and nothing is transposed."

# Measured on an H200.
_GATHERING, _MASKING = 40, 15  # Instructions for each 16-bit element of a window, and for each side with padding,
_WIDELY, _IN_FULL = 8, 220  # for one that wide loads fetch, and for a float32 one and 32 channels of the result.
_STEP, _DEPTH = 1.0, 32  # Microseconds for which one program waits for so many rows of windows.
_LIBRARY_KERNELS, _LIBRARY_PASSES = 4, 2.5  # With its transposes.
_PLAINLY = 4  # Instructions for each multiplication, where the library has no kernel for the tensor cores.
_IN_TURN = 0.1  # Microseconds for each term of a long window, which the library takes for one group after another.
_FEW_CHANNELS, _LONGEST_SIDE = 4, 32


def forward(graph: Graph, op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any) -> Any:
    *steps, transposed, _, groups = settings
    stride, padding, dilation = (for_each(each, x.ndim - 2) for each in steps)
    channels, window = hint(current().replaced_type.shape[1]) // groups, weight.shape[2:]
    is_fixed = all(isinstance(size, int) for size in weight.shape) and hint(x.type.numel) > 0
    if not (target.our_products and is_fixed and suits_tensor_cores(target, x) and 1 < channels <= WIDEST):
        return None
    if transposed:  # Its windows would need padding that it does not have, which an infinite weight makes NaN.
        return None
    in_a_network = is_a_network(graph)
    if not _repays(target, x, weight, groups, padding, in_a_network, spare_time(graph, target)):
        return None
    filters, windows = s.reshape_to(weight, (groups, channels, x.shape[1] // groups, *window)), x
    for dim, size, step, border, gap in zip(range(2, x.ndim), window, stride, padding, dilation, strict=True):
        windows = padded(windows, dim, border, border, 0)
        windows = s.windows(windows, dim, current().replaced_type.shape[dim], step, size, gap)
    by_channels = _goes_by_channels(x, groups)
    return with_bias(_multiplied(filters, windows, by_channels, in_a_network or by_channels), bias)


def _goes_by_channels(x: Value, groups: int) -> bool:
    return innermost(x) == 1 and x.dtype.itemsize == 2 and x.shape[1] // groups % ALIGNMENT == 0


def _multiplied(filters: Value, windows: Value, by_channels: bool, is_channels_last: bool) -> Value:
    """`by_channels` says that those run along the image's memory, and `is_channels_last` that the result's should."""
    (batch, _, *sides), (groups, channels, depth, *window) = current().replaced_type.shape, filters.shape
    rank, terms, pixels = len(window), depth * product(window), batch * product(sides)

    def in_order(channel: int, first: int) -> tuple[int, ...]:
        places = range(first, first + rank)
        return (*places, channel) if by_channels else (channel, *places)

    filters = s.reshape_to(s.permute_to(filters, (0, 1, *in_order(2, 3))), (groups, channels, terms))
    windows = s.reshape_to(windows, (batch, groups, depth, *sides, *window))
    windows = s.permute_to(windows, (1, *in_order(2, 3 + rank), 0, *range(3, 3 + rank)))
    a, b = filters, s.reshape_to(windows, (groups, terms, pixels))
    if is_channels_last:
        a, b = s.permute_to(b, (0, 2, 1)), s.permute_to(a, (0, 2, 1))
    shape = (groups, a.shape[1], b.shape[2])
    result = current().emit(of_windows(), (a, b), {}, TensorType(shape, a.dtype, a.device, row_major(shape)))
    if is_channels_last:
        result = s.reshape_to(s.permute_to(result, (1, 0, 2)), (batch, *sides, groups * channels))
        return s.permute_to(result, (0, rank + 1, *range(1, rank + 1)))
    return s.permute_to(s.reshape_to(result, (groups * channels, batch, *sides)), (1, 0, *range(2, rank + 2)))


def _repays(
    target: Target, x: Value, weight: Value, groups: int, padding: Any, in_a_network: bool, spare: float
) -> bool:
    """In a network the library needs no transposes, and keeps all but those for which it has only plain kernels."""
    result, window = current().replaced_type, [*map(hint, weight.shape[2:])]
    channels, terms = hint(result.shape[1]) // groups, hint(x.shape[1]) // groups * math.prod(window)
    has_few = hint(x.shape[1]) <= _FEW_CHANNELS
    is_plain = max(window) > _LONGEST_SIDE or (groups > 1 and max(window) == 1) or (has_few and x.dtype.itemsize == 2)
    is_wide = _goes_by_channels(x, groups)
    if not (is_plain if in_a_network or is_wide else has_few or innermost(x) > 1) or terms == 1:
        return False
    if (pixels := hint(result.numel) // channels) == groups:
        return False
    each = (_WIDELY if is_wide else _GATHERING + _MASKING * sum(hint(n) > 0 for n in padding)) * -(-channels // 128)
    each, steps = each if x.dtype.itemsize == 2 else _IN_FULL * -(-channels // 32), -(-terms // _DEPTH)
    moving = (x.type.bytes + result.bytes) / target.bytes_rate
    ours = max(steps * _STEP, pixels * steps * _DEPTH * each / target.operations_rate, moving)
    multiplying = is_plain * _PLAINLY * pixels * -(-channels // 32) * 32 * terms / target.operations_rate
    multiplying += (max(window) > _LONGEST_SIDE) * groups * terms * _IN_TURN
    launching = (_LIBRARY_KERNELS - 1) * target.launch_time * isinstance(result.numel, int)  # Otherwise it may grow.
    return bool(ours < launching + _LIBRARY_PASSES * moving + multiplying + spare)
