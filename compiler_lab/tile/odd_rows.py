"""Wide accesses to long rows whose length is no multiple of 8, such as the logits of a vocabulary.

Such rows start anywhere, so Triton would load them an element at a time. Instead a row's tiles start at the multiple of
8 before it. A load takes whole groups of 8, and the mask of each reduction and store drops what is a neighbour's.

    memory   |. . . . . a a a|a a a a a a a a|a a b b b b b b|
    loaded    ^^^^^^^^^^^^^^^ ^^^^^^^^^^^^^^^ ^^^^^^^^^^^^^^^
"""

from __future__ import annotations

from dataclasses import replace

from compiler_lab.ir.loops import Loop, Scalar, Store, dot, extent, volume
from compiler_lab.ir.strides import row_major
from compiler_lab.tile.tiling import Tiling

RULE = "odd-rows"
REASON = "Its rows have an odd length, so its tiles start on the boundary before each row, where accesses can be wide."
GROUP = 8

_SHORTEST = 8192
_BLOCK, _WARPS = 1024, 4  # One group for each thread. A reduction's running results for more take too many registers.


def skewed(loop: Loop, tiling: Tiling) -> Tiling:
    """The rows must come to a multiple of 8 elements, so that no load passes the end of the last one."""
    if len(tiling.sides) != 2 or tiling.outer[0].chunk:
        return tiling
    rows, row = tiling.sides
    if not isinstance(row.size, int) or row.size < _SHORTEST or row.size % GROUP == 0 or row.tiles == 1:
        return tiling
    if rows.block != 1 or volume((*rows.axes, *row.axes)) % GROUP != 0:
        return tiling
    if not any(is_a_stream(item, loop) for item in loop.indexed()):
        return tiling
    row = replace(row, slack=GROUP - 1)
    if not tiling.reduced:
        return Tiling((rows, replace(row, block=_BLOCK)), None, _WARPS)
    if tiling.unrolled > 1:  # There are rows enough for small tiles, and wide loads can be fetched ahead.
        return Tiling((rows,), replace(row, block=_BLOCK), _WARPS, stages=3)
    return replace(tiling, reduced=row)


def is_a_stream(item: Scalar | Store, loop: Loop) -> bool:
    """Whether it is a plain load or store that goes through all the rows, which lie end to end."""
    is_plain = not item.combine and item.buffer if isinstance(item, Store) else item.kind == "load" and not item.mask
    axes = (*loop.outer, *loop.reduced)
    return bool(is_plain) and item.index == dot([x.expr for x in axes], row_major([extent(x) for x in axes]))
