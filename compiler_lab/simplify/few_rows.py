"""A matrix product with few rows and few columns, with its contracted axis shared among programs.

    mm(x: [8, k], w: [k, n])   ->   sum(bmm(x: [shares, 8, k / shares], w: [shares, k / shares, n]), 0)

A tile takes its terms one after the other. Narrow tiles would be enough for every processor, but each would wait for
its own tensor cores longer than for memory. The kernel that reads the result adds up the shares.
"""

from __future__ import annotations

from typing import Any

from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.lowerings.helpers import to, wide
from compiler_lab.prims.products import STREAMED_COLUMNS, in_float32, of_shares, with_few_rows

RULE = "split-few-rows"
REASON = "It has too few tiles to keep memory busy, so programs share its terms, and the next kernel adds their sums."

_SHARES = (2, 4, 8)
_STEP, _FEWEST_TERMS = 64, 256  # Of a share.
_FILL = 0.7  # The share of the processors that is enough to keep memory busy.


def products(graph: Graph) -> set[Node]:
    return {x for x in with_few_rows(graph) if x.type.dtype.itemsize == 2}


def split(op: Extern, target: Target, *operands: Any) -> Value | None:
    *added, a, b = operands
    rows, (depth, columns) = a.shape[0], b.shape
    if not (target.our_products and isinstance(depth, int) and isinstance(columns, int)):
        return None
    tiles, enough = -(-columns // STREAMED_COLUMNS), _FILL * target.processors
    possible = [n for n in _SHARES if depth % (n * _STEP) == 0 and depth // n >= _FEWEST_TERMS]
    if tiles >= enough or not possible:
        return None
    shares = next((n for n in possible if n * tiles >= enough), possible[-1])
    left = s.permute_to(s.reshape(a, (rows, shares, depth // shares)), (1, 0, 2))
    total = s.reduce(in_float32(of_shares(), left, s.reshape(b, (shares, depth // shares, columns))), "sum", (0,))
    return to(sum(map(wide, added), total), a.dtype)  # type: ignore[no-any-return]
