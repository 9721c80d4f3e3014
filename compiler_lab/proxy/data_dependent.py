"""Metadata for the operators whose result has a size that depends on values. See `ir.data_dependent` for such sizes.

A rule takes that size and then the operator's arguments. Selecting by a mask is first written with `nonzero`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.proxy.tensor import Meta, dense_strides

aten = internals.aten

ITEM = aten._local_scalar_dense.default


def _dense(shape: Sequence[Any], dtype: torch.dtype, like: Tensor) -> Meta:
    return Meta(tuple(shape), dense_strides(shape), dtype, like.device)


def _unique(size: Any, x: Tensor, inverse: bool, counts: bool) -> tuple[Meta, ...]:
    extras = (x.shape if inverse else [0], [size if counts else 0])
    return _dense([size], x.dtype, x), *(_dense(shape, torch.int64, x) for shape in extras)


def _bincount(size: Any, x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Meta:
    dtype = torch.int64 if weights is None else weights.dtype if weights.dtype == torch.float32 else torch.float64
    return _dense([size], dtype, x)


RULES: dict[Any, Callable[..., Any]] = {
    ITEM: lambda size, x: size,
    aten.nonzero.default: lambda size, x: Meta((size, x.ndim), (1, size), torch.int64, x.device),
    aten.bincount.default: _bincount,
    aten.repeat_interleave.Tensor: lambda size, repeats, output_size=None: _dense([size], repeats.dtype, repeats),
    aten._unique2.default: lambda size, x, sorted=True, inverse=False, counts=False: _unique(size, x, inverse, counts),
    aten.unique_consecutive.default: lambda size, x, inverse=False, counts=False: _unique(size, x, inverse, counts),
}


def finds_a_size(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if op not in RULES or kwargs.get("output_size") is not None or len(args) > 3 + (op is aten._unique2.default):
        return False
    return op is ITEM or args[0].ndim > 0


def selects_by_mask(op: Any, args: tuple[Any, ...]) -> bool:
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return op is aten.masked_select.default and args[1].dtype is torch.bool and args[0].shape == args[1].shape


def select(call: Callable[..., Any], x: Tensor, indices: Any) -> Any:
    """`x[indices]`, with each mask replaced by the positions where it is true. `call` runs an operator."""
    positions: list[Tensor | None] = []
    for index in [indices] if isinstance(indices, Tensor) else indices:
        if index is None or index.dtype is not torch.bool:
            positions.append(index)
            continue
        if index.shape != x.shape[len(positions) :][: index.ndim]:
            raise IndexError(f"a mask of shape {list(index.shape)} does not fit a tensor of shape {list(x.shape)}")
        places = call(aten.nonzero.default, index)
        positions += [call(aten.select.int, places, 1, dim) for dim in range(index.ndim)]
    return call(aten.index.Tensor, x, positions)
