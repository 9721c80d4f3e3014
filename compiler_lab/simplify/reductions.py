"""Rewrites of reductions: long ones are split into chunks, and a variance becomes sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.sizes import Size, ceil_divide, hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import as_tensor, count, mean, padded, reduced, with_kept
from compiler_lab.prims.lowerings.statistics import LONGEST_ROW, has_bits_to_spare
from compiler_lab.prims.reductions import identity

_WHOLE_ROW = 512  # A row this long is a chunk by itself, so that the reduction fuses with others along it.
_LONGEST_CACHED = 1 << 16  # Elements of a row, while every processor of a GPU sweeps its own.
_SHORT = 64  # Fewer elements side by side than this waste much of a vector, or of a cache line.


@dataclass(frozen=True)
class Chunks:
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
class _Channels(Chunks):
    """One chunk for each place along `dim`, a short dimension that runs along memory, as a group's channels do."""

    @property
    def inner(self) -> tuple[int, ...]:
        return tuple(d for d in self.dims if d != self.dim)

    @property
    def outer(self) -> tuple[int, ...]:
        return (self.dim - sum(d < self.dim for d in self.dims),)

    def of(self, x: Value, padding: Any = 0) -> Value:
        return x


def means_of_variances(graph: Graph) -> set[Node]:
    """The divisions that give the mean of something whose variance is taken too, as in a normalisation."""
    varied = {(node.args[0], *node.args[1]) for node in graph.nodes if node.op is s.deviation}
    sums = {node: _sum_behind(*node.args) for node in graph.nodes if node.op is e.div}
    return {node for node, found in sums.items() if found and (found[0], *found[1]) in varied}


def _sum_behind(total: Any, divisor: Any) -> tuple[Value, Sequence[int]] | None:
    """The terms and the dimensions, if this quotient is a mean."""
    total = total.args[0] if isinstance(total, Value) and total.op is s.reshape else total
    if not isinstance(total, Value) or total.op is not s.reduce or total.args[1] != "sum":
        return None
    x, _, dims = total.args
    return (x, dims) if not isinstance(divisor, Value) and divisor == count(x, dims) else None


def exact_mean(op: Prim, target: Target, total: Value, divisor: Size) -> Value | None:
    found = _sum_behind(total, divisor)  # There is none if the sum has been split.
    return found and s.reshape_to(_centre(target, *found), total.shape)  # type: ignore[return-value]


def _centre(target: Target, x: Value, dims: Sequence[int]) -> Value:
    """The mean, which for equal numbers is exact. A normalisation would blow an error in its last place up to 1."""
    if has_bits_to_spare(x):
        return mean(x, dims)
    if target.language == "cpp" and x.dtype == torch.float32:
        return s.cast(mean(s.cast(x, torch.float64), dims), x.dtype)
    if hint(n := count(x, dims)) > LONGEST_ROW:
        return mean(x, dims)
    estimate = reduced(_over(x, n), "sum", dims)
    return estimate + reduced(_over(x - estimate, n), "sum", dims)


def _over(x: Value, n: Size) -> Value:
    """Terms are divided before they are added, so that a mean overflows only if it is itself too large."""
    return x * (1 / n if isinstance(n, int) else 1 / as_tensor(n, x.dtype, x.device))


def _squares(centred: Value, n: Size) -> Value:
    return centred * _over(centred, n)


def two_pass(op: Prim, target: Target, x: Value, dims: Sequence[int]) -> Value:
    return s.reduce(_squares(x - _centre(target, x, dims), count(x, dims)), "sum", dims)


def split(op: Prim, target: Target, x: Value, *how: Any) -> Value | None:
    dims = how[-1]
    if (chunks := _choose_chunks(target, x, dims)) is None:
        return None

    def combined(partials: Value, kind: str) -> Value:
        again = split(s.reduce, target, partials, kind, chunks.outer) if partials.type.numel != x.type.numel else None
        return again or s.reduce(partials, kind, chunks.outer)

    def in_chunks(x: Value, kind: str) -> Value:
        how = (chunks.of(x, identity(kind, x.dtype)), kind, chunks.inner)
        again = split(s.reduce, target, *how) if isinstance(chunks, _Channels) else None
        return combined(again or s.reduce(*how), kind)

    if op is s.reduce:
        return in_chunks(x, how[0])
    n = count(x, dims)
    centre = in_chunks(x, "sum") / n
    if chunks.shortfall(x) != 0:
        return in_chunks(_squares(x - with_kept(centre, dims, x), n), "sum")
    # Each chunk's squares about its own mean need no second trip to memory. Adding how far those
    # means lie from the whole's gives the whole's.
    pieces = chunks.of(x)
    length = count(pieces, chunks.inner)
    means = s.reduce(pieces, "sum", chunks.inner) / length
    if has_bits_to_spare(x) and target.language == "triton":
        within = _one_pass(pieces, chunks.inner) / n
    else:
        within = s.reduce(_squares(pieces - mean(pieces, chunks.inner), n), "sum", chunks.inner)
    apart = means - with_kept(centre, chunks.outer, means)
    apart = e.where(e.eq(apart, apart), apart, 0)  # Two sums that overflow. A NaN among the elements is in `within`.
    return combined(within + _squares(apart, n) * length, "sum")


def of_variances(graph: Graph) -> set[Node]:
    """Each variance, and the sum that gives its mean."""
    varied = {(node.args[0], *node.args[1]): node for node in graph.nodes if node.op is s.deviation}
    sums = (node for node in graph.nodes if node.op is s.reduce and node.args[1] == "sum")
    return {*varied.values(), *(node for node in sums if (node.args[0], *node.args[2]) in varied)}


def split_however_many(op: Prim, target: Target, x: Value, *how: Any) -> Value | None:
    """A row that leaves the cache between two sweeps is split as if there were a processor for each."""
    if hint(length := count(x, how[-1])) <= _LONGEST_CACHED or innermost(x) not in how[-1]:
        return None
    return split(op, replace(target, processors=max(hint(x.type.numel) // hint(length), target.processors)), x, *how)


def _one_pass(x: Value, dims: Sequence[int]) -> Value:
    """A chunk's sum of squared distances from its mean, from sums taken about the median of three of its elements.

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


def _choose_chunks(target: Target, x: Value, dims: Sequence[int]) -> Chunks | None:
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
    return Chunks(dims, dim, divisors[0] if divisors else most)  # A divisor saves padding.


def _column_chunk(target: Target, rows: int, length: int) -> int | None:
    if target.language == "cpp":  # A chunk stays in the cache for a second pass.
        return 64 if length >= 512 and rows * length > 1 << 17 and rows < 1 << 16 else None
    tiles = -(-rows // 64)
    is_brief = rows * length < 1 << 20 and length * min(rows, 8) <= 1 << 14  # For a program that takes 8 columns.
    is_brief |= length <= _WHOLE_ROW and rows >= 16 * target.processors  # One holds 16 such columns whole.
    if is_brief or tiles >= 4 * target.processors:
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
