"""Metadata rules for library calls: matrix products and convolutions. See `rules` for the form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.sizes import hint
from compiler_lab.ir.symbolic import SizeEnv, sizes_of
from compiler_lab.proxy.rules import channels_last_order
from compiler_lab.proxy.tensor import Meta, Proxy, dense_strides

aten = torch.ops.aten


def _product(a: Tensor, b: Tensor, rank: int, added: Tensor | None = None) -> Any:
    if a.dtype != b.dtype or (added is not None and added.dtype != a.dtype):
        raise RuntimeError("the operands of a matrix product must have the same dtype")
    if a.ndim != rank or b.ndim != rank or a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        return NotImplemented
    shape = (*a.shape[:-1], b.shape[-1])
    if added is not None and (
        added.ndim > rank or any(m != 1 and m != n for m, n in zip(added.shape[::-1], shape[::-1], strict=False))
    ):
        raise RuntimeError(f"a tensor of shape {list(added.shape)} cannot be added to a product of shape {list(shape)}")
    return Meta(shape, dense_strides(shape), a.dtype, a.device)


class _Unrecorded:
    """The mode of a stand-in. PyTorch takes views of it while it chooses a back end, and no graph should see those."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        from compiler_lab.proxy.mode import ProxyMode

        return ProxyMode(SizeEnv()).__torch_dispatch__(op, types, args, kwargs)


def _at_hints(x: Any) -> Any:
    if x is None:
        return None
    shape, strides = (tuple(map(hint, sizes_of(numbers))) for numbers in (x.shape, x.stride()))
    return Proxy(Meta(shape, strides, x.dtype, x.device), _Unrecorded())  # type: ignore[arg-type]


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[Any],
    padding: Sequence[Any],
    dilation: Sequence[Any],
    transposed: bool,
    output_padding: Sequence[Any],
    groups: Any,
) -> Any:
    if x.dtype != weight.dtype or (bias is not None and bias.dtype != x.dtype):
        raise RuntimeError("the input, weight and bias of a convolution must have the same dtype")
    # PyTorch checks the arguments and names its back end, which decides the layout. It is asked at this
    # call's sizes, since its heuristics on them would otherwise become guards.
    stride, padding, dilation, output_padding = (
        [int(n) for n in numbers] * (x.ndim - 2 if len(numbers) == 1 else 1)
        for numbers in (stride, padding, dilation, output_padding)
    )
    image, filters, groups = _at_hints(x), _at_hints(weight), int(groups)
    backend = internals.select_conv_backend(
        image, filters, _at_hints(bias), stride, padding, dilation, transposed, output_padding, groups, None
    )
    if x.ndim == 3:  # Eager runs it as a 2-D convolution of a contiguous input.
        image = _at_hints(Proxy(_unsqueezed(x, contiguous=True), image.mode))
        filters = _at_hints(Proxy(_unsqueezed(weight, contiguous=False), image.mode))
    layout = internals.conv_determine_backend_memory_format(image, filters, backend)

    if x.shape[1] != (weight.shape[0] if transposed else weight.shape[1] * groups):
        return NotImplemented
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for d, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        reach = dilation[d] * (kernel - 1) + 1
        if transposed:
            shape.append((size - 1) * stride[d] - 2 * padding[d] + reach + output_padding[d])
        else:
            shape.append((size + 2 * padding[d] - reach) // stride[d] + 1)
        if shape[-1] < 1:
            raise RuntimeError("the kernel of a convolution is larger than its padded input")
    order = None if layout == torch.contiguous_format else channels_last_order(x.ndim)
    return Meta(tuple(shape), dense_strides(shape, order), x.dtype, x.device)


def _convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Sequence[Any] | None,
    *settings: Any,
) -> Any:
    """Each gradient is laid out as the forward's result is."""
    *settings, wanted = settings  # type: ignore[assignment]
    if x.ndim < 4 or (result := _convolution(x, weight, None, *settings)) is NotImplemented:
        return NotImplemented
    if result.shape[1] == 1 or all(size == 1 for size in result.shape[2:]):  # The two layouts then look alike.
        return NotImplemented
    order = channels_last_order(x.ndim) if result.strides[1] == 1 else None
    metas = [Meta(tuple(y.shape), dense_strides(y.shape, order), y.dtype, y.device) for y in (x, weight)]
    metas.append(Meta((gradient.shape[1],), (1,), gradient.dtype, gradient.device))
    return tuple(meta if is_wanted else None for meta, is_wanted in zip(metas, wanted, strict=True))


def _unsqueezed(x: Tensor, contiguous: bool) -> Meta:
    strides = dense_strides(x.shape) if contiguous else x.stride()
    return Meta((*x.shape[:2], 1, x.shape[2]), (*strides[:2], strides[2] * x.shape[2], strides[2]), x.dtype, x.device)


RULES: dict[Any, Any] = {
    aten.mm.default: lambda a, b: _product(a, b, 2),
    aten.bmm.default: lambda a, b: _product(a, b, 3),
    aten.addmm.default: lambda added, a, b, **scales: _product(a, b, 2, added),
    aten.baddbmm.default: lambda added, a, b, **scales: _product(a, b, 3, added),
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
}
