"""Operators that rearrange elements: views, their inverses and joining."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compiler_lab.aten.views import STRIDED, STRIDED_SCATTER
from compiler_lab.ir import sizes
from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size, hint
from compiler_lab.ir.symbolic import size_of
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.lowerings.helpers import (
    aten,
    dim_of,
    filled,
    joined,
    lowers,
    positions,
    to,
)
from compiler_lab.proxy.rules import slice_bounds


@lowers(aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_alias, aten.squeeze, aten.unsqueeze)
@lowers(aten.alias, aten.detach, aten.lift_fresh)
def reshape(out: TensorType, x: Value, *how: Any) -> Value:
    return s.reshape_to(x, out.shape)


@lowers(aten.expand)
def expand(out: TensorType, x: Value, shape: Any, implicit: bool = False) -> Value:
    return s.broadcast_to(x, out.shape)


@lowers(aten.permute)
def permute(out: TensorType, x: Value, dims: Sequence[int]) -> Value:
    return s.permute_to(x, [dim % x.ndim for dim in dims])


@lowers(aten.transpose, aten.t)
def transpose(out: TensorType, x: Value, a: int = 0, b: int = -1) -> Value:
    swapped = {dim_of(a, x): dim_of(b, x), dim_of(b, x): dim_of(a, x)}
    return s.permute_to(x, [swapped.get(dim, dim) for dim in range(x.ndim)])


def _start(x: Value, dim: int, start: Size | None) -> Size:
    wrap = current().graph.env.wrap
    return size_of(slice_bounds(wrap(x.shape[dim]), None if start is None else wrap(start), None)[0])


@lowers(aten.slice.Tensor)
def slice_(out: TensorType, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Value:
    return s.slice_of(x, dim % x.ndim, _start(x, dim, start), out.shape[dim], step)


@lowers(aten.select.int)
def select(out: TensorType, x: Value, dim: int, index: Size) -> Value:
    return s.reshape_to(s.slice_of(x, dim % x.ndim, _start(x, dim, index), 1), out.shape)


@lowers(aten.flip)
def flip(out: TensorType, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.ndim else ():
        x = s.slice_of(x, dim % x.ndim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers(aten.unfold)
def unfold(out: TensorType, x: Value, dim: int, size: Size, step: Size) -> Value:
    return s.windows(x, dim % x.ndim, out.shape[dim % x.ndim], step, size, 1) if x.ndim else x


def _move_to_end(x: Value, dim1: int, dim2: int) -> list[int]:
    return [*(dim for dim in range(x.ndim) if dim not in (dim1 % x.ndim, dim2 % x.ndim)), dim1 % x.ndim, dim2 % x.ndim]


@lowers(aten.diagonal.default)
def diagonal(out: TensorType, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = s.permute_to(x, _move_to_end(x, dim1, dim2))
    rows, columns = x.shape[-2:]
    flat = s.reshape_to(x, (*x.shape[:-2], rows * columns))
    return s.slice_of(flat, flat.ndim - 1, offset if offset >= 0 else -offset * columns, out.shape[-1], columns + 1)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(out: TensorType, x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    if source.type.numel == 0:
        return x
    order = _move_to_end(x, dim1, dim2)
    moved = s.permute_to(x, order)
    rows, columns = moved.shape[-2:]
    flat = s.reshape_to(moved, (*moved.shape[:-2], rows * columns))
    flat = slice_scatter(flat.type, flat, source, -1, offset if offset >= 0 else -offset * columns, None, columns + 1)
    return s.permute_to(s.reshape_to(flat, moved.shape), [order.index(dim) for dim in range(x.ndim)])


@lowers(aten.slice_scatter)
def slice_scatter(
    out: TensorType, x: Value, source: Value, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Value:
    dim, source = dim % x.ndim, to(source, x.dtype)
    start, count = _start(x, dim, start), source.shape[dim]
    if count == 0:
        return x
    if step == 1 or count == 1:
        after = s.slice_of(x, dim, start + count, x.shape[dim] - start - count)
        return joined([s.slice_of(x, dim, 0, start), source, after], dim)
    distance = positions(x.shape, dim, x.device) - start
    hit = (distance >= 0) & (distance < count * step) & e.eq(e.rem(distance, step), 0)
    which = s.broadcast_to(e.quotient(distance, step), x.shape)
    return e.where(hit, s.gather(source, [which if d == dim else d for d in range(x.ndim)]), x)


@lowers(aten.select_scatter)
def select_scatter(out: TensorType, x: Value, source: Value, dim: int, index: Size) -> Value:
    dim = dim % x.ndim
    return slice_scatter(out, x, s.reshape_to(source, (*x.shape[:dim], 1, *x.shape[dim + 1 :])), dim, index)


def _memory_order(strides: Sequence[Size]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))


def _as_memory(x: Value, strides: Sequence[Size]) -> Value:
    """A dense tensor as the vector that eager keeps in memory."""
    return s.reshape_to(s.permute_to(x, _memory_order(strides)), (x.type.numel,))


@lowers(STRIDED)
def strided(out: TensorType, x: Value, shape: Any, strides: Any, offset: Size, base_strides: Any) -> Value:
    return s.strided(_as_memory(x, base_strides), tuple(shape), tuple(strides), offset)


@lowers(STRIDED_SCATTER)
def strided_scatter(out: TensorType, x: Value, source: Value, strides: Sequence[Size], offset: Size) -> Value:
    assert out.strides is not None
    addresses = filled(offset, TensorType(source.shape, torch.int64, x.device))
    for dim, stride in enumerate(strides):
        addresses = addresses + positions(source.shape, dim, x.device) * stride
    order = _memory_order(out.strides)
    memory = s.scatter(_as_memory(x, out.strides), [addresses], source, "")
    return s.permute_to(s.reshape_to(memory, [x.shape[d] for d in order]), [order.index(d) for d in range(x.ndim)])


@lowers(aten.cat.default)
def cat(out: TensorType, parts: Sequence[Value], dim: int = 0) -> Value:
    return joined([to(part, out.dtype) for part in parts if part.type.numel != 0], dim % len(out.shape))


@lowers(aten.stack)
def stack(out: TensorType, parts: Sequence[Value], dim: int = 0) -> Value:
    dim = dim % len(out.shape)
    return cat(out, [s.reshape_to(part, (*out.shape[:dim], 1, *out.shape[dim + 1 :])) for part in parts], dim)


@lowers(aten.repeat)
def repeat(out: TensorType, x: Value, repeats: Sequence[Size]) -> Value:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    spaced = s.reshape_to(x, [n for size in shape for n in (1, size)])
    tiled = s.broadcast_to(spaced, [n for pair in zip(repeats, shape, strict=True) for n in pair])
    return s.reshape_to(tiled, out.shape)


@lowers(aten.roll)
def roll(out: TensorType, x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return s.reshape_to(roll(out, s.reshape_to(x, (x.type.numel,)), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        dim, size = dim % x.ndim, x.shape[dim]
        kept = size - shift % size
        x = joined([s.slice_of(x, dim, kept, size - kept), s.slice_of(x, dim, 0, kept)], dim)
    return x


@lowers(aten.tril)
def tril(out: TensorType, x: Value, diagonal: Size = 0) -> Value:
    return e.where(_above_diagonal(x) <= diagonal, x, 0)


@lowers(aten.triu)
def triu(out: TensorType, x: Value, diagonal: Size = 0) -> Value:
    return e.where(_above_diagonal(x) >= diagonal, x, 0)


def _above_diagonal(x: Value) -> Value:
    return positions(x.shape, x.ndim - 1, x.device) - positions(x.shape, x.ndim - 2, x.device)


@lowers(aten.pixel_shuffle)
def pixel_shuffle(out: TensorType, x: Value, factor: int) -> Value:
    channels, height, width = out.shape[-3], x.shape[-2], x.shape[-1]
    blocks = s.reshape_to(x, (sizes.product(x.shape[:-3]) * channels, factor, factor, height, width))
    return s.reshape_to(s.permute_to(blocks, (0, 3, 1, 4, 2)), out.shape)
