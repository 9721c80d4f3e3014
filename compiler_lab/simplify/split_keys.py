"""Attention of a few queries, as in decoding, with its keys split among programs.

    for each share of the keys:  top = max(scores);  total = sum(exp(scores - top));  out = softmax(scores) @ values
    weights = total * exp(top - max(top));  result = sum(out * weights) / sum(weights)

The first line becomes one kernel, by the rules for any two products around a softmax, and the second another. Heads
that share their keys are rows of one product. The number of shares is fixed and their length is an argument, so one
grid serves every length.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.ir import boundary
from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.sizes import Size, ceil_divide, hint
from compiler_lab.ir.strides import ALIGNMENT
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.lowerings.helpers import padded, reduced, to, wide
from compiler_lab.prims.products import FEW_ROWS, WIDEST, in_float32, of_split_keys
from compiler_lab.prims.quick import QUICK

RULE = "split-keys"
REASON = "It has few queries, so generated kernels share its keys among the processors, whatever their number."
KERNELS = tuple(
    getattr(internals.aten, f"_scaled_dot_product_{name}").default
    for name in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
)

_STEP = 64  # Keys. A share is a whole number of these.
_MOST_SHARES = 32


def only_for_their_results(graph: Graph) -> set[Node]:
    """A backward would also want the library's statistics."""
    users = graph.users()
    calls = (x for x in graph.nodes if getattr(x.op, "target", None) in KERNELS)
    return {x for x in calls if all(user.op is boundary.GETITEM and user.args[1] == 0 for user in users[x])}


def split(op: Extern, target: Target, *args: Any, **kwargs: Any) -> tuple[Value] | None:
    named = dict(zip((x.name for x in op.target._schema.arguments), args, strict=False)) | kwargs  # type: ignore[attr-defined]
    q, bias, scale = named["query"], named.get("attn_bias") or named.get("attn_mask"), named.get("scale")
    if named.get("dropout_p") or named.get("is_causal") or not _suits(q, named["key"], named["value"], target):
        return None
    k, v = (_each_head_once(named[name]) for name in ("key", "value"))
    k, v = (k, v) if k.shape[1] == v.shape[1] else (named["key"], named["value"])
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    shares = _shares(hint(batch * groups), keys, target)
    length, rows = _STEP * ceil_divide(keys, _STEP * shares), heads // groups * queries
    outer = (batch, groups, shares)

    def in_a_batch(x: Value) -> Value:
        return s.reshape(x, (batch * groups * shares, *x.shape[3:]))

    def shared(x: Value) -> Value:
        return in_a_batch(s.reshape(padded(x, 2, 0, shares * length - keys, 0), (*outer, length, x.shape[3])))

    def as_scores(x: Value, past_the_end: float) -> Value:
        x = padded(s.broadcast_to(x, (batch, heads, queries, keys)), 3, 0, shares * length - keys, past_the_end)
        x = s.reshape(s.reshape(x, (batch, groups, rows, shares * length)), (batch, groups, rows, shares, length))
        return in_a_batch(s.permute_to(x, (0, 1, 3, 2, 4)))

    repeated = in_a_batch(s.broadcast_to(s.reshape_to(q, (batch, groups, 1, rows, width)), (*outer, rows, width)))
    for_scores, for_values = of_split_keys()
    scores = in_float32(for_scores, repeated, s.permute_to(shared(k), (0, 2, 1))) * (
        width**-0.5 if scale is None else scale
    )
    scores = scores if bias is None else scores + as_scores(wide(bias), 0)
    scores = e.where(as_scores(s.full(True, (), torch.bool, q.device), False), scores, -math.inf)
    top = reduced(scores, "max", (2,))
    weights = _relative(scores, top)
    total = reduced(weights, "sum", (2,))
    out = in_float32(for_values, to(weights * _inverse(total), v.dtype), shared(v))
    if shares > 1:  # All three take the result's shape, so that one kernel reduces them.
        shape = (*outer, rows, v.shape[3])
        top, total, out = (s.reshape_to(s.broadcast_to(x, out.shape), shape) for x in (top, total, out))
        weights = total * _relative(top, reduced(top, "max", (2,)))
        out = reduced(out * weights, "sum", (2,)) * _inverse(reduced(weights, "sum", (2,)))
    return (s.reshape_to(to(out, q.dtype), (batch, heads, queries, v.shape[3])),)


def _suits(q: Value, k: Value, v: Value, target: Target) -> bool:
    (_, heads, queries, width), keys = q.shape, k.shape[2]
    if not all(isinstance(n, int) and n for n in (heads, queries, width, k.shape[1], v.shape[3])):
        return False
    is_few = hint(queries) <= FEW_ROWS and (not isinstance(keys, int) or keys >= 4 * hint(queries))
    fits = all(n % ALIGNMENT == 0 and hint(n) <= WIDEST for n in (width, v.shape[3])) and k.shape[:3] == v.shape[:3]
    return bool(is_few and fits and q.dtype.itemsize == 2 and target.our_products and hint(q.shape[0] * keys))


def _each_head_once(x: Any) -> Value:
    """The program may have repeated each for a group of queries' heads."""
    spread = x.args[0] if x.op is s.reshape else x
    if (
        spread.op is not s.broadcast
        or spread.ndim != 5
        or spread.shape[:1] + spread.shape[3:] != x.shape[:1] + x.shape[2:]
    ):
        return x  # type: ignore[no-any-return]
    is_repeated = (1, 1, 1, *spread.args[0].shape)[-3] == 1 and isinstance(spread.shape[1], int)
    return s.reshape_to(s.slice_of(spread, 2, 0, 1), (*spread.shape[:2], *x.shape[2:])) if is_repeated else x


def _shares(sequences: int, keys: Size, target: Target) -> int:
    most = min(-(-keys // _STEP), _MOST_SHARES) if isinstance(keys, int) else _MOST_SHARES
    return max(min(2 * target.processors // sequences, most), 1)


def _relative(x: Value, top: Value) -> Value:
    return QUICK[e.exp](x - e.where(e.eq(top, -math.inf), 0, top))


def _inverse(total: Value) -> Value:
    """A row that sees nothing gives zeros."""
    return e.where(e.eq(total, 0), 0, 1 / total)
