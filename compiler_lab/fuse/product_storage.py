"""What generated products change about which values are stored."""

from __future__ import annotations

from collections.abc import Collection

import torch

from compiler_lab.ir.graph import Graph, Node
from compiler_lab.prims import structure as s
from compiler_lab.prims.elementwise import where
from compiler_lab.prims.halves import is_split, made_for
from compiler_lab.prims.products import (
    feeding,
    is_pointwise,
    of_split_keys,
    reduces_a_batch,
    scattered_biases,
    transient,
    unwidened,
    widened,
)


class AroundProducts:
    def __init__(self, graph: Graph, products: set[Node], unchained: set[Node]) -> None:
        """None of `unchained` is computed inside another product."""
        passing, casts = transient(graph, products, unchained), widened(products)
        self.products = products
        self.always = unchained | _summed_over_a_batch(graph, passing) | scattered_biases(graph, passing)
        self.never = (passing | casts | _masks(graph, passing) | _towards_halves(products)) - self.always
        self.operands = {s.viewed(x) for node in products if not is_split(node) for x in node.args[-2:]}
        # Such as attention's queries, keys and values, which are read at each step of a loop, in several kernels.
        batches = (x for x in products if len(x.type.shape) > 2 and not passing.isdisjoint((x, *x.inputs)))
        self.reread = {
            unwidened(x) for node in batches if node.op not in of_split_keys() for x in node.args[-2:]
        } - passing

    def needs(self, node: Node, sources: Collection[Node], is_trivial: bool) -> bool:
        """`sources` are the stored values that it is computed from. A product is slow to combine two whole tiles."""
        if node in self.always or (node in self.reread and (node in self.products or not is_trivial)):
            return True
        return node in self.operands and sum(x.type.numel == node.type.numel for x in sources) > 1


def _masks(graph: Graph, passing: set[Node]) -> set[Node]:
    """Those of transient values would take as many elements, and hide what can be skipped."""

    def is_chosen(x: Node) -> bool:
        is_converted = x.op in (s.cast, s.narrow) and is_chosen(x.args[0])
        return x.op is where or is_converted or (is_pointwise(x) and x.type.dtype == torch.bool)

    chosen = filter(is_chosen, feeding(graph, passing))
    return {x for x in chosen if len(x.type.shape) > 1 and 1 not in x.type.shape[-2:]}


def _towards_halves(products: set[Node]) -> set[Node]:
    halves = {x for node in filter(is_split, products) for x in node.args[:-2]}
    return set(filter(is_pointwise, made_for(products) - halves))


def _summed_over_a_batch(graph: Graph, passing: set[Node]) -> set[Node]:
    """A tile of a product lies in one matrix, so these need memory after all, as for a learned bias's gradient."""
    return {unwidened(x.args[0]) for x in graph.nodes if reduces_a_batch(x) and x.args[0] in passing}
