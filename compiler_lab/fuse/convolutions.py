"""Convolutions as matrix products. On the CPU that saves the library laying the weights out on every call.

    conv2d(x, w), 1 x 1   ->   pixels [n * h * w, in] @ w.T [in, out]

The result is channels-last, as that of the convolutions around it is. On a GPU, a convolution that cuts an image into
patches becomes a product, since the library makes poor use of tensor cores with so few channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab.fuse import products
from compiler_lab.ir.loops import row_major
from compiler_lab.ir.sizes import hint, product
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.calls import Extern, extern
from compiler_lab.prims.lowerings.helpers import padded, wide

aten = torch.ops.aten

RULE = "convolution-as-product"
PATCHES = "patches-as-product"

_FEWEST_CHANNELS = 16
_FEW_CHANNELS, _LEAST_PATCH = 4, 32


def _applies(target: Target, x: Value, weight: Value, transposed: bool, groups: int) -> bool:
    is_plain = x.ndim == 4 and not transposed and groups == 1 and x.dtype == torch.float32
    is_exact = torch._C._get_fp32_precision_getter("mkldnn", "matmul") in ("none", "ieee")  # Products have their own.
    is_wide = min(map(hint, weight.shape[:2])) >= _FEWEST_CHANNELS and hint(x.type.numel) > 0
    return target.language == "cpp" and is_plain and is_exact and is_wide


def _product(a: Value, b: Value) -> Value:
    return products.product_of(extern(aten.mm.default, (row_major(a.shape), row_major(b.shape))), a, b)


def _pixels(image: Value) -> Value:
    """A row for each pixel. If `image` has two more dimensions, a window, they join its channels."""
    rows = s.permute_to(image, (0, 2, 3, 1, *range(4, image.ndim)))
    return s.reshape_to(rows, (product(rows.shape[:3]), product(rows.shape[3:])))


def _image(pixels: Value, like: Sequence[Any]) -> Value:
    return s.permute_to(s.reshape_to(pixels, (like[0], *like[2:4], pixels.shape[1])), (0, 3, 1, 2))


def _pair(numbers: Sequence[Any]) -> list[Any]:
    return [*numbers, *numbers][:2]


def forward(op: Extern, target: Target, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value | None:
    stride, padding, dilation, transposed, _, groups = settings
    if not _applies(target, x, weight, transposed, groups):
        return None
    windows = list(zip((2, 3), weight.shape[2:], *map(_pair, (stride, padding, dilation)), strict=True))
    counts = [
        (x.shape[dim] + 2 * border - gap * (size - 1) - 1) // step + 1 for dim, size, step, border, gap in windows
    ]
    if weight.shape[2:] != (1, 1) and hint(x.shape[0] * product(counts)) > hint(weight.shape[0]):
        return None  # The windows, written out, would be larger than the weights.
    for (dim, size, step, border, gap), count in zip(windows, counts, strict=True):
        x = s.windows(padded(x, dim, border, border, 0), dim, count, step, size, gap)
    filters = s.reshape_to(weight, (weight.shape[0], product(weight.shape[1:])))
    result = _product(_pixels(x), s.permute_to(filters, (1, 0)))
    return _image(result if bias is None else result + bias, x.shape)


def backward(op: Extern, target: Target, gradient: Value, x: Value, weight: Value, *settings: Any) -> Any:
    _, stride, padding, _, transposed, _, groups, wanted = settings
    if not _applies(target, x, weight, transposed, groups):
        return None
    if (*weight.shape[2:], *_pair(stride), *_pair(padding)) != (1, 1, 1, 1, 0, 0):
        return None
    rows = _pixels(gradient)
    gradients = (
        _image(_product(rows, s.reshape_to(weight, weight.shape[:2])), x.shape),
        s.reshape_to(_product(s.permute_to(rows, (1, 0)), _pixels(x)), weight.shape),
        s.reduce(rows, "sum", (0,)),
    )
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))


def _patches(target: Target, x: Value, weight: Value, *settings: Any) -> Value | None:
    """A row for each patch, if the windows of a 16-bit convolution of few channels tile its image."""
    stride, padding, dilation, transposed, _, groups = settings
    if target.language != "triton" or x.dtype.itemsize != 2 or x.ndim != 4 or transposed or groups != 1:
        return None
    (batch, channels, height, width), (down, across) = x.shape, weight.shape[2:]
    if (
        not all(isinstance(size, int) for size in weight.shape)
        or hint(x.type.numel) == 0
        or hint(channels) > _FEW_CHANNELS
    ):
        return None
    if (*_pair(stride), *_pair(padding), *_pair(dilation)) != (down, across, 0, 0, 1, 1):
        return None
    if height % down != 0 or width % across != 0 or hint(channels * down * across) < _LEAST_PATCH:
        return None
    cut = s.reshape_to(x, (batch, channels, height // down, down, width // across, across))
    return _pixels(s.permute_to(cut, (0, 1, 2, 4, 3, 5)))


def patches_forward(op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any) -> Value | None:
    if (patches := _patches(target, x, weight, *settings)) is None:
        return None
    filters = s.reshape_to(weight, (weight.shape[0], patches.shape[1]))
    result = _product(patches, s.permute_to(filters, (1, 0)))
    like = (*x.shape[:2], x.shape[2] // weight.shape[2], x.shape[3] // weight.shape[3])
    return _image(result if bias is None else result + bias, like)


def patches_backward(op: Extern, target: Target, gradient: Value, x: Value, weight: Value, *settings: Any) -> Any:
    """Only where the image itself needs no gradient, as a model's input seldom does."""
    wanted = settings[-1]
    if wanted[0] or (patches := _patches(target, x, weight, *settings[1:-1])) is None:
        return None
    rows = _pixels(gradient)
    of_weight = s.reshape_to(_product(s.permute_to(rows, (1, 0)), patches), weight.shape)
    of_bias = s.narrow(s.reduce(wide(rows), "sum", (0,)), rows.dtype)
    return None, of_weight if wanted[1] else None, of_bias if wanted[2] else None
