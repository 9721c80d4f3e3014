"""The limits of a mask that depends on data, for the kernels that can skip what it hides.

    where(seen, scores, -inf)   ->   where(seen & implied(first[i] <= j) & implied(j < end[i]), scores, -inf)

`first` and `end` are reductions of the mask before it is repeated over heads, so layers that share it share them.
A mask made of positions alone needs none of this, since its own comparisons give the limits.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from compiler_lab.ir.graph import Graph, Node, ancestry
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import products
from compiler_lab.prims import structure as s
from compiler_lab.prims.builder import Prim, Value
from compiler_lab.prims.lowerings.helpers import positions, reduced

RULE = "skip-hidden-blocks"
REASON = "The first and last place that its mask shows are found for each row, so that the blocks beyond are skipped."


def masks_of_transients(graph: Graph, by_data: bool = True) -> set[Node]:
    """The choices of -inf that go into a transient value. With `by_data`, not those by positions alone."""
    fed = products.feeding(graph, products.transient(graph, products.generable(graph)))
    choices = (x for x in graph.nodes if x in fed and x.op is e.where and any(map(_hides, x.args[1:])))
    return {x for x in choices if not by_data or _depends_on_data(graph, x.args[0])}


def _depends_on_data(graph: Graph, node: Node) -> bool:
    return any(not isinstance(x.op, Prim) for x in ancestry(graph.nodes, [node]))


def has_a_backward(graph: Graph) -> bool:
    return any(node.origin.backward for node in graph.nodes)


def limited(trains: bool, op: Prim, target: Target, condition: Value, a: Any, b: Any) -> Value | None:
    """A backward also runs down the columns, and so needs their limits too."""
    mask = condition.args[0] if condition.op is s.broadcast else condition
    if not target.our_products or not mask.ndim or mask.shape[-1] == 1:
        return None
    seen = limits = ~mask if _hides(a) else mask
    for dim in range(mask.ndim)[-2 if trains else -1 :]:
        if (length := mask.shape[dim]) != 1:
            place = s.broadcast_to(positions(mask.shape, dim, mask.device), mask.shape)
            short = s.cast(place, torch.int32)
            first = s.cast(reduced(e.where(seen, short, length), "min", [dim]), place.dtype)
            end = s.cast(reduced(e.where(seen, short, -1), "max", [dim]), place.dtype) + 1
            limits = limits & e.implied(first <= place) & e.implied(place < end)
    return e.where(s.broadcast_to(limits, condition.shape), *((b, a) if _hides(a) else (a, b)))


def _hides(x: Any) -> bool:
    number = s.viewed(x) if isinstance(x, Node) else x
    return bool((number.args[0] if getattr(number, "op", None) is s.full else number) == -math.inf)
