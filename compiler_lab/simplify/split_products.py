"""Large float32 products on the tensor cores. `prims/halves.py` has the arithmetic, and this makes its operands.

A product with few tiles and a long contracted axis, as a weight's gradient is, becomes a batch of shorter ones.
"""

from __future__ import annotations

import math

import torch

from compiler_lab.ir.graph import TensorType
from compiler_lab.ir.sizes import Size, ceil_divide, hint, product
from compiler_lab.ir.strides import ALIGNMENT, Strides, row_major
from compiler_lab.ir.target import Target, multiplies_in_tf32
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.halves import LOW_SCALE, Halves, split_product
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import padded
from compiler_lab.prims.products import multiplied_as
from compiler_lab.simplify import reductions

RULE = "split-float32"
REASON = (
    "Its operands are split into float16 halves, so that the tensor cores compute it, as accurately as the library. "
    "A tile for which the halves will not do is computed in plain float32."
)

_UNITS = (2.0**-96, 2.0**44)  # Beyond these, scaling the result back could underflow, or hide an overflow.
_LEAST_WHOLE = 2.0**-13  # In units. A smaller entry is off by up to 2^-36, and meets one of up to 2^15.
_NEED = 8.0  # So this much, for the root of their number, keeps the loss under 2^-24 of the terms.
_NEVER_ENOUGH = 1e30
_FEW, _SHORT = 8, 2.0**11 + 1  # Entries of a row, and the factor that rounds a number to 13 bits.

_TILE, _DEPTH = 128, 64
_BETWEEN_TILES = 4  # What starting and ending a tile costs, in steps.
_MOST_CHUNKS = 64
_SURELY_FASTER = 0.9


def split(op: Extern, target: Target, *operands: Value) -> Value | None:
    *added, a, b = operands
    if a.dtype != torch.float32 or not target.can_split_floats or min(map(hint, (*a.shape[-2:], b.shape[-1]))) < 2:
        return None
    if multiplies_in_tf32() or multiplied_as(a, b):
        return None
    sides: tuple[Value, ...] = (a, _transposed(b))
    ways = [innermost(x) != x.ndim - 2 for x in sides]  # Whether memory runs along the contracted axis.
    if (chunks := _chunks(target, sides, ways)) is None:
        return None
    depth = _aligned(a.shape[-1], chunks * (ALIGNMENT if any(ways) else 1))
    sides = tuple(x if along else _grown(x, -2, _aligned(x.shape[-2])) for x, along in zip(sides, ways, strict=True))
    left, right = (_in_chunks(x, depth, chunks) for x in sides)
    halves = (*_halves(target, sides[0], left), *_halves(target, sides[1], right))
    shape = (*left.shape[:-1], right.shape[-2])
    result = current().emit(
        split_product(*map(_strides, (left, right), ways)),
        (*halves, left, _transposed(right)),
        {},
        TensorType(shape, a.dtype, a.device, row_major(shape)),
    )
    result = s.reduce(result, "sum", (0,)) if chunks > 1 else result
    for dim, size in ((a.ndim - 2, a.shape[-2]), (a.ndim - 1, b.shape[-1])):
        result = s.slice_of(result, dim, 0, size)
    return sum(added, result)


def _halves(target: Target, x: Value, in_chunks: Value) -> Halves:
    def of_rows(terms: Value, kind: str) -> Value:
        how = (terms, kind, (x.ndim - 1,))
        return s.reshape_to(reductions.split(s.reduce, target, *how) or s.reduce(*how), (*x.shape[:-1], 1))

    size, is_zero = e.abs_(x), e.eq(x, 0)
    largest, least = of_rows(size, "max"), of_rows(e.where(is_zero, math.inf, size), "min")
    count = of_rows(s.cast(~is_zero, x.dtype), "sum")
    unit = (e.nextafter(largest, math.inf) - largest) * 2.0**9  # The largest is then from 2^14 to 2^15 units.
    unit = e.minimum(e.maximum(unit, _UNITS[0]), _UNITS[1])
    # Eager multiplies a one-hot row, or one of a few integers, with no rounding at all.
    spread = largest * _SHORT
    is_exact = (count <= _FEW) & (e.eq(spread - (spread - largest), largest) | e.eq(e.floor(largest), largest))
    need = e.where(is_exact, _NEVER_ENOUGH, e.where(least < unit * _LEAST_WHOLE, e.sqrt(count) * _NEED, 0))
    scaled = in_chunks * (1 / unit)
    high = s.cast(scaled, torch.float16)
    low = s.cast((scaled - s.cast(high, x.dtype)) * LOW_SCALE, torch.float16)
    halves = Halves(high, low, unit, e.where(e.eq(count, 0), -2 * _NEVER_ENOUGH, need))
    for name, part in halves._asdict().items():
        part.label = name
    return halves


def _chunks(target: Target, sides: tuple[Value, ...], ways: list[bool]) -> int | None:
    """Into how many the contracted axis is best cut. None if the library is about as fast."""
    (rows, columns), depth = (hint(x.shape[-2]) for x in sides), hint(sides[0].shape[-1])
    batch, operands = hint(product(sides[0].shape[:-2])), sum(x.type.bytes for x in sides)
    result, kernel = 4 * batch * rows * columns, 3 * target.launch_time
    multiplying = batch * rows * columns * depth / (target.library_products * target.operations_rate)
    library = max(multiplying, (operands + result) / target.bytes_rate)
    # A row is split in one kernel. Columns take three, and are read twice.
    splitting = sum(
        (2 if along else 3) * x.type.bytes / target.bytes_rate + (1 if along else 3) * kernel
        for x, along in zip(sides, ways, strict=True)
    )
    tiles = batch * -(-rows // _TILE) * -(-columns // _TILE)
    step = 6 * _TILE * _TILE * _DEPTH * target.processors / (target.our_products * target.product_rate)

    def time(chunks: int) -> float:
        steps = -(-depth // (chunks * _DEPTH)) + _BETWEEN_TILES
        adding = (kernel + (chunks + 1) * result / target.bytes_rate) * (chunks > 1)
        return -(-tiles * chunks // target.processors) * steps * step + adding

    best = min(range(1, _MOST_CHUNKS + 1 if sides[0].ndim == 2 else 2), key=time)
    return best if splitting + time(best) < _SURELY_FASTER * library else None


def _transposed(x: Value) -> Value:
    return s.permute_to(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _aligned(size: Size, step: int = ALIGNMENT) -> Size:
    return ceil_divide(size, step) * step


def _grown(x: Value, dim: int, size: Size) -> Value:
    return padded(x, dim % x.ndim, 0, size - x.shape[dim], 0)


def _in_chunks(x: Value, depth: Size, chunks: int) -> Value:
    x = _grown(x, -1, depth)
    return s.permute_to(s.reshape_to(x, (x.shape[0], chunks, depth // chunks)), (1, 0, 2)) if chunks > 1 else x


def _strides(x: Value, is_along_depth: bool) -> Strides:
    return row_major(x.shape, None if is_along_depth else [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])
