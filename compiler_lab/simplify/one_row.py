"""A matrix product with one row, or one column, as a multiplication and a sum.

    mm(x: [1, k], w: [k, n])   ->   sum(x * w.T, -1)

Each weight is used once, so the tensor cores gain nothing and memory sets the time. As an ordinary reduction it fuses
with its neighbours, unpacks narrow weights on the way, and is launched together with the other kernels.
"""

from __future__ import annotations

from typing import Any

import torch

from compiler_lab.ir.sizes import hint
from compiler_lab.ir.symbolic import Condition
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.lowerings.helpers import positions, reduced, to, wide
from compiler_lab.prims.lowerings.indexing import replacing
from compiler_lab.simplify import reductions

RULE = "one-row"
REASON = "It has one row or one column, so it is computed as a multiplication and a sum, with its neighbours."
BY_EXPERTS = "Its groups have about one row each, so each row is multiplied by its own group's matrix and summed."

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def as_a_sum(trains: bool, op: Extern, target: Target, *operands: Value, **factors: Any) -> Value | None:
    is_a_vector = 1 in (operands[-2].shape[-2], operands[-1].shape[-1])
    return summed(target, *operands, **factors) if is_a_vector and not trains else None


def by_experts(trains: bool, op: Extern, target: Target, a: Value, b: Value, ends: Any = None, *more: Any) -> Any:
    """A grouped product with no more rows than groups, as a mixture of experts has for a few tokens.

    Each row looks up its own matrix. For rows past the last group's end, the library leaves whatever was in memory.
    """
    if trains or ends is None or any(more) or (a.ndim, b.ndim) != (2, 3) or not a.shape[0] * b.shape[0]:
        return None
    rows, groups, env = a.shape[0], b.shape[0], current().graph.env
    if env.last_data_dependent(rows) or groups == 1 or not env.decide(Condition(rows - groups - 1, "<")):
        return None
    has_ended = to(s.slice_of(ends, 0, 0, groups - 1), torch.int64) <= positions((rows, groups - 1), 0, a.device)
    group = s.reshape_to(reduced(to(has_ended, torch.int64), "sum", (1,)), (rows, 1, 1))
    own = s.gather(b, replacing(b, 0, s.broadcast_to(group, (rows, *b.shape[1:]))))
    total = summed(target, s.reshape_to(a, (rows, 1, a.shape[1])), own)
    return total and s.reshape_to(total, (rows, b.shape[2]))


def summed(target: Target, *operands: Value, alpha: Any = 1, beta: Any = 1) -> Value | None:
    """Any matrix product as a reduction."""
    *added, a, b = operands
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    has_factors = all(isinstance(factor, int | float) and factor != 0 for factor in (alpha, beta))
    if a.dtype not in _DTYPES or not has_factors:
        return None
    if hint(depth) < 2 or not hint(a.type.numel * columns):
        return None
    by_columns = s.permute_to(b, (*range(len(batch)), b.ndim - 1, b.ndim - 2))
    factors = s.reshape_to(a, (*batch, rows, 1, depth)), s.reshape_to(by_columns, (*batch, 1, columns, depth))
    # They are widened last, so that what is stored for them keeps its own dtype.
    left, right = (wide(s.broadcast_to(x, (*batch, rows, columns, depth))) for x in factors)
    terms, dims = left * right, (a.ndim,)
    total = reductions.split(s.reduce, target, terms, "sum", dims) or s.reduce(terms, "sum", dims)
    total = total if alpha == 1 else total * alpha
    for x in added:
        total = total + (wide(x) if beta == 1 else wide(x) * beta)
    return to(total, a.dtype)  # type: ignore[no-any-return]
