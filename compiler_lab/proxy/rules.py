"""Metadata rules for common operators whose meta kernels are slow, or take no symbolic sizes.

A rule has the operator's arguments. It returns `NotImplemented` for a case that it does not cover,
a bad argument among them, which leaves the verdict to PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.strides import of_pairs
from compiler_lab.proxy.tensor import Meta, dense_strides

aten = internals.aten

# These views only set a flag. Most operators are then given a copy, and the rest mind the flag.
CONJUGATE, NEGATE = aten._conj.default, aten._neg_view.default

RULES: dict[Any, Callable[..., Any]] = {}


def rule(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(fn: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(ops, fn))
        return fn

    return register


def _view(x: Tensor, shape: Sequence[Any], strides: Sequence[Any], moved: Any = 0) -> Meta:
    return Meta(tuple(shape), tuple(strides), x.dtype, x.device, x.storage_offset() + moved)


@rule(aten.lift_fresh.default, aten.alias.default, aten.detach.default, CONJUGATE, NEGATE)
def _same(x: Tensor) -> Meta:
    return Meta.of(x)


@rule(aten.view.default, aten._unsafe_view.default)
def _reshape(x: Tensor, shape: Sequence[Any]) -> Any:
    count, shape = x.numel(), list(shape)
    unknown = [dim for dim, size in enumerate(shape) if size == -1]
    if count == 0 or x.ndim == 0 or len(unknown) > 1 or any(size < -1 or size == 0 for size in shape):
        return NotImplemented
    if unknown:
        shape[unknown[0]] = count // prod(size for dim, size in enumerate(shape) if dim != unknown[0])
    if prod(shape) != count:
        return NotImplemented
    # Walk outwards through runs of dimensions that are contiguous among themselves.
    strides: list[Any] = [0] * len(shape)
    new, step, in_run, taken = len(shape) - 1, x.stride(-1), 1, 1
    for old in reversed(range(x.ndim)):
        in_run = in_run * x.shape[old]
        if old and (x.shape[old - 1] == 1 or x.stride(old - 1) == in_run * step):
            continue
        while new >= 0 and (taken != in_run or shape[new] == 1):
            strides[new] = taken * step
            taken, new = taken * shape[new], new - 1
        if taken != in_run:  # With symbolic sizes, the meta kernel would let this pass.
            raise RuntimeError("view size is not compatible with input tensor's size and stride")
        if old:
            step, in_run, taken = x.stride(old - 1), 1, 1
    return _view(x, shape, strides)


@rule(aten.view_as_real.default)
def _as_real(x: Tensor) -> Any:
    if not x.is_complex():
        return NotImplemented
    return Meta((*x.shape, 2), of_pairs(x.stride()), x.dtype.to_real(), x.device, 2 * x.storage_offset())


@rule(aten.view_as_complex.default)
def _as_complex(x: Tensor) -> Any:
    steps = (*x.stride()[:-1], x.storage_offset())
    if x.dtype not in (torch.float32, torch.float64) or x.shape[-1:] != (2,) or x.stride(-1) != 1:
        return NotImplemented
    if any(step % 2 != 0 for step in steps):
        return NotImplemented
    *strides, offset = (step // 2 for step in steps)
    return Meta(tuple(x.shape[:-1]), tuple(strides), x.dtype.to_complex(), x.device, offset)


@rule(aten._reshape_alias.default)
def _reshape_alias(x: Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> Meta:
    return _view(x, shape, strides)


@rule(aten.as_strided.default)
def _as_strided(x: Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any = None) -> Any:
    if len(shape) != len(strides) or any(number < 0 for number in (*shape, *strides)):
        return NotImplemented
    return _view(x, shape, strides, 0 if offset is None else offset - x.storage_offset())


@rule(aten.permute.default)
def _permute(x: Tensor, dims: Sequence[int]) -> Any:
    if sorted(dim + x.ndim if dim < 0 else dim for dim in dims) != list(range(x.ndim)):
        return NotImplemented
    return _view(x, [x.shape[dim] for dim in dims], [x.stride(dim) for dim in dims])


@rule(aten.transpose.int)
def _transpose(x: Tensor, a: int, b: int) -> Any:
    if not (-x.ndim <= a < x.ndim and -x.ndim <= b < x.ndim):
        return NotImplemented
    dims = list(range(x.ndim))
    dims[a], dims[b] = dims[b], dims[a]
    return _permute(x, dims)


@rule(aten.t.default)
def _t(x: Tensor) -> Any:
    return _transpose(x, 0, -1) if x.ndim <= 2 else NotImplemented


@rule(aten.expand.default)
def _expand(x: Tensor, shape: Sequence[Any], implicit: bool = False) -> Any:
    added = len(shape) - x.ndim
    if added < 0 or any(size < 0 for size in shape[:added]):
        return NotImplemented
    sizes, strides = list(shape), [0] * len(shape)
    for dim in reversed(range(len(shape)) if x.ndim else ()):
        old = x.shape[dim - added] if dim >= added else 1
        sizes[dim] = old if shape[dim] == -1 else shape[dim]
        if sizes[dim] == old:
            strides[dim] = x.stride(dim - added) if dim >= added else sizes[dim + 1] * strides[dim + 1]
        elif old != 1 or sizes[dim] < 0:
            return NotImplemented
    return _view(x, sizes, strides)


@rule(aten.select.int)
def _select(x: Tensor, dim: int, index: Any) -> Any:
    if not -x.ndim <= dim < x.ndim or not -x.shape[dim] <= index < x.shape[dim]:
        return NotImplemented
    shape, strides = list(x.shape), list(x.stride())
    size, stride = shape.pop(dim), strides.pop(dim)
    return _view(x, shape, strides, (index + size if index < 0 else index) * stride)


@rule(aten.gather.default)
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    if index.dtype != torch.int64 or index.ndim != x.ndim or not -x.ndim <= dim < x.ndim:
        return NotImplemented
    if any(index.shape[d] > x.shape[d] for d in range(x.ndim) if d != dim % x.ndim):
        return NotImplemented
    return Meta(tuple(index.shape), dense_strides(index.shape), x.dtype, x.device)


def slice_bounds(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    """Where a slice starts and ends, clamped as Python clamps them."""

    def clamp(bound: Any) -> Any:
        if isinstance(bound, int) and bound >= 1 << 62:
            return size
        if bound < 0:
            return bound + size if bound + size >= 0 else 0
        return bound if bound <= size else size

    start, end = 0 if start is None else clamp(start), size if end is None else clamp(end)
    return start, end if end >= start else start


@rule(aten.slice.Tensor)
def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    if not -x.ndim <= dim < x.ndim or step <= 0:
        return NotImplemented
    shape, strides = list(x.shape), list(x.stride())
    start, end = slice_bounds(shape[dim], start, end)
    shape[dim], strides[dim] = (end - start + step - 1) // step, strides[dim] * step
    return _view(x, shape, strides, start * x.stride(dim))


@rule(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(x: Tensor, lengths: Sequence[Any], dim: int = 0) -> Any:
    if not -x.ndim <= dim < x.ndim or any(length < 0 for length in lengths) or sum(lengths) != x.shape[dim]:
        return NotImplemented
    return [_slice(x, dim, start, end) for start, end in pairwise(accumulate(lengths, initial=0))]


@rule(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(x: Tensor, length: Any, dim: int = 0) -> Any:
    if not -x.ndim <= dim < x.ndim or length <= 0 or x.shape[dim] == 0:
        return NotImplemented
    whole = int((x.shape[dim] - 1) // length)
    return _split_with_sizes(x, [length] * whole + [x.shape[dim] - length * whole], dim)


@rule(aten.cat.default)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    parts = [t for t in tensors if t.ndim != 1 or t.shape[0] != 0]  # An empty vector may join anything.
    if not parts or not -parts[0].ndim <= dim < parts[0].ndim or any(t.ndim != parts[0].ndim for t in parts):
        return NotImplemented
    shape, rank = list(parts[0].shape), parts[0].ndim
    if any(t.shape[d] != shape[d] for t in parts for d in range(rank) if d != dim % rank):
        return NotImplemented
    shape[dim] = sum(t.shape[dim] for t in parts)
    order = channels_last_order(rank) if all(map(is_channels_last, tensors)) else None
    dtype = reduce(torch.promote_types, (t.dtype for t in tensors))
    return Meta(tuple(shape), dense_strides(shape, order), dtype, parts[0].device)


def channels_last_order(rank: int) -> tuple[int, ...]:
    return (1, *range(rank - 1, 1, -1), 0)


def is_channels_last(x: Tensor) -> bool:
    """Whether operators that keep their input's format take `x` to be channels-last."""
    if x.ndim not in (4, 5) or x.stride(1) == 0:
        return False
    least = x.stride(1)
    for dim in channels_last_order(x.ndim):
        if x.shape[dim] == 0 or x.stride(dim) < least or (dim == 0 and least == x.stride(1)):
            return False
        least = x.stride(dim) * x.shape[dim]
    return True


@rule(aten.index_put_.default)
def _put_through_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """Whether there is one value for each true element cannot be known before the graph runs."""
    has_mask = any(index is not None and index.dtype is torch.bool for index in indices)
    return Meta.of(x) if has_mask and values.dtype is x.dtype else NotImplemented


@rule(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if not x.is_contiguous() or not x.is_floating_point():
        return NotImplemented
    kept = Meta(tuple(x.shape), x.stride(), x.dtype, x.device)
    return kept, replace(kept, dtype=torch.bool)
