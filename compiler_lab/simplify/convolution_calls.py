"""How the library is asked for a convolution: in which layout, at which rank, and with or without its bias.

Its fast kernels work channels-last. Given another layout, it transposes the image on the way in and the result on
the way out. Our kernels on either side can do that in passing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.ir.boundary import GETITEM
from compiler_lab.ir.graph import Graph, Node, TensorType
from compiler_lab.ir.sizes import Size, hint
from compiler_lab.ir.strides import ALIGNMENT, channels_last
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern, extern
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import along, padded, settle, wide
from compiler_lab.simplify import reductions
from compiler_lab.simplify.tf32 import is_exact_in_eager

aten = torch.ops.aten

CHANNELS_LAST, BIAS = "channels-last", "bias-in-passing"
FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default

FEW_CONVOLUTIONS = 3

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_BLOCK = 16  # Channels that oneDNN takes together.
_WIDEST_DEPTHWISE = 3  # Of a window in an image, for oneDNN's own kernel for the gradient of the weights.
_MOST_FOR_PLAIN_LOOPS = 20480  # Elements of one volume. Up to here PyTorch has CPU loops of its own, channels-first.


def window_count(length: Size, size: Size, step: Size, border: Size, gap: Size) -> Size:
    return (length + 2 * border - gap * (size - 1) - 1) // step + 1


def for_each(numbers: Sequence[Any], rank: int = 2) -> list[Any]:
    """A setting for each side of the image. One number stands for all."""
    return (list(numbers) * rank)[:rank]


def _laid_out(shape: Sequence[Size], like: Value) -> TensorType:
    return TensorType(tuple(shape), like.dtype, like.device, channels_last(shape) if len(shape) > 1 else (1,))


def _call(op: Any, arguments: tuple[Any, ...], type_: Any) -> Value:
    layouts = (_laid_out(x.shape, x).strides for x in arguments if isinstance(x, Value))
    return current().emit(extern(op, tuple(layouts)), arguments, {}, type_)


def convolve(x: Value, weight: Value, stride: list[Any], padding: list[Any], dilation: list[Any]) -> Value:
    """By the library, channels-last."""
    sides = map(window_count, x.shape[2:], weight.shape[2:], stride, padding, dilation)
    arguments = (x, weight, None, stride, padding, dilation, False, [0] * len(stride), 1)
    return _call(FORWARD, arguments, _laid_out((x.shape[0], weight.shape[0], *sides), x))


def gradients(gradient: Value, x: Value, weight: Value, *settings: Any) -> tuple[Value | None, ...]:
    """Of `x` and of `weight`, by the library, channels-last. The last setting says which are wanted."""
    types = [_laid_out(of.shape, x) if settings[-1][n] else None for n, of in enumerate((x, weight))]
    call = _call(BACKWARD, (gradient, x, weight, None, *settings[:-1], [*settings[-1][:2], False]), (*types, None))
    return _results(call, types)


def _results(call: Value, types: Sequence[TensorType | None]) -> tuple[Value | None, ...]:
    return tuple(current().emit(GETITEM, (call, n), {}, type_) if type_ else None for n, type_ in enumerate(types))


def gradient_of_bias(target: Target, gradient: Value) -> Value:
    terms, dims = wide(gradient), (0, *range(2, gradient.ndim))
    total = reductions.split(s.reduce, target, terms, "sum", dims) or s.reduce(terms, "sum", dims)
    return settle(total, TensorType(total.shape, gradient.dtype, gradient.device))  # type: ignore[no-any-return]


def run_channels_last(graph: Graph, target_of: Callable[[Any], Target]) -> set[Node]:
    calls = [x for x in graph.nodes if isinstance(x.op, Extern) and x.op.target in (FORWARD, BACKWARD)]
    calls = [x for x in calls if x.args[0].ndim in (4, 5) and x.args[0].dtype in _DTYPES]
    calls = [x for x in calls if x.op.target is FORWARD or not _overruns(target_of(x.args[0].device), *x.args[1:5])]
    is_shared = sum(x.args[0].ndim == 4 for x in calls) > 1  # Then the values between them need no transposing.
    calls = [x for x in calls if (is_shared and x.args[0].ndim == 4) or _repays(x, target_of(x.args[0].device))]
    # A deep network whose widest layer rounds is no more accurate for a few that do not.
    widest = sorted(calls, key=lambda x: hint(x.args[0].shape[1]))[-1:]
    if len(calls) > FEW_CONVOLUTIONS and not is_exact_in_eager(widest[0].op, widest[0].args):
        return set(calls)
    calls = [x for x in calls if x.op.target is FORWARD or not _sums_loosely(target_of(x.args[0].device), *x.args)]
    return {x for x in calls if not is_exact_in_eager(x.op, x.args)}


def _overruns(target: Target, x: Value, weight: Value, bias_sizes: Any, stride: Sequence[int]) -> bool:
    """Channels-last, the CPU's library would write past a buffer in this backward: uxlfoundation/oneDNN#6035."""
    skips_pixels = set(weight.shape[2:]) == {1} and set(stride) != {1}
    return target.language == "cpp" and skips_pixels and any(n % _BLOCK != 0 for n in (x.shape[1], *weight.shape[:2]))


def _sums_loosely(target: Target, gradient: Value, x: Value, weight: Value, *settings: Any) -> bool:
    """Channels-last, the CPU's library would give the weights' gradient ten times the error that it has in eager."""
    *_, groups, wanted = settings
    has_no_kernel = x.ndim == 5 or hint(weight.shape[-1]) > _WIDEST_DEPTHWISE
    return target.language == "cpp" and wanted[1] and groups > 1 and groups == x.shape[1] and has_no_kernel


def _repays(call: Any, target: Target) -> bool:
    """Whether the library would otherwise transpose."""
    first = int(call.op.target is BACKWARD)
    x, weight, groups = (call.args[first + n] for n in (0, 1, 8))
    if target.language == "cpp":
        if first and target.masked_lanes < 16 and groups != x.shape[1]:
            return False  # Without AVX-512, the gradient of the weights takes up to twice as long that way.
        has_plain_loops = (
            x.ndim == 5 and groups == hint(x.shape[0]) == 1 and hint(x.type.numel) <= _MOST_FOR_PLAIN_LOOPS
        )
        return x.dtype == torch.float32 and not has_plain_loops
    return _is_transposed_for_tensor_cores(target, x, weight, groups)


def _is_transposed_for_tensor_cores(target: Target, x: Value, weight: Value, groups: int) -> bool:
    is_a_product = set(weight.shape[2:]) == {1}  # They take that in either layout.
    return suits_tensor_cores(target, x) and not is_a_product and groups == 1  # Groups can take ten times as long.


def suits_tensor_cores(target: Target, x: Value) -> bool:
    has_tf32 = target.has_bfloat16 and internals.get_fp32_precision_getter("cuda", "conv") == "tf32"
    return x.dtype in _DTYPES and (x.dtype.itemsize == 2 or has_tf32)


# One dimension as two. PyTorch does that too, but only after it has put the channels first.


def as_image(x: Value) -> Value:
    return s.reshape_to(x, (*x.shape[:2], 1, x.shape[2]))


def as_sequence(image: Value) -> Value:
    return s.reshape_to(image, (*image.shape[:2], image.shape[3]))


def _for_an_image(target: Target, x: Value, weight: Value, *settings: Any) -> tuple[Any, ...] | None:
    stride, padding, dilation, transposed, extra, *rest = settings
    is_on_a_cpu = target.language == "cpp"
    repays = x.dtype == torch.float32 if is_on_a_cpu else _is_transposed_for_tensor_cores(target, x, weight, rest[0])
    if x.ndim != 3 or not repays or hint(x.type.numel) == 0:
        return None
    return [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], *rest


def forward_as_image(op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any) -> Value | None:
    if (widened := _for_an_image(target, x, weight, *settings)) is None:
        return None
    if is_exact_in_eager(op, (x, weight, bias, *settings)):
        return None
    *first, length = current().replaced_type.shape
    given, later = (bias, None) if target.language == "cpp" else (None, bias)
    image = _call(FORWARD, (as_image(x), as_image(weight), given, *widened), _laid_out((*first, 1, length), x))
    return with_bias(as_sequence(image), later)


def backward_as_image(op: Extern, target: Target, gradient: Value, x: Value, weight: Value, *settings: Any) -> Any:
    if (widened := _for_an_image(target, x, weight, *settings[1:])) is None:
        return None
    if is_exact_in_eager(op, (gradient, x, weight, *settings)) or _overruns(target, x, weight, *settings[:2]):
        return None
    if _sums_loosely(target, gradient, x, weight, *settings):
        return None
    found = gradients(*map(as_image, (gradient, x, weight)), *widened)
    of_bias = gradient_of_bias(target, gradient) if settings[-1][2] else None
    return *(each and as_sequence(each) for each in found), of_bias


def with_aligned_channels(
    trains: bool, op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any
) -> Value | None:
    """The library would pad them in kernels of its own. Ours do that as they write the image."""
    *steps, transposed, _, groups = settings
    if trains or x.ndim != 4 or x.dtype.itemsize != 2 or transposed or groups != 1 or innermost(x) != 1:
        return None
    after, before = (-size % ALIGNMENT if isinstance(size, int) else 0 for size in weight.shape[:2])
    if not (before or after) or min(map(hint, weight.shape[:2])) <= ALIGNMENT or hint(x.type.numel) == 0:
        return None
    filters = padded(padded(weight, 0, 0, after, 0), 1, 0, before, 0)
    result = convolve(padded(x, 1, 0, before, 0), filters, *map(for_each, steps))
    return with_bias(s.slice_of(result, 1, 0, weight.shape[0]), bias)


# On a GPU the library adds a bias, and sums its gradient, in kernels of their own.


def with_bias(result: Value, bias: Value | None) -> Value:
    return result if bias is None else result + along(bias, 1, result.ndim)


def is_a_network(graph: Graph) -> bool:
    return sum(getattr(node.op, "target", None) is FORWARD for node in graph.nodes) > FEW_CONVOLUTIONS


def forward_without_bias(
    in_a_network: bool, op: Extern, target: Target, x: Value, weight: Value, bias: Any, *settings: Any
) -> Any:
    """PyTorch's own kernel for a depthwise one adds the bias as it goes. A network runs channels-last, without it."""
    has_its_own_kernel = settings[-1] > 1 and settings[-1] == x.shape[1] and not in_a_network
    if bias is None or x.dtype not in _DTYPES or hint(x.type.numel) == 0 or has_its_own_kernel:
        return None
    bare = extern(op.target, op.operand_strides[:2])
    return with_bias(current().emit(bare, (x, weight, None, *settings), {}, current().replaced_type), bias)


def backward_without_bias(op: Extern, target: Target, gradient: Value, *arguments: Any) -> Any:
    *others, (of_x, of_weight, of_bias) = arguments
    if not of_bias or gradient.dtype not in _DTYPES or hint(gradient.type.numel) == 0:
        return None
    return *gradients_by(op, gradient, *others, [of_x, of_weight]), gradient_of_bias(target, gradient)


def gradients_by(op: Extern, *arguments: Any) -> tuple[Value | None, ...]:
    """The call that is being replaced, asked only for those of its first two results that the last argument names."""
    *others, wanted = arguments
    types = [type_ if is_wanted else None for type_, is_wanted in zip(current().replaced_type, wanted, strict=False)]
    return _results(current().emit(op, (*others, [*wanted, False]), {}, (*types, None)), types)
