"""The operands of a product that TMA can fetch: a unit of the card copies a whole tile, and no thread needs an address.

    load(x, 768 * j + k)   ->   x_tiles = descriptor(x, [16384, 768], [768, 1]);  fetch(x_tiles, j, k)

What lies past the end of a side comes as zeros, so there are no masks either.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from compiler_lab.ir.loops import Scalar, axis, extent, stride_along, unflatten
from compiler_lab.ir.sizes import Atom, substitute
from compiler_lab.ir.tiles import Tensor
from compiler_lab.tile.schedule import Side

_BOUNDARY, _MOST_DIMENSIONS = 16, 5  # Bytes, of which the start and each stride must be a multiple.


class Described(NamedTuple):
    tensor: Tensor
    batch: tuple[Atom, ...]  # Its first dimensions. The last two are the tile's sides,
    is_transposed: bool  # perhaps the other way round.


def described(load: Scalar, sides: Sequence[Side], batch: Sequence[Atom]) -> Described | None:
    """None unless the load is of a plain matrix of 16-bit floats, at fixed sizes, with aligned rows."""
    counters, address = [axis(f"_side{n}", side.size) for n, side in enumerate(sides)], load.index
    for side, counter in zip(sides, counters, strict=True):
        places = unflatten(counter.expr, [extent(x) for x in side.axes])
        address = substitute(address, dict(zip(side.axes, places, strict=True)))
    batch = tuple(x for x in batch if stride_along(address, x) != 0)
    is_transposed = stride_along(address, counters[1]) != 1
    axes = (*batch, *counters[:: -1 if is_transposed else 1])
    shape, strides = tuple(map(extent, axes)), tuple(stride_along(address, x) for x in axes)
    start, itemsize = substitute(address, dict.fromkeys(axes, 0)), load.detail.type.dtype.itemsize
    if load.operands or not all(isinstance(number, int) for number in (start, *shape, *strides)):
        return None
    tensor = Tensor(load.detail, start, shape, strides)  # type: ignore[arg-type]
    is_aligned = all(n * itemsize % _BOUNDARY == 0 for n in (tensor.start, *tensor.strides[:-1]))
    fits = itemsize == 2 and len(axes) <= _MOST_DIMENSIONS and min(tensor.strides) == tensor.strides[-1] == 1
    return Described(tensor, batch, is_transposed) if is_aligned and fits else None
