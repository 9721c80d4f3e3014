"""A sum down columns in chunks of a few rows, so that a kernel that reduces those rows can take it in passing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from compiler_lab.ir.graph import Graph
from compiler_lab.ir.sizes import Size, hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import count
from compiler_lab.prims.reductions import MOST_UNROLLED
from compiler_lab.simplify import reductions

RULE = "rows-and-columns"
CHUNKED = "Rows of this shape are reduced too, so it is summed in chunks that a kernel over rows can take in passing."
_WIDEST = 4096  # On a GPU, each sum stays in registers beside the row.
FEWEST_ROWS, MOST_ROWS = 16, 128  # In a chunk. With fewer, the partial sums cost what one pass saves.


def reduced_rows(graph: Graph) -> set[tuple[Size, Size]]:
    """For each reduction along memory, the elements of its operand and of one row."""
    found = [(node.args[0], node.args[-1]) for node in graph.nodes if node.op in (s.reduce, s.deviation)]
    return {(x.type.numel, count(x, dims)) for x, dims in found if innermost(x) in dims}


def in_chunks(
    rows: Collection[tuple[Size, Size]], op: Prim, target: Target, x: Value, kind: str, dims: Sequence[int]
) -> Value | None:
    """The rows of a chunk need not be neighbours, so any one dimension that divides evenly will do."""
    across = innermost(x)
    if kind != "sum" or across in dims or (x.type.numel, x.shape[across]) not in rows or not fits(x.shape[across]):
        return None
    if not reductions.is_split(target, x, dims):
        return None
    height = hint(x.type.numel) // hint(x.shape[across])
    share = height // target.processors  # Four chunks for each processor are best.
    most = min(height // fewest_chunks(target), MOST_ROWS)
    for piece in sorted(range(FEWEST_ROWS, most + 1), key=lambda piece: abs(piece - share / 4)):
        for dim in reversed(dims):
            if isinstance(size := x.shape[dim], int) and size % piece == 0:
                pieces = s.reshape_to(x, (*x.shape[:dim], size // piece, piece, *x.shape[dim + 1 :]))
                return s.reduce(s.reduce(pieces, "sum", (dim + 1,)), "sum", dims)
    return None


def fewest_chunks(target: Target) -> int:
    return target.processors - target.processors // 4


def fits(width: Size) -> bool:
    return isinstance(width, int) and MOST_UNROLLED < width <= _WIDEST
