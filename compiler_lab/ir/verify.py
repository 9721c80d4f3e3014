"""The invariants of a graph, checked after every pass that makes one.

1. A node uses only nodes that come before it in the same graph, and so do the outputs.
2. Every node has an origin with a source line, and names a parent in the previous stage.
3. No operation writes to its arguments, but for `write_back`, and those come last in the forward.
"""

from __future__ import annotations

from compiler_lab.ir.boundary import ALIAS, WRITE_BACK
from compiler_lab.ir.graph import Graph, Node, nodes_in


class VerifierError(Exception):
    def __init__(self, stage: str, culprit: object, problem: str) -> None:
        super().__init__(f"after the pass {stage!r}, {culprit} {problem}")


def verify_graph(graph: Graph) -> None:
    defined: set[Node] = set()
    writing = False
    for node in graph.nodes:
        if undefined := [operand for operand in node.inputs if operand not in defined]:
            raise VerifierError(graph.stage, node, f"uses {undefined[0]} before it is defined")
        if not node.origin.stack or not node.parents:
            raise VerifierError(graph.stage, node, "has lost its origin")
        if hasattr(node.op, "_schema") and node.op._schema.is_mutable:
            raise VerifierError(graph.stage, node, "writes to an argument")
        if writing and node.op not in (WRITE_BACK, ALIAS) and not node.origin.backward:
            raise VerifierError(graph.stage, node, "comes after a write to an input")
        writing |= node.op is WRITE_BACK
        defined.add(node)
    for output in nodes_in(graph.outputs):
        if output not in defined:
            raise VerifierError(graph.stage, output, "is returned but not defined")
