"""Rewrites of reductions: long ones are split into chunks, and a variance becomes sums."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler_lab.fuse.inline import identity
from compiler_lab.ir.boundary import GETITEM
from compiler_lab.ir.sizes import Size, ceil_divide, hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.lowerings.helpers import count, mean, padded, with_kept

_WHOLE_ROW = 512  # A row this long is a chunk by itself, so that the reduction fuses with others along it.


@dataclass(frozen=True)
class _Chunks:
    """The reduced dimensions after `dim` whole, and a piece of `dim`."""

    dims: Sequence[int]
    dim: int
    piece: int

    @property
    def inner(self) -> tuple[int, ...]:
        return (self.dim + 1, *(d + 1 for d in self.dims if d > self.dim))

    @property
    def outer(self) -> tuple[int, ...]:
        return tuple(d for d in self.dims if d <= self.dim)

    def shortfall(self, x: Value) -> Size:
        return ceil_divide(x.shape[self.dim], self.piece) * self.piece - x.shape[self.dim]

    def of(self, x: Value, padding: Any = 0) -> Value:
        x = padded(x, self.dim, 0, self.shortfall(x), padding)
        return s.reshape_to(
            x, (*x.shape[: self.dim], x.shape[self.dim] // self.piece, self.piece, *x.shape[self.dim + 1 :])
        )


def two_pass(op: Prim, target: Target, x: Value, dims: Sequence[int]) -> Value:
    centred = x - mean(x, dims)
    return s.reduce(centred * centred, "sum", dims)


def split(op: Prim, target: Target, x: Value, *how: Any) -> Value | None:
    dims = how[-1]
    if (chunks := _choose_chunks(target, x, dims)) is None:
        return None

    def combined(partials: Value, kind: str) -> Value:
        again = split(s.reduce, target, partials, kind, chunks.outer) if partials.type.numel != x.type.numel else None
        return again or s.reduce(partials, kind, chunks.outer)

    def in_chunks(x: Value, kind: str) -> Value:
        return combined(s.reduce(chunks.of(x, identity(kind, x.dtype)), kind, chunks.inner), kind)

    if op is s.reduce:
        return in_chunks(x, how[0])
    centre = in_chunks(x, "sum") / count(x, dims)
    if chunks.shortfall(x) != 0:
        centred = x - with_kept(centre, dims, x)
        return in_chunks(centred * centred, "sum")
    # Each chunk's deviation about its own mean needs no second trip to memory. Adding how far those
    # means lie from the whole's gives the whole's deviation.
    pieces = chunks.of(x)
    length = count(pieces, chunks.inner)
    means = s.reduce(pieces, "sum", chunks.inner) / length
    apart = means - with_kept(centre, chunks.outer, means)
    is_narrow = x.op is s.cast and x.args[0].dtype.itemsize == 2 and target.language == "triton"
    within = _one_pass(pieces, chunks.inner) if is_narrow else two_pass(op, target, pieces, chunks.inner)
    return combined(within + apart * apart * length, "sum")


def _one_pass(x: Value, dims: Sequence[int]) -> Value:
    """A chunk's deviation from sums taken about its first element.

    If that is an outlier, the subtraction loses as many bits as count the chunk.
    Values that were 16-bit have those to spare.
    """
    first = x
    for dim in dims:
        first = s.slice_of(first, dim, 0, 1)
    total, squares = (s.reduce(term, "sum", dims) for term in (x - first, (x - first) * (x - first)))
    return e.maximum(squares - total * total / count(x, dims), 0)


def _choose_chunks(target: Target, x: Value, dims: Sequence[int]) -> _Chunks | None:
    length = hint(count(x, dims))
    rows = hint(x.type.numel) // max(length, 1)
    along_columns = _innermost(x) not in dims and rows > 1
    wanted = (_column_chunk if along_columns else _row_chunk)(target, rows, length)
    if wanted is None or 2 * wanted > length:
        return None
    whole = 1
    for dim in reversed(dims):
        if whole * hint(x.shape[dim]) > wanted or (whole >= _WHOLE_ROW and not along_columns):
            break
        whole *= hint(x.shape[dim])
    most = 1 if whole >= _WHOLE_ROW and not along_columns else max(wanted // whole, 1)
    size = x.shape[dim]
    divisors = [n for n in range(most, most // 2, -1) if isinstance(size, int) and size % n == 0]
    return _Chunks(dims, dim, divisors[0] if divisors else most)  # A divisor saves padding.


def _column_chunk(target: Target, rows: int, length: int) -> int | None:
    if target.language == "cpp":  # A chunk stays in the cache for a second pass.
        return 64 if length >= 512 and rows * length > 1 << 17 and rows < 1 << 16 else None
    tiles = -(-rows // 64)
    if rows * length < 1 << 20 or tiles >= 4 * target.processors:
        return None
    return min(max(length * tiles // (8 * target.processors), 32), 2048)


def _row_chunk(target: Target, rows: int, length: int) -> int | None:
    if rows >= 2 * target.processors:
        return None
    if target.language == "cpp":
        return 1 << 13 if length >= 1 << 16 else None
    return (
        1 << min(max((rows * length // (16 * target.processors)).bit_length() - 1, 12), 15)
        if length > 1 << 14
        else None
    )


def _innermost(x: Value) -> int:
    """A guess at the dimension that runs along memory, from the nearest operand that has a layout."""
    long = [dim for dim, size in enumerate(x.shape) if size != 1] or [0]
    pending, seen = deque([x]), {x}
    while pending and len(seen) < 64:
        node = pending.popleft()
        call = node.args[0] if node.op is GETITEM else node
        if getattr(call.op, "family", "") == "convolution" and node.ndim == 4:
            return 1
        if node.type.strides is not None:
            return min(long, key=lambda dim: hint(node.type.strides[dim]) or 1 << 62)
        if node.op is s.permute and node.args[0].type.strides is not None:
            return min(long, key=lambda dim: hint(node.args[0].type.strides[node.args[1][dim]]) or 1 << 62)
        if isinstance(node.op, e.Elementwise) or node.op in (s.cast, s.narrow):
            pending += [operand for operand in node.inputs if operand not in seen]  # type: ignore[misc]
            seen.update(pending)
    return long[-1]
