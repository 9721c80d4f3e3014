"""A long scan of few rows, in chunks, so that every processor has work.

    scan(x)   ->   scan(each chunk) + scan(the totals of the chunks before it)

The elements are read twice, which is quicker than a few programs reading them once.
"""

from __future__ import annotations

from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.layouts import innermost
from compiler_lab.prims.lowerings.helpers import padded, with_kept
from compiler_lab.prims.reductions import COMBINE, identity
from compiler_lab.simplify.reductions import Chunks

RULE = "split-scan"
REASON = "Too few rows to keep every processor busy, so each chunk is scanned from the total of those before it."

_ROW_CHUNK, _COLUMN_CHUNK = 2048, 128
_FEWEST_CHUNKS = 8  # With fewer, the two more kernels take as long as they save.
_COLUMNS = 16  # That a program needs, for its loads to be efficient.


def split(op: Prim, target: Target, x: Value, kind: str, dim: int) -> Value | None:
    length = x.shape[dim]
    rows = hint(x.type.numel) // max(hint(length), 1)
    along_columns = innermost(x) != dim and rows > 1
    piece = _COLUMN_CHUNK if along_columns else _ROW_CHUNK
    if hint(length) <= _FEWEST_CHUNKS * piece or not 0 < rows < target.processors * (_COLUMNS if along_columns else 1):
        return None
    divisors = (n for n in range(piece, piece // 2, -1) if isinstance(length, int) and length % n == 0)
    pieces = Chunks((dim,), dim, next(divisors, piece)).of(x, nothing := identity(kind, x.dtype))
    totals = padded(s.reduce(pieces, kind, (dim + 1,)), dim, 1, -1, nothing)
    before = split(op, target, totals, kind, dim) or s.scan(totals, kind, dim)
    scanned = COMBINE[kind](with_kept(before, (dim + 1,), pieces), s.scan(pieces, kind, dim + 1))
    whole = s.reshape_to(scanned, (*x.shape[:dim], pieces.shape[dim] * pieces.shape[dim + 1], *x.shape[dim + 1 :]))
    return s.slice_of(whole, dim, 0, length)
