"""How a loop is cut into the tiles that GPU programs work on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler_lab.codegen.loops import reduces_columns, transposed_axis
from compiler_lab.ir.loops import Loop, extent, volume
from compiler_lab.ir.sizes import Atom, Size, ceil_divide, hint, product
from compiler_lab.ir.target import Target

_MOST_IN_REGISTERS = 16384  # Elements of a row. A longer one is read again for each sweep.


@dataclass(frozen=True)
class Side:
    """One dimension of a tile. It runs over its axes as if they were one."""

    name: str
    axes: tuple[Atom, ...]
    block: int
    chunk: int = 0  # If not zero, a program takes this many rows, a block at a time.

    @property
    def size(self) -> Size:
        return volume(self.axes)

    @property
    def tiles(self) -> Size:
        return ceil_divide(self.size, self.chunk or self.block)

    @property
    def ragged(self) -> bool:
        return (self.chunk or self.size) % self.block != 0


@dataclass(frozen=True)
class Tiling:
    outer: tuple[Side, ...]
    reduced: Side | None
    warps: int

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
        return Tiling(tuple(sides[: len(self.outer)]), sides[-1] if self.reduced else None, warps)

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
        return fits and 1 <= self.warps <= 32 and 32 * self.warps <= self.elements <= min(4096 * self.warps, 1 << 15)


def choose_tiling(loop: Loop, target: Target) -> Tiling:
    outer, rows = tuple(loop.outer), hint(volume(loop.outer))
    if within := loop.chunk_axes():
        chunk, width = hint(volume(within)), _power_of_two(hint(volume(loop.reduced)))
        block = min(max(2048 // width, 1), _power_of_two(chunk))
        return Tiling(
            (Side("x", outer, block, chunk),), Side("r", tuple(loop.reduced), width), _warps(block * width, 8)
        )
    if loop.reduced:
        block, length, warps = (_column_tile if reduces_columns(loop) else _row_tile)(loop, target)
        return Tiling((Side("x", outer, block),), Side("r", tuple(loop.reduced), length), warps)
    if tiled := transposed_axis(loop):
        # Each side ends in an axis that some buffer is contiguous along.
        split = outer.index(tiled) + 1
        across, down = (min(64, _power_of_two(hint(volume(axes)))) for axes in (outer[split:], outer[:split]))
        down = max(down, min(1024 // across, _power_of_two(hint(volume(outer[:split])))))
        across = max(across, min(1024 // down, _power_of_two(hint(volume(outer[split:])))))
        return Tiling(
            (Side("y", outer[:split], down), Side("x", outer[split:], across)), None, _warps(down * across, 16)
        )
    block = min(max(_power_of_two(rows // (2 * target.processors)), 128), 1024, _power_of_two(rows))
    return Tiling((Side("x", outer, block),), None, _warps(block, 8 if block == 1024 else 2))


def _row_tile(loop: Loop, target: Target) -> tuple[int, int, int]:
    rows, length = hint(volume(loop.outer)), volume(loop.reduced)
    if isinstance(length, int) and length <= _MOST_IN_REGISTERS:
        width = _power_of_two(length)
    else:
        width = min(max(_power_of_two(hint(length)), 128), 4096)
    block = min(max(1024 // width, 1), _power_of_two(rows // (2 * target.processors)))
    return block, width, _warps(block * width, 16 if hint(length) <= width else 8)


def _column_tile(loop: Loop, target: Target) -> tuple[int, int, int]:
    rows, length = hint(volume(loop.outer)), hint(volume(loop.reduced))
    block = min(64, _power_of_two(hint(extent(loop.outer[-1]))), max(_power_of_two(rows // target.processors), 8))
    if rows // block >= 2 * target.processors:  # Many small tiles keep more loads in flight than a few large ones.
        width = min(_power_of_two(length), 2048 // block)
    else:
        width = min(_power_of_two(length), 8192 // block)
    return block, width, _warps(block * width, 16)


def _warps(elements: int, per_thread: int) -> int:
    return min(max(elements // (32 * per_thread), 1), 16)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
