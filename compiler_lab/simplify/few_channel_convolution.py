"""16-bit convolutions of an image's few channels on a GPU, where the library makes poor use of the tensor cores.

    16 x 16 windows, 16 apart   ->   a matrix product, with a row for each patch
    7 x 7 windows of 3 channels   ->   7 x 1 windows of 21 channels, padded to 32

A backward is rewritten only where the image itself needs no gradient, as a model's input seldom does.
"""

from __future__ import annotations

from typing import Any

from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.lowerings.helpers import padded
from compiler_lab.simplify.convolution_calls import (
    convolve,
    for_each,
    gradient_of_bias,
    gradients,
    window_count,
    with_bias,
)
from compiler_lab.simplify.convolutions import image_of, matrix_product, pixels_of

RULE = "few-channels"
PATCHES = "Its windows cut the image into patches, so it is a matrix product with a row for each patch."
FOLDED = (
    "Tensor cores need more channels than it has, so each row of a window is laid out as the channels of one pixel."
)

_FEW_CHANNELS, _LEAST_PATCH, _FOLDED = 4, 32, 32
_FEWEST_PIXELS = 1 << 18  # With fewer, the copy costs more than it saves.


def _applies(target: Target, x: Value, weight: Value, *settings: Any) -> bool:
    transposed, _, groups = settings[3:]
    is_plain = x.ndim == 4 and not transposed and groups == 1 and all(isinstance(n, int) for n in weight.shape)
    is_thin = hint(x.shape[1]) <= _FEW_CHANNELS and hint(x.type.numel) > 0
    return target.language == "triton" and x.dtype.itemsize == 2 and is_plain and is_thin


def _patches(target: Target, x: Value, weight: Value, *settings: Any) -> Value | None:
    """A row for each patch, if the windows tile the image."""
    stride, padding, dilation = settings[:3]
    if not _applies(target, x, weight, *settings):
        return None
    (batch, channels, height, width), (down, across) = x.shape, weight.shape[2:]
    if (*for_each(stride), *for_each(padding), *for_each(dilation)) != (down, across, 0, 0, 1, 1):
        return None
    if height % down != 0 or width % across != 0 or hint(channels * down * across) < _LEAST_PATCH:
        return None
    cut = s.reshape_to(x, (batch, channels, height // down, down, width // across, across))
    return pixels_of(s.permute_to(cut, (0, 1, 2, 4, 3, 5)))


def patches_forward(op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any) -> Value | None:
    if (patches := _patches(target, x, weight, *settings)) is None:
        return None
    filters = s.reshape_to(weight, (weight.shape[0], patches.shape[1]))
    result = matrix_product(target, patches, s.permute_to(filters, (1, 0)))
    like = (*x.shape[:2], x.shape[2] // weight.shape[2], x.shape[3] // weight.shape[3])
    return image_of(result if bias is None else result + bias, like)


def patches_backward(op: Extern, target: Target, gradient: Value, x: Value, weight: Value, *settings: Any) -> Any:
    wanted = settings[-1]
    if wanted[0] or (patches := _patches(target, x, weight, *settings[1:-1])) is None:
        return None
    rows = pixels_of(gradient)
    of_weight = s.reshape_to(matrix_product(target, s.permute_to(rows, (1, 0)), patches), weight.shape)
    return None, of_weight if wanted[1] else None, gradient_of_bias(target, gradient) if wanted[2] else None


def _folded(target: Target, x: Value, weight: Value, *settings: Any) -> tuple[Value, Value, tuple[Any, ...]] | None:
    """The same convolution with windows one pixel wide, whose channels are a whole row of the old window's."""
    stride, padding, dilation = map(for_each, settings[:3])
    if not _applies(target, x, weight, *settings):
        return None
    channels, size = hint(weight.shape[1]), hint(weight.shape[3])
    count = window_count(x.shape[3], size, stride[1], padding[1], dilation[1])
    if not _FOLDED // 2 < channels * size <= _FOLDED or hint(x.shape[0] * x.shape[2] * count) < _FEWEST_PIXELS:
        return None

    def as_channels(windows: Value) -> Value:
        batch, _, height, width, _ = windows.shape
        rows = s.reshape_to(s.permute_to(windows, (0, 2, 3, 1, 4)), (batch, height, width, channels * size))
        return s.permute_to(padded(rows, 3, 0, _FOLDED - channels * size, 0), (0, 3, 1, 2))

    image = s.windows(padded(x, 3, padding[1], padding[1], 0), 3, count, stride[1], size, dilation[1])
    filters = s.reshape_to(weight, (*weight.shape[:3], 1, size))
    others = ([stride[0], 1], [padding[0], 0], [dilation[0], 1])
    return as_channels(image), as_channels(filters), others


def folded_forward(op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any) -> Value | None:
    if (folded := _folded(target, x, weight, *settings)) is None:
        return None
    image, filters, others = folded
    return with_bias(convolve(image, filters, *others), bias)


def folded_backward(op: Extern, target: Target, gradient: Value, x: Value, weight: Value, *settings: Any) -> Any:
    wanted = settings[-1]
    if wanted[0] or not wanted[1] or (folded := _folded(target, x, weight, *settings[1:-1])) is None:
        return None
    image, filters, others = folded
    _, of_filters = gradients(gradient, image, filters, *others, False, [0, 0], 1, wanted)
    assert of_filters is not None
    outputs, channels, height, size = weight.shape
    rows = s.slice_of(of_filters, 1, 0, channels * size)
    of_weight = s.permute_to(s.reshape_to(rows, (outputs, channels, size, height)), (0, 1, 3, 2))
    return None, of_weight, gradient_of_bias(target, gradient) if wanted[2] else None
