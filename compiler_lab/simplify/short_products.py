"""A matrix product of a few terms, as in turning points or mixing heads, written out term by term.

    mm(x: [n, 3], w: [3, 3])   ->   x[:, 0] * w[0] + x[:, 1] * w[1] + x[:, 2] * w[2]

The library would fill a small corner of each of its tiles. As pointwise work it fuses with its neighbours. The
gradient of such a small `w` is a long sum for each of its few elements, and becomes a reduction.
"""

from __future__ import annotations

from typing import Any

from compiler_lab.ir.sizes import hint
from compiler_lab.ir.target import Target
from compiler_lab.prims.builder import Value
from compiler_lab.prims.calls import Extern
from compiler_lab.simplify.one_row import summed

RULE = "short-products"
REASON = "It has so few terms or results that it is computed as a multiplication and a sum, with its neighbours."

_FEW, _FEW_IF_NARROW = 4, 8  # Terms.
_LONG = 1 << 14


def written_out(op: Extern, target: Target, *operands: Value, **factors: Any) -> Value | None:
    (rows, depth), columns = operands[-2].shape[-2:], operands[-1].shape[-1]
    is_narrow = min(hint(rows), hint(columns)) <= _FEW_IF_NARROW
    is_short = isinstance(depth, int) and depth <= (_FEW_IF_NARROW if is_narrow else _FEW)
    is_tiny = max(hint(rows), hint(columns)) <= _FEW and hint(depth) >= _LONG
    return summed(target, *operands, **factors) if is_short or is_tiny else None
