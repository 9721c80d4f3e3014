"""How a loop is cut into the tiles that GPU programs work on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler_lab.ir.loops import Loop, Scalar, extent, volume
from compiler_lab.ir.sizes import Atom, Size, ceil_divide, hint, product, symbols_of
from compiler_lab.ir.target import Target
from compiler_lab.tile.access import reduces_columns, transposed_axis

_MOST_IN_REGISTERS = 16384  # Elements of a row. A longer one is read again for each sweep.
_MOST_FETCHED_AHEAD = 32 << 10  # Bytes of shared memory. With more, fewer programs run at once.
_MOST_STREAMS = 4  # Loads in a loop. With more, there is enough under way without fetching ahead.


@dataclass(frozen=True)
class Side:
    """One dimension of a tile. It runs over its axes as if they were one."""

    name: str
    axes: tuple[Atom, ...]
    block: int
    chunk: int = 0  # If not zero, a program takes this many rows, a block at a time.
    slack: int = 0  # If not zero, its first tile starts up to this many elements early. See `odd_rows`.

    @property
    def size(self) -> Size:
        return volume(self.axes)

    @property
    def tiles(self) -> Size:
        return ceil_divide(self.size + self.slack, self.chunk or self.block)

    @property
    def ragged(self) -> bool:
        return (self.chunk or self.size) % self.block != 0


@dataclass(frozen=True)
class Tiling:
    outer: tuple[Side, ...]
    reduced: Side | None
    warps: int
    stages: int = 1  # With more than one, a loop fetches its next tiles while it works on this one.
    unrolled: int = 1  # The same aim, for loads too narrow to be fetched ahead.

    @property
    def sides(self) -> tuple[Side, ...]:
        return (*self.outer, self.reduced) if self.reduced else self.outer

    @property
    def programs(self) -> Size:
        return product(side.tiles for side in self.outer)

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(side.block for side in self.sides)

    @property
    def elements(self) -> int:
        return math.prod(self.blocks)

    def __str__(self) -> str:
        return f"a tile of {' x '.join(map(str, self.blocks))} on {self.warps} warp{'s' * (self.warps > 1)}"

    def resized(self, blocks: Sequence[int], warps: int) -> Tiling:
        sides = [replace(side, block=block) for side, block in zip(self.sides, blocks, strict=True)]
        return replace(self, outer=tuple(sides[: len(self.outer)]), reduced=self.reduced and sides[-1], warps=warps)

    def halved(self) -> Tiling:
        longest = self.blocks.index(max(self.blocks))
        return self.resized([block >> (n == longest) for n, block in enumerate(self.blocks)], self.warps)

    def neighbours(self) -> list[Tiling]:
        """Those with a side, the warps or both doubled or halved."""
        found = []
        for changed, warps in itertools.product((None, *self.sides), (False, True)):
            for factor in (2, 0.5) if changed or warps else ():
                blocks = [int(side.block * factor) if side is changed else side.block for side in self.sides]
                found.append(self.resized(blocks, int(self.warps * factor) if warps else self.warps))
        return [tiling for tiling in found if tiling._is_sensible()]

    def _is_sensible(self) -> bool:
        fits = all(1 <= side.block <= _power_of_two(side.chunk or hint(side.size)) for side in self.sides)
        if self.outer[0].chunk and self.sides[-1].tiles != 1:
            return False
        if self.sides[-1].slack and (self.blocks[0] != 1 or self.sides[-1].tiles == 1):
            return False
        return fits and 1 <= self.warps <= 32 and 32 * self.warps <= self.elements <= min(4096 * self.warps, 1 << 15)


def choose_tiling(loop: Loop, target: Target) -> Tiling:
    if loop.chunk_axes():
        return _chunks_of_rows(loop)
    if loop.reduced:
        return (_columns if reduces_columns(loop) else _rows)(loop, target)
    if tiled := transposed_axis(loop):
        return _transposing(loop, tiled)
    return _pointwise(loop, target)


def _pointwise(loop: Loop, target: Target) -> Tiling:
    outer, points = tuple(loop.outer), hint(volume(loop.outer))
    if len(outer) > 1 and _is_odd(length := extent(outer[-1])) and hint(length) >= 8192:
        # A flat tile would straddle rows, and load what belongs to a row once for each element.
        return Tiling((Side("y", outer[:-1], 1), Side("x", outer[-1:], 2048)), None, 4)
    streams = _loads_along(loop, outer[-1:])
    is_light = _is_plain(loop) and all(x.mask is None for x in streams) and _has_16_bit_loads(streams)
    if is_light and points >= 1 << 23:
        return Tiling((Side("x", outer, 2048),), None, 4)
    block = min(max(_power_of_two(points // (2 * target.processors)), 128), 1024, _power_of_two(points))
    return Tiling((Side("x", outer, block),), None, _warps(block, 8 if block == 1024 else 2))


def _transposing(loop: Loop, tiled: Atom) -> Tiling:
    """Each side ends in an axis that some buffer is contiguous along."""
    split = loop.outer.index(tiled) + 1
    rows, columns = tuple(loop.outer[:split]), tuple(loop.outer[split:])
    height, width = (_power_of_two(hint(volume(axes))) for axes in (rows, columns))
    if (short := hint(extent(tiled))) <= 4 and width >= 256:  # As an image's three channels are.
        down, across = _power_of_two(short), min(width, 2048 // _power_of_two(short))
    else:
        down = max(min(64, height), min(1024 // min(64, width), height))
        across = max(min(64, width), min(1024 // down, width))
    return Tiling((Side("y", rows, down), Side("x", columns, across)), None, _warps(down * across, 16))


def _rows(loop: Loop, target: Target) -> Tiling:
    rows, length = hint(volume(loop.outer)), volume(loop.reduced)
    if isinstance(length, int) and length <= _MOST_IN_REGISTERS:
        width = _power_of_two(length)
    elif hint(length) > _MOST_IN_REGISTERS and rows >= 8 * target.processors and _has_one_plain_stream(loop):
        return _reducing(loop, 1, 2048, 4, unrolled=2)
    else:
        width = min(max(_power_of_two(hint(length)), 128), 4096)
    block = min(max(1024 // width, 1), _power_of_two(rows // (2 * target.processors)))
    return _reducing(loop, block, width, _warps(block * width, 16 if hint(length) <= width else 8))


def _columns(loop: Loop, target: Target) -> Tiling:
    rows, length = hint(volume(loop.outer)), hint(volume(loop.reduced))
    block = min(64, _power_of_two(hint(extent(loop.outer[-1]))), max(_power_of_two(rows // target.processors), 8))
    streams = _loads_along(loop, loop.reduced)
    is_light = _is_plain(loop) and len(streams) <= _MOST_STREAMS and not _is_odd(extent(loop.outer[-1]))
    if is_light and block == 64 and rows // block >= 6 * target.processors and length > 8:
        return _reducing(loop, block, 8, 1, stages=3)  # A warp on its own adds up its lanes with no barrier.
    if rows // block >= 2 * target.processors:  # Many small tiles keep more loads in flight than a few large ones.
        width = min(_power_of_two(length), 2048 // block)
    else:
        width = min(_power_of_two(length), 8192 // block)
    return _reducing(loop, block, width, _warps(block * width, 16))


def _chunks_of_rows(loop: Loop) -> Tiling:
    chunk, width = hint(volume(loop.chunk_axes())), _power_of_two(hint(volume(loop.reduced)))
    block = min(max(1024 // width, 1), _power_of_two(chunk))
    streams = set(_loads_along(loop, loop.reduced)).intersection(_loads_along(loop, loop.outer))
    fetched = block * width * sum(x.detail.type.dtype.itemsize for x in streams)
    stages = 1 + min(_MOST_FETCHED_AHEAD // max(fetched, 1), 3) * _is_plain(loop)
    rows, row = Side("x", tuple(loop.outer), block, chunk), Side("r", tuple(loop.reduced), width)
    return Tiling((rows,), row, _warps(block * width, 8), stages)


def _reducing(loop: Loop, block: int, width: int, warps: int, stages: int = 1, unrolled: int = 1) -> Tiling:
    rows, row = Side("x", tuple(loop.outer), block), Side("r", tuple(loop.reduced), width)
    return Tiling((rows,), row, warps, stages, unrolled)


def _loads_along(loop: Loop, axes: Sequence[Atom]) -> list[Scalar]:
    return [x for x in loop.scalars if x.kind == "load" and not symbols_of(x.index).isdisjoint(axes)]


def _has_16_bit_loads(loads: list[Scalar]) -> bool:
    return any(x.detail.type.dtype.itemsize == 2 for x in loads)


def _has_one_plain_stream(loop: Loop) -> bool:
    return _is_plain(loop) and [x.mask for x in _loads_along(loop, loop.reduced)] == [None]


def _is_plain(loop: Loop) -> bool:
    """No address depends on data, and nothing is checked or scanned."""
    return all(x.kind not in ("position", "scan") for x in loop.scalars) and all(x.buffer for x in loop.stores)


def _is_odd(length: Size) -> bool:
    """Whether rows of this length may start off the boundaries that wide loads need."""
    return length % 8 != 0


def _warps(elements: int, per_thread: int) -> int:
    return min(max(elements // (32 * per_thread), 1), 16)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
