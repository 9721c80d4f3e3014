"""Work on a product's result that has a few more columns joined to it, as attention's sinks are, done on each part.

    softmax(cat([scores, sinks], -1))[..., :-1]   ->   exp(scores - top) / (sum(exp(scores - top)) + exp(sinks - top))

Nothing then reads the joined value, so the scores can be transient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler_lab.ir.graph import Graph, Node
from compiler_lab.ir.sizes import Size
from compiler_lab.ir.target import Target
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.products import generable, is_cheap, is_pointwise, keeps_its_elements
from compiler_lab.prims.reductions import COMBINE, MOST_UNROLLED

RULE = "joined-scores"
REASON = "Its operand is a product's result with a few more columns, so it is computed on each of the two."


def after_joins(graph: Graph) -> set[Node]:
    """What reads such a value, or one that has its shape and is made from it, in the backward too."""
    made = {x for x in generable(graph) if len(x.type.shape) > 2 and is_cheap(x)}
    joined, found = set[Node](), set[Node]()
    for node in graph.nodes if made else ():
        if keeps_its_elements(node) and not made.isdisjoint(node.inputs):
            made.add(node)
        if not joined.isdisjoint(node.inputs):
            found.add(node)
        if (_parts(node) and node.args[0][0] in made) or (node in found and is_pointwise(node)):
            joined.add(node)
    return found


def by_parts(op: Prim, target: Target, *args: Any) -> Value | None:
    parts = next(filter(None, map(_parts, args)), None)
    if not parts or not target.our_products:
        return None
    (first, second), last = parts, parts[0].ndim - 1
    spans = ((0, first.shape[-1]), (first.shape[-1], second.shape[-1]))
    if op is s.slice_:
        return _columns(args[0], *args[2:4]) if (args[1], args[4]) == (last, 1) else None
    if op is s.reduce:
        return COMBINE[args[1]](*(s.reduce(x, *args[1:]) for x in parts)) if tuple(args[2]) == (last,) else None
    return s.concat([op(*(_columns(x, *span) if isinstance(x, Value) else x for x in args)) for span in spans], last)


def _parts(x: Any) -> Sequence[Value] | None:
    if getattr(x, "op", None) is not s.concat or len(x.args[0]) != 2 or x.args[1] != x.ndim - 1:
        return None
    few = x.args[0][1].shape[-1]
    return x.args[0] if isinstance(few, int) and few <= MOST_UNROLLED else None


def _columns(x: Value, start: Size, count: Size) -> Value:
    offset: Size = 0
    for part in _parts(x) or ():
        if (offset, part.shape[-1]) == (start, count):
            return part
        offset += part.shape[-1]
    if x.op is s.full or (x.op is s.broadcast and x.args[0].shape[-1:] in ((), (1,))):
        return s.broadcast_to(x if x.op is s.full else x.args[0], (*x.shape[:-1], count))
    return s.slice_of(x, x.ndim - 1, start, count)
