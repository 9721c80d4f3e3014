"""The NaN of a softmax's row that sees nothing, in the gradients of kernels that skip what a mask hides.

    bmm(permute(exp(scores - top) / total), gradient)   ->   where(any(~(top > -inf)), NaN, bmm(...))

Each weight of such a row is NaN, the hidden ones too. The rows' maxima say so without a look at the scores.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import products
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Value, current
from compiler_lab.prims.calls import Extern
from compiler_lab.prims.lowerings.helpers import reduced
from compiler_lab.prims.quick import QUICK
from compiler_lab.simplify.mask_limits import masks_of_transients

REASON = "It gets the NaN of a row that sees nothing from that row's maximum, since its loop may skip the row."

_KEEPS_NAN = {s.cast, s.narrow, e.add, e.sub, e.mul, e.div, e.neg, e.exp, QUICK[e.exp], QUICK[e.div]}


def gradients_behind_masks(graph: Graph) -> set[Node]:
    masked = masks_of_transients(graph, by_data=False)
    for node in graph.nodes if masked else ():
        if (products.is_pointwise(node) or node.op in s.VIEWS) and not masked.isdisjoint(node.inputs):
            masked.add(node)
    return {x for x in products.generable(graph) if x.origin.backward and not masked.isdisjoint(x.inputs)}


def with_their_nan(op: Extern, target: Target, *operands: Value) -> Value | None:
    for operand, contracted in zip(operands[-2:], (-1, -2), strict=True):
        if target.our_products and (blind := _blind(operand, set())) is not None:
            spoiled = reduced(s.cast(blind, torch.int32), "max", [operand.ndim + contracted]) > 0
            return e.where(spoiled, math.nan, current().emit(op, operands, {}, current().replaced_type))
    return None


def _blind(x: Any, visited: set[Value]) -> Value | None:
    """True where `x` is surely NaN. It has the shape of `x`, but for a 1 along the softmax."""
    if not isinstance(x, Value) or x in visited or x.ndim < 2:
        return None
    visited.add(x)
    if x.op is e.sub and (top := _maximum_in(x.args[1])) is not None:
        return ~(top > -math.inf)
    if x.op not in (*_KEEPS_NAN, s.permute, s.reshape):
        return None
    blind = next(filter(None, (_blind(operand, visited) for operand in x.inputs)), None)
    if blind is None or x.op in _KEEPS_NAN:
        return blind
    if x.op is s.permute:
        return s.permute(blind, x.args[1])
    before = x.args[0].shape
    along = next((dim - len(before) for dim, size in enumerate(before) if blind.shape[dim] != size), None)
    if along is None or before[along:] != x.shape[along:]:
        return None
    return s.reshape_to(blind, (*x.shape[:along], *blind.shape[along:]))


def _maximum_in(x: Any) -> Value | None:
    """What `x` repeats along one dimension, if that is a maximum."""
    if getattr(x, "op", None) is not s.broadcast or (top := x.args[0]).ndim != x.ndim:
        return None
    source = s.viewed(top)
    while source.op in (s.cast, s.narrow):
        source = s.viewed(source.args[0])
    is_along_one = sum(a != b for a, b in zip(top.shape, x.shape, strict=True)) == 1
    return top if is_along_one and source.op is s.reduce and source.args[1] == "max" else None
