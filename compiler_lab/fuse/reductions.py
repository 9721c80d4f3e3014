"""Rewrites of reductions: long ones are split into chunks, and a variance becomes two sums."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler_lab.fuse.inline import identity
from compiler_lab.ir.sizes import Size, ceil_divide, hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.lowerings.helpers import count, mean, padded, with_kept


def two_pass(op: Prim, target: Target, x: Value, dims: Sequence[int]) -> Value:
    centred = x - mean(x, dims)
    return s.reduce(centred * centred, "sum", dims)


def split(op: Prim, target: Target, x: Value, *how: Any) -> Value | None:
    dims = how[-1]
    if (wanted := _chunk_length(target, x, dims)) is None:
        return None
    # A chunk is the innermost reduced dimensions whole, and a piece of the next one out.
    whole = 1
    for dim in reversed(dims):
        if whole * hint(x.shape[dim]) > wanted:
            break
        whole *= hint(x.shape[dim])
    piece = _piece(x.shape[dim], max(wanted // whole, 1))
    pieces = ceil_divide(x.shape[dim], piece)
    inner = (dim + 1, *(d + 1 for d in dims if d > dim))
    outer = tuple(d for d in dims if d <= dim)

    def chunked(x: Value) -> Value:
        return s.reshape_to(x, (*x.shape[:dim], pieces, piece, *x.shape[dim + 1 :]))

    def in_two_steps(x: Value, kind: str) -> Value:
        x = padded(x, dim, 0, pieces * piece - x.shape[dim], identity(kind, x.dtype))
        return s.reduce(s.reduce(chunked(x), kind, inner), kind, outer)

    if op is s.reduce:
        return in_two_steps(x, how[0])
    centre = with_kept(in_two_steps(x, "sum"), dims, x) / count(x, dims)
    if pieces * piece != x.shape[dim]:
        return in_two_steps((x - centre) * (x - centre), "sum")
    # Each chunk's deviation about its own mean needs no second trip to memory. Adding how far those
    # means lie from the whole's gives the whole's deviation.
    length = count(chunked(x), inner)
    means = s.reduce(chunked(x), "sum", inner) / length
    apart = means - with_kept(s.reshape_to(centre, op.infer(x, dims).shape), outer, means)  # type: ignore[union-attr]
    return s.reduce(two_pass(op, target, chunked(x), inner) + apart * apart * length, "sum", outer)


def _chunk_length(target: Target, x: Value, dims: Sequence[int]) -> int | None:
    length = hint(count(x, dims))
    rows = hint(x.type.numel) // max(length, 1)
    columns = all(x.shape[dim] == 1 for dim in dims if dim > max(_kept(x, dims), default=-1)) and rows > 1
    if target.language == "cpp":
        if columns:  # A chunk stays in the cache for a second pass.
            return 64 if length >= 512 and rows * length > 1 << 17 and rows < 1 << 16 else None
        return 1 << 13 if length >= 1 << 16 and rows < 2 * target.processors else None
    if columns:
        return 128 if length > 512 and rows // 64 < 4 * target.processors else None
    if length <= 1 << 13 or rows >= 2 * target.processors:
        return None
    return max(1 << 12, 1 << (rows * length // (16 * target.processors)).bit_length() - 1 if rows else 0)


def _kept(x: Value, dims: Sequence[int]) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if dim not in dims and size != 1]


def _piece(size: Size, wanted: int) -> int:
    """A divisor of `size` near `wanted`, which saves padding, or else `wanted`."""
    near = range(wanted, wanted // 2, -1) if isinstance(size, int) else ()
    return next((divisor for divisor in near if size % divisor == 0), wanted)
