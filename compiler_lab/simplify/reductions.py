"""Rewrites of reductions: long ones are split into chunks, and a variance becomes sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler_lab.ir.sizes import Size, ceil_divide, hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.lowerings.helpers import count, innermost, mean, padded, with_kept
from compiler_lab.prims.reductions import identity

_WHOLE_ROW = 512  # A row this long is a chunk by itself, so that the reduction fuses with others along it.
_SHORT = 64  # Fewer elements side by side than this waste much of a vector, or of a cache line.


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


@dataclass(frozen=True)
class _Channels(_Chunks):
    """One chunk for each place along `dim`, a short dimension that runs along memory, as a group's channels do."""

    @property
    def inner(self) -> tuple[int, ...]:
        return tuple(d for d in self.dims if d != self.dim)

    @property
    def outer(self) -> tuple[int, ...]:
        return (self.dim - sum(d < self.dim for d in self.dims),)

    def of(self, x: Value, padding: Any = 0) -> Value:
        return x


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
    """A chunk's deviation from sums taken about the median of three of its elements.

    About an outlier, the subtraction would lose as many bits as count the chunk.
    """

    def element(halves: int) -> Value:
        picked = x
        for dim in dims:
            picked = s.slice_of(picked, dim, (x.shape[dim] - 1) * halves // 2, 1)
        return picked

    a, b, c = map(element, range(3))
    apart = x - e.maximum(e.minimum(a, b), e.minimum(e.maximum(a, b), c))
    total, squares = (s.reduce(term, "sum", dims) for term in (apart, apart * apart))
    return e.maximum(squares - total * (total / count(x, dims)), 0)


def is_split(target: Target, x: Value, dims: Sequence[int]) -> bool:
    return _choose_chunks(target, x, dims) is not None


def _choose_chunks(target: Target, x: Value, dims: Sequence[int]) -> _Chunks | None:
    length = hint(count(x, dims))
    rows = hint(x.type.numel) // max(length, 1)
    along_memory = innermost(x)
    along_columns = along_memory not in dims and rows > 1
    side_by_side = hint(x.shape[along_memory])
    if along_memory in dims[:-1] and rows > 1 and side_by_side < _SHORT < length // side_by_side:
        return _Channels(dims, along_memory, 1)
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
