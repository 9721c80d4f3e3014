"""The invariants of a graph, checked after every pass that makes one.

1. A node uses only nodes that come before it in the same graph, and so do the outputs.
2. Every node has an origin with a source line, and names a parent in the previous stage.
3. No operation writes to its arguments, but for `write_back`, and those come last in the forward.
4. A node's type is the one that its operation gives for its operands. ATen's were found by PyTorch, and are trusted.
5. All this holds in a graph that a node holds, which uses nothing from outside but its inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compiler_lab.ir.boundary import ALIAS, CALL, CROSSING, GETITEM, RESULT, SAVE, WRITE_BACK
from compiler_lab.ir.graph import Graph, Node, TensorType, map_arguments, nodes_in
from compiler_lab.ir.printer import type_text
from compiler_lab.ir.sizes import hint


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
        if problem := _type_problem(node):
            raise VerifierError(graph.stage, node, problem)
        for body in node.subgraphs:
            verify_graph(body)
        writing |= node.op is WRITE_BACK
        defined.add(node)
    for output in nodes_in(graph.outputs):
        if output not in defined:
            raise VerifierError(graph.stage, output, "is returned but not defined")


def _type_problem(node: Node) -> str | None:
    if (infer := _TYPE_RULES.get(node.op) or getattr(node.op, "infer", None)) is None:
        return None
    try:
        inferred = infer(*node.args)
    except TypeError as error:
        return f"has operands that it cannot take: {error}"
    if inferred != node.type and outline(inferred) != outline(node.type):
        return f"is typed {type_text(node.type)}, but gives {type_text(inferred)}"
    return None


def outline(type_: Any) -> Any:
    """All of a type but its strides. One size may be spelled in two ways, so sizes go by this call's values."""
    return map_arguments(
        lambda x: ([*map(hint, x.shape)], x.dtype, x.device) if isinstance(x, TensorType) else x, type_
    )


def _call(body: Graph, *operands: Node) -> Any:
    if outline([x.type for x in body.inputs]) != outline([x.type for x in operands]):
        raise TypeError("they are not the inputs of its body")
    return body.outputs[0].type


def _write_back(target: Node, value: Node) -> None:
    if outline(target.type) != outline(value.type):
        raise TypeError(f"{type_text(value.type)} is written to {type_text(target.type)}")


_TYPE_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((RESULT, SAVE, CROSSING), lambda value, *layout: value.type),
    ALIAS: lambda base, shape, strides, offset, dtype=None, *bits: replace(
        base.type, shape=shape, dtype=dtype or base.type.dtype
    ),
    GETITEM: lambda results, position: results.type[position],
    CALL: _call,
    WRITE_BACK: _write_back,
}
