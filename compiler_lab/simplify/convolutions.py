"""Convolutions as matrix products. On a CPU that saves the library laying the weights out on every call, and on a GPU
a kernel can then compute them with their neighbours.

    conv2d(x, w), 1 x 1   ->   pixels [n * h * w, in] @ w.T [in, out]

The result is channels-last, as that of the convolutions around it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.ir.sizes import hint, product
from compiler_lab.ir.strides import ALIGNMENT, row_major
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.calls import Extern, extern
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import padded
from compiler_lab.simplify import products
from compiler_lab.simplify.convolution_calls import for_each, gradient_of_bias, window_count

aten = torch.ops.aten

RULE = "convolution-as-product"

_FEWEST_CHANNELS = 16


def _applies(target: Target, x: Value, weight: Value, transposed: bool, groups: int) -> bool:
    is_plain = x.ndim == 4 and not transposed and groups == 1 and x.dtype == torch.float32
    is_exact = internals.get_fp32_precision_getter("mkldnn", "matmul") in ("none", "ieee")  # Products have their own.
    is_wide = min(map(hint, weight.shape[:2])) >= _FEWEST_CHANNELS and hint(x.type.numel) > 0
    return target.language == "cpp" and is_plain and is_exact and is_wide


def matrix_product(target: Target, a: Value, b: Value) -> Value:
    op = extern(aten.mm.default, tuple(row_major(x.shape, (1, 0) if x.op is s.permute else (0, 1)) for x in (a, b)))
    quicker = products.by_onednn(op, target, a, b)
    return products.product_of(op, a, b) if quicker is None else quicker


def pixels_of(image: Value) -> Value:
    """A row for each pixel. If `image` has two more dimensions, a window, they join its channels."""
    rows = s.permute_to(image, (0, 2, 3, 1, *range(4, image.ndim)))
    return s.reshape_to(rows, (product(rows.shape[:3]), product(rows.shape[3:])))


def image_of(pixels: Value, like: Sequence[Any]) -> Value:
    return s.permute_to(s.reshape_to(pixels, (like[0], *like[2:4], pixels.shape[1])), (0, 3, 1, 2))


def forward(op: Extern, target: Target, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value | None:
    *_, transposed, _, groups = settings
    if not _applies(target, x, weight, transposed, groups):
        return None
    return _as_a_product(target, x, weight, bias, *settings)


def pointwise(trains: bool, op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any) -> Any:
    """In training, the statistics of a batch come between a convolution and what could join it."""
    *_, transposed, _, groups = settings
    is_plain = weight.shape[2:] == (1, 1) and not transposed and groups == 1 and x.dtype.itemsize == 2
    is_aligned = all(isinstance(n, int) and n >= _FEWEST_CHANNELS and n % ALIGNMENT == 0 for n in weight.shape[:2])
    if trains or not (target.our_products and is_plain and is_aligned and hint(x.type.numel) and innermost(x) == 1):
        return None
    return _as_a_product(target, x, weight, bias, *settings)


def _as_a_product(target: Target, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value | None:
    stride, padding, dilation = settings[:3]
    windows = list(zip((2, 3), weight.shape[2:], *map(for_each, (stride, padding, dilation)), strict=True))
    counts = [window_count(x.shape[dim], *window) for dim, *window in windows]
    if weight.shape[2:] != (1, 1) and hint(x.shape[0] * product(counts)) > hint(weight.shape[0]):
        return None  # The windows, written out, would be larger than the weights.
    for (dim, size, step, border, gap), count in zip(windows, counts, strict=True):
        x = s.windows(padded(x, dim, border, border, 0), dim, count, step, size, gap)
    filters = s.reshape_to(weight, (weight.shape[0], product(weight.shape[1:])))
    result = matrix_product(target, pixels_of(x), s.permute_to(filters, (1, 0)))
    return image_of(result if bias is None else result + bias, x.shape)


def backward(op: Extern, target: Target, gradient: Value, x: Value, weight: Value, *settings: Any) -> Any:
    _, stride, padding, _, transposed, _, groups, wanted = settings
    if not _applies(target, x, weight, transposed, groups):
        return None
    if (*weight.shape[2:], *for_each(stride), *for_each(padding)) != (1, 1, 1, 1, 0, 0):
        return None
    rows = pixels_of(gradient)
    gradients = (
        image_of(matrix_product(target, rows, s.reshape_to(weight, weight.shape[:2])), x.shape),
        s.reshape_to(matrix_product(target, s.permute_to(rows, (1, 0)), pixels_of(x)), weight.shape),
        gradient_of_bias(target, gradient),
    )
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))
