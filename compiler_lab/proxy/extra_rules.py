"""Metadata rules for operators whose meta kernels would fix a symbolic size, or import Dynamo. See `rules`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.strides import is_dense
from compiler_lab.proxy import rules
from compiler_lab.proxy.tensor import Meta, dense_strides

aten = internals.aten


def _arange(*bounds: Any, dtype: torch.dtype | None = None, device: torch.device | None = None, **options: Any) -> Any:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if not all(isinstance(number, int | torch.SymInt) for number in bounds) or step <= 0 or end < start:
        return NotImplemented
    device = torch.device(device or "cpu")
    if dtype == torch.bool or (dtype and dtype.is_complex) or options.get("layout") not in (None, torch.strided):
        return NotImplemented
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return Meta(((end - start + step - 1) // step,), (1,), dtype or torch.int64, device)


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    if not all(-x.ndim <= dim < x.ndim for dim in (dim1, dim2)) or dim1 % x.ndim == dim2 % x.ndim:
        return NotImplemented
    down, across = max(-offset, 0), max(offset, 0)
    rows, columns = x.shape[dim1] - down, x.shape[dim2] - across
    length = rows if rows <= columns else columns
    moved = down * x.stride(dim1) + across * x.stride(dim2) if length > 0 else 0
    others = [dim for dim in range(x.ndim) if dim not in (dim1 % x.ndim, dim2 % x.ndim)]
    shape = (*(x.shape[dim] for dim in others), length if length > 0 else 0)
    strides = (*(x.stride(dim) for dim in others), x.stride(dim1) + x.stride(dim2))
    return Meta(shape, strides, x.dtype, x.device, x.storage_offset() + moved)


def _unfold(x: Tensor, dim: int, size: Any, step: Any) -> Any:
    if not -x.ndim <= dim < x.ndim or step <= 0 or not 0 <= size <= x.shape[dim]:
        return NotImplemented
    shape, strides = list(x.shape), list(x.stride())
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, strides[dim] * step
    return Meta((*shape, size), (*strides, x.stride(dim)), x.dtype, x.device, x.storage_offset())


def _inverse_of(view: Any) -> Any:
    """The rule for an operator that returns a copy of `x` in which that view of it holds `source`."""

    def rule(x: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
        seen = view(x, *args, **kwargs)
        if seen is NotImplemented or seen.shape != tuple(source.shape) or not _fills_its_memory(x):
            return NotImplemented
        return Meta(tuple(x.shape), x.stride(), x.dtype, x.device)

    return rule


def _fills_its_memory(x: Tensor) -> bool:
    return is_dense(x.shape, x.stride(), sorted(range(x.ndim), key=x.stride().__getitem__))


def _gradient(shape: Sequence[Any], like: Tensor) -> Meta:
    """Channels-last if `like` is. Only autograd calls these operators, so their arguments fit."""
    order = rules.channels_last_order(len(shape)) if rules.is_channels_last(like) else None
    return Meta(tuple(shape), dense_strides(shape, order), like.dtype, like.device)


def _view_backward(grad: Tensor, shape: Sequence[Any], *how: Any) -> Meta:
    return Meta(tuple(shape), dense_strides(shape), grad.dtype, grad.device)


def _group_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *settings: Any) -> Any:
    per_channel = Meta((x.shape[1],), (1,), (x if weight is None else weight).dtype, x.device)
    metas = (_gradient(x.shape, x), per_channel, per_channel)
    return tuple(meta if wanted else None for meta, wanted in zip(metas, settings[-1], strict=True))


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *settings: Any) -> Any:
    return _group_norm_backward(grad, x, grad, grad, weight, *settings)


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: Any, mean: Any, rstd: Any, *rest: Any) -> Any:
    *parameters, wanted = rest
    likes = (y if is_wanted else None for y, is_wanted in zip((x, *parameters), wanted, strict=True))
    return tuple(None if y is None else _view_backward(y, y.shape) for y in likes)


def _softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Meta:
    return replace(_view_backward(grad, grad.shape), dtype=dtype)


def _loss_backward(grad: Tensor, x: Tensor, target: Tensor, *how: Any) -> Any:
    return _view_backward(x, x.shape) if (x.shape, x.dtype) == (target.shape, target.dtype) else NotImplemented


def _reduced_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Any:
    is_plain = (x.shape, x.dtype) == (target.shape, target.dtype) and x.is_floating_point() and reduction in (1, 2)
    return Meta((), (), x.dtype, x.device) if is_plain else NotImplemented


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if x.ndim != 2 or not x.is_floating_point() or (target.shape, target.dtype) != (x.shape[:1], torch.int64):
        return NotImplemented
    if weight is not None and (weight.shape, weight.dtype) != (x.shape[1:], x.dtype):
        return NotImplemented
    number = Meta((), (), x.dtype, x.device)
    return number if reduction else replace(number, shape=(x.shape[0],), strides=(1,)), number


def _random_like(x: Tensor, **options: Any) -> Any:
    is_plain = x.is_floating_point() and not any(options.values()) and _fills_its_memory(x)
    return Meta(tuple(x.shape), x.stride(), x.dtype, x.device) if is_plain else NotImplemented


def _backwards(*names: str) -> list[Any]:
    return [getattr(aten, f"{name}_backward").default for name in names]


_RESIZING = _backwards(
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_POOLING = _backwards(
    *(f"{kind}{rank}d" for kind in ("avg_pool", "_adaptive_avg_pool", "adaptive_max_pool") for rank in (2, 3)),
    *("max_pool2d_with_indices", "max_pool3d_with_indices"),
)

RULES: dict[Any, Any] = {
    **dict.fromkeys(_backwards("select", "slice", "diagonal", "unfold"), _view_backward),
    **dict.fromkeys(_RESIZING, lambda grad, size_out, size_in, *how: _gradient(size_in, grad)),
    **dict.fromkeys(_POOLING, lambda grad, x, *how: _gradient(x.shape, x)),
    aten.native_group_norm_backward.default: _group_norm_backward,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    **dict.fromkeys((aten._softmax_backward_data.default, aten._log_softmax_backward_data.default), _softmax_backward),
    **dict.fromkeys(_backwards("mse_loss", "smooth_l1_loss", "huber_loss"), _loss_backward),
    **dict.fromkeys((aten.rand_like.default, aten.randn_like.default), _random_like),
    aten.mse_loss.default: _reduced_loss,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss_backward.default: lambda grad, x, *how: _view_backward(x, x.shape),
    aten.embedding_dense_backward.default: lambda grad, ids, rows, *how: _view_backward(grad, (rows, grad.shape[-1])),
    **dict.fromkeys((aten.arange.default, aten.arange.start, aten.arange.start_step), _arange),
    aten.diagonal.default: _diagonal,
    aten.unfold.default: _unfold,
    aten.diagonal_scatter.default: _inverse_of(_diagonal),
    aten.select_scatter.default: _inverse_of(rules.RULES[aten.select.int]),
    aten.slice_scatter.default: _inverse_of(rules.RULES[aten.slice.Tensor]),
}
