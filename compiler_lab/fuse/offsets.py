"""The steps of a loop that capture has unrolled differ only in where they read and write, and so can share a kernel.

    load(x, i + 768);  load(x, i + 1536);  ...   ->   load(x, i + 768 * offset + 768), with offset = 0, 1, ...

Each launch then gives its own offsets, as it gives the sizes that vary.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler_lab.ir import sizes
from compiler_lab.ir.loops import Loop, Scalar, Store
from compiler_lab.ir.sizes import Atom, Size

_FEWEST = 4  # Kernels to replace. Fewer, such as one each for queries, keys and values, keep their constants.


def start_of(item: Scalar | Store) -> int:
    """The constant term of a load's or a store's address."""
    return sizes.terms_of(item.index).get((), 0) if isinstance(item, Store) or item.kind == "load" else 0


def share(loops: Sequence[Loop]) -> list[dict[Atom, Size]]:
    """Makes loops equal that are so but for their starts. Returns the values of the new symbols, for each."""
    starts = [tuple(map(start_of, loop.indexed())) for loop in loops]
    values: list[dict[Atom, Size]] = [{} for _ in loops]
    if len(set(starts)) < _FEWEST:
        return values
    symbols: dict[tuple[int, ...], Size] = {}  # Addresses that move together have one.
    for items, column in zip(zip(*map(Loop.indexed, loops), strict=True), zip(*starts, strict=True), strict=True):
        least = min(column)
        if unit := math.gcd(*(start - least for start in column)):  # As a factor, it shows what is still aligned.
            counts = tuple((start - least) // unit for start in column)
            symbol = symbols.setdefault(counts, sizes.symbol(f"offset{len(symbols) or ''}", 0, None, counts[0]))
            for item, start, count, own in zip(items, column, counts, values, strict=True):
                item.index += least - start + unit * symbol
                own |= dict.fromkeys(sizes.symbols_of(symbol), count)
    return values
