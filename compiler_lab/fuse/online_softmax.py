"""Two reductions of which the second waits for the first become one, with a pair of state, and so save a sweep.

largest = reduce(max, x); total = reduce(sum, exp(x - largest))   ->   largest, total = reduce(max_and_sum_exp, x)
"""

from __future__ import annotations

from compiler_lab.fuse import online_products
from compiler_lab.fuse.access import LONGEST_COLUMN, reduces_columns
from compiler_lab.ir.loops import Loop, Scalar, volume
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims.products import WIDEST
from compiler_lab.prims.quick import QUICK
from compiler_lab.prims.reductions import PLAIN, softmax_statistics

RULE = "online-softmax"
REASON = "Its rows are too long for registers, so their maximum and their sum of exponentials are found in one sweep."


def rewrite(loop: Loop, target: Target) -> list[Scalar]:
    """Returns the sums that it has joined to their maximum. A CPU's second sweep reads its cache, and costs less."""
    length, most = volume(loop.reduced), LONGEST_COLUMN if reduces_columns(loop) else target.longest_in_registers
    most = WIDEST if loop.contractions() else most
    joined = online_products.rewrite(loop)
    if target.language == "cpp" or (isinstance(length, int) and length <= most):
        return joined
    for total in loop.scalars:
        if largest := _shift_of(total):
            largest.detail = softmax_statistics(total.operands[0].detail)
            total.kind, total.operands, total.detail = "result", (largest,), 1
            joined.append(total)
    loop.drop_unused()
    return joined


def _shift_of(total: Scalar) -> Scalar | None:
    """`max(x)`, if this is `sum(exp(x - max(x)))`."""
    if (
        total.kind != "reduce"
        or total.detail is not PLAIN["sum"]
        or total.operands[0].detail not in (e.exp, QUICK[e.exp])
    ):
        return None
    if (shifted := total.operands[0].operands[0]).detail is not e.sub:
        return None
    x, largest = shifted.operands
    return largest if largest.kind == "reduce" and largest.detail is PLAIN["max"] and largest.operands[0] is x else None
