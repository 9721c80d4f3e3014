"""The operators that autograd's formulas call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size, ceil_divide, hint
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.layouts import is_by_rows
from compiler_lab.prims.lowerings.activations import is_under
from compiler_lab.prims.lowerings.helpers import (
    NoLowering,
    along,
    aten,
    count,
    dims_of,
    filled,
    held_below,
    lowers,
    mean,
    positions,
    reduced,
    to,
    wide,
)
from compiler_lab.prims.lowerings.indexing import scattered
from compiler_lab.prims.lowerings.pooling import to_the_maxima
from compiler_lab.prims.lowerings.views import select_scatter, slice_scatter
from compiler_lab.prims.reductions import MOST_UNROLLED


@lowers(aten.threshold_backward)
def threshold(out: TensorType, grad: Value, x: Value, threshold: Any) -> Value:
    return e.where(is_under(x, threshold), 0, grad)


@lowers(aten.hardtanh_backward)
def hardtanh(out: TensorType, grad: Value, x: Value, low: Any, high: Any) -> Value:
    return e.where((x <= held_below(low, x.dtype)) | (x >= -held_below(-high, x.dtype)), 0, grad)


@lowers(aten.leaky_relu_backward)
def leaky_relu(out: TensorType, grad: Value, x: Value, slope: Any, x_is_result: bool) -> Value:
    if x_is_result and slope < 0:
        raise NoLowering
    return e.where(x > 0, grad, grad * slope)


@lowers(aten.sigmoid_backward)
def sigmoid(out: TensorType, grad: Value, y: Value) -> Value:
    return wide(grad, out.dtype) * (1 - wide(y, out.dtype)) * wide(y, out.dtype)


@lowers(aten.tanh_backward)
def tanh(out: TensorType, grad: Value, y: Value) -> Value:
    return wide(grad, out.dtype) * (1 - wide(y, out.dtype) * wide(y, out.dtype))


@lowers(aten.silu_backward)
def silu(out: TensorType, grad: Value, x: Value) -> Value:
    x = wide(x)
    gate = 1 / (1 + e.exp(-x))
    return wide(grad) * gate * (1 + x * (1 - gate))


@lowers(aten.gelu_backward)
def gelu(out: TensorType, grad: Value, x: Value, approximate: str = "none") -> Value:
    x = wide(x)
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        t = e.tanh(scale * (x + 0.044715 * (x * x * x)))
        return wide(grad) * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * (scale * (1 + 3 * 0.044715 * (x * x))))
    density = e.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return wide(grad) * (0.5 * (1 + e.erf(x * math.sqrt(0.5))) + x * density)


@lowers(aten.native_dropout_backward)
def dropout(out: TensorType, grad: Value, mask: Value, scale: float) -> Value:
    return grad * to(mask, grad.dtype) * scale


@lowers(aten._softmax_backward_data)
def softmax(out: TensorType, grad: Value, y: Value, dim: int, input_dtype: torch.dtype) -> Value:
    grad, y = wide(grad), wide(y)
    return y * (grad - reduced(grad * y, "sum", dims_of(dim, y)))


@lowers(aten._log_softmax_backward_data)
def log_softmax(out: TensorType, grad: Value, y: Value, dim: int, input_dtype: torch.dtype) -> Value:
    grad, y = wide(grad), wide(y)
    return grad - e.exp(y) * reduced(grad, "sum", dims_of(dim, y))


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss(
    out: TensorType, grad: Value, x: Value, target: Value, weight: Any, reduction: int, ignored: Size, total: Value
) -> Value:
    """A comparison with the target, rather than a scatter into zeros, so that it fuses with the softmax."""
    dim = min(1, x.ndim - 1)
    shape = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
    target, grad = s.reshape_to(to(target, torch.int64), shape), -wide(grad)
    grad = s.reshape_to(grad, shape) if reduction == 0 else grad / wide(total) if reduction == 1 else grad
    if weight is not None:
        grad = grad * wide(s.gather(weight, [target]))
    return e.where(e.eq(positions(x.shape, dim, x.device), target) & e.ne(target, ignored), grad, 0)


def _through_normalisation(grad: Value, unit: Value, scale: Value, dims: Sequence[int]) -> Value:
    """The gradient of `x`, given that of `unit = (x - mean(x)) * scale`."""
    return (grad - mean(grad, dims) - unit * mean(grad * unit, dims)) * scale


def _wanted(mask: Sequence[bool], *gradients: Value) -> tuple[Value | None, ...]:
    return tuple(gradient if is_wanted else None for is_wanted, gradient in zip(mask, gradients, strict=True))


@lowers(aten.native_layer_norm_backward)
def layer_norm(
    out: Any, grad: Value, x: Value, shape: Any, centre: Value, scale: Value, weight: Any, bias: Any, mask: Any
) -> tuple[Value | None, ...]:
    rows, row = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    grad, scale = wide(grad), wide(scale)
    unit = (wide(x) - wide(centre)) * scale
    into_x = _through_normalisation(grad if weight is None else grad * to(weight, grad.dtype), unit, scale, row)
    return _wanted(mask, into_x, reduced(grad * unit, "sum", rows), reduced(grad, "sum", rows))


@lowers(aten._fused_rms_norm_backward)
def rms_norm(out: Any, grad: Value, x: Value, shape: Any, scale: Value, weight: Any, mask: Any) -> Any:
    rows, row = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    grad, unit = wide(grad), wide(x) * wide(scale)
    scaled = grad if weight is None else grad * to(weight, grad.dtype)
    return _wanted(mask, (scaled - unit * mean(scaled * unit, row)) * wide(scale), reduced(grad * unit, "sum", rows))


@lowers(aten.native_group_norm_backward)
def group_norm(
    out: Any, grad: Value, x: Value, centre: Value, scale: Value, weight: Any, *sizes_and_mask: Any
) -> tuple[Value | None, ...]:
    batch, channels, pixels, groups, mask = sizes_and_mask
    original, shape = x.shape, (batch, groups, channels // groups, pixels)
    grad, x = (s.reshape_to(wide(value), shape) for value in (grad, x))
    centre, scale = (s.reshape_to(wide(value), (batch, groups, 1, 1)) for value in (centre, scale))
    unit = (x - centre) * scale
    scaled = grad if weight is None else grad * s.reshape_to(to(weight, grad.dtype), (*shape[1:3], 1))
    into_x = s.reshape_to(_through_normalisation(scaled, unit, scale, (2, 3)), original)
    sums = (s.reshape_to(reduced(value, "sum", (0, 3)), (channels,)) for value in (grad * unit, grad))
    return _wanted(mask, into_x, *sums)


@lowers(aten.native_batch_norm_backward)
def batch_norm(
    out: Any, grad: Value, x: Value, weight: Any, means: Any, variances: Any, centre: Any, scale: Any, *how: Any
) -> tuple[Value | None, ...]:
    training, eps, mask = how
    grad, x, dims = wide(grad), wide(x), (0, *range(2, x.ndim))
    if not training:
        centre, scale = means, e.rsqrt(to(variances, x.dtype) + eps)
    centre, scale = to(centre, x.dtype), to(scale, x.dtype)
    centred = x - along(centre, 1, x.ndim)
    total, moment = (s.reshape_to(reduced(value, "sum", dims), centre.shape) for value in (grad, grad * centred))
    if training:  # What is the same for a whole channel is worked out once for it.
        slope = moment * scale * scale / count(x, dims)
        grad = grad - along(total / count(x, dims), 1, x.ndim) - centred * along(slope, 1, x.ndim)
    gain = scale if weight is None else scale * to(weight, x.dtype)
    return _wanted(mask, grad * along(gain, 1, x.ndim), moment * scale, total)


@lowers(aten._weight_norm_interface_backward)
def weight_norm(out: Any, grad: Value, direction: Value, gain: Value, norm: Value, dim: int) -> tuple[Value, Value]:
    grad, norm = wide(grad), wide(norm)
    unit = wide(direction) / norm
    into_gain = reduced(grad * unit, "sum", [d for d in range(grad.ndim) if d != dim])
    return (grad - unit * into_gain) * (wide(gain) / norm), into_gain


@lowers(aten.embedding_dense_backward)
def embedding(out: TensorType, grad: Value, ids: Value, rows: Size, padding: Size, by_frequency: bool) -> Value:
    if by_frequency:
        raise NoLowering
    ids = s.reshape_to(to(ids, torch.int64), (*ids.shape, 1))
    grad = wide(grad) if padding == -1 else e.where(e.eq(ids, padding), 0, wide(grad))
    table = filled(0, TensorType(out.shape, grad.dtype, out.device))
    return scattered(table, [s.broadcast_to(ids, grad.shape), grad.ndim - 1], grad, "sum")


@lowers(aten.slice_backward)
def slice_(out: TensorType, grad: Value, shape: Any, dim: int, start: Size, end: Size, step: Size) -> Value:
    return slice_scatter(out, filled(0, out), grad, dim, start, end, step)


@lowers(aten.select_backward)
def select(out: TensorType, grad: Value, shape: Any, dim: int, index: Size) -> Value:
    return select_scatter(out, filled(0, out), grad, dim, index)


def _pair(numbers: Sequence[int]) -> list[int]:
    return list(numbers) * (2 if len(numbers) == 1 else 1)


def _covering_windows(
    x: Value, pooled: Value, kernel: Any, stride: Any, padding: Any
) -> tuple[list[Value | int], Value, Sequence[Size]]:
    """For each pixel, in two new last dimensions: the windows that may cover it, whether each does, and that shape."""
    kernel, stride, padding = _pair(kernel), _pair(stride or kernel), _pair(padding)
    shape = (*x.shape, *(ceil_divide(size, step) for size, step in zip(kernel, stride, strict=True)))
    coordinates: list[Value | int] = list(range(x.ndim))
    covers = filled(True, TensorType((), torch.bool, x.device))
    for n, dim in enumerate((x.ndim - 2, x.ndim - 1)):
        at = positions(shape, dim, x.device) + padding[n]
        window = e.quotient(at, stride[n]) - positions(shape, x.ndim + n, x.device)
        covers = covers & (window >= 0) & (window < pooled.shape[dim]) & (at - window * stride[n] < kernel[n])
        coordinates[dim] = s.broadcast_to(window, shape)
    return coordinates, covers, shape


@lowers(aten.max_pool2d_with_indices_backward)
def max_pool(
    out: TensorType, grad: Value, x: Value, kernel: Any, stride: Any, padding: Any, gaps: Any, ceil: bool, chosen: Value
) -> Value:
    """Each pixel asks the windows over it whether they chose it, which needs no atomic additions.

    Nor does a scatter on a CPU, which is quicker where there are many to ask, or where neighbours in memory ask others.
    """
    reach = [(size - 1) * gap + 1 for size, gap in zip(_pair(kernel), _pair(gaps), strict=True)]
    coordinates, covers, shape = _covering_windows(x, grad, reach, stride or kernel, padding)
    are_many = x.device.type == "cpu" and hint(shape[-2] * shape[-1]) > MOST_UNROLLED
    if set(gaps) == {1} and (are_many or is_by_rows(x)):
        return to_the_maxima(out, 2, grad, x, chosen)
    own = positions(shape, x.ndim - 2, x.device) * x.shape[-1] + positions(shape, x.ndim - 1, x.device)
    if chosen.op is s.cast:  # The forward found them in fewer bits.
        chosen, own = chosen.args[0], to(own, chosen.args[0].dtype)
    taken = e.where(covers & e.eq(s.gather(chosen, coordinates), own), s.gather(wide(grad), coordinates), 0)
    return s.reshape_to(reduced(taken, "sum", (x.ndim, x.ndim + 1)), x.shape)
