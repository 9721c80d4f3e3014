"""A small convolution, or one with few channels, as a generated product that gathers its windows as it goes.

    conv2d(x, w)   ->   w [out, in * window] @ windows(pad(x)) [in * window, pixels]

The library would transpose the image and its result, pad the channels, and take a call of its own. Here the windows are
never stored, and what follows joins the kernel. They are loaded an element at a time, so a large one stays with cuDNN.
"""

from __future__ import annotations

import math
from typing import Any

from compiler_lab.ir.graph import Graph, Node, TensorType
from compiler_lab.ir.sizes import hint, product
from compiler_lab.ir.strides import row_major
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import padded
from compiler_lab.prims.products import WIDEST, of_windows, spare_time
from compiler_lab.simplify.convolution_calls import FORWARD, flipped, for_each, suits_tensor_cores, with_bias

RULE = "windowed-products"
REASON = "It is small or has few channels, so a generated product gathers its windows, and nothing is transposed."

_MOST_CONVOLUTIONS = 3
_GATHERING = 14  # Instructions, for each element of a window.
_STEP, _DEPTH = 0.5, 32  # Microseconds for which one program waits for so many rows of windows.
_SHARES = {2: 0.25, 4: 0.06}  # Of the tensor cores' rate, by the bytes of an element.
_LIBRARY_KERNELS, _LIBRARY_PASSES = 4, 2.5  # With its transposes.


def among_few(graph: Graph) -> list[Node]:
    """A deeper network stays channels-last from one end to the other."""
    found = [node for node in graph.nodes if getattr(node.op, "target", None) is FORWARD]
    return found if len(found) <= _MOST_CONVOLUTIONS else []


def forward(graph: Graph, op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any) -> Any:
    *steps, transposed, extra, groups = settings
    stride, padding, dilation = (for_each(each, x.ndim - 2) for each in steps)
    shape = current().replaced_type.shape
    is_fixed = all(isinstance(size, int) for size in weight.shape) and hint(x.type.numel) > 0
    if not (target.our_products and is_fixed and suits_tensor_cores(target, x) and 1 < shape[1] // groups <= WIDEST):
        return None
    terms = x.shape[1] // groups * product(weight.shape[2:])
    is_planar = innermost(x) > 1 or hint(x.shape[1]) <= 4
    if terms == 1 or product(shape) == shape[1] or not is_planar or (transposed and set(stride) != {1}):
        return None
    if not _repays(target, x, hint(terms), groups, spare_time(graph, target)):
        return None
    if transposed:
        weight = s.reshape_to(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
        weight = flipped(s.permute_to(weight, (0, 2, 1, *range(3, weight.ndim))), range(3, weight.ndim))
        padding = [gap * (n - 1) - m for gap, n, m in zip(dilation, weight.shape[3:], padding, strict=True)]
    sides = zip(range(2, x.ndim), weight.shape[2 - x.ndim :], stride, padding, dilation, strict=True)
    for (dim, size, step, border, gap), more in zip(sides, for_each(extra, x.ndim - 2), strict=True):
        x = s.windows(padded(x, dim, border, border + more * transposed, 0), dim, shape[dim], step, size, gap)
    windows = s.permute_to(x, (1, *range(len(shape), x.ndim), 0, *range(2, len(shape))))
    left = s.reshape_to(weight, (groups, shape[1] // groups, terms))
    right = s.reshape_to(windows, (groups, terms, shape[0] * product(shape[2:])))
    made = (*left.shape[:2], right.shape[2])
    result = current().emit(of_windows(), (left, right), {}, TensorType(made, x.dtype, x.device, row_major(made)))
    result = s.permute_to(s.reshape_to(result, (shape[1], shape[0], *shape[2:])), (1, 0, *range(2, len(shape))))
    return with_bias(result, bias)


def _repays(target: Target, x: Value, terms: int, groups: int, spare: float) -> bool:
    result = current().replaced_type
    channels, steps = hint(result.shape[1]) // groups, math.ceil(terms / _DEPTH)
    gathered = hint(result.numel) // channels * steps * _DEPTH
    multiplying = 2 * gathered * max(channels, 16) / (_SHARES[x.dtype.itemsize] * target.product_rate)
    gathering = gathered * math.ceil(channels / 64) * _GATHERING / target.operations_rate
    moving = (x.type.bytes + result.bytes) / target.bytes_rate
    ours = target.launch_time + max(steps * _STEP, gathering + multiplying, moving)
    return bool(ours < _LIBRARY_KERNELS * target.launch_time + _LIBRARY_PASSES * moving + spare)
